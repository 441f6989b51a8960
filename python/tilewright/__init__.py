"""Fused operators for large language models on CPUs."""

from tilewright import expr
from tilewright._native import (
    PackedWeights,
    __version__,
    get_num_threads,
    grouped_matmul,
    info,
    is_batch_invariant,
    linear,
    load_tuning,
    matmul,
    pack,
    set_batch_invariant,
    set_num_threads,
)
from tilewright._planning import Choice, Plan, Tuned, explain, trace, tune

__all__ = [
    "Choice",
    "PackedWeights",
    "Plan",
    "Tuned",
    "__version__",
    "explain",
    "expr",
    "get_num_threads",
    "grouped_matmul",
    "info",
    "is_batch_invariant",
    "linear",
    "load_tuning",
    "matmul",
    "pack",
    "set_batch_invariant",
    "set_num_threads",
    "trace",
    "tune",
]
