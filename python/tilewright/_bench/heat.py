"""What a suite is made of."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tilewright._bench.problem import Array, Problem
from tilewright._bench.race import Contender

Shape = tuple[int, int, int]


@dataclass(frozen=True)
class Entry:
    """One of our ways to solve a problem: a row of the table."""

    problem: Problem
    contender: Contender
    variants: Sequence[Contender] = ()
    """Our other ways, which stand beside it in place of the peers."""


@dataclass(frozen=True)
class Heat:
    """Entries that are timed together. Peers are given the last one's problem."""

    label: str
    prepare: Callable[[], list[Entry]]


def name_of(shape: Shape) -> str:
    return "×".join(map(str, shape))


def entry_of(label: str, problem: Problem, run: Callable[[int, int], None], out: Array) -> Entry:
    return Entry(problem, Contender(label, run, len(problem.copies), lambda: out))
