"""The suite's results as tables, and beside its targets."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from statistics import median
from typing import Any

from tilewright._tools.bench.comm.backends import Unfused
from tilewright._tools.bench.race import Timing
from tilewright._tools.bench.targets import RATIO, SHARE, Target, worst

SHARED, UNSHAPED, SHAPED = "shared memory", "unshaped", "shaped"
FUSED, ALONE = "Tilewright", ("compute", "communication")
Table = tuple[list[str], list[list[str]]]


def label_of(operator: str, size: int, dtype: str, over_tcp: bool) -> str:
    amount = f"{size} KiB" if operator == "all_reduce" else size
    return f"{operator} {amount} {dtype} {'tcp' if over_tcp else 'shm'}"


@dataclass(frozen=True)
class Row:
    link: str
    operator: str
    size: int
    """The tokens of both ranks together, or the KiB of a plain all-reduce."""

    dtype: str
    samples: dict[str, list[float]]
    """Each contender's seconds in each round. Ratios are taken within a round."""

    rate: float | None = None
    """The rate of a limited link, in bytes a second for both directions together."""

    @property
    def label(self) -> str:
        return label_of(self.operator, self.size, self.dtype, self.link != SHARED)

    def speedup(self, other: str) -> float:
        pairs = zip(self.samples[other], self.samples[FUSED], strict=True)
        return median(theirs / ours for theirs, ours in pairs)

    @property
    def beside_steps(self) -> float:
        """The fused call's speed beside that of computing and communicating in turn."""
        if self.link == SHARED:
            return self.speedup(Unfused.name)
        rounds = zip(*(self.samples[name] for name in (FUSED, *ALONE)), strict=True)
        return float(median(sum(alone) / fused for fused, *alone in rounds))

    @property
    def hidden(self) -> float:
        rounds = zip(*(self.samples[name] for name in (FUSED, *ALONE)), strict=True)
        return float(median((sum(alone) - fused) / min(alone) for fused, *alone in rounds))

    def time(self, name: str) -> str:
        timing = Timing.of(self.samples[name])
        return (
            f"{timing.seconds * 1e6:.{1 if timing.seconds < 1e-4 else 0}f} ±{timing.spread / 2:.0%}"
        )


@dataclass(frozen=True)
class CommReport:
    machine: dict[str, Any]
    peers: dict[str, str]
    rows: list[Row]
    notes: list[str]

    suite = "comm"

    def on(self, link: str) -> list[Row]:
        return [row for row in self.rows if row.link == link]

    def tables(self) -> Iterator[Table]:
        if rows := self.on(SHARED):
            others = [Unfused.name, *self.peers]
            yield (
                ["shared memory", "µs", *(f"× {name}" for name in others)],
                [
                    [
                        row.label,
                        row.time(FUSED),
                        *(
                            f"{row.speedup(name):.2f}" if name in row.samples else "-"
                            for name in others
                        ),
                    ]
                    for row in rows
                ],
            )
        if rows := self.on(SHAPED):
            yield (
                [
                    "MPI over TCP",
                    "Gbit/s",
                    "compute, µs",
                    "communication",
                    "fused",
                    "hidden",
                    "unshaped: communication",
                    "hidden",
                ],
                [
                    [
                        row.label,
                        f"{(row.rate or 0) * 8e-9:.2f}",
                        *map(row.time, (*ALONE, FUSED)),
                        f"{row.hidden:.0%}",
                        free.time(ALONE[1]),
                        f"{free.hidden:.0%}",
                    ]
                    for row, free in zip(rows, self.on(UNSHAPED), strict=True)
                ],
            )

    def targets(self) -> Iterator[Target]:
        for link in (SHARED, UNSHAPED, SHAPED):
            fused = (row.beside_steps for row in self.on(link) if row.operator != "all_reduce")
            yield from worst(f"Worst beside the two steps in turn, {link}", fused, 1, RATIO)
        hidden = (row.hidden for row in self.on(SHAPED) if row.size >= 1024)
        yield from worst("Least hidden on the slow link, from 1024 tokens", hidden, 0.85, SHARE)

    def as_json(self) -> dict[str, Any]:
        return {"suite": self.suite, **asdict(self), "targets": list(map(str, self.targets()))}

    @staticmethod
    def from_json(saved: dict[str, Any]) -> "CommReport":
        rows = [Row(**row) for row in saved["rows"]]
        return CommReport(saved["machine"], saved["peers"], rows, saved["notes"])
