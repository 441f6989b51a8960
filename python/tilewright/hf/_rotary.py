"""The rotary embedding of a fused layer, from the model's own cosines and sines.

So every kind of scaled RoPE works. Layers that get the same values share one table.
"""

from collections import deque
from typing import Any, NamedTuple

import numpy as np
import torch

from tilewright.hf._families import Rotary

Rope = tuple[Any, Any, bool, int]


class _Rotation(NamedTuple):
    key: tuple[Any, ...]
    given: tuple[Any, ...]
    """Copies, to detect a hook that changes the model's angles between two layers."""

    rope: Rope


_latest: deque[_Rotation] = deque(maxlen=2)  # Sliding and full layers may have their own angles.


def rotation(embeddings: Any, rotary: Rotary, batch: int, length: int) -> Rope | None:
    """Returns a step's `rope` for angles of [B or 1, L, size], or None for any others."""
    if embeddings is None:
        return None
    given = (embeddings,) if rotary == "complex" else tuple(embeddings)
    key = rotary, batch, length
    for own in tuple(_latest):
        if own.key == key and all(map(torch.equal, own.given, given)):
            return own.rope
    cos, sin = (embeddings.real, embeddings.imag) if rotary == "complex" else given
    if cos.shape != sin.shape or cos.shape[:-1] not in ((batch, length), (1, length)):
        return None
    table = torch.stack((cos, sin), 2)
    if rotary == "repeated":
        table, second = table.tensor_split(2, -1)
        if not table.equal(second):
            return None
    positions = np.arange(batch * length) % (len(cos) * length)
    rope = positions, table.detach().reshape(len(cos) * length, -1).float(), rotary == "complex", 0
    _latest.appendleft(_Rotation(key, tuple(one.detach().clone() for one in given), rope))
    return rope
