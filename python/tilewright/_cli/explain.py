import argparse
from dataclasses import asdict
from pathlib import Path

from rich.text import Text

import tilewright as tw
from tilewright._cli import arguments
from tilewright._cli.output import console, print_json, print_table, printable, sizes

JOB = "show how an operator would run, and why, on up to 4096 workers"
EXAMPLE = "tilewright explain 512x2048x1280 --workers 20 --tile 128x256x256 --plot plan.png"

_MOST_LINES, _MOST_COLUMNS, _BAR = 32, 16, 48


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shape", nargs="+", metavar="MxNxK")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="save the picture as PNG or SVG")
    arguments.declare_operands(parser, chips=True)
    arguments.declare_operator(parser)
    arguments.declare_choice(parser)


def _plan(options: argparse.Namespace) -> tw.Plan:
    shape, choice = arguments.one_shape(options.shape), arguments.choice(options)
    if sample := arguments.sample_call(options, shape):
        call, _ = sample.prepare(timed=False, **choice)
        return tw.explain_call(call, run=False)[0]
    m, n, k = shape
    return tw.explain(m, n, k, chip=options.chip, **arguments.operands(options), **choice)


def run(options: argparse.Namespace) -> None:
    plan = _plan(options)
    if options.plot:
        plan.plot(options.plot)
    if options.json:
        alternatives = [asdict(other) | {"cycles": cycles} for other, cycles in plan.alternatives]
        print_json(vars(plan) | {"alternatives": alternatives})
        return

    is_product = plan.operator == "gemm"
    how = plan.pipeline if is_product else plan.operator
    shape = sizes(arguments.one_shape(options.shape))
    bands = f", in bands of {plan.swizzle[0]} {('row', 'column')[plan.swizzle[1]]}(s)"
    print(f"{shape}: {how} and {plan.schedule} on {plan.workers} worker(s)")
    print(f"Reason     {printable(plan.reason)}")
    print(f"Tiles      {sizes(plan.grid)} of {sizes(plan.tile)}{bands if is_product else ''}")
    print(f"Balance    {plan.balance:.1%}")
    print(f"Workspace  {plan.workspace_bytes:,} bytes, and {plan.scratch_bytes:,} of scratch")
    print(f"Intensity  {plan.arithmetic_intensity:.1f} operations a byte")
    print_table(
        ["pipeline", "schedule", "tile", "modelled cycles"],
        (
            [
                other.pipeline if is_product else how,
                other.schedule,
                sizes(other.tile),
                f"{cycles:,.0f}",
            ]
            for other, cycles in plan.alternatives[:6]
        ),
    )
    _print_picture(plan)


def _colour(worker: int) -> str:
    return f"color({(1, 2, 3, 4, 5, 6, 9, 10, 11, 12, 13, 14)[worker % 12]})"


def _tile_lines(plan: tw.Plan) -> list[Text]:
    owners: dict[tuple[int, int], set[int]] = {}
    for worker, items in enumerate(plan.work):
        for row, column, _, _ in items:
            owners.setdefault((row, column), set()).add(worker)

    def cell(workers: set[int]) -> tuple[str, str]:
        """An expert or a sequence may have fewer blocks than the grid has room for."""
        first = min(workers, default=0)
        label = f"{first if workers else '.':>{len(str(plan.workers))}}"
        return f"{label}{'+' if len(workers) > 1 else ' '} ", _colour(first) if workers else ""

    rows, columns = range(plan.grid[0])[:_MOST_LINES], range(plan.grid[1])[:_MOST_COLUMNS]
    return [
        Text.assemble(*(cell(owners.get((row, column), set())) for column in columns))
        for row in rows
    ]


def _timeline_lines(plan: tw.Plan) -> list[Text]:
    def line(worker: int) -> Text:
        bar = ""
        for number, (_, end) in enumerate(plan.timeline[worker]):
            bar = bar.ljust(round(_BAR * end / max(plan.cycles, 1)), "█▒"[number % 2])
        return Text(f"{worker:3} {bar}", _colour(worker))

    return [line(worker) for worker in range(len(plan.timeline))[:_MOST_LINES]]


def _print_picture(plan: tw.Plan) -> None:
    tiles = [Text("Tiles by worker (+ is shared)"), *_tile_lines(plan)]
    timeline = [Text("Each worker's items, in modelled time"), *_timeline_lines(plan)]
    width = max(map(len, tiles)) + 3
    for number in range(max(len(tiles), len(timeline))):
        left, right = (side[number] if number < len(side) else Text() for side in (tiles, timeline))
        console().print(Text.assemble(left, " " * (width - len(left)), right))
    if max(plan.grid[0], plan.workers) > _MOST_LINES or plan.grid[1] > _MOST_COLUMNS:
        print("This is one corner; --plot saves the whole picture.")
