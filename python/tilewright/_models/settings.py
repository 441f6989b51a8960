"""The keys of one of a model's files, none of which may be silently ignored."""

import math
import reprlib
from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, NoReturn


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def is_count(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value >= 0


class Settings:
    """Remembers which keys have been read, so that `refuse_unread` can name the others.

    A null value is the same as an absent key. A `default` of None makes a number required.
    """

    def __init__(self, file: str, values: Mapping[str, Any], implied: Iterable[str] = ()) -> None:
        """`implied` are the keys that the file does not state, which need not be read."""
        self.file = file
        self._values = {name: value for name, value in values.items() if value is not None}
        self._read = set(implied)

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def get(self, name: str, default: Any = None) -> Any:
        self._read.add(name)
        return self._values.get(name, default)

    def checked(self, name: str, default: Any, is_valid: Callable[[Any], bool], kind: str) -> Any:
        value = self.get(name, default)
        if value is None:
            raise ValueError(f"{self.file} has no {name}")
        if not is_valid(value):
            self.refuse(name, f"it must be {kind}")
        return value

    def size(self, name: str, default: int | None = None) -> int:
        kind = "a positive integer"
        return int(self.checked(name, default, lambda value: is_count(value) and value > 0, kind))

    def count(self, name: str, default: int = 0) -> int:
        return int(self.checked(name, default, is_count, "an integer from 0"))

    def number(self, name: str, default: float | None = None, most: float = math.inf) -> float:
        def is_valid(value: Any) -> bool:
            return _is_number(value) and 0 <= value <= most

        kind = "a number from 0" + (f" to {most}" if most < math.inf else "")
        return float(self.checked(name, default, is_valid, kind))

    def positive(self, name: str, default: float | None = None) -> float:
        kind = "a number above 0"
        return float(self.checked(name, default, lambda one: _is_number(one) and one > 0, kind))

    def flag(self, name: str, default: bool = False) -> bool:
        return bool(self.checked(name, default, lambda one: one in (False, True), "true or false"))

    def expect(self, name: str, *values: Any) -> None:
        """Refuses a key that is present with any other value, as other values are unsupported."""
        if self.get(name, values[0]) not in values:
            self.refuse(name, f"generate supports only {' or '.join(map(repr, values))}")

    def refuse(self, name: str, why: str) -> NoReturn:
        raise ValueError(f"{self.file} has {name} {reprlib.repr(self._values.get(name))}; {why}")

    def refuse_unread(self, harmless: Iterable[str], advice: str = "remove it") -> None:
        """Refuses any unread key, except those that match the shell patterns in `harmless`."""
        patterns = list(harmless)
        for name in sorted(self._values.keys() - self._read):
            if not any(fnmatchcase(name, pattern) for pattern in patterns):
                self.refuse(
                    name, f"generate does not apply it. If it cannot change the answer, {advice}"
                )
