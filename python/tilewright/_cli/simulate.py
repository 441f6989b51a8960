import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tilewright import aicore
from tilewright._cli import chip_arguments
from tilewright._cli.output import print_json
from tilewright._tools.chip_lanes import LANES, Stretch, busy_stretches

JOB = "check and time an operator on a model of the Ascend AI Core"
EXAMPLE = "tilewright simulate 512x2048x1280 --schedule stream_k --plot run.png --trace run.json"

_WIDTH, _SHADES = 72, " ░▒▓█"


def declare(parser: argparse.ArgumentParser) -> None:
    chip_arguments.declare(parser)
    add = parser.add_argument
    add("--plot", type=Path, metavar="FILE", help="save every core's timeline as PNG or SVG")
    add("--trace", type=Path, metavar="FILE", help="save every operation, for ui.perfetto.dev")

    add(
        "--sample",
        action=argparse.BooleanOptionalAction,
        help="extrapolate a large shape (default)",
    )


def _simulate(options: argparse.Namespace) -> aicore.Run:
    (m, n, k), operator = chip_arguments.shape_of(options), options.operator
    function: Callable[..., aicore.Run]
    sizes: tuple[Any, ...]
    if operator is None:
        function, sizes = aicore.simulate, (m, n, k)
    elif operator == "attention":
        return chip_arguments.call_for_attention(aicore.simulate_attention, options)
    elif operator in ("ffn", "moe") and options.ranks is None:
        function, sizes = getattr(aicore, f"simulate_{operator}"), (m, k, n)
    elif options.ranks is None:
        raise ValueError(f"--operator {operator} needs --ranks")
    else:
        function, sizes = aicore.simulate_distributed, (operator, m, n, k)
    return function(*sizes, **chip_arguments.given_for(function, options))


def run(options: argparse.Namespace) -> None:
    result = _simulate(options)
    if options.plot:
        result.plot(options.plot)
    if options.trace:
        result.save_trace(options.trace)
    if options.json:
        print_json(facts(result))
        return
    _print_summary(result)
    _print_timeline(result)


def facts(run: aicore.Run) -> dict[str, Any]:
    figures = (
        "microseconds",
        "launch_microseconds",
        "traced_microseconds",
        "operator",
        "ranks",
        "hidden",
        "bytes_on_links",
        "bound",
        "pipe_busy",
        "bytes_read",
        "bytes_from_gm",
    )
    return {
        "modelled": True,
        "shape": run.shape,
        **{name: getattr(run, name) for name in figures},
        "options": chip_arguments.that_are_set(run.options),
    }


def _print_summary(run: aicore.Run) -> None:
    options = run.options
    print(f"{run.title} on a model of {options.chip}, with {options.cores} cube core(s)")
    if options.l0_tile:
        print(f"Kernel   {chip_arguments.kernel_of(options)}")
        print(f"Tiles    {chip_arguments.tiles_of(options)}")
    print("Checks   no overflow, race, deadlock or flag left set")
    print(
        f"Time     {run.microseconds:,.2f} µs, modelled; "
        f"the launch is {run.launch_microseconds:.1f} of them"
    )
    if run.traced_microseconds < run.microseconds:
        print(f"Sample   the first {run.traced_microseconds:,.0f} µs ran; the rest is extrapolated")
    if run.cards < run.ranks:
        print("Sample   one card ran, and stands for the others")
    if run.hidden is not None:
        print(
            f"Links    {run.hidden:.0%} of their time is hidden, with an interval of "
            f"{options.interval} rows and {options.comm_cores} vector cores"
        )
    print(f"Verdict  {run.bound}-bound")
    print("Busy     " + "  ".join(f"{pipe} {share:.0%}" for pipe, share in run.pipe_busy.items()))
    print(f"Read     {run.bytes_read / 1e6:,.1f} MB; L2 lacked {run.bytes_from_gm / 1e6:,.1f}")


def _bar(stretches: list[Stretch], start: float, end: float) -> str:
    """Draws a timeline as text, in which a darker character means a busier interval."""
    step = (end - start) / _WIDTH
    busy = [0.0] * (_WIDTH + 1)
    for stretch in stretches:
        first, last = ((time - start) / step for time in stretch)
        for cell in range(int(first), int(last) + 1):
            busy[cell] += min(last, cell + 1) - max(first, cell)
    levels = (max(round(share * (len(_SHADES) - 1)), share > 0) for share in busy[:_WIDTH])
    return "".join(_SHADES[level] for level in levels)


def _print_timeline(run: aicore.Run) -> None:
    lanes = busy_stretches(run, 0)
    times = run.start_microseconds, run.traced_microseconds
    last, _ = max(lanes, key=lambda key: (lanes[key][-1][1], key[0]))
    print(f"\nThe pipes of core {last}, which ends last, after the launch")
    for lane in LANES:
        print(f"{lane:>7} |{_bar(lanes.get((last, lane), []), *times)}|")
    print("\nEach core's cube" + (", as card:core" if run.cards > 1 else ""))
    cores = run.options.cores or 0
    for core in range(run.cards * cores):
        name = f"{core // cores}:{core % cores}" if run.cards > 1 else str(core)
        print(f"{name:>7} |{_bar(lanes.get((core, 'M'), []), *times)}|")
