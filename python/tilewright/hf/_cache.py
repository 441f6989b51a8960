"""Appends to transformers' `DynamicCache` without copying all of it for each token.

A layer's keys and values become views of tensors with room to spare. Only that room is ever
written, so a view that somebody holds never changes. Once anything else has replaced the views, as
beam search and cropping do, they are copied to new tensors.
"""

import weakref
from typing import Any, NamedTuple

import torch
from transformers.cache_utils import DynamicCache, DynamicLayer

from tilewright.hf import _stock


class _Room(NamedTuple):
    keys: weakref.ref[Any]
    values: weakref.ref[Any]
    tokens: int
    inference_mode: bool
    """Whether the tensors were made in inference mode, outside which they cannot be written."""


_rooms: weakref.WeakKeyDictionary[Any, _Room] = weakref.WeakKeyDictionary()

_UPDATES = ((DynamicCache, "update"), (DynamicLayer, "update"))
# It is empty if they were patched before this import, and then they are always called.
_stock_updates = _stock.snapshot(_UPDATES) if _stock.are_original(_UPDATES) else ()


def is_dynamic(cache: Any) -> bool:
    """Whether the cache is None or one that `append` supports."""
    if cache is None:
        return True
    plain = type(cache) is DynamicCache and not cache.offloading and "update" not in vars(cache)
    return plain and bool(_stock_updates) and _stock.are_unchanged(_stock_updates)


def _moved(old: Any, tokens: int) -> Any:
    batch, heads, length, size = old.shape
    return old.new_empty((batch, heads, tokens, size))[:, :, :length].copy_(old)


def _extended(old: Any, new: Any) -> Any:
    batch, heads, length, size = old.shape
    whole = old.as_strided((batch, heads, length + new.shape[2], size), old.stride())
    whole.narrow(2, length, new.shape[2]).copy_(new)
    return whole


def append(cache: Any, index: int, key: Any, value: Any) -> Any:
    """`cache.update(key, value, index)`, for [B, H, L, D]."""
    layer: Any = cache.layers[index] if index < len(cache.layers) else None
    if type(layer) is not DynamicLayer or "update" in vars(layer) or layer.get_seq_length() == 0:
        return cache.update(key, value, index)
    keys, values = layer.keys, layer.values
    if keys.shape[:2] != key.shape[:2] or keys.dtype != key.dtype:
        # The stock code promotes or refuses such tensors, where ours would broadcast them.
        return cache.update(key, value, index)

    needed, mode = keys.shape[2] + key.shape[2], torch.is_inference_mode_enabled()
    room = _rooms.get(layer)
    ours = room and room.keys() is keys and room.values() is values and room.inference_mode == mode
    tokens = room.tokens if room and ours else 0
    if tokens < needed:
        tokens = needed + max(needed // 4, 64)
        keys, values = _moved(keys, tokens), _moved(values, tokens)
    layer.keys, layer.values = _extended(keys, key), _extended(values, value)
    _rooms[layer] = _Room(weakref.ref(layer.keys), weakref.ref(layer.values), tokens, mode)
    return layer.keys, layer.values
