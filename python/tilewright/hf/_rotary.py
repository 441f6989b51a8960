"""The rotary embedding of a fused layer, from the model's own cosines and sines.

So every kind of scaled RoPE works. All layers get the same values, and share one table.
"""

from typing import Any, NamedTuple

import numpy as np
import torch


class Rotation(NamedTuple):
    cos: Any
    sin: Any
    """`cos` and `sin` are copies, to detect a hook that changes the model's between two layers."""
    sizes: tuple[int, int, int]
    positions: Any
    table: Any


_latest: Rotation | None = None


def rotation(embeddings: Any, batch: int, length: int, size: int) -> Rotation | None:
    """Returns the rotation for cosines and sines of [B or 1, L, D] with equal halves, or None."""
    global _latest
    if embeddings is None:
        return None
    cos, sin = embeddings
    latest, sizes = _latest, (batch, length, size)
    if latest and latest.sizes == sizes and latest.cos.equal(cos) and latest.sin.equal(sin):
        return latest
    if cos.shape != sin.shape or cos.shape not in (sizes, (1, length, size)) or size % 2:
        return None
    first, second = torch.stack((cos, sin), 2).chunk(2, -1)
    if not first.equal(second):
        return None
    positions = np.arange(batch * length) % (len(cos) * length)
    table = first.reshape(-1, size).float()
    _latest = latest = Rotation(cos.clone(), sin.clone(), sizes, positions, table)
    return latest
