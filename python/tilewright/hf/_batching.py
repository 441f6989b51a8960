"""transformers' continuous batching, whose paged cache a fused layer reads and writes in place."""

import functools
import weakref
from typing import Any, NamedTuple

import numpy as np
from transformers.generation.continuous_batching import ContinuousBatchingManager

import tilewright as tw
from tilewright.hf._attention import NAME


def _admit_our_attention() -> None:
    """The manager refuses any attention that it does not know, and has no way to register one."""
    stock = getattr(ContinuousBatchingManager, "switch_to_cb_friendly_attn", None)
    if stock is None:
        return

    @functools.wraps(stock)
    def switch(manager: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        if model.config._attn_implementation != NAME:
            stock(manager, model, *args, **kwargs)
        elif not model._supports_flash_attn:  # Only such models say all that a mask would.
            model.set_attn_implementation("paged|eager")
            manager._original_attn_impl = NAME

    ContinuousBatchingManager.switch_to_cb_friendly_attn = switch


_admit_our_attention()


class Pages(NamedTuple):
    cache: tw.PagedKVCache
    slots: Any
    tables: tuple[Any, Any, Any]


# By the view of the keys, which the allocator replaces when it gets new memory.
_caches: weakref.WeakKeyDictionary[Any, dict[int, tuple[Any, tw.PagedKVCache]]] = (
    weakref.WeakKeyDictionary()
)


def _cache_of(allocator: Any, index: int) -> tw.PagedKVCache:
    views, own = allocator._kv_page_views[index], _caches.setdefault(allocator, {})
    if index not in own or own[index][0] is not views:
        # A block has a page of keys and one of values for each of its layers.
        apart = allocator.block_physical_stride // allocator.tokens_per_page
        own[index] = views, tw.PagedKVCache.from_arrays(*(one[::apart] for one in views))
    return own[index][1]


def pages_of(cache: Any, index: int, x: Any, kwargs: dict[str, Any]) -> Pages | None:
    """Returns where a layer's tokens go and what they see, or None if `update` must be called.

    A sliding window's cache is a ring, in which a step's tokens overwrite keys that it still needs.
    """
    allocator: Any = getattr(cache, "layer_to_allocator", {}).get(index)
    if (
        type(allocator).__name__ != "FullAttentionCacheAllocator"
        or allocator.cache_dtype is not x.dtype
    ):
        return None
    if kwargs.get("block_table") is not None or kwargs.get("attention_mask") is not None:
        return None
    written, read = (
        kwargs[name][allocator.index].numpy() for name in ("write_index", "read_index")
    )
    starts, ends = (
        kwargs["cu_seq_lens_q"].numpy(),
        kwargs["cu_seq_lens_k"][allocator.layer_type].numpy(),
    )
    if x.shape[:2] != (1, starts[-1]):  # The batch is padded.
        return None
    stride, size, lengths = (
        allocator.block_physical_stride,
        allocator.tokens_per_page,
        np.diff(ends),
    )
    seen = read if len(read) else written
    firsts = np.add.outer(ends[:-1], np.arange(0, lengths.max(), size))
    table = seen[np.minimum(firsts, len(seen) - 1)] // stride
    slots = written // stride * size + written % stride
    return Pages(_cache_of(allocator, index), slots, (table, lengths, starts))
