"""Draws the picture for `aicore.Run.plot`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from tilewright._tools.chip_lanes import LANES, busy_stretches

if TYPE_CHECKING:
    from tilewright.aicore._run import Run

_COLOURS = dict(
    zip(LANES, ("#4c78a8", "#9ecae9", "#e45756", "#54a24b", "#b279a2", "#f2cf5b"), strict=True)
)


def _draw_run(axes: Axes, run: "Run") -> None:
    height = 0.85 / len(LANES)
    for (core, lane), stretches in busy_stretches(run, 1e-4).items():
        top = core - 0.425 + height * list(LANES).index(lane)
        bars = [(begin, end - begin) for begin, end in stretches]
        axes.broken_barh(bars, (top, height), color=_COLOURS[lane], linewidth=0)
    axes.axvspan(0, run.start_microseconds, color="0.93")
    options, cores = run.options, run.options.cores or 1
    for card in range(1, run.cards):
        axes.axhline(card * cores - 0.5, color="black", linewidth=0.6)
    kernel = f"{options.pipeline}, {options.schedule}: " if run.operator == "matmul" else ""
    hidden = "" if run.hidden is None else f", {run.hidden:.0%} of the transfers hidden"
    sample = "; a sample is drawn" if run.traced_microseconds < run.microseconds else ""
    axes.set_title(
        f"{kernel}{run.microseconds:,.1f} µs, {run.bound}-bound{hidden}{sample}", size=10
    )
    axes.set(xlabel="modelled µs; the start is grey", ylim=(run.cards * cores - 0.5, -0.5))
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))


def draw(runs: Sequence["Run"]) -> Figure:
    """Draws several runs of one operator side by side."""
    first = runs[0]
    rows = first.cards * (first.options.cores or 1)
    figure = Figure(figsize=(11, 2 + min(0.24 * rows, 20)), layout="constrained")
    figure.suptitle(f"{first.title} on a model of {first.options.chip}")
    for axes, run in zip(figure.subplots(1, len(runs), squeeze=False)[0], runs, strict=True):
        _draw_run(axes, run)
        axes.set(xlim=(0, 1.01 * max(other.traced_microseconds for other in runs)))
        axes.set(ylabel="cube core" + (", card by card" if run.cards > 1 else ""))
    keys = [Patch(color=_COLOURS[lane], label=label) for lane, label in LANES.items()]
    figure.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False)
    return figure
