"""The least time that this machine could take for a traced call.

Each rate is the best of many short samples, as a limit must also hold for a lucky call. Those of
the units and the caches are one core's, times the cores that the call's workers can have.
"""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import tilewright as tw
from tilewright import _native
from tilewright._tools.bench.limits import READ_PATTERNS
from tilewright._tools.bench.problem import Array, cold_bytes, random

_UNITS = ("f32", "bf16", "i8")


@dataclass(frozen=True)
class Level:
    """A cache, or memory."""

    name: str
    nearer_bytes: float
    """How much the nearer caches can hold, which this level need not deliver."""

    rate: Callable[[], float]
    """Returns the level's bytes a second. It is measured only if a call needs this level."""


@dataclass(frozen=True)
class Limit:
    computing: float
    """The seconds that the multiplies must take."""

    moving: float
    """The seconds that the operands and the result must take to come from `source`."""

    source: str


def limit_of(facts: dict[str, Any], peak: float, levels: list[Level], footprint: float) -> Limit:
    """Returns a call's limit.

    `footprint` is the total number of bytes that are used before the call's own are used again. The
    share of the footprint that the caches can hold bounds the share of the call's bytes that they
    have kept.
    """
    moving, source = 0.0, "L1"
    for level in levels:
        if footprint > level.nearer_bytes:
            seconds = facts["bytes"] * (1 - level.nearer_bytes / footprint) / level.rate()
            moving, source = max((moving, source), (seconds, level.name))
    return Limit(facts["operations"] / peak, moving, source)


class Roofline:
    """Measures each ceiling once, when a call first needs it."""

    def __init__(self) -> None:
        self._peak, self._cache_rate = cache(_peak), cache(_cache_rate)
        self._memory_rate = cache(_memory_rate)

    def limit(self, facts: dict[str, Any], weight_copies: int = 1, weight_bytes: int = 0) -> Limit:
        """Returns the limit of a call that cycles through `weight_copies` of its weights."""
        workers, sizes = facts["workers"], tw.info()["caches"]
        cores = min(workers, _instances("topology/thread_siblings_list") or workers)
        l1, l2 = cores * sizes["l1"], cores * sizes["l2"]
        l3 = min(cores, _instances("cache/index3/shared_cpu_list") or 1) * sizes["l3"]
        levels = [
            Level("L2", l1, lambda: cores * self._cache_rate(sizes["l2"] // 2)),
            Level("L3", l1 + l2, lambda: cores * self._cache_rate(2 * sizes["l2"])),
            Level("memory", l1 + l2 + l3, lambda: self._memory_rate(min(workers, 2 * cores))),
        ]
        # Part of a call may run on the float unit, and on some CPUs that is the faster.
        units = {"f32", facts["multiplied"]} if facts["multiplied"] else _UNITS
        peak = cores * max(self._peak(unit, facts["isa"] or tw.info()["isa"]) for unit in units)

        repeated = limit_of(facts, peak, levels, facts["bytes"])
        weights = facts | {"bytes": weight_bytes}
        rotated = limit_of(weights, peak, levels, weight_copies * weight_bytes)
        return max(repeated, rotated, key=lambda limit: limit.moving)


@cache
def _instances(sharers: str) -> int:
    """Counts the cores or caches from the lists of CPUs that share one. Returns 0 if unknown."""
    files = Path("/sys/devices/system/cpu").glob(f"cpu[0-9]*/{sharers}")
    return len({file.read_text() for file in files})


@contextlib.contextmanager
def _threads(count: int) -> Iterator[None]:
    before = tw.get_num_threads()
    tw.set_num_threads(count)
    try:
        yield
    finally:
        tw.set_num_threads(before)


def _best_rate(run: Callable[[], float], seconds: float) -> float:
    """Returns the best rate of `run`, which returns the amount of work that it has done."""
    best, end = 0.0, time.perf_counter() + seconds
    while True:
        start = time.perf_counter()
        best = max(best, run() / (time.perf_counter() - start))
        if start > end:
            return best


def _peak(unit: str, isa: str) -> float:
    with _threads(1):
        return _best_rate(lambda: _native._multiply_at_peak(unit, 20, isa), 0.2)


def _read_rate(memory: Array, passes: int, threads: int) -> float:
    def rate(streams: int, ahead: int) -> float:
        def run() -> float:
            _native._read_at_peak(memory, streams, ahead, passes)
            return passes * memory.nbytes

        return _best_rate(run, 0.02)

    with _threads(threads):
        return max(rate(*pattern) for pattern in READ_PATTERNS)


def _cache_rate(size: int) -> float:
    return _read_rate(random(size // 4), max(1, (32 << 20) // size), 1)


def _memory_rate(threads: int) -> float:
    return _read_rate(random(cold_bytes() // 4), 1, threads)
