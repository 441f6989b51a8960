"""Times contenders in turn, so that changes in the machine's speed affect them all alike."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

SAMPLE_SECONDS = 0.02


@dataclass(frozen=True)
class Timing:
    seconds: float
    """The median time of one call."""

    spread: float
    """The interquartile range, as a share of the median."""

    @staticmethod
    def of(samples: Sequence[float]) -> "Timing":
        median = statistics.median(samples)
        if len(samples) < 2:
            return Timing(median, 0.0)
        low, _, high = statistics.quantiles(samples, method="inclusive")
        return Timing(median, (high - low) / median)


@dataclass
class Contender:
    name: str
    run: Callable[[int, int], Any]
    """A function of (copy, count) that makes `count` calls on that copy of the weights."""

    copies: int = 1
    result: Callable[[], Any] | None = None
    """The last call's output, as a NumPy array."""

    twin: "Contender | None" = None
    """Another contender that does exactly the same work, and whose samples this one shares."""

    samples: list[float] = field(default_factory=list)
    _next_copy: int = 0

    def time(self, calls: int) -> float:
        """Returns the mean time of a number of calls, which cycle through the copies."""
        start = time.perf_counter()
        if self.copies == 1:
            self.run(0, calls)
        else:
            for copy in range(self._next_copy, self._next_copy + calls):
                self.run(copy % self.copies, 1)
            self._next_copy += calls
        return (time.perf_counter() - start) / calls

    def sample(self) -> None:
        wait_until_idle()
        estimate = self.samples[-1] if self.samples else self.time(1)
        calls = math.ceil(SAMPLE_SECONDS / estimate)
        if estimate < SAMPLE_SECONDS:  # Waking the threads would otherwise distort the estimate.
            calls = math.ceil(SAMPLE_SECONDS / self.time(math.ceil(calls / 4)))
        self.samples.append(self.time(calls))

    @property
    def timing(self) -> Timing:
        return Timing.of(self.samples) if self.twin is None else self.twin.timing


def repeating(call: Callable[[int], Any]) -> Callable[[int, int], None]:
    """Makes a Contender's `run` from a function that makes one call on one copy."""

    def run(copy: int, count: int) -> None:
        for _ in range(count):
            call(copy)

    return run


def wait_until_idle() -> None:
    """Lets the last contender's threads stop spinning."""
    for _ in range(200):
        before = time.process_time()
        time.sleep(0.005)
        if time.process_time() - before < 0.0005:
            return


def race(ours: Sequence[Contender], others: Sequence[Contender], rounds: int) -> None:
    """Times each contender `rounds` times. One that is slow and far behind is timed only once."""
    running = [contender for contender in (*ours, *others) if contender.twin is None]
    for number in range(rounds):
        turn = number % len(running)
        for contender in running[turn:] + running[:turn]:
            contender.sample()
        hopeless = max(0.1, 3 * max(contender.timing.seconds for contender in ours))
        running = [contender for contender in running if contender.timing.seconds <= hopeless]
