"""The machine's peak arithmetic rate and read bandwidth.

They are timed in turn with the operators, because on a shared host they also change from minute to
minute.
"""

from dataclasses import dataclass
from functools import cache

import tilewright as tw
from tilewright import _native
from tilewright._tools.bench.problem import Array, cold_bytes, random
from tilewright._tools.bench.race import Contender, race, repeating

READ_PATTERNS = [(streams, ahead) for streams in (1, 2, 4, 8) for ahead in (0, 512, 2048)]
"""How many streams are read at once, and how many bytes ahead each is prefetched."""


@dataclass(frozen=True)
class Ceiling:
    contender: Contender
    units: float
    """The operations or bytes of one call."""

    @property
    def rate(self) -> float:
        return self.units / self.contender.timing.seconds


def peak(dtype: str) -> Ceiling:
    """The peak rate of the multiply instruction for `dtype`, on registers or on tiles in L1."""
    rounds, isa = 400 * tw.get_num_threads(), tw.info()["isa"]
    run = repeating(lambda _: _native._multiply_at_peak(dtype, rounds, isa))
    return Ceiling(Contender("peak", run), _native._multiply_at_peak(dtype, rounds, isa))


def bandwidth() -> Ceiling:
    """Reads from memory, in whichever of several patterns is fastest here."""
    return Ceiling(Contender("bandwidth", _fastest_reader().run), _cold_memory().nbytes)


@cache
def _cold_memory() -> Array:
    return random(cold_bytes() // 4)


def _reader(streams: int, distance: int) -> Contender:
    memory = _cold_memory()
    return Contender("", repeating(lambda _: _native._read_at_peak(memory, streams, distance, 1)))


@cache
def _fastest_reader() -> Contender:
    readers = [_reader(*pattern) for pattern in READ_PATTERNS]
    race(readers, [], rounds=3)
    return min(readers, key=lambda reader: reader.timing.seconds)
