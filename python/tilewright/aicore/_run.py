"""What a run on the model reports."""

import os
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from tilewright import _native
from tilewright._tools import pictures
from tilewright.aicore._options import Options


class Span(NamedTuple):
    """One operation, or a stretch in which the scalar pipe issues instructions."""

    core: int
    """The cube core. They are numbered on from one card to the next."""

    member: int
    """0 for the cube core itself, and 1 or 2 for its vector cores."""

    pipe: str
    name: str
    begin: float
    """The start time, in microseconds from the launch."""

    end: float


@dataclass(frozen=True, repr=False)
class Run:
    """How an operator ran on the model. Every time is modelled."""

    shape: tuple[int, ...]
    """The operator's sizes, in the order that its `simulate` function takes them."""

    options: Options
    """The options, with the model's choices filled in for those that were left open."""

    _report: _native._ChipReport = field(compare=False)
    operator: str = "matmul"
    hidden: float | None = None
    """For a distributed operator, the share of its transfers' own time that its products hid."""

    ranks: int = 1

    @property
    def cards(self) -> int:
        """How many cards the spans cover. In a large sample, one stands for all the ranks."""
        return self._report.cards

    @property
    def microseconds(self) -> float:
        return self._report.microseconds

    @property
    def launch_microseconds(self) -> float:
        """The part of the time that the launch takes, before any cold start."""
        return self._report.launch_microseconds

    @property
    def start_microseconds(self) -> float:
        """The time of the first instruction, after the launch and any cold start."""
        return self._report.start_microseconds

    @property
    def traced_microseconds(self) -> float:
        """When the spans end. It is less than `microseconds` if the rest was extrapolated."""
        return self._report.traced_microseconds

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

    @property
    def bytes_on_links(self) -> int:
        """The bytes that the `cards` fetched from their peers."""
        return round(self._report.bytes_on_links)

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

    @property
    def title(self) -> str:
        shape = "x".join(map(str, self.shape))
        ranks = f" over {self.ranks} ranks" if self.ranks > 1 else ""
        return shape if self.operator == "matmul" else f"{self.operator} {shape}{ranks}"

    def __repr__(self) -> str:
        time = f"{self.microseconds:.2f} µs (modelled)"
        return f"<Run of {self.title} on {self.options.chip}: {time}, {self.bound}-bound>"


@dataclass(frozen=True)
class Tuned:
    best: Run
    untuned_microseconds: float
    """The time with the defaults of `simulate`, or with the options that were given."""

    finished: bool
    """False if the time ran out first."""


def run_of(
    operator: str,
    shape: tuple[int, ...],
    given: dict[str, Any],
    result: tuple[dict[str, Any], _native._ChipReport, float | None],
    ranks: int = 1,
) -> Run:
    chosen, report, hidden = result
    options = {name: chosen.get(name, given[name]) for name in vars(Options())}
    return Run(shape, Options(**options), report, operator, hidden, ranks)
