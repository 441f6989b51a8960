"""Attention. Each function hands its arguments by name to the native side."""

from collections.abc import Iterable
from typing import Any, Literal

import numpy as np

from tilewright import _native
from tilewright._native import AttentionPlan
from tilewright._ops.cache import pool_of
from tilewright._ops.dlpack import as_bytes, as_known_array, type_name


def as_bytes_if_boolean(mask: Any) -> Any:
    if mask is None:
        return None
    mask = as_known_array(mask, "attn_mask")
    name = type_name(mask)
    if name not in ("", "bool", "uint8", "float32", "float16", "bfloat16"):
        raise TypeError(f"attn_mask has type {name}; it must be bool, float32, float16 or bfloat16")
    return as_bytes(mask) if name == "bool" else mask


def _block_size(tokens: int, blocks: int) -> int:
    """Returns the power of two that gives so many blocks, unless another size is as likely."""
    if blocks <= 1 or tokens == 0:
        return max(tokens, 1)
    least = -(-tokens // blocks)
    size = 1 << (least - 1).bit_length()
    if -(-tokens // size) != blocks or (tokens % blocks == 0 and least != size):
        raise ValueError(
            f"block_mask has {blocks} blocks for {tokens} tokens, which does not tell their size; "
            "give block_size"
        )
    return size


def _block_options(mask: Any, size: Any, query: Any, key: Any) -> dict[str, Any]:
    if mask is None:
        raise ValueError("block_size is given, but block_mask is not")
    mask = as_known_array(mask, "block_mask")
    if type_name(mask) not in ("bool", "uint8"):
        what = type_name(mask) or type(mask).__name__
        raise TypeError(f"block_mask has type {what}; it must be an array of bool")
    if size is None:
        shapes = [np.shape(as_known_array(*one)) for one in ((query, "query"), (key, "key"))]
        if min(mask.ndim, *map(len, shapes)) < 2:
            raise ValueError("query, key and block_mask must each have at least two dimensions")
        size = (
            _block_size(shapes[0][-2], mask.shape[-2]),
            _block_size(shapes[1][-2], mask.shape[-1]),
        )
    pair = size if isinstance(size, Iterable) else (size, size)
    return {"block_mask": as_bytes(mask), "block_size": pair}


def attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    causal_align: Literal["top_left", "bottom_right"] = "top_left",
    window: tuple[int, int] | None = None,
    softcap: float | None = None,
    alibi_slopes: Any = None,
    sinks: Any = None,
    block_mask: Any = None,
    block_size: int | tuple[int, int] | None = None,
    key_indices: Any = None,
    return_lse: bool = False,
    out: Any = None,
    out_dtype: Any = None,
    schedule: str = "auto",
    tile: tuple[int, int] | None = None,
    workers: int | None = None,
) -> Any:
    """softmax(query @ keyᵀ * scale + attn_mask) @ value for [B, H, L, D], as in PyTorch.

    `causal_align` says at which key a query stands. `window` is how many keys it sees to the (left,
    right) of that, or -1 for all, and ALiBi takes slope * distance off a score. `softcap` applies
    to the scaled scores, before that and the mask. `sinks` has a score for each head that takes
    weight and has no value. With `return_lse`, each row's log-sum-exp is returned too.

    A query sees only the keys that it keeps, and the others cost nothing. `block_mask` is boolean,
    [B, H, blocks of queries, blocks of keys], for blocks of `block_size`. `key_indices` is [B, H,
    L, count], with -1 as padding. In both, B and H may be 1, and H may count the key's heads.
    """
    options = locals() | {"causal": is_causal, "attn_mask": as_bytes_if_boolean(attn_mask)}
    if block_mask is not None or block_size is not None:
        options |= _block_options(block_mask, block_size, query, key)
    return _native._attention(query, key, value, enable_gqa, options)


def attention_varlen(
    q: Any,
    k: Any,
    v: Any,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: tuple[int, int] | None = None,
    softcap: float | None = None,
    alibi_slopes: Any = None,
    sinks: Any = None,
    return_lse: bool = False,
    out: Any = None,
    out_dtype: Any = None,
    schedule: str = "auto",
    tile: tuple[int, int] | None = None,
    workers: int | None = None,
) -> Any:
    """`attention` for sequences that lie end to end in [T, H, D], aligned bottom-right.

    Each of `cu_seqlens_q` and `cu_seqlens_k` is 0, and then every sequence's end.
    """
    return _native._attention_varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, locals())


def paged_attention(
    query: Any,
    cache: Any,
    block_table: Any,
    seq_lens: Any,
    query_start_loc: Any,
    *,
    causal: bool = True,
    scale: float | None = None,
    window: tuple[int, int] | None = None,
    softcap: float | None = None,
    alibi_slopes: Any = None,
    sinks: Any = None,
    return_lse: bool = False,
    plan: AttentionPlan | None = None,
    out: Any = None,
    out_dtype: Any = None,
    schedule: str = "auto",
    tile: tuple[int, int] | None = None,
    workers: int | None = None,
) -> Any:
    """`attention_varlen` for keys and values in a cache. Prefill chunks and decodes may be mixed.

    `cache` is a PagedKVCache, or a pair of arrays of [blocks, block_size, Hkv, D]. `seq_lens` count
    the new tokens too, which must have been written.
    """
    if plan is not None and not isinstance(plan, AttentionPlan):
        raise TypeError(f"plan is of type {type(plan).__name__}; it must be an AttentionPlan")
    tables = block_table, seq_lens, query_start_loc
    return _native._paged_attention(query, pool_of(cache), tables, locals())


def plan_attention(
    query: Any,
    cache: Any,
    block_table: Any,
    seq_lens: Any,
    query_start_loc: Any,
    *,
    causal: bool = True,
    window: tuple[int, int] | None = None,
    schedule: str = "auto",
    tile: tuple[int, int] | None = None,
    workers: int | None = None,
) -> AttentionPlan:
    """Makes the `plan` that `paged_attention` can share between the layers of one step.

    The layers must have these lengths and heads. The plan gives correct results for any window, but
    is balanced only for the one given here.
    """
    tables = block_table, seq_lens, query_start_loc
    return _native._plan_attention(query, pool_of(cache), tables, locals())


def merge_attention(
    outs: Iterable[Any], lses: Iterable[Any], *, out: Any = None, out_dtype: Any = None
) -> tuple[Any, Any]:
    """Merges (out, lse) pairs for parts of the keys into one. Give sinks to one part only."""
    return _native._merge_attention(tuple(outs), tuple(lses), out, out_dtype)
