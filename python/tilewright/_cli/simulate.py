import argparse
from pathlib import Path
from typing import Any

from tilewright import aicore
from tilewright._cli import arguments
from tilewright._cli.numbers import positive
from tilewright._cli.output import print_json, sizes
from tilewright._tools.chip_lanes import LANES, Stretch, busy_stretches

JOB = "check and time a product on a model of the Ascend AI Core; it makes no device code"
EXAMPLE = "tilewright simulate 512x2048x1280 --schedule stream_k --plot run.png --trace run.json"

_WIDTH, _SHADES = 72, " ░▒▓█"


def declare(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("shape", nargs="+", metavar="MxNxK")
    add("--chip", choices=aicore.CHIPS, help="default: atlas-a2")
    add("--cores", type=positive, help="cube cores (default: 20, or 32 on the 950)")
    add("--plot", type=Path, metavar="FILE", help="save every core's timeline as PNG or SVG")
    add("--trace", type=Path, metavar="FILE", help="save every operation, for ui.perfetto.dev")

    add = parser.add_argument_group("the operands").add_argument
    add("--dtype", choices=("f16", "bf16", "f32", "int8"), default="f16", help="default: f16")
    add("--out-dtype", help="default: that of the operands, or i32 for int8")
    add("--batches", type=positive, default=1, help="products in the one launch")
    for operand in "ab":
        add(f"--layout-{operand}", choices=("row", "col", "zN", "nZ"), help="default: row")

    add = parser.add_argument_group("the kernel").add_argument
    add("--l1-tile", type=arguments.shape, metavar="MxNxK", help="default: 128x256x256 for f16")
    add("--l0-tile", type=arguments.shape, metavar="MxNxK", help="default: the deepest that fits")
    add("--pipeline", help="such as small, pingpong (default), preload_async, resident_a or auto")
    add(
        "--schedule",
        help="data_parallel (default), split_k, stream_k, another of the CPU's, or auto",
    )
    add("--swizzle", type=arguments.swizzle, metavar="H[,D]", help="default: 3,0")
    switch = argparse.BooleanOptionalAction
    add("--shuffle-k", action=switch, help="cores begin at different K steps")
    add("--unit-flag", action=switch, help="write-out overlaps the last multiply (default)")
    add("--padding", action=switch, help="first copy operands whose rows are not aligned")
    add("--hf32", action=switch, help="round f32 operands to HF32")
    add("--stages", type=positive, metavar="N", help="of L1")
    for buffer in ("l0a", "l0b", "l0c"):
        add(f"--{buffer}-stages", type=positive, metavar="N", help=f"of {buffer.upper()}")
    add("--preload-stages", type=int, metavar="N", help="by how many steps the loads run ahead")


def run(options: argparse.Namespace) -> None:
    names = {*vars(aicore.Options()), "dtype", "out_dtype", "batches"}
    given = {name: value for name, value in vars(options).items() if name in names}
    result = aicore.simulate(
        *arguments.one_shape(options.shape),
        **{name: value for name, value in given.items() if value is not None},
    )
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
        "bound",
        "pipe_busy",
        "bytes_read",
        "bytes_from_gm",
    )
    return {
        "modelled": True,
        "shape": run.shape,
        **{name: getattr(run, name) for name in figures},
        "options": set_options(run),
    }


def set_options(run: aicore.Run) -> dict[str, Any]:
    return {name: value for name, value in vars(run.options).items() if value is not None}


def _print_summary(run: aicore.Run) -> None:
    options = run.options
    extras = [
        name for name in ("unit_flag", "shuffle_k", "padding", "hf32") if getattr(options, name)
    ]
    print(f"{sizes(run.shape)} on a model of {options.chip}, with {options.cores} cube core(s)")
    print(f"Kernel   {', '.join([options.pipeline, options.schedule, *extras])}")
    print(f"Tiles    {sizes(options.l1_tile or ())} in L1, {sizes(options.l0_tile or ())} in L0")
    print("Checks   no overflow, race, deadlock or flag left set")
    print(
        f"Time     {run.microseconds:,.2f} µs, modelled; "
        f"the launch is {run.launch_microseconds:.1f} of them"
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
    times = run.launch_microseconds, run.microseconds
    last, _ = max(lanes, key=lambda key: (lanes[key][-1][1], key[0]))
    print(f"\nThe pipes of core {last}, which ends last, after the launch")
    for lane in LANES:
        print(f"{lane:>7} |{_bar(lanes.get((last, lane), []), *times)}|")
    print("\nEach core's cube")
    for core in range(run.options.cores or 0):
        print(f"{core:7} |{_bar(lanes.get((core, 'M'), []), *times)}|")
