"""A model of the Ascend AI Core: it runs, checks and times a product without the device.

It makes no code for a device, and every time is an estimate.
"""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from tilewright import _native
from tilewright._tools import pictures

__all__ = ["CALIBRATION", "CHIPS", "Options", "Run", "Span", "Tuned", "matmul", "simulate", "tune"]

CHIPS: tuple[str, ...] = tuple(_native._chip_names())

CALIBRATION: Mapping[str, float] = MappingProxyType(_native._chip_calibration())
"""The constants that were fitted to measured times."""


@dataclass(frozen=True)
class Options:
    """The keyword arguments of `simulate`, `matmul` and `tune`. None leaves one to the model."""

    chip: str = "atlas-a2"
    cores: int | None = None
    """The number of cube cores. The default is 20 on the A2 and 32 on the 950."""

    layout_a: str | None = None
    """A's layout in GM: "row", "col", "zN" or "nZ". The default is the array's own, or "row"."""

    layout_b: str | None = None
    l1_tile: tuple[int, int, int] | None = None
    """An output block and the depth of one load: (128, 256, 256) for 16-bit types."""

    l0_tile: tuple[int, int, int] | None = None
    """The size of one multiply: (128, 256, 64) for that L1 tile."""

    swizzle: int | tuple[int, int] | None = (3, 0)
    pipeline: str = "pingpong"
    """One of "small", "pingpong", "preload", "preload_async", "resident_a" and "auto"; or
    "shuffle_k" or "padded", which are "preload" with that."""

    schedule: str = "data_parallel"
    shuffle_k: bool | None = None
    unit_flag: bool | None = None
    padding: bool | None = None
    hf32: bool = False
    stages: int | None = None
    """The number of stages in L1. Each buffer has from 1 to 4."""

    l0a_stages: int | None = None
    l0b_stages: int | None = None
    l0c_stages: int | None = None
    preload_stages: int | None = None
    epilogue: Callable[..., Any] | None = None
    """A function written with `tilewright.expr`, for the vector cores."""

    calibration: dict[str, float] | None = None
    """Values that override some of CALIBRATION."""


class Span(NamedTuple):
    """One operation, or a stretch in which the scalar pipe issues instructions."""

    core: int
    """The cube core."""

    member: int
    """0 for the cube core itself, and 1 or 2 for its vector cores."""

    pipe: str
    name: str
    begin: float
    """The start time, in microseconds from the launch."""

    end: float


@dataclass(frozen=True, repr=False)
class Run:
    """How a product ran on the model."""

    shape: tuple[int, int, int]
    options: Options
    """The options, with the model's choices filled in for those that were left open."""

    _report: _native._ChipReport = field(compare=False)

    @property
    def microseconds(self) -> float:
        return self._report.microseconds

    @property
    def launch_microseconds(self) -> float:
        """The part of the time before the first instruction."""
        return self._report.launch_microseconds

    @cached_property
    def bound(self) -> str:
        """One of "cube", "vector", "transfer" and "scalar", by the busiest pipe."""
        return self._report.bound()

    @cached_property
    def pipe_busy(self) -> dict[str, float]:
        """For S, MTE2, MTE1, M, FIX, V and MTE3: its share of the time, as a mean over cores."""
        return self._report.pipe_busy()

    @property
    def bytes_read(self) -> int:
        """The bytes that all the cores read through L2."""
        return round(self._report.bytes_read)

    @property
    def bytes_from_gm(self) -> int:
        """The bytes that missed L2 and were read from GM."""
        return round(self._report.bytes_from_gm)

    @cached_property
    def spans(self) -> list[Span]:
        return [Span(*span) for span in self._report.spans()]

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Saves a trace that ui.perfetto.dev can open."""
        Path(path).write_bytes(self._report.trace())

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Saves a picture of each core's pipes over time."""
        from tilewright._tools.chip_picture import draw  # Importing matplotlib takes a second.

        pictures.save(draw([self]), path)

    def __repr__(self) -> str:
        shape = "x".join(map(str, self.shape))
        time = f"{self.microseconds:.2f} µs (modelled)"
        return f"<Run of {shape} on {self.options.chip}: {time}, {self.bound}-bound>"


def _given(defaults: Options, options: dict[str, Any]) -> dict[str, Any]:
    for name in options.keys() - vars(defaults).keys():
        raise TypeError(f"there is no option '{name}'; the options are {', '.join(vars(defaults))}")
    return vars(defaults) | options


def _run(
    shape: tuple[int, int, int],
    given: dict[str, Any],
    result: tuple[dict[str, Any], _native._ChipReport],
) -> Run:
    chosen, report = result
    return Run(shape, Options(**given | chosen), report)


def simulate(
    m: int,
    n: int,
    k: int,
    *,
    dtype: Any = "f16",
    out_dtype: Any = None,
    batches: int = 1,
    **options: Any,
) -> Run:
    """Checks and times an M×K by K×N product, with no arithmetic. `Options` has the options.

    `dtype` is "f16", "bf16", "f32" or "int8". A tile that overflows a buffer raises ValueError.
    """
    given = _given(Options(), options)
    return _run(
        (m, n, k), given, _native._chip_simulate((m, n, k, batches, dtype, out_dtype), given)
    )


def matmul(
    a: Any,
    b: Any,
    *,
    dtype: Any = None,
    out: Any = None,
    out_dtype: Any = None,
    return_run: bool = False,
    **options: Any,
) -> Any:
    """a @ b, computed through the model's buffers, with `simulate`'s options.

    The operands have one type, and int8 gives int32. With `return_run`, it gives (result, Run).
    """
    given = _given(Options(), options)
    result, run = _native._chip_matmul(a, b, dtype, out, out_dtype, given)
    if not return_run:
        return result
    m, n = a.shape[-2] if a.ndim > 1 else 1, b.shape[-1] if b.ndim > 1 else 1
    return result, _run((m, n, a.shape[-1]), given, run)


@dataclass(frozen=True)
class Tuned:
    best: Run
    untuned_microseconds: float
    """The time with "pingpong" and "data_parallel", or with the options that were given."""

    finished: bool
    """False if the time ran out first."""


def tune(
    m: int,
    n: int,
    k: int,
    *,
    dtype: Any = "f16",
    out_dtype: Any = None,
    batches: int = 1,
    seconds: float = 5.0,
    progress: Callable[[float], object] | None = None,
    **options: Any,
) -> Tuned:
    """Searches the tiles, stages, swizzle, pipeline and schedule that `options` do not fix.

    It ends after about `seconds`, or when no single change helps. `progress` is told how much of
    that time has passed, from 0 to 1.
    """
    left_open = Options(swizzle=None, pipeline="auto", schedule="auto")
    given = _given(left_open, options)
    best, *facts = _native._chip_tune(
        (m, n, k, batches, dtype, out_dtype), given, seconds, progress
    )
    return Tuned(_run((m, n, k), given, best), facts[0], bool(facts[1]))
