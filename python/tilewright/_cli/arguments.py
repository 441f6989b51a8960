"""The arguments that several commands take."""

import argparse
import re
from collections.abc import Callable, Sequence
from typing import Any

from tilewright import aicore
from tilewright._cli.numbers import positive
from tilewright._tools.bench.heat import Shape
from tilewright._tools.bench.problem import DTYPES
from tilewright._tools.sample_calls import OPERATORS, SampleCall

_OPERATORS_FLAGS = {
    "attention": ("sequences", "heads", "kv_heads", "causal"),
    "moe": ("experts", "top_k"),
}


def shape(text: str) -> Shape:
    sizes = re.split("[x×, ]", text)
    if len(sizes) != 3:
        raise argparse.ArgumentTypeError(f"'{text}' must be MxNxK, such as 512x4096x1024")
    m, n, k = map(positive, sizes)
    return m, n, k


def shapes(words: Sequence[str]) -> list[Shape]:
    """Parses each word as a shape, unless the words are the three sizes of a single shape."""
    try:
        return [shape(" ".join(words))] if "".join(words).isdecimal() else [*map(shape, words)]
    except argparse.ArgumentTypeError as error:
        raise ValueError(str(error)) from None


def one_shape(words: Sequence[str]) -> Shape:
    found = shapes(words)
    if len(found) != 1:
        raise ValueError(f"{len(found)} shapes are given; it takes one")
    return found[0]


def tile(text: str) -> tuple[int, ...]:
    """Parses a tile, which has three sizes for a product and two for any other operator."""
    sizes = re.split("[x×, ]", text)
    return tuple(map(positive, sizes)) if len(sizes) == 2 else shape(text)


def swizzle(text: str) -> tuple[int, int]:
    height, _, direction = text.partition(",")
    if direction not in ("", "0", "1"):
        raise argparse.ArgumentTypeError(f"'{text}' must be HEIGHT, HEIGHT,0 or HEIGHT,1")
    return positive(height), int(direction or 0)


def declare_operands(parser: argparse.ArgumentParser, *, chips: bool = False) -> None:
    dtypes, layouts = [*DTYPES], ["row", "col", "packed"]
    if chips:
        parser.add_argument(
            "--chip",
            choices=aicore.CHIPS,
            help="a model of it, in place of this CPU: f16 by default, and also int8, zN and nZ",
        )
        dtypes, layouts = [*dtypes, "int8"], [*layouts, "zN", "nZ"]
    add = parser.add_argument_group("the operands").add_argument
    add("--dtype", choices=dtypes, help="of both and of the result (default: f32)")
    add("--dtype-b", help="of B, if it differs. Packed weights may be in a format, such as q4_k")
    add("--layout-b", choices=layouts, help="row is [K, N] (default), col [N, K]")


def operands(
    options: argparse.Namespace, dtype: str | None = None, layout: str = "row"
) -> dict[str, Any]:
    """Returns the description of the operands that `explain` and `tune` take."""
    dtype = options.dtype or dtype or ("f16" if getattr(options, "chip", None) else "f32")
    is_format = options.dtype_b not in (None, *DTYPES) and not getattr(options, "chip", None)
    layout = options.layout_b or ("packed" if is_format else layout)
    return {"dtype": dtype, "dtype_b": options.dtype_b or dtype, "layout_b": layout}


def declare_operator(parser: argparse.ArgumentParser, more: Sequence[str] = ()) -> None:
    add = parser.add_argument_group("another operator than a product").add_argument
    add(
        "--operator",
        choices=dict.fromkeys((*OPERATORS, *more)),
        help="MxNxK is then queries x keys x head size, or tokens x intermediate x input. "
        "B is the keys and values, or the weights, which are packed",
    )
    declare_operator_sizes(add)


def declare_operator_sizes(add: Callable[..., object]) -> None:
    add("--sequences", type=positive, help="of attention (default: 1)")
    add("--heads", type=positive, help="of attention's queries (default: 32)")
    add("--kv-heads", type=positive, help="of its keys and values (default: as many)")
    add("--causal", action="store_true", default=None, help="for attention")
    add("--experts", type=positive, help="of a MoE (default: 8), or of one rank (default: 1)")
    add("--top-k", type=positive, help="the experts for each token (default: 2)")


def sample_call(options: argparse.Namespace, size: Shape) -> SampleCall | None:
    """Returns the call that the options describe, or None if the operator is a plain product."""
    given = {}
    for operator, names in _OPERATORS_FLAGS.items():
        for name in (name for name in names if getattr(options, name) is not None):
            if options.operator != operator:
                raise ValueError(f"--{name.replace('_', '-')} is for --operator {operator}")
            given[name] = getattr(options, name)
    if options.operator is None:
        return None
    for name in ("chip", "layout_b", "swizzle", "stages", "activation"):
        if getattr(options, name, None) is not None:
            raise ValueError(f"--{name.replace('_', '-')} is for a product, and not for --operator")
    if getattr(options, "pipeline", "auto") != "auto":
        raise ValueError("--pipeline is for a product, and not for --operator")
    types = operands(options)
    if types["dtype"] not in DTYPES:
        raise ValueError(f"--dtype {types['dtype']} is for a --chip, and not for --operator")
    return SampleCall(options.operator, size, types["dtype"], types["dtype_b"], **given)


def declare_choice(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("in place of the planner's choice").add_argument
    add("--workers", type=positive, help="how many to plan for")
    add(
        "--tile",
        type=tile,
        metavar="MxNxK",
        help="a block and the depth of a step; ROWSxDEPTH for an --operator",
    )
    add("--schedule", default="auto", help="such as data_parallel, split_k or stream_k")
    add("--pipeline", default="auto", help="such as few_rows, preload or preload_async")
    add("--swizzle", type=swizzle, metavar="H[,D]", help="bands of H rows, or columns if D is 1")
    add("--stages", type=positive, help="of preload_async's ring, for each worker")


def choice(options: argparse.Namespace) -> dict[str, Any]:
    """Returns the forced choice as keyword arguments for `explain` and the operators."""
    names = ["workers", "tile", "schedule"]
    if options.operator is None:
        names += ["pipeline", "swizzle", "stages"]
    return {name: getattr(options, name) for name in names}
