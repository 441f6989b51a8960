"""Fused operators for large language models on CPUs."""

from tilewright import expr
from tilewright._native import (
    PackedWeights,
    __version__,
    get_num_threads,
    info,
    linear,
    matmul,
    pack,
    set_num_threads,
)

__all__ = [
    "PackedWeights",
    "__version__",
    "expr",
    "get_num_threads",
    "info",
    "linear",
    "matmul",
    "pack",
    "set_num_threads",
]
