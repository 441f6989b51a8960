"""A suite's results as a table, and beside its targets."""

from dataclasses import asdict, dataclass, fields
from typing import Any

from tilewright._tools.bench.measure import Row
from tilewright._tools.bench.race import Timing
from tilewright._tools.bench.targets import Target, targets_of

_SHAPES = {
    "attention": "length×heads×size",
    "decode": "batch×length×size",
    "recurrent": "tokens×heads×size",
    "encoder": "batch×shortest×longest",
    "ffn": "tokens×intermediate×hidden",
    "moe": "tokens×intermediate×hidden",
}


def _quant_table(rows: list[Row]) -> tuple[list[str], list[list[str]]]:
    """A line for each format and weight, with the ratio to the peer in brackets."""
    heights = list(dict.fromkeys(row.shape[0] for row in rows))
    lines: dict[str, dict[int, Row]] = {}
    for row in rows:
        m, n, k = row.shape
        lines.setdefault(f"{row.label.split()[1]} {n}×{k}", {})[m] = row

    def speed(row: Row | None) -> str:
        if row is None:
            return "-"
        beside = "" if row.speedup is None else f" ({row.speedup:.2f})"
        return f"{row.operations / row.ours.seconds / 1e9:.0f}{beside}"

    def cells(line: dict[int, Row]) -> list[str]:
        peaks = [row.share_of_peak for m, row in line.items() if m >= 32]
        return [
            *(speed(line.get(m)) for m in heights),
            f"{line[1].share_of_bandwidth:.0%}" if 1 in line else "-",
            f"{min(peaks):.2f}-{max(peaks):.2f}" if peaks else "-",
            f"±{max(row.ours.spread for row in line.values()) / 2:.0%}",
        ]

    header = ["N×K", *(f"M = {m}" for m in heights), "1: of reads", "32 up: × peak", "spread"]
    return header, [[label, *cells(line)] for label, line in lines.items()]


@dataclass(frozen=True)
class Report:
    suite: str
    machine: dict[str, Any]
    peers: dict[str, str]
    """Names and versions."""

    rows: list[Row]

    def table(self) -> tuple[list[str], list[list[str]]]:
        """The header and the cells. Speeds are GFLOP/s, and our variants' are relative."""
        if self.suite == "quant":
            return _quant_table(self.rows)
        peers = list(dict.fromkeys(name for row in self.rows for name in row.peers))
        header = [_SHAPES.get(self.suite, "M×N×K"), "Tilewright", *peers, "× fastest", "of limit"]
        return header, [self._cells(row, peers) for row in self.rows]

    def targets(self) -> list[Target]:
        return targets_of(self.suite, self.machine["isa"], self.rows)

    def ceilings(self) -> str:
        peaks = [row.peak / 1e9 for row in self.rows]
        reads = [row.bandwidth / 1e9 for row in self.rows]
        return (
            f"Peak {min(peaks):.0f}-{max(peaks):.0f} GFLOP/s, "
            f"reads {min(reads):.0f}-{max(reads):.0f} GB/s"
        )

    def as_json(self) -> dict[str, Any]:
        rows = [
            asdict(row) | {"speedup": row.speedup, "share_of_limit": row.share_of_limit}
            for row in self.rows
        ]
        return asdict(self) | {"rows": rows, "targets": list(map(str, self.targets()))}

    @staticmethod
    def from_json(saved: dict[str, Any]) -> "Report":
        def row(values: dict[str, Any]) -> Row:
            peers = {name: Timing(**timing) for name, timing in values["peers"].items()}
            stored = {field.name: values[field.name] for field in fields(Row)}
            stored.update(ours=Timing(**values["ours"]), peers=peers)
            return Row(**stored)

        return Report(saved["suite"], saved["machine"], saved["peers"], [*map(row, saved["rows"])])

    def _cells(self, row: Row, peers: list[str]) -> list[str]:
        def speed(timing: Timing | None, *, relative: bool = False) -> str:
            if timing is None:
                return "-"
            if relative:
                return (
                    "=" if timing == row.ours else f"{row.ours.seconds / timing.seconds - 1:+.0%}"
                )
            rate = row.operations / timing.seconds / 1e9
            return f"{rate:.{0 if rate >= 100 else 1}f} ±{timing.spread / 2:.0%}"

        return [
            row.label,
            speed(row.ours),
            *(speed(row.peers.get(name), relative=name not in self.peers) for name in peers),
            "-" if row.speedup is None else f"{row.speedup:.2f}",
            f"{row.share_of_limit:.0%}",
        ]
