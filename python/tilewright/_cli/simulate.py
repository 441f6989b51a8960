import argparse
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tilewright import aicore
from tilewright._cli import arguments
from tilewright._cli.numbers import positive
from tilewright._cli.output import print_json, sizes
from tilewright._tools.chip_lanes import LANES, Stretch, busy_stretches

JOB = "check and time an operator on a model of the Ascend AI Core; it makes no device code"
EXAMPLE = "tilewright simulate 512x2048x1280 --schedule stream_k --plot run.png --trace run.json"

_WIDTH, _SHADES = 72, " ░▒▓█"
_DTYPES = ("f16", "bf16", "f32", "int8", "fp8_e4m3", "fp8_e5m2", "mxfp8", "mxfp4")
_SIZES = (
    "batches",
    "sequences",
    "heads",
    "kv_heads",
    "causal",
    "block_size",
    "ranks",
    "experts",
    "top_k",
)


def declare(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("shape", nargs="+", metavar="MxNxK")
    add("--chip", choices=aicore.CHIPS, help="default: atlas-a2")
    add("--cores", type=positive, help="cube cores (default: 20, or 32 on the 950)")
    add("--plot", type=Path, metavar="FILE", help="save every core's timeline as PNG or SVG")
    add("--trace", type=Path, metavar="FILE", help="save every operation, for ui.perfetto.dev")

    add(
        "--sample",
        action=argparse.BooleanOptionalAction,
        help="extrapolate a large shape (default)",
    )

    add = parser.add_argument_group("another operator than a product").add_argument
    add(
        "--operator",
        choices=dict.fromkeys(("attention", "ffn", "moe", *aicore.OPERATORS)),
        metavar="NAME",
        help="attention, for queries x keys x head size; ffn or moe, for tokens x intermediate x "
        f"hidden; or with --ranks, one of {', '.join(aicore.OPERATORS)}",
    )
    arguments.declare_operator_sizes(add)
    add("--block-size", type=positive, help="of a paged cache, for attention")
    add("--ranks", type=positive, help="the cards of a distributed operator")
    add("--interval", type=positive, help="the rows that a rank sends another between barriers")
    add("--comm-cores", type=positive, help="the vector cores of a card that move rows")
    add("--comm-swizzle", type=arguments.swizzle, metavar="H[,D]", help="default: 1,0")
    add("--payload", choices=("exact",), help="send results as f32")
    add("--link-gigabytes-a-second", type=float, metavar="RATE", help="default: 28")

    add = parser.add_argument_group("the operands").add_argument
    add("--dtype", choices=_DTYPES, help="default: f16")
    add("--weights", help="a quantised format, such as int8, int4, fp8_e4m3 or mxfp4")
    add("--activations", help="for quantised weights: float, int8 or fp8")
    add("--out-dtype", help="default: that of the operands, or i32 for int8")
    add("--batches", type=positive, help="products in the one launch")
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


def _simulate(options: argparse.Namespace) -> aicore.Run:
    names = {*vars(aicore.Options()), "dtype", "out_dtype", "weights", "activations", *_SIZES}
    given = {name: one for name, one in vars(options).items() if name in names and one is not None}
    (m, n, k), operator = arguments.one_shape(options.shape), options.operator
    function: Callable[..., aicore.Run]
    sizes: tuple[Any, ...]
    if operator is None:
        function, sizes = aicore.simulate, (m, n, k)
    elif operator == "attention":
        function = aicore.simulate_attention
        sizes = given.pop("sequences", 1), given.pop("heads", 32), m, n, k
    elif operator in ("ffn", "moe") and options.ranks is None:
        function, sizes = getattr(aicore, f"simulate_{operator}"), (m, k, n)
    elif options.ranks is None:
        raise ValueError(f"--operator {operator} needs --ranks")
    else:
        function, sizes = aicore.simulate_distributed, (operator, m, n, k)
    for name in (
        given.keys() - vars(aicore.Options()) - inspect.signature(function).parameters.keys()
    ):
        raise ValueError(f"--{name.replace('_', '-')} is not for {operator or 'a product'}")
    return function(*sizes, **given)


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
        "options": set_options(run),
    }


def set_options(run: aicore.Run) -> dict[str, Any]:
    return {name: value for name, value in vars(run.options).items() if value is not None}


def _print_summary(run: aicore.Run) -> None:
    options = run.options
    extras = [
        name for name in ("unit_flag", "shuffle_k", "padding", "hf32") if getattr(options, name)
    ]
    print(f"{run.title} on a model of {options.chip}, with {options.cores} cube core(s)")
    if options.l0_tile:
        print(f"Kernel   {', '.join([options.pipeline, options.schedule, *extras])}")
        print(f"Tiles    {sizes(options.l1_tile or ())} in L1, {sizes(options.l0_tile)} in L0")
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
