"""The flags that `simulate` and `emit` share."""

import argparse
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from tilewright import aicore
from tilewright._cli import arguments
from tilewright._cli.numbers import positive
from tilewright._cli.output import sizes

_Result = TypeVar("_Result")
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
    add(
        "--link-gigabytes-a-second",
        type=float,
        metavar="RATE",
        help="default: 28, or 45 on the 950",
    )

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
    add("--split-tail", action=switch, help="cut the last wave's blocks, so that no core is idle")
    add("--through-ub", action=switch, help="write the output from the vector cores")
    add("--stages", type=positive, metavar="N", help="of L1")
    for buffer in ("l0a", "l0b", "l0c"):
        add(f"--{buffer}-stages", type=positive, metavar="N", help=f"of {buffer.upper()}")
    add("--preload-stages", type=int, metavar="N", help="by how many steps the loads run ahead")


def shape_of(options: argparse.Namespace) -> tuple[int, int, int]:
    m, n, k = arguments.one_shape(options.shape)
    return m, n, k


def call_for_attention(function: Callable[..., _Result], options: argparse.Namespace) -> _Result:
    """Calls a function that takes the arguments of `simulate_attention`."""
    sizes = options.sequences or 1, options.heads or 32, *shape_of(options)
    return function(*sizes, **given_for(function, options, but=("sequences", "heads")))


def given_for(
    function: Callable[..., object], options: argparse.Namespace, but: tuple[str, ...] = ()
) -> dict[str, Any]:
    """Returns the flags that were given, as keywords, and refuses those that `function` lacks."""
    common = vars(aicore.Options()).keys()
    names = {*common, "dtype", "out_dtype", "weights", "activations", *_SIZES} - {*but}
    given = {name: one for name, one in vars(options).items() if name in names and one is not None}
    for name in given.keys() - common - inspect.signature(function).parameters.keys():
        raise ValueError(f"--{name.replace('_', '-')} is not for {options.operator or 'a product'}")
    return given


def that_are_set(options: aicore.Options) -> dict[str, Any]:
    return {name: value for name, value in vars(options).items() if value is not None}


def kernel_of(options: aicore.Options) -> str:
    switches = "unit_flag", "shuffle_k", "padding", "hf32", "split_tail", "through_ub"
    extras = [name for name in switches if getattr(options, name)]
    return ", ".join([options.pipeline, options.schedule, *extras])


def tiles_of(options: aicore.Options) -> str:
    return f"{sizes(options.l1_tile or ())} in L1, {sizes(options.l0_tile or ())} in L0"
