"""Appends to transformers' `DynamicCache` without copying all of it for each token.

A layer's keys and values become views of tensors with room to spare. Only that room is ever
written, so a view that somebody holds never changes. Once anything else has replaced the views, as
beam search and cropping do, they are copied to new tensors.
"""

import weakref
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers.cache_utils import DynamicCache, DynamicLayer

import tilewright as tw
from tilewright.hf import _stock


class Room:
    """A layer's keys and values, each [B, H, tokens, D], of which the first `length` are filled."""

    def __init__(self, layer: Any, like: Any, shape: tuple[int, int, int, int]) -> None:
        """Copies what `layer` holds. It may be None."""
        self._keys, self._values = like.new_empty(shape), like.new_empty(shape)
        self._layer = None if layer is None else weakref.ref(layer)
        self._views: tuple[weakref.ref[Any], ...] = ()
        # Tensors that were made in inference mode cannot be written outside it.
        self._is_inference = torch.is_inference_mode_enabled()
        self.length: int = 0 if layer is None else layer.get_seq_length()
        if self.length > 0:
            self._keys[:, :, : self.length] = layer.keys
            self._values[:, :, : self.length] = layer.values
        self.cache = tw.PagedKVCache.from_arrays(
            self._keys.transpose(1, 2), self._values.transpose(1, 2)
        )

    def serves(self, layer: Any, tokens: int) -> bool:
        """Whether the layer still holds our views, and `tokens` more fit behind them."""
        return (
            _is_start_of(layer.keys, self._keys, self.length)
            and _is_start_of(layer.values, self._values, self.length)
            and self._is_inference == torch.is_inference_mode_enabled()
            and self.length + tokens <= self.cache.block_size
        )

    def slots(self, tokens: int) -> Any:
        """Where the next tokens of each sequence go."""
        starts = np.arange(self.cache.num_blocks) * self.cache.block_size + self.length
        return np.add.outer(starts, np.arange(tokens)).ravel()

    def extend(self, tokens: int) -> None:
        """Shows the layer the tokens that have been written."""
        self.length += tokens
        if self._layer is None or (layer := self._layer()) is None:
            return
        views = self._keys.narrow(2, 0, self.length), self._values.narrow(2, 0, self.length)
        if self.length == tokens:  # The stock code sets an empty layer up.
            layer.update(*(view[:, :, :0] for view in views))
        self._views = tuple(weakref.ref(view, partial(_forget, self._layer)) for view in views)
        layer.keys, layer.values = views


def _is_start_of(view: Any, whole: Any, length: int) -> bool:
    if view is None or view.ndim != whole.ndim or view.shape[2] != length:
        return False
    return bool(view.data_ptr() == whole.data_ptr() and view.stride() == whole.stride())


def _forget(layer: weakref.ref[Any], _: object) -> None:
    """Frees a layer's room, once something else has replaced its views."""
    if (own := layer()) is not None:
        _rooms.pop(own, None)


_rooms: weakref.WeakKeyDictionary[Any, Room] = weakref.WeakKeyDictionary()

_UPDATES = ((DynamicCache, "update"), (DynamicLayer, "update"))
# It is empty if they were patched before this import, and then they are always called.
_stock_updates = _stock.snapshot(_UPDATES) if _stock.are_original(_UPDATES) else ()


def _layer_of(cache: Any, index: int) -> Any:
    """Returns a layer of the cache, or None unless all that would update it is the stock code."""
    plain = type(cache) is DynamicCache and not cache.offloading and "update" not in vars(cache)
    if not (plain and _stock_updates and _stock.are_unchanged(_stock_updates)):
        return None
    if index == len(cache.layers) and cache.layer_class_to_replicate is DynamicLayer:
        cache.layers.append(DynamicLayer())
    layer = cache.layers[index] if index < len(cache.layers) else None
    return layer if type(layer) is DynamicLayer and "update" not in vars(layer) else None


def room_for(cache: Any, index: int, x: Any, heads: int, size: int) -> Room | None:
    """Returns room for the tokens of x, [B, L, hidden], or None if `update` must be called."""
    batch, tokens, _ = x.shape
    if cache is None:
        return Room(None, x, (batch, heads, tokens, size))
    if (layer := _layer_of(cache, index)) is None:
        return None
    if length := layer.get_seq_length():
        # The stock code promotes or refuses other tensors.
        for held in (layer.keys, layer.values):
            if held.shape != (batch, heads, length, size) or held.dtype is not x.dtype:
                return None
    room = _rooms.get(layer)
    if room is None or not room.serves(layer, tokens):
        needed = length + tokens
        _rooms[layer] = room = Room(layer, x, (batch, heads, needed + max(needed // 4, 64), size))
    return room
