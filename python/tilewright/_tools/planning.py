"""Seeing what the planner chooses, measuring what it should choose, and tracing what happens."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from tilewright import _native, aicore
from tilewright._tools import pictures

FilePath = str | os.PathLike[str]


@dataclass(frozen=True)
class Choice:
    """A way to run a product. The fields are keyword arguments of the operators."""

    pipeline: str
    schedule: str
    tile: tuple[int, int, int]
    swizzle: tuple[int, int]
    workers: int
    stages: int | None


@dataclass(frozen=True)
class Plan(Choice):
    """How an operator would run, and why. Cycles are the cost model's, not measurements."""

    shape: tuple[int, int, int]
    grid: tuple[int, int, int]
    """The rows, columns and K steps, counted in tiles."""

    reason: str
    balance: float
    """The mean worker's multiplications divided by the busiest worker's. 1 is perfect."""

    workspace_bytes: int
    """The memory for the partial sums of tiles that are cut along K."""

    scratch_bytes: int
    """The memory for everything else: packed panels, copies and each worker's running sums."""

    arithmetic_intensity: float
    """Operations for each byte of the operands and the result."""

    cycles: float
    alternatives: list[tuple[Choice, float]] = field(repr=False)
    """The choices that the planner considered, each with its cycles, cheapest first."""

    work: list[list[tuple[int, int, int, int]]] = field(repr=False)
    """For each worker, in running order: (tile_row, tile_column, k_begin, k_end), in tiles."""

    timeline: list[list[tuple[float, float]]] = field(repr=False)
    """The cycles at which each item of `work` begins and ends."""

    operator: str = "gemm"
    """The operator's name.

    Unless it is "gemm", `tile` is its rows, columns and depth, and `grid` counts the rows of all
    batches.
    """

    def plot(self, path: FilePath) -> None:
        """Saves a picture of the tiles, coloured by worker, beside each worker's timeline."""
        from tilewright._tools.plan_picture import draw  # Importing matplotlib takes a second.

        pictures.save(draw(self), path)


def chip_operands(dtype: Any, dtype_b: Any, layout_b: str) -> dict[str, Any]:
    """Converts the description of a CPU product's operands to the form that a chip takes."""
    if dtype_b is not None and dtype_b != dtype:
        raise ValueError(f"dtype_b is {dtype_b}; on a chip it must be {dtype}, as dtype is")
    return {"dtype": dtype, "layout_b": "zN" if layout_b == "packed" else layout_b}


def explain(
    m: int,
    n: int,
    k: int,
    *,
    dtype: Any = None,
    workers: int | None = None,
    tile: tuple[int, int, int] | None = None,
    schedule: str = "auto",
    swizzle: int | tuple[int, int] | None = None,
    pipeline: str = "auto",
    stages: int | None = None,
    dtype_b: Any = None,
    layout_b: str = "row",
    chip: str | None = None,
) -> Plan:
    """The plan for an M×K by K×N product. Nothing runs, so `workers` may be up to 4096.

    `tile` is an output block and the depth of its K steps. `swizzle` is a band's height in tiles,
    and 0 for bands of rows or 1 for columns. `layout_b` is "row" for a B stored as [K, N], "col"
    for [N, K], or "packed". `dtype` is "f32" by default, and also B's unless `dtype_b` is given.
    For a packed B, that may be a format of `quantize` or a GGUF type.

    With one of `aicore.CHIPS`, the plan is for its model: `workers` are cube cores, `tile` and
    `stages` are L1's, and `dtype` is "f16" by default.
    """
    if chip is None:
        kind = (m, n, k, "f32" if dtype is None else dtype, dtype_b, layout_b)
        facts = _native._explain(kind, schedule, pipeline, tile, swizzle, workers, stages)
    else:
        operands = chip_operands("f16" if dtype is None else dtype, dtype_b, layout_b)
        options = aicore.Options(
            chip=chip,
            cores=workers,
            layout_b=operands["layout_b"],
            l1_tile=tile,
            swizzle=swizzle,
            pipeline=pipeline,
            schedule=schedule,
            stages=stages,
        )
        types = operands["dtype"], None, None, "auto"
        facts = _native._chip_explain((m, n, k, 1, types), vars(options))
    return _plan(facts)


def explain_call(function: Callable[[], object], *, run: bool = True) -> list[Plan]:
    """Calls a function once, and gives a plan for each attention, FFN, MoE or other tile program.

    With `run=False` those operators only plan, and their results are unspecified.
    """
    return [_plan(facts) for facts in _native._explain_call(_function(function), run)]


def _function(function: Any) -> Callable[[], object]:
    if not callable(function):
        raise TypeError(f"function is of type {type(function).__name__}; it must be callable")
    return function  # type: ignore[no-any-return]


def _plan(facts: dict[str, Any]) -> Plan:
    facts["alternatives"] = [(Choice(**other), cycles) for other, cycles in facts["alternatives"]]
    return Plan(**facts)


@dataclass(frozen=True)
class Tuned(Choice):
    """The fastest choice that a search found."""

    seconds: float
    untuned_seconds: float

    operator: str = "gemm"
    """The operator's name.

    Unless it is "gemm", a 0 in `tile` or `workers` means that the planner's own value is kept.
    """


def tune(
    m: int,
    n: int,
    k: int,
    path: FilePath,
    *,
    dtype: Any = "f32",
    dtype_b: Any = None,
    layout_b: str = "row",
    seconds: float = 5.0,
    progress: Callable[[float], object] | None = None,
) -> Tuned:
    """Searches for about `seconds`, and adds the best choice to a file for `load_tuning`.

    The product is described as for `explain`. `progress` is told how much is done, from 0 to 1.
    The choice applies only with batch-invariant mode and fast maths set as they are now.
    """
    choice, *times = _native._tune((m, n, k, dtype, dtype_b, layout_b), path, seconds, progress)
    return Tuned(**choice, seconds=times[0], untuned_seconds=times[1])


def tune_call(
    function: Callable[[], object],
    path: FilePath,
    *,
    seconds: float = 5.0,
    progress: Callable[[float], object] | None = None,
) -> list[Tuned]:
    """As `tune`, for each kind of tile program that a function launches without forcing a choice.

    The function is called many times, and must make the same launches each time. The times are
    those of the whole call, and `seconds` is for each kind.
    """
    found = _native._tune_call(_function(function), path, seconds, progress)
    for row in found:
        row["workers"] = row["workers"] or 0
    return [Tuned(**row) for row in found]


@contextmanager
def trace(path: FilePath) -> Iterator[None]:
    """Records what each worker does in every call meanwhile, for ui.perfetto.dev."""
    _native._start_trace(path)
    try:
        yield
    finally:
        _native._stop_trace()
