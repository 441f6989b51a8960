"""A suite's results as a table, and beside its targets."""

import statistics
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, fields
from itertools import pairwise
from typing import Any

from tilewright._bench.measure import Row
from tilewright._bench.quantized import FORMATS
from tilewright._bench.race import Timing


@dataclass(frozen=True)
class Target:
    what: str
    measured: float
    least: float
    form: str

    def __str__(self) -> str:
        measured, least = (self.form.format(value) for value in (self.measured, self.least))
        verdict = "met" if self.measured >= self.least else "missed"
        return f"{self.what}: {measured} (target {least}, {verdict})"


_RATIO, _SHARE = "{:.2f}×", "{:.1%}"


def _worst(what: str, values: Iterable[float], least: float, form: str) -> Iterator[Target]:
    if (lowest := min(values, default=None)) is not None:
        yield Target(what, lowest, least, form)


def _speedups(rows: list[Row]) -> list[float]:
    return [row.speedup for row in rows if row.speedup is not None]


def _mean_speedup(rows: list[Row], least: float) -> Iterator[Target]:
    if speedups := _speedups(rows):
        mean = statistics.geometric_mean(speedups)
        yield Target("Geometric mean over the fastest peer", mean, least, _RATIO)


def _gemm_targets(rows: list[Row]) -> Iterator[Target]:
    yield from _mean_speedup(rows, 1.15)
    yield from _worst("Worst row beside its fastest peer", _speedups(rows), 0.98, _RATIO)
    large = (row.share_of_peak for row in rows if row.operations >= 2 * 1024**3 * 0.999)
    yield from _worst("Lowest share of peak from 1024³ operations up", large, 0.9, _SHARE)


def _linear_targets(rows: list[Row]) -> Iterator[Target]:
    yield from _mean_speedup(rows, 1.3)
    for name, heights, least in (
        ("M = 1", range(1, 2), 0.85),
        ("M from 2 to 127", range(2, 128), 0.7),
        ("M from 128", range(128, 1 << 62), 0.85),
    ):
        shares = (row.share_of_limit for row in rows if row.shape[0] in heights)
        yield from _worst(f"Lowest share of the limit, {name}", shares, least, _SHARE)


def _epilogue_targets(rows: list[Row]) -> Iterator[Target]:
    def speeds(way: str, beside: str) -> Iterator[float]:
        seconds = {row.label: row.ours.seconds for row in rows}
        for label in (label for label in seconds if label.endswith(way)):
            yield seconds[label.removesuffix(way) + beside] / seconds[label]

    yield from _worst(
        "Built-in beside the bare product", speeds("built-in", "bare"), 1 / 1.04, _SHARE
    )
    for way in ("tw.expr", "C++ lambda"):  # "As fast", within what a median can tell.
        yield from _worst(f"{way} beside the built-in", speeds(way, "built-in"), 0.99, _SHARE)


_ONE_ROW, _MANY_ROWS = range(1, 2), range(32, 1 << 62)


def _among(rows: list[Row], heights: range, activations: str, bits: int | None = None) -> list[Row]:
    forms = ((row, FORMATS[row.label.split()[1]]) for row in rows if row.shape[0] in heights)
    return [
        row for row, form in forms if form.activations == activations and bits in (None, form.bits)
    ]


def _quant_targets(rows: list[Row]) -> Iterator[Target]:
    for activations in ("int8", "float"):
        shares = (row.share_of_bandwidth for row in _among(rows, _ONE_ROW, activations))
        yield from _worst(
            f"M = 1, {activations} activations: lowest share of reads", shares, 0.75, _SHARE
        )
    for name, heights, least in (("M = 1", _ONE_ROW, 1.15), ("M from 32", _MANY_ROWS, 1.5)):
        speedups = _speedups(_among(rows, heights, "int8"))
        yield from _worst(f"{name}: worst beside ggml", speedups, least, _RATIO)


def _avx2_quant_targets(rows: list[Row]) -> Iterator[Target]:
    for bits, least in ((4, 1.8), (8, 1.35)):
        shares = (row.share_of_peak for row in _among(rows, _MANY_ROWS, "int8", bits))
        yield from _worst(
            f"M from 32, {bits} bits: lowest multiple of the f32 peak", shares, least, _RATIO
        )


def _quant_table(rows: list[Row]) -> tuple[list[str], list[list[str]]]:
    """A line for each format and weight, with the ratio to ggml in brackets."""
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


def _choice_targets(rows: list[Row]) -> Iterator[Target]:
    yield from _worst("Worst auto beside the best forced choice", _speedups(rows), 0.97, _SHARE)
    balances = (
        row.share_of_peak / perfect.share_of_peak
        for row, perfect in pairwise(rows)
        if perfect.label.endswith("perfect balance")
    )
    yield from _worst("Worst Stream-K beside perfect balance", balances, 0.95, _SHARE)


_TARGETS: dict[str, Callable[[list[Row]], Iterator[Target]]] = {
    "gemm": _gemm_targets,
    "linear": _linear_targets,
    "epilogue": _epilogue_targets,
    "quant": _quant_targets,
    "schedule": _choice_targets,
    "policy": _choice_targets,
}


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
        header = ["M×N×K", "Tilewright", *peers, "× fastest", "of limit"]
        return header, [self._cells(row, peers) for row in self.rows]

    def targets(self) -> list[Target]:
        targets = list(_TARGETS[self.suite](self.rows))
        if self.suite == "quant" and self.machine["isa"] == "avx2":
            targets += _avx2_quant_targets(self.rows)
        return targets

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
