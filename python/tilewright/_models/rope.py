"""RoPE's frequencies: by how much each pair of a head turns from one position to the next.

Scaling lengthens the context by slowing down the pairs that turn slowly.
"""

import math

import numpy as np
from numpy.typing import NDArray

Frequencies = NDArray[np.float64]


def plain(head_dim: int, theta: float) -> Frequencies:
    frequencies: Frequencies = theta ** (-2.0 * np.arange(head_dim // 2) / head_dim)
    return frequencies


def _slowed(frequencies: Frequencies, factor: float, shares: Frequencies) -> Frequencies:
    return frequencies * (1 - np.clip(shares, 0, 1) * (1 - 1 / factor))


def llama3(
    head_dim: int, theta: float, factor: float, trained: int, low: float, high: float
) -> Frequencies:
    """Applies Llama 3's scaling. `low` and `high` count a pair's turns in the `trained` context."""
    frequencies = plain(head_dim, theta)
    return _slowed(frequencies, factor, (high - trained * frequencies / math.tau) / (high - low))


def yarn(
    head_dim: int,
    theta: float,
    factor: float,
    trained: int,
    *,
    beta_fast: float = 32,
    beta_slow: float = 1,
    truncate: bool = True,
) -> Frequencies:
    """Applies YaRN's scaling. The betas count a pair's turns in the `trained` context."""
    turns = np.array([beta_fast, beta_slow])
    first, last = head_dim * np.log(trained / math.tau / turns) / (2 * math.log(theta))
    if truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_dim - 1)
    shares = (np.arange(head_dim // 2) - first) / (last - first or 1e-3)
    return _slowed(plain(head_dim, theta), factor, shares)


def yarn_scale(factor: float, mscale: float = 1.0) -> float:
    """What YaRN multiplies the cosines and sines by."""
    return 1 + 0.1 * mscale * math.log(max(factor, 1))
