"""What each suite is to reach. The only target of the others is that no change slows them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from tilewright._tools.bench.measure import Row
from tilewright._tools.bench.quantized import FORMATS, byte_peak_multiple


@dataclass(frozen=True)
class Target:
    what: str
    measured: float
    bound: float
    form: str
    is_ceiling: bool = False
    """Whether the bound is the most that is allowed, and not the least."""

    @property
    def margin(self) -> float:
        """How far the figure is on the good side of the bound. A miss is negative."""
        return self.bound - self.measured if self.is_ceiling else self.measured - self.bound

    def __str__(self) -> str:
        measured, bound = (self.form.format(value) for value in (self.measured, self.bound))
        side, verdict = "at most " * self.is_ceiling, "met" if self.margin >= 0 else "missed"
        return f"{self.what}: {measured} (target {side}{bound}, {verdict})"


RATIO, SHARE = "{:.2f}×", "{:.1%}"


def worst(what: str, values: Iterable[float], least: float, form: str) -> Iterator[Target]:
    if (lowest := min(values, default=None)) is not None:
        yield Target(what, lowest, least, form)


def share_of_byte_peak(row: Row, isa: str) -> float | None:
    """For a row of `quant`. It is None if the row's activations are floats."""
    form = FORMATS[row.label.split()[1]]
    if form.activations == "float":
        return None
    return row.share_of_peak / byte_peak_multiple(form.bits, isa)


def _quant_targets(rows: list[Row], isa: str) -> Iterator[Target]:
    tall = [row for row in rows if row.shape[0] >= 128]
    whole = [row for row in tall if FORMATS[row.label.split()[1]].activations == "per token"]
    blocks = [row for row in tall if row not in whole]
    for name, own, least in (("one scale a row", whole, 0.88), ("block formats", blocks, 0.75)):
        shares = filter(None, (share_of_byte_peak(row, isa) for row in own))
        yield from worst(f"M from 128, {name}: lowest share of the byte peak", shares, least, SHARE)
    speedups = filter(None, (row.speedup for row in whole))
    yield from worst("M from 128, one scale a row: worst beside oneDNN", speedups, 1.1, RATIO)


def _beside_own_bf16(rows: list[Row], way: str) -> Iterator[float]:
    """The speed of each row whose label ends in `way`, beside that of our own cache in bf16."""
    seconds = {row.label: row.ours.seconds for row in rows}
    for label in (label for label in seconds if label.endswith(way)):
        yield seconds[label.removesuffix(way) + " shuffled"] / seconds[label]


def _decode_targets(rows: list[Row]) -> Iterator[Target]:
    long = [row for row in rows if row.shape[1] >= 32768]
    for dtype in ("int8", "fp8"):
        speeds = _beside_own_bf16(long, f", {dtype}")
        yield from worst(f"An {dtype} cache beside bf16, from 32768 tokens", speeds, 1.4, RATIO)
    speeds = _beside_own_bf16(rows, ", the caller's arrays")
    yield from worst("The caller's arrays beside our layout", speeds, 0.85, SHARE)


def _recurrent_targets(rows: list[Row]) -> Iterator[Target]:
    scans = [row for row in rows if not row.label.endswith("conv1d")]
    yield from worst("Worst beside ggml", filter(None, (row.speedup for row in rows)), 2, RATIO)
    yield from worst(
        "Scans: lowest share of the limit", (row.share_of_limit for row in scans), 0.6, SHARE
    )


def _encoder_targets(rows: list[Row]) -> Iterator[Target]:
    def kind(batch: int, shortest: int, longest: int) -> str:
        return (
            "One query"
            if batch == 1
            else "A full batch"
            if shortest == longest
            else "A ragged batch"
        )

    for name, least in (("One query", 1.0), ("A full batch", 1.25), ("A ragged batch", 2.0)):
        speedups = filter(None, (row.speedup for row in rows if kind(*row.shape) == name))
        yield from worst(f"{name}: worst beside the fastest peer", speedups, least, RATIO)


def targets_of(suite: str, isa: str, rows: list[Row]) -> list[Target]:
    if suite == "encoder":
        return list(_encoder_targets(rows))
    if suite == "recurrent":
        return list(_recurrent_targets(rows))
    if suite == "quant":
        return list(_quant_targets(rows, isa))
    return list(_decode_targets(rows)) if suite == "decode" else []
