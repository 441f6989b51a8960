"""Packed weights as tensors, which are what every version of torch lets into a graph.

A handle is a short int64 array, viewed with overlapping strides in the weights' shape so that shape
functions can read that. The high bits of every element are a key that finds the weights. The low
bits differ along each axis, so that a handle which was transposed or reordered can be told.
"""

import secrets
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from tilewright._native import PackedWeights
from tilewright._ops.experts import PackedExperts


class _Key(np.ndarray[Any, Any]):
    """A handle's storage owns this, so the weights live as long as any view of the handle."""

    source: Callable[[], Any]
    handle_shape: tuple[int, ...]
    handle_strides: tuple[int, ...]
    checksum: int


# No weight is this large, so a handle that was converted to floats can be detected.
_LEAST_KEY = 1 << 62
_POSITION_BITS = 20
_keys: weakref.WeakValueDictionary[int, _Key] = weakref.WeakValueDictionary()


def handle(packed: PackedWeights | PackedExperts) -> Any:
    """A tensor that stands for packed weights in `torch.ops.tilewright`, and keeps them alive.

    It has their shape but not their values. The operators refuse it once it is sliced, reordered,
    converted or written to, and in another process.
    """
    if not isinstance(packed, PackedWeights | PackedExperts):
        raise TypeError(
            f"packed is of type {type(packed).__name__}; it must be PackedWeights or PackedExperts"
        )
    strides = (3, 1, 2)[-len(packed.shape) :]
    return handle_of_source(lambda: packed, packed.shape, strides)


def handle_of_source(
    source: Callable[[], Any], shape: Sequence[int], strides: Sequence[int]
) -> Any:
    """A handle for the weights that `source` returns each time that an operator runs.

    One that users never see can have strides of 0, and then takes 8 bytes.
    """
    if 0 in shape:  # There would be no element to hold the key.
        return torch.empty(shape, dtype=torch.float32, device="cpu")
    size = 1 + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
    # The key is random, so that a handle from another process finds nothing here.
    number = (_LEAST_KEY + secrets.randbits(61)) >> _POSITION_BITS
    values = np.arange(size, dtype=np.int64) % (1 << _POSITION_BITS) + (number << _POSITION_BITS)
    key = values.view(_Key)
    key.source, key.handle_shape, key.handle_strides = source, tuple(shape), tuple(strides)
    key.checksum = int(values.sum())
    _keys[number] = key
    return _tensor(key)


def _tensor(key: _Key) -> Any:
    return torch.from_numpy(key).as_strided(key.handle_shape, key.handle_strides)


def source_of(tensor: Any, name: str) -> Callable[[], Any]:
    """The source of an int64 tensor, which must be a whole and unchanged handle, or its copy."""
    key = _keys.get(tensor.as_strided((), ()).item() >> _POSITION_BITS)
    if key is None:
        raise ValueError(
            f"{name} is int64 but names no packed weights; it must be floats, or the result of "
            "tilewright.torch.handle in this process, and not a copy that has outlived it"
        )
    if tensor.shape != key.handle_shape:
        raise ValueError(
            f"{name} has shape {list(tensor.shape)}; it must be the whole handle, of "
            f"{list(key.handle_shape)}"
        )
    if tensor.stride() == key.handle_strides:
        intact = key.size == 1 or tensor.as_strided((key.size,), (1,)).sum().item() == key.checksum
    else:
        intact = torch.equal(tensor, _tensor(key))
    if not intact:
        raise ValueError(
            f"{name} is a handle that was transposed, reordered or written to; it must be as "
            "tilewright.torch.handle gave it"
        )
    return key.source


def weights_of(tensor: Any, name: str) -> Any:
    """What a handle stands for. None and other tensors stand for themselves."""
    if tensor is None or tensor.numel() == 0:
        return tensor
    if tensor.dtype != torch.int64:
        first = tensor.as_strided((), ()).item()
        if first >= _LEAST_KEY and bool((tensor >= _LEAST_KEY).all()):
            raise TypeError(f"{name} is a handle that was converted; it must stay int64")
        return tensor
    return source_of(tensor, name)()
