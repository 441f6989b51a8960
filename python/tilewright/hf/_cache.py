"""Appends to transformers' `DynamicCache` without copying all of it for each token.

A layer's keys and values become views of tensors with room to spare. Only that room is ever
written, so a view that somebody holds never changes. Once anything else has replaced the views, as
beam search and cropping do, they are copied to new tensors. So is a sliding window that has reached
the end of its buffer.
"""

import weakref
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import cache_utils
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

import tilewright as tw
from tilewright._ops.attention import as_bytes_if_boolean
from tilewright._ops.layer import Step
from tilewright.hf import _stock
from tilewright.hf._recurrent import StateShapes
from tilewright.hf._rotary import Rope

_LEAST_SPARE = 64


class Shape(NamedTuple):
    """What a cache holds of each token."""

    heads: int
    key_size: int
    value_size: int
    is_latent: bool
    """Whether the two lie side by side as one key, whose first part is also the value."""


def _held(layer: Any) -> int:
    return layer.keys.shape[2] if layer is not None and layer.get_seq_length() else 0


class KVBuffer:
    """A layer's keys and values, each [B, H, tokens, D], of which a range is filled."""

    def __init__(self, layer: Any, like: Any, shape: Shape, capacity: int) -> None:
        """Copies what `layer` holds. It may be None."""
        batch, sizes = len(like), (shape.key_size, shape.value_size)
        new = (batch, shape.heads, capacity)
        if shape.is_latent:
            whole = like.new_empty((*new, sum(sizes)))
            self._keys, self._values = whole.split(sizes, -1)
            arrays = whole, self._keys
        else:
            arrays = self._keys, self._values = tuple(like.new_empty((*new, one)) for one in sizes)
        self.cache = tw.PagedKVCache.from_arrays(*(one.transpose(1, 2) for one in arrays))
        self._layer = None if layer is None else weakref.ref(layer)
        self._window = getattr(layer, "sliding_window", None)
        self._views: tuple[weakref.ref[Any], ...] = ()
        # Tensors that were made in inference mode cannot be written outside it.
        self._is_inference = torch.is_inference_mode_enabled()
        self._start, self._end, self._capacity = 0, _held(layer), capacity
        if self._end > 0:
            self._keys[:, :, : self._end] = layer.keys
            self._values[:, :, : self._end] = layer.values

        # A decoding step's arrays keep their addresses, for a graph to read.
        self._firsts = np.arange(batch) * capacity
        self._slots, self._lengths = np.zeros(batch, np.int64), np.zeros(batch, np.int64)
        self._tables = np.arange(batch)[:, None], self._lengths, np.arange(batch + 1)
        self._mask: Any = None

    def serves(self, layer: Any, tokens: int) -> bool:
        """Whether the layer still holds our views, and `tokens` more fit behind them."""
        held = self._end - self._start
        return (
            self._is_filled_part(layer.keys, self._keys)
            and self._is_filled_part(layer.values, self._values)
            and self._is_inference == torch.is_inference_mode_enabled()
            and self._end + tokens <= self._capacity
            and self._start <= max(held, _LEAST_SPARE)  # Otherwise most of a prompt is dead.
            and self._window == getattr(layer, "sliding_window", None)
        )

    def step(self, tokens: int, options: dict[str, Any], rope: Rope | None, mask: Any) -> Step:
        """Returns the step that adds `tokens` to each sequence. `mask` covers the visible keys."""
        first = max(self._start, self._end - self._window + 1) if self._window else self._start
        keys = range(first, self._end + tokens)
        if tokens > 1 or (mask is not None and (mask.ndim != 4 or mask.shape[3] != len(keys))):
            slots = np.add.outer(self._firsts + self._end, np.arange(tokens)).ravel()
            return Step(options | {"attn_mask": as_bytes_if_boolean(mask)}, rope, slots, keys)

        np.add(self._firsts, self._end, out=self._slots)
        self._lengths.fill(keys.stop)
        if self._window:
            options = options | {"window": (self._window - 1, 0)}
        if mask is not None:
            mask, wide = as_bytes_if_boolean(mask), (*mask.shape[:3], self._capacity)
            if self._mask is None or self._mask.shape != wide or self._mask.dtype is not mask.dtype:
                self._mask = mask.new_zeros(wide)
            self._mask[..., keys.start : keys.stop] = mask
            options = options | {"attn_mask": self._mask}
        return Step(options, rope, self._slots, self._tables)

    def extend(self, tokens: int) -> None:
        """Shows the layer the tokens that have been written."""
        was_empty, self._end = self._end == 0, self._end + tokens
        if self._layer is None or (layer := self._layer()) is None:
            return
        if was_empty:  # The stock code sets an empty layer up.
            layer.update(self._keys[:, :, :0], self._values[:, :, :0])
        if self._window:
            layer.cumulative_length += tokens
            if not getattr(layer, "record_past", False):
                self._start = max(self._start, self._end - self._window + 1)
        start, length = self._start, self._end - self._start
        views = self._keys.narrow(2, start, length), self._values.narrow(2, start, length)
        self._views = tuple(weakref.ref(view, partial(_forget, self._layer)) for view in views)
        layer.keys, layer.values = views

    def _is_filled_part(self, view: Any, whole: Any) -> bool:
        if (
            view is None
            or view.ndim != 4
            or view.shape[0::2] != (len(whole), self._end - self._start)
        ):
            return False
        strides = whole.stride()
        address = whole.data_ptr() + self._start * strides[2] * whole.itemsize
        return bool(view.data_ptr() == address and view.stride() == strides)


