"""The shape and type of each operator's results, which are always contiguous.

Sizes may be symbolic. The operators check their arguments when they run.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch


def _new(like: Any, shape: Sequence[Any], options: dict[str, Any]) -> Any:
    return like.new_empty(shape, dtype=options.get("out_dtype") or like.dtype)


def same(x: Any, *_: Any, **options: Any) -> Any:
    return _new(x, x.shape, options)


def nothing(*_: Any, **_options: Any) -> None:
    return None


def matmul(a: Any, b: Any, **options: Any) -> Any:
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    shape = (*batch, *a.shape[-2:-1], *(b.shape[-1:] if b.ndim > 1 else ()))
    if a.dtype.is_floating_point or options.get("out_dtype"):
        return _new(a, shape, options)
    terms = [options[name] for name in ("c", "bias") if options.get(name) is not None]
    whole = (
        options.get("activation") is None
        and options.get("alpha", 1) == 1
        and (options.get("c") is None or options.get("beta", 1) in (0, 1))
        and not any(term.dtype.is_floating_point for term in terms)
    )
    return a.new_empty(shape, dtype=torch.int32 if whole else torch.float32)


def linear(x: Any, w: Any, *_: Any, **options: Any) -> Any:
    return _new(x, (*x.shape[:-1], w.shape[0]), options)


def one_for_each_row(x: Any, *_: Any, out_dtype: Any = None, **_options: Any) -> Any:
    return x.new_empty(x.shape[:-1], dtype=out_dtype or torch.float32)


def linear_topk(x: Any, _w: Any, k: int, *, out_dtype: Any = None, **_: Any) -> tuple[Any, Any]:
    shape = (*x.shape[:-1], k)
    return x.new_empty(shape, dtype=out_dtype or torch.float32), x.new_empty(
        shape, dtype=torch.int64
    )


def grouped_matmul(a: Any, b: Any, offs: Any, **options: Any) -> Any:
    groups = offs.shape if b.ndim == 2 else ()
    return _new(a, (*groups, a.shape[0], b.shape[-1]), options)


def embedding(ids: Any, w: Any, *, out_dtype: Any = None) -> Any:
    return ids.new_empty((*ids.shape, w.shape[1]), dtype=out_dtype or torch.float32)


def feed_forward(x: Any, _up: Any, down: Any, *_: Any, **options: Any) -> Any:
    return _new(x, (*x.shape[:-1], down.shape[-2]), options)


def route(logits: Any, top_k: int, **_: Any) -> tuple[Any, Any]:
    shape = (*logits.shape[:-1], top_k)
    return logits.new_empty(shape, dtype=torch.int32), logits.new_empty(shape, dtype=torch.float32)


def add_norm(x: Any, residual: Any, *_: Any, **options: Any) -> tuple[Any, Any]:
    return _new(x, x.shape, options), residual.new_empty(x.shape)


def _with_state(
    x: Any, rank: int, each: Sequence[Any], dtype: Any, options: dict[str, Any]
) -> tuple[Any, Any]:
    """`rank` is x's with a batch, and `each` is the shape of a sequence's state."""
    state, ends = options.get("state"), options.get("cu_seqlens")
    if state is not None:
        return _new(x, x.shape, options), state.new_empty(state.shape)
    sequences = ends.shape[0] - 1 if ends is not None else x.shape[0] if x.ndim == rank else 1
    return _new(x, x.shape, options), x.new_empty((sequences, *each), dtype=dtype)


def gated_delta_rule(_q: Any, k: Any, v: Any, *_: Any, **options: Any) -> tuple[Any, Any]:
    return _with_state(v, 4, (v.shape[-2], k.shape[-1], v.shape[-1]), torch.float32, options)


def ssd_scan(x: Any, _dt: Any, _a: Any, b: Any, *_: Any, **options: Any) -> tuple[Any, Any]:
    return _with_state(x, 4, (*x.shape[-2:], b.shape[-1]), torch.float32, options)


def causal_conv1d(x: Any, weight: Any, *_: Any, **options: Any) -> tuple[Any, Any]:
    return _with_state(x, 3, (x.shape[-1], weight.shape[-1] - 1), x.dtype, options)


def attention(query: Any, key: Any, value: Any, *_: Any, **options: Any) -> Any:
    batch = torch.broadcast_shapes(query.shape[:-3], key.shape[:-3], value.shape[:-3])
    return _new(query, (*batch, *query.shape[-3:-1], value.shape[-1]), options)


def ragged_attention(query: Any, _key: Any, value: Any, *_: Any, **options: Any) -> Any:
    return _new(query, (*query.shape[:-1], value.shape[-1]), options)


def with_lse(shape_function: Callable[..., Any]) -> Callable[..., tuple[Any, Any]]:
    def both(*args: Any, **options: Any) -> tuple[Any, Any]:
        out = shape_function(*args, **options)
        return out, out.new_empty(out.shape[:-1], dtype=torch.float32)

    return both


def merge_attention(outs: Sequence[Any], _lses: Sequence[Any], **options: Any) -> tuple[Any, Any]:
    return with_lse(same)(outs[0], **options)
