"""Linear layers, attention, FFN and MoE on the model.

Each function that computes takes the arguments of the CPU's, and the fields of Options. With
`return_run`, it gives (result, Run).
"""

import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tilewright import _native
from tilewright._ops import attention as on_cpu
from tilewright._ops import feed_forward
from tilewright._ops.cache import pool_of
from tilewright.aicore._options import FUSED, Options, given_options, split_activations, types_of
from tilewright.aicore._run import Run, run_of

Arguments = dict[str, Any]


def _split(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: Arguments
) -> tuple[Arguments, Arguments]:
    """Returns all the arguments of the CPU's `function` by name, and all the chip's options."""
    signature = inspect.signature(function)
    options = {name: one for name, one in kwargs.items() if name not in signature.parameters}
    bound = signature.bind(*args, **{name: kwargs[name] for name in kwargs.keys() - options})
    bound.apply_defaults()
    own = dict(bound.arguments)
    first = next(iter(own))
    _native._chip_check_dtype(own[first], first, options.pop("dtype", None))
    if own["workers"] is not None or (own["tile"] is not None and "query" not in own):
        raise ValueError("workers and tile are for a CPU; a chip takes cores and l1_tile")
    given = given_options(FUSED, options | {"schedule": own["schedule"]})
    if given["epilogue"] is not None:
        raise TypeError(f"{function.__name__} takes no epilogue")
    if "activations" in own:
        own["activations"] = split_activations(own["activations"], given)
    return own | {"schedule": "auto"}, given


def _shape(array: Any, rank: int) -> tuple[int, ...]:
    """Returns `rank` sizes, of which the first stands for all the leading ones."""
    shape = (1,) * rank + tuple(array.shape if hasattr(array, "shape") else np.shape(array))
    return math.prod(shape[: 1 - rank]), *shape[1 - rank :]


def linear(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    activation: str | None = None,
    residual: Any = None,
    activations: str = "auto",
    epilogue: Callable[..., Any] | None = None,
    norm: Any = None,
    out: Any = None,
    out_dtype: Any = None,
    out_scale: float | None = None,
    out_zero_point: int | None = None,
    return_run: bool = False,
    **options: Any,
) -> Any:
    """`tilewright.linear`, without `lora`.

    Activations of "int8" have one scale for each token. Weights of FP8 and MX also take "fp8".
    """
    own, given = dict(locals()), given_options(Options(), options)
    own["activations"] = split_activations(activations, given)
    result, run = _native._chip_linear(own, given)
    if not return_run:
        return result
    k = _shape(x.values if hasattr(x, "zero_points") else x, 2)[1]
    return result, run_of("matmul", (*_shape(result, 2), k), given, run)


def attention(*args: Any, return_run: bool = False, **kwargs: Any) -> Any:
    """`tilewright.attention`, without `block_mask` and `key_indices`."""
    own, given = _split(on_cpu.attention, args, kwargs)
    if any(own[name] is not None for name in ("block_mask", "block_size", "key_indices")):
        raise ValueError("block_mask and key_indices are not for a chip; give attn_mask")
    own |= {"causal": own["is_causal"], "attn_mask": on_cpu.as_bytes_if_boolean(own["attn_mask"])}
    result, run = _native._chip_attention(own, given)
    if not return_run:
        return result
    *sizes, head = _shape(own["query"], 4)
    return result, run_of("attention", (*sizes, _shape(own["key"], 3)[1], head), given, run)


def paged_attention(*args: Any, return_run: bool = False, **kwargs: Any) -> Any:
    """`tilewright.paged_attention`, for a cache of floats."""
    own, given = _split(on_cpu.paged_attention, args, kwargs)
    if own["plan"] is not None:
        raise ValueError("a plan is for a CPU; on a chip there must be none")
    tables = own["block_table"], own["seq_lens"], own["query_start_loc"]
    result, run = _native._chip_paged_attention(pool_of(own["cache"]), tables, own, given)
    if not return_run:
        return result
    return result, run_of("paged_attention", _shape(own["query"], 3), given, run)


def ffn(*args: Any, return_run: bool = False, **kwargs: Any) -> Any:
    """`tilewright.ffn`. The intermediate has x's type."""
    own, given = _split(feed_forward.ffn, args, kwargs)
    result, run = _native._chip_ffn(own, given)
    if not return_run:
        return result
    return result, run_of("ffn", (*_shape(own["x"], 2), own["up"].shape[0]), given, run)


def moe(*args: Any, return_run: bool = False, **kwargs: Any) -> Any:
    """`tilewright.moe`. The host sorts the routes before the launch, which is not timed."""
    own, given = _split(feed_forward.moe, args, kwargs)
    result, run = _native._chip_moe(own | feed_forward.moe_operands(own), given)
    if not return_run:
        return result
    return result, run_of("moe", (*_shape(own["x"], 2), own["down"][0].shape[1]), given, run)


def timed_options(options: Arguments) -> Arguments:
    if options.get("epilogue") is not None:
        raise TypeError("only a product and a distributed operator take an epilogue")
    return given_options(FUSED, options)


def simulate_attention(
    batch: int,
    heads: int,
    q_len: int,
    kv_len: int,
    head_dim: int,
    *,
    kv_heads: int | None = None,
    causal: bool = False,
    block_size: int | None = None,
    value_dim: int | None = None,
    dtype: Any = "f16",
    out_dtype: Any = None,
    **options: Any,
) -> Run:
    """Checks and times attention, with no arithmetic.

    With `block_size`, the keys are in a paged cache. If it is `causal`, the last query is at the
    last key. The first two sizes of `l1_tile` are the queries and the keys of a tile.
    """
    sizes, given = dict(locals()), timed_options(options)
    result = _native._chip_simulate_attention(sizes, types_of(given, dtype, out_dtype), given)
    return run_of("attention", (batch, heads, q_len, kv_len, head_dim), given, result)


def simulate_ffn(
    tokens: int,
    hidden: int,
    intermediate: int,
    *,
    gated: bool = True,
    dtype: Any = "f16",
    out_dtype: Any = None,
    weights: str | None = None,
    activations: str = "auto",
    **options: Any,
) -> Run:
    """Checks and times an FFN with SiLU, with no arithmetic. The types are as in `simulate`."""
    sizes, given = dict(locals()), timed_options(options)
    types = types_of(given, dtype, out_dtype, weights, activations)
    result = _native._chip_simulate_ffn(sizes, types, given)
    return run_of("ffn", (tokens, hidden, intermediate), given, result)


def simulate_moe(
    tokens: int,
    hidden: int,
    intermediate: int,
    *,
    experts: int = 8,
    top_k: int = 2,
    dtype: Any = "f16",
    out_dtype: Any = None,
    weights: str | None = None,
    activations: str = "auto",
    **options: Any,
) -> Run:
    """As `simulate_ffn`, for a MoE whose experts get equal numbers of tokens."""
    sizes, given = locals() | {"gated": True}, timed_options(options)
    types = types_of(given, dtype, out_dtype, weights, activations)
    result = _native._chip_simulate_ffn(sizes, types, given)
    return run_of("moe", (tokens, hidden, intermediate), given, result)