def _forget(layer: weakref.ref[Any], _: object) -> None:
    """Frees a layer's buffer, once something else has replaced its views."""
    if (own := layer()) is not None:
        _buffers.pop(own, None)


_buffers: weakref.WeakKeyDictionary[Any, KVBuffer] = weakref.WeakKeyDictionary()

_RECURRENT_LAYER = getattr(cache_utils, "LinearAttentionLayer", None)

_UPDATES = [
    *((kind, "update") for kind in (DynamicCache, DynamicLayer, DynamicSlidingWindowLayer)),
    *(
        (kind, name)
        for kind in (DynamicCache, _RECURRENT_LAYER)
        for name in ("update_conv_state", "update_recurrent_state")
        if hasattr(kind, name)
    ),
]
_UPDATE_NAMES = frozenset(name for _, name in _UPDATES)
# It is empty if they were patched before this import, and then they are always called.
_stock_updates = _stock.snapshot(_UPDATES) if _stock.are_original(_UPDATES) else ()


def _layer_of(cache: Any, index: int, *kinds: Any) -> Any:
    """Returns a layer of the cache, or None unless all that would update it is the stock code."""
    plain = type(cache) is DynamicCache and not cache.offloading
    if not (plain and _stock_updates and _stock.are_unchanged(_stock_updates)):
        return None
    if index == len(cache.layers) and cache.layer_class_to_replicate is DynamicLayer:
        cache.layers.append(DynamicLayer())
    layer = cache.layers[index] if index < len(cache.layers) else None
    if type(layer) not in kinds:
        return None
    is_stock = _UPDATE_NAMES.isdisjoint(vars(cache)) and _UPDATE_NAMES.isdisjoint(vars(layer))
    return layer if is_stock else None


def buffer_for(cache: Any, index: int, x: Any, shape: Shape) -> KVBuffer | None:
    """Returns room for the tokens of x, [B, L, hidden], or None if `update` must be called."""
    batch, tokens, _ = x.shape
    if cache is None:
        return KVBuffer(None, x, shape, tokens)
    layer = _layer_of(cache, index, DynamicLayer, DynamicSlidingWindowLayer)
    if layer is None or getattr(layer, "sliding_window", 2) < 2:
        return None
    if length := _held(layer):
        # The stock code promotes or refuses other tensors, and passes gradients to a prefix.
        for held, size in ((layer.keys, shape.key_size), (layer.values, shape.value_size)):
            if held.shape != (batch, shape.heads, length, size) or held.dtype is not x.dtype:
                return None
            if _stock.needs_gradient(held):
                return None
    buffer = _buffers.get(layer)
    if buffer is None or not buffer.serves(layer, tokens):
        needed = length + tokens
        _buffers[layer] = buffer = KVBuffer(
            layer, x, shape, needed + max(needed // 4, _LEAST_SPARE)
        )
    return buffer


class RecurrentStates(NamedTuple):
    tensors: tuple[Any, Any]
    """Those of the convolution and of the scan, which a fused layer updates in place."""

    layer: Any
    are_new: bool

    def extend(self, tokens: int) -> None:
        """Shows the cache's layer, if there is one, that the states have taken in some tokens."""
        if self.layer is None:
            return
        if self.are_new:
            self.layer.update_conv_state(self.tensors[0])  # It counts each tap as a token.
            self.layer.update_recurrent_state(self.tensors[1])
            tokens -= self.tensors[0].shape[2]
        self.layer.cumulative_length_linear.add_(tokens)


def states_for(
    cache: Any, index: int, x: Any, shapes: StateShapes, dtype: Any
) -> RecurrentStates | None:
    """Returns the states of x's sequences, or None if the cache's own methods must be called."""
    layer = None if cache is None else _layer_of(cache, index, _RECURRENT_LAYER)
    if cache is not None and (layer is None or cache.is_recording_past(index)):
        return None
    convolution, scan = ((len(x), *one) for one in shapes)
    if layer is None or not layer.has_previous_state[0]:
        zeros = x.new_zeros(convolution, dtype=dtype), x.new_zeros(scan, dtype=torch.float32)
        return RecurrentStates(zeros, layer, are_new=True)
    held = layer.conv_states[0], layer.recurrent_states[0]
    fits = (held[0].shape, held[1].shape) == (convolution, scan)
    return (
        RecurrentStates(held, layer, are_new=False)
        if fits and not _stock.needs_gradient(*held)
        else None
    )
