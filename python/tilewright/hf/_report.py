"""What `accelerate` did."""

import re
from collections import Counter
from dataclasses import dataclass, field


@dataclass(frozen=True, repr=False)
class Report:
    """What each module became or why it was left, by module name. Print it for a summary."""

    replaced: dict[str, str] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)

    def __repr__(self) -> str:
        lines = []
        for title, entries in (("Replaced", self.replaced), ("Left", self.left)):
            groups = Counter(
                (re.sub(r"(?<![^.])\d+(?![^.])", "*", name), what) for name, what in entries.items()
            )
            lines.append(f"{title}:" if groups else f"{title}: nothing")
            width = max((len(name) for name, _ in groups), default=0)
            lines += (f"{n:5} × {name:{width}}  {what}" for (name, what), n in groups.items())
        return "\n".join(lines)
