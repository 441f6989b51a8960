"""Packed weights as tensors, which are what every version of torch lets into a graph.

A handle is one int64 key, expanded to the weights' shape so that shape functions can read that.
"""

import secrets
import weakref
from typing import Any

import numpy as np
import torch

from tilewright._experts import PackedExperts
from tilewright._native import PackedWeights


class _Key(np.ndarray[Any, Any]):
    """A handle's storage owns this, so the weights live as long as any view of the handle."""

    packed: PackedWeights | PackedExperts


_LEAST_KEY = 1 << 62  # No weight is so large, so a handle that became floats can be told.
_keys: weakref.WeakValueDictionary[int, _Key] = weakref.WeakValueDictionary()


def handle(packed: PackedWeights | PackedExperts) -> Any:
    """A tensor that stands for packed weights in `torch.ops.tilewright`, and keeps them alive.

    It has their shape but not their values, and means nothing in another process.
    """
    if not isinstance(packed, PackedWeights | PackedExperts):
        raise TypeError(
            f"packed is of type {type(packed).__name__}; it must be PackedWeights or PackedExperts"
        )
    if 0 in packed.shape:  # There would be no element to hold the key.
        return torch.empty(packed.shape, dtype=torch.float32, device="cpu")
    number = _LEAST_KEY + secrets.randbits(61)  # A handle of another process names nothing here.
    key = np.array(number, np.int64).view(_Key)
    key.packed = packed
    _keys[number] = key
    return torch.from_numpy(key).expand(packed.shape)


def weights_of(tensor: Any, name: str) -> Any:
    """What a handle stands for. None and other tensors stand for themselves."""
    if tensor is None or tensor.numel() == 0:
        return tensor
    if tensor.dtype != torch.int64:
        first = tensor.as_strided((), ()).item()
        if first >= _LEAST_KEY and bool((tensor == first).all()):
            raise TypeError(f"{name} is a handle that was converted; it must stay int64")
        return tensor
    key = _keys.get(tensor.as_strided((), ()).item())
    if key is None:
        raise ValueError(
            f"{name} is int64 but names no packed weights; it must be floats, or the result of "
            "tilewright.torch.handle in this process, and not a copy that has outlived it"
        )
    if tensor.shape != key.packed.shape:
        raise ValueError(
            f"{name} has shape {list(tensor.shape)}; it must be the whole handle, of "
            f"{list(key.packed.shape)}"
        )
    return key.packed
