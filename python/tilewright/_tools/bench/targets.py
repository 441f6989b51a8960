"""What each suite is to reach."""

import statistics
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

from tilewright._tools.bench.measure import Row
from tilewright._tools.bench.quantized import FORMATS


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


RATIO, SHARE = "{:.2f}×", "{:.1%}"


def worst(what: str, values: Iterable[float], least: float, form: str) -> Iterator[Target]:
    if (lowest := min(values, default=None)) is not None:
        yield Target(what, lowest, least, form)


def _speedups(rows: list[Row]) -> list[float]:
    return [row.speedup for row in rows if row.speedup is not None]


def _mean_speedup(rows: list[Row], least: float) -> Iterator[Target]:
    if speedups := _speedups(rows):
        mean = statistics.geometric_mean(speedups)
        yield Target("Geometric mean over the fastest peer", mean, least, RATIO)


def _gemm_targets(rows: list[Row]) -> Iterator[Target]:
    yield from _mean_speedup(rows, 1.15)
    yield from worst("Worst row beside its fastest peer", _speedups(rows), 0.98, RATIO)
    large = (row.share_of_peak for row in rows if row.operations >= 2 * 1024**3 * 0.999)
    yield from worst("Lowest share of peak from 1024³ operations up", large, 0.9, SHARE)


def _linear_targets(rows: list[Row]) -> Iterator[Target]:
    yield from _mean_speedup(rows, 1.3)
    for name, heights, least in (
        ("M = 1", range(1, 2), 0.85),
        ("M from 2 to 127", range(2, 128), 0.7),
        ("M from 128", range(128, 1 << 62), 0.85),
    ):
        shares = (row.share_of_limit for row in rows if row.shape[0] in heights)
        yield from worst(f"Lowest share of the limit, {name}", shares, least, SHARE)


def _epilogue_targets(rows: list[Row]) -> Iterator[Target]:
    speeds = partial(_beside, rows)
    yield from worst(
        "Built-in beside the bare product", speeds("built-in", "bare"), 1 / 1.04, SHARE
    )
    for way in ("tw.expr", "C++ lambda"):  # "As fast" allows for the precision of a median.
        yield from worst(f"{way} beside the built-in", speeds(way, "built-in"), 0.99, SHARE)


_ONE_ROW, _MANY_ROWS = range(1, 2), range(32, 1 << 62)


def _among(rows: list[Row], heights: range, activations: str, bits: int | None = None) -> list[Row]:
    forms = ((row, FORMATS[row.label.split()[1]]) for row in rows if row.shape[0] in heights)
    return [
        row for row, form in forms if form.activations == activations and bits in (None, form.bits)
    ]


def _quant_targets(rows: list[Row]) -> Iterator[Target]:
    for activations in ("int8", "float"):
        shares = (row.share_of_bandwidth for row in _among(rows, _ONE_ROW, activations))
        yield from worst(
            f"M = 1, {activations} activations: lowest share of reads", shares, 0.75, SHARE
        )
    for name, heights, least in (("M = 1", _ONE_ROW, 1.15), ("M from 32", _MANY_ROWS, 1.5)):
        speedups = _speedups(_among(rows, heights, "int8"))
        yield from worst(f"{name}: worst beside ggml", speedups, least, RATIO)


def _avx2_quant_targets(rows: list[Row]) -> Iterator[Target]:
    for bits, least in ((4, 1.8), (8, 1.35)):
        shares = (row.share_of_peak for row in _among(rows, _MANY_ROWS, "int8", bits))
        yield from worst(
            f"M from 32, {bits} bits: lowest multiple of the f32 peak", shares, least, RATIO
        )


def _beside(rows: list[Row], way: str, other: str) -> Iterator[float]:
    """The speed of each row whose label ends in `way`, beside the one that ends in `other`."""
    seconds = {row.label: row.ours.seconds for row in rows}
    for label in (label for label in seconds if label.endswith(way)):
        yield seconds[label.removesuffix(way) + other] / seconds[label]


def _attention_targets(rows: list[Row]) -> Iterator[Target]:
    yield from worst("Worst row beside PyTorch", _speedups(rows), 1.35, RATIO)
    long = (row.share_of_peak for row in rows if row.shape[0] >= 2048)
    yield from worst("Lowest share of peak from length 2048 up", long, 0.78, SHARE)


def _decode_targets(rows: list[Row]) -> Iterator[Target]:
    for dtype in ("bf16", "f32"):
        own = [row for row in rows if row.label.endswith(f" {dtype} shuffled")]
        yield from worst(f"Worst {dtype} row beside PyTorch", _speedups(own), 2, RATIO)
        shares = (row.share_of_limit for row in own)
        yield from worst(f"Lowest share of the limit, {dtype}", shares, 0.6, SHARE)
    shuffled = _beside(rows, "shuffled", "in order")
    yield from worst("Shuffled pages beside those in order", shuffled, 1 / 1.05, SHARE)


def _ffn_targets(rows: list[Row]) -> Iterator[Target]:
    own = [row for row in rows if not row.label.endswith(" unfused")]
    for m, least in ((512, 1.2), (16, 3)):
        speedups = _speedups([row for row in own if row.shape[0] == m])
        yield from worst(f"M = {m}: worst beside PyTorch", speedups, least, RATIO)
    fused = (1 / speed for speed in _beside(rows, " unfused", ""))
    yield from worst("Worst row beside our unfused calls", fused, 1, RATIO)


def _moe_targets(rows: list[Row]) -> Iterator[Target]:
    yield from worst("Worst row beside transformers", _speedups(rows), 1.5, RATIO)
    shares = (row.share_of_limit for row in rows)
    yield from worst("Lowest share of the limit", shares, 0.75, SHARE)


def _choice_targets(rows: list[Row]) -> Iterator[Target]:
    yield from worst("Worst auto beside the best forced choice", _speedups(rows), 0.97, SHARE)
    balances = (
        row.share_of_peak / perfect.share_of_peak
        for row, perfect in pairwise(rows)
        if perfect.label.endswith("perfect balance")
    )
    yield from worst("Worst Stream-K beside perfect balance", balances, 0.95, SHARE)


_TARGETS: dict[str, Callable[[list[Row]], Iterator[Target]]] = {
    "gemm": _gemm_targets,
    "linear": _linear_targets,
    "epilogue": _epilogue_targets,
    "quant": _quant_targets,
    "schedule": _choice_targets,
    "policy": _choice_targets,
    "attention": _attention_targets,
    "decode": _decode_targets,
    "ffn": _ffn_targets,
    "moe": _moe_targets,
}


def targets_of(suite: str, isa: str, rows: list[Row]) -> list[Target]:
    targets = list(_TARGETS[suite](rows))
    if suite == "quant" and isa == "avx2":
        targets += _avx2_quant_targets(rows)
    return targets
