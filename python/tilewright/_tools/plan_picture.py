"""Draws the picture for `Plan.plot`."""

from typing import TYPE_CHECKING

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

if TYPE_CHECKING:
    from tilewright._tools.planning import Plan

Box = tuple[float, float, float, float]
"""Left, right, top and bottom."""


def _draw_boxes(axes: Axes, boxes: list[tuple[int, Box]], *, numbered: bool) -> None:
    """Draws each box in its worker's colour."""
    palette = colormaps["tab20"]
    axes.add_collection(
        PolyCollection(
            [[(x, y), (x_end, y), (x_end, y_end), (x, y_end)] for _, (x, x_end, y, y_end) in boxes],
            facecolors=[palette((2 * worker + worker // 10) % 20) for worker, _ in boxes],
            edgecolors="white",
            linewidths=0.6 if len(boxes) < 150 else 0.1,
        )
    )
    for worker, (x, x_end, y, y_end) in boxes if numbered else []:
        axes.text((x + x_end) / 2, (y + y_end) / 2, str(worker), ha="center", va="center", size=7)
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))


def draw(plan: "Plan") -> Figure:
    figure = Figure(figsize=(11, 4.8), layout="constrained")
    tiles, timeline = figure.subplots(1, 2)
    rows, columns, steps = plan.grid
    shape, tile = ("×".join(map(str, sizes)) for sizes in (plan.shape, plan.tile))
    figure.suptitle(
        f"{shape} in {tile} tiles: {plan.schedule} on {plan.workers} worker(s), "
        f"balance {plan.balance:.0%}"
    )

    pieces = [
        (worker, (column - 0.5, column + 0.5, row - 0.5 + begin / steps, row - 0.5 + end / steps))
        for worker, items in enumerate(plan.work)
        for row, column, begin, end in items
    ]
    _draw_boxes(tiles, pieces, numbered=len(pieces) <= 200 and max(rows, columns) <= 16)
    tiles.set(title="Tiles by worker; within a tile, K runs down", xlabel="column", ylabel="row")
    tiles.set(xlim=(-0.5, max(columns, 1) - 0.5), ylim=(max(rows, 1) - 0.5, -0.5))
    tiles.xaxis.set_major_locator(MaxNLocator(integer=True))

    spans = [
        (worker, (begin, end, worker - 0.4, worker + 0.4))
        for worker, items in enumerate(plan.timeline)
        for begin, end in items
    ]
    _draw_boxes(timeline, spans, numbered=False)
    timeline.set(title="Each worker's items", xlabel="modelled cycles", ylabel="worker")
    timeline.set(xlim=(0, max(plan.cycles, 1)), ylim=(plan.workers - 0.5, -0.5))
    return figure
