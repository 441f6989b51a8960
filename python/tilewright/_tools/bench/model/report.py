"""The suite's results as a table, and beside its targets."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from statistics import median
from typing import Any

import numpy as np

from tilewright._tools.bench.targets import RATIO, Target, worst
from tilewright._tools.host import summary

OURS = "Tilewright"


@dataclass(frozen=True)
class Row:
    front: str
    """Either "generate" or "accelerate"."""

    weights: str
    batch: int
    phase: str
    samples: dict[str, list[float]]
    """Each contender's tokens a second in each of its runs."""

    @property
    def label(self) -> str:
        return f"{self.front} {self.weights}, batch {self.batch}"

    def speed(self, name: str | None) -> float:
        return median(self.samples[name]) if name else float("nan")

    @property
    def best_peer(self) -> str | None:
        return max(self.samples.keys() - {OURS}, key=self.speed, default=None)

    @property
    def speedup(self) -> float:
        return self.speed(OURS) / self.speed(self.best_peer)

    def cell(self, name: str) -> str:
        low, high = np.percentile(self.samples[name], [25, 75])
        return f"{self.speed(name):.0f} ±{(high - low) / 2 / self.speed(name):.0%}"


@dataclass(frozen=True)
class ModelReport:
    machine: dict[str, Any]
    model: str
    prompt: int
    new: int
    peers: dict[str, str]
    rows: list[Row]

    suite = "model"

    def setting(self) -> str:
        peers = ", ".join(map(" ".join, self.peers.items())) or "none"
        tokens = f"{self.prompt} tokens of prompt and {self.new} new ones"
        return f"{self.model}, with {tokens}, on {summary(self.machine)}. Peers: {peers}"

    def table(self) -> tuple[list[str], list[list[str]]]:
        def beside_peer(row: Row) -> list[str]:
            peer = row.best_peer
            return [row.cell(peer), peer, f"{row.speedup:.2f}"] if peer else ["-"] * 3

        cells = [[row.label, row.phase, row.cell(OURS), *beside_peer(row)] for row in self.rows]
        return ["", "phase", OURS, "fastest peer", "which is", "× fastest"], cells

    def targets(self) -> Iterator[Target]:
        for front, phase, least in (
            ("generate", "prefill", 1.3),
            ("generate", "decode", 1.1),
            ("accelerate", "prefill", 1.3),
            ("accelerate", "decode", 1.3),
        ):
            rows = (row for row in self.rows if (row.front, row.phase) == (front, phase))
            yield from worst(
                f"Worst {phase} of {front}",
                (row.speedup for row in rows if row.best_peer),
                least,
                RATIO,
            )

    def as_json(self) -> dict[str, Any]:
        return {"suite": self.suite, **asdict(self), "targets": [*map(str, self.targets())]}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "ModelReport":
        facts = (saved[name] for name in ("machine", "model", "prompt", "new", "peers"))
        machine, model, prompt, new, peers = facts
        return cls(machine, model, prompt, new, peers, [Row(**row) for row in saved["rows"]])
