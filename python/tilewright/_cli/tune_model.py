"""The products and other operators that `tilewright tune --model` measures."""

import argparse
import contextlib
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from tilewright._cli import arguments
from tilewright._models import ARCHITECTURES, config_shapes
from tilewright._tools.bench.heat import Shape
from tilewright._tools.sample_calls import SampleCall

# `generate` decodes up to 8 sequences at once by default, and takes prompts 512 tokens at a time.
_USUAL_TOKENS = (1, 8, 512)

# A step with more tokens is taken to be part of a prompt, whose last token alone reaches the head.
_MOST_SEQUENCES = 64

# A MoE of up to this many tokens runs by slices, and has no choices.
_MOST_SLICED_TOKENS = 16


class Product(NamedTuple):
    shape: Shape
    operands: dict[str, Any]
    modes: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
    call: SampleCall | None = None
    """The call to tune, if the operator is not a plain product."""


def products_of_model(options: argparse.Namespace) -> list[Product]:
    """Lists a model's products.

    They are those that `generate` runs, if it supports the model and the user asks for no other
    operands.
    """
    tokens = options.tokens or _USUAL_TOKENS
    is_gguf = options.model.endswith(".gguf") and not Path(options.model).is_dir()
    path = None if is_gguf else config_shapes.find_config(options.model)
    config = config_shapes.read_config(path) if path else {}
    asked = options.chip or options.dtype or options.dtype_b or options.layout_b
    if is_gguf or (not asked and config.get("model_type") in ARCHITECTURES):
        if asked:
            raise ValueError("a GGUF file gives its own operands; only --weights changes them")
        try:
            return _as_generate_runs(options, path, config_shapes.weight_type(config), tokens)
        except ModuleNotFoundError as error:
            raise ValueError(f"--model needs {error.name}; install the extra [generate]") from None
        except ValueError as error:
            if is_gguf:
                raise
            raise ValueError(
                f"{error}. To tune its layers as plain products, give --layout-b packed"
            ) from None
    if options.weights or options.no_fast_math:
        raise ValueError("--weights and --no-fast-math are for a model as generate runs it")
    operands = arguments.operands(options, config_shapes.weight_type(config), "packed")
    return [
        Product((m, n, k), operands) for m in tokens for n, k in config_shapes.layer_shapes(config)
    ]


def _as_generate_runs(
    options: argparse.Namespace, config_file: Path | None, stated_type: str, tokens: tuple[int, ...]
) -> list[Product]:
    """Lists what `generate` runs. Absent weights are assumed to have the config's type."""
    from tilewright._models import checkpoint, folder, products, source

    types: Mapping[str, str]
    if config_file is None or any(Path(options.model).glob("*.safetensors")):
        opened = source.open_checkpoint(source.locate(options.model))
        config, types = opened.config, opened.types
    else:
        config, _ = folder.read_config(config_file)
        types = {f"{name}.weight": stated_type for name, _ in checkpoint.modules(config)}

    modes = products.Modes.of(types, options.weights, fast_math=not options.no_fast_math)
    found = []
    for m in tokens:
        fast_math = modes.generated if m <= _MOST_SEQUENCES else modes.prompt
        running = partial(products.running_with, fast_math=fast_math)
        for linear in dict.fromkeys(products.linears(config, types, options.weights)):
            if m <= _MOST_SEQUENCES or not linear.is_head:
                operands = {"dtype": "f32", "dtype_b": linear.format, "layout_b": "packed"}
                own = partial(running, fast_math=False) if linear.is_router else running
                found.append(Product((m, linear.n, linear.k), operands, own))
        for inner, format, experts, top_k in dict.fromkeys(
            products.moes(config, types, options.weights)
        ):
            if m <= _MOST_SLICED_TOKENS:
                break
            shape = (m, inner, config.hidden)
            call = SampleCall("moe", shape, "f32", format, experts=experts, top_k=top_k)
            found.append(Product(shape, {"dtype": "f32", "dtype_b": format}, running, call))
    return found
