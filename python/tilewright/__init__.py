"""Fused operators for large language models on CPUs."""

from tilewright import _safe_path  # noqa: F401

# isort: split
import importlib as _importlib
import typing as _typing

from tilewright import _pickled, _torch_hook, aicore, dist, expr  # noqa: F401
from tilewright._native import (
    AttentionPlan,
    Graph,
    GraphCounts,
    PackedWeights,
    __version__,
    get_num_threads,
    grouped_matmul,
    info,
    is_batch_invariant,
    is_fast_math,
    linear,
    load_tuning,
    matmul,
    set_batch_invariant,
    set_fast_math,
    set_num_threads,
)
from tilewright._ops.attention import (
    attention,
    attention_varlen,
    merge_attention,
    paged_attention,
    plan_attention,
)
from tilewright._ops.cache import BlockAllocator, PagedKVCache
from tilewright._ops.experts import PackedExperts
from tilewright._ops.feed_forward import Routes, ffn, moe, route
from tilewright._ops.formats import (
    QuantizedActivations,
    pack,
    pack_awq,
    pack_compressed_tensors,
    pack_fp8,
    pack_gguf,
    pack_gptq,
    pack_int8,
    pack_mx,
    quantize,
    quantize_activations,
)
from tilewright._ops.logits import TopK, linear_cross_entropy, linear_logsumexp, linear_topk
from tilewright._ops.recurrent import causal_conv1d, gated_delta_rule, ssd_scan
from tilewright._ops.rows import LayerNorm, RMSNorm, layer_norm, rms_norm, rope, rope_table
from tilewright._paths import get_blas_library, get_cmake_dir, get_include
from tilewright._tools.planning import (
    Choice,
    Plan,
    Tuned,
    explain,
    explain_call,
    trace,
    tune,
    tune_call,
)

__all__ = [
    "AttentionPlan",
    "BlockAllocator",
    "Choice",
    "Graph",
    "GraphCounts",
    "LayerNorm",
    "PackedExperts",
    "PackedWeights",
    "PagedKVCache",
    "Plan",
    "QuantizedActivations",
    "RMSNorm",
    "Routes",
    "TopK",
    "Tuned",
    "__version__",
    "aicore",
    "attention",
    "attention_varlen",
    "causal_conv1d",
    "dist",
    "explain",
    "explain_call",
    "expr",
    "ffn",
    "gated_delta_rule",
    "get_blas_library",
    "get_cmake_dir",
    "get_include",
    "get_num_threads",
    "grouped_matmul",
    "info",
    "is_batch_invariant",
    "is_fast_math",
    "layer_norm",
    "linear",
    "linear_cross_entropy",
    "linear_logsumexp",
    "linear_topk",
    "load_tuning",
    "matmul",
    "merge_attention",
    "moe",
    "pack",
    "pack_awq",
    "pack_compressed_tensors",
    "pack_fp8",
    "pack_gguf",
    "pack_gptq",
    "pack_int8",
    "pack_mx",
    "paged_attention",
    "plan_attention",
    "quantize",
    "quantize_activations",
    "rms_norm",
    "rope",
    "rope_table",
    "route",
    "set_batch_invariant",
    "set_fast_math",
    "set_num_threads",
    "ssd_scan",
    "trace",
    "tune",
    "tune_call",
]

if _typing.TYPE_CHECKING:
    from tilewright import hf as hf
    from tilewright import torch as torch
else:

    def __getattr__(name: str) -> object:
        """`hf` and `torch` import torch, so they are loaded at first use."""
        if name in ("hf", "torch"):
            return _importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


_torch_hook.register_with_torch()
