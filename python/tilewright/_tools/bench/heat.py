"""What a suite is made of."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from tilewright._tools.bench.problem import Array, Problem
from tilewright._tools.bench.race import Contender

Shape = tuple[int, int, int]

LINEAR_SHAPES: list[Shape] = [
    (m, n, k)
    for n, k in ((4096, 4096), (14336, 4096), (1536, 576))
    for m in (1, 2, 4, 8, 16, 32, 128, 512)
]


class Task(Protocol):
    """The interface that every suite's problems share."""

    @property
    def shape(self) -> Shape: ...
    @property
    def dtype(self) -> str: ...
    @property
    def operations(self) -> int: ...
    @property
    def bytes_read(self) -> int: ...
    def is_solved_by(self, result: Array) -> bool: ...


@dataclass(frozen=True)
class Entry:
    """One of our ways to solve a problem: a row of the table."""

    problem: Task
    contender: Contender
    variants: Sequence[Contender] = ()
    """Our other ways to solve the problem, which the table shows in place of the peers."""


@dataclass(frozen=True)
class Heat:
    """Entries that are timed together. Peers are given the last one's problem."""

    label: str
    prepare: Callable[[], list[Entry]]


def name_of(shape: Shape) -> str:
    return "×".join(map(str, shape))


def entry_of(label: str, problem: Problem, run: Callable[[int, int], None], out: Array) -> Entry:
    return Entry(problem, Contender(label, run, len(problem.copies), lambda: out))
