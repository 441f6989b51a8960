"""Which rows of a suite `--only` keeps."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Selection:
    """Keeps the rows whose label contains every one of the texts, in upper or lower case."""

    texts: Sequence[str] = ()

    def keeps(self, label: str) -> bool:
        return all(text.lower() in label.lower() for text in self.texts)

    def no_row_error(self, suite: str) -> ValueError:
        texts = " and ".join(f"'{text}'" for text in self.texts)
        return ValueError(f"no row of the {suite} suite has {texts} in its label")


EVERY_ROW = Selection()
