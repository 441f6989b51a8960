"""Walks a model, and replaces what `_recognize` knows."""

from collections import defaultdict
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

import tilewright as tw
from tilewright._loading import return_freed_memory, vocabulary_format
from tilewright.hf import _attention, _fused, _recognize
from tilewright.hf._packed import (
    FLOAT_TYPES,
    Packed,
    PackedEmbedding,
    PackedGptOssMoe,
    PackedLinear,
    PackedMoe,
    Stored,
)
from tilewright.hf._recognize import activation_of, is_like
from tilewright.hf._report import Report
from tilewright.torch import threads

# They are tiny, and a rounding error in one picks another expert.
_ROUTERS = ("gate", "router", "shared_expert_gate")


def accelerate(model: Any, weights: str | None = None) -> Report:
    """Puts a transformers model on Tilewright's operators, in place and for inference only.

    The weights are packed and their tensors dropped. They keep their values, unless `weights` is a
    format of `tw.quantize`, such as "q4_0", or "bf16", "f16" or "f32". The result says what was
    replaced and what was left.
    """
    _check(model, weights)
    report = Report()
    with torch.no_grad(), threads():
        _pack_linears(model, weights, report)
        for name in [name for name, _ in model.named_modules()]:
            _replace_other(model, name, weights, report)
        _set_attention(model, report)
        for parameter in model.parameters():
            parameter.requires_grad_(False)
            # A view of the checkpoint would keep all of the file mapped.
            if not parameter.untyped_storage().resizable():
                parameter.data = parameter.data.clone()
    for name, module in model.named_modules():
        ours = name in report.replaced or isinstance(module, Packed | _fused.Fused)
        if not ours and list(module.parameters(recurse=False)):
            report.left.setdefault(name, _why_left(module))
    model.eval()
    return_freed_memory()
    return report


def _check(model: Any, weights: str | None) -> None:
    """Before anything is changed."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is of type {type(model).__name__}; it must be a torch.nn.Module")
    if weights is not None:
        if not isinstance(weights, str):
            raise TypeError(f"weights is of type {type(weights).__name__}; it must be a string")
        if weights not in FLOAT_TYPES:
            try:
                with threads():
                    tw.quantize(torch.zeros(1, 128, dtype=torch.float32), weights)
            except ValueError as error:
                raise ValueError(f"weights: {error}; or f32, f16 or bf16") from None
        if any(isinstance(module, Packed) for module in model.modules()):
            raise ValueError("the model is accelerated already; load it again for other weights")
    for name, parameter in model.named_parameters():
        if not parameter.is_cpu:
            raise ValueError(f"{name} is on {parameter.device}; it must be on the CPU")
        if parameter.dtype == torch.float64:
            raise TypeError(f"{name} is float64; it must be float32, float16 or bfloat16")


def _put(model: Any, name: str, module: Any) -> None:
    parent, _, child = name.rpartition(".")
    setattr(model.get_submodule(parent), child, module)


def _is_plain_parameter(weight: Any) -> bool:
    return type(weight) is nn.Parameter and weight.dtype in FLOAT_TYPES.values()


def _is_embedding(module: Any) -> bool:
    known = type(module) is nn.Embedding or is_like(
        module, "gemma2", "Gemma2TextScaledWordEmbedding"
    )
    return known and module.max_norm is None


def _obstacle(model: Any, name: str) -> str | None:
    """Why this owner of a linear layer's weight needs it as a tensor."""
    module = model.get_submodule(name)
    parent, _, child = name.rpartition(".")
    if not name:
        return "it is the model itself"
    if type(module) not in (nn.Linear, Conv1D) and not _is_embedding(module):
        return f"its weight is shared with a {type(module).__name__}"
    if not _is_plain_parameter(module.weight):
        return "its weight is not a plain parameter of floats"
    if not _fused.is_unobserved(module):
        return "it has hooks"
    if _recognize.reads_weight(model.get_submodule(parent), child):
        return "the model reads its weight"
    return None


def _pack_linears(model: Any, format: str | None, report: Report) -> None:
    """One weight at a time, for all its owners or for none, so that there is no second copy."""
    owners = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        owners[id(parameter)].append(name.rpartition("."))
    groups = [
        [path for path, _, _ in names]
        for names in owners.values()
        if any(attribute == "weight" for _, _, attribute in names)
    ]
    for names in groups:
        kinds = {type(model.get_submodule(name)) for name in names}
        if not kinds & {nn.Linear, Conv1D}:
            continue
        obstacle = next(filter(None, (_obstacle(model, name) for name in names)), None)
        if Conv1D in kinds and len(kinds) > 1:
            obstacle = "its weight is shared, transposed"
        if obstacle:
            report.left.update(dict.fromkeys(names, obstacle))
        else:
            _pack_shared(model, names, format, report)


def _pack_shared(model: Any, names: list[str], format: str | None, report: Report) -> None:
    modules = [model.get_submodule(name) for name in names]
    weight, transposed = modules[0].weight, type(modules[0]) is Conv1D
    matrix = weight.T if transposed else weight
    note = ""
    if getattr(model, "get_output_embeddings", lambda: None)() in modules:
        format = vocabulary_format(format)
    try:
        stored = Stored(matrix, None if names[0].rpartition(".")[2] in _ROUTERS else format)
    except ValueError as error:
        stored, note = Stored(matrix, None), f" (not {format}: {error})"
    for name, module in zip(names, modules, strict=True):
        if _is_embedding(module):
            scale = getattr(module, "embed_scale", None)
            _put(model, name, PackedEmbedding(stored, weight.dtype, module.padding_idx, scale))
            report.replaced[name] = "rows of the packed output layer"
        else:
            _put(model, name, PackedLinear(stored, weight.dtype, module.bias, transposed))
            report.replaced[name] = f"packed linear, {stored.packed.dtype}{note}"


def _experts(module: Any, format: str | None) -> Packed | None:
    if not all(
        _is_plain_parameter(getattr(module, n, None)) for n in ("gate_up_proj", "down_proj")
    ):
        return None
    if is_like(module, "gpt_oss", "GptOssExperts"):
        return PackedGptOssMoe(module, format)
    activation = activation_of(getattr(module, "act_fn", None))
    if activation and is_like(module, "mixtral", "MixtralExperts"):
        return PackedMoe(module, format, activation)
    return None


def _has_packed(module: Any, *children: str) -> bool:
    return all(isinstance(getattr(module, child, None), PackedLinear) for child in children)


def _fuse(module: Any) -> str | None:
    """Says what it has become, if anything."""
    if is_like(module, "llama", "LlamaRMSNorm") or is_like(module, "gpt_oss", "GptOssRMSNorm"):
        _fused.fuse(module, _fused.RMSNorm)
        return "RMS norm"
    if is_like(module, "gemma2", "Gemma2RMSNorm"):
        _fused.fuse(module, _fused.GemmaRMSNorm)
        return "RMS norm"
    if _recognize.is_layer_norm(module):
        _fused.fuse(module, _fused.LayerNorm)
        return "layer norm"
    if _recognize.is_llama_layer(module):
        _fused.fuse(module, _fused.DecoderLayer)
        return "fused layer"
    mixin: type
    if _has_packed(module, "gate_proj") and is_like(module, "llama", "LlamaMLP"):
        mixin, activation = _fused.GatedFfn, activation_of(module.act_fn)
    elif _has_packed(module, "c_fc") and is_like(module, "gpt2", "GPT2MLP"):
        mixin, activation = _fused.Gpt2Ffn, activation_of(module.act)
    else:
        return None
    if activation is None:
        return None
    _fused.fuse(module, mixin, fused_activation=activation)
    return f"fused FFN, {activation}"


def _replace_other(model: Any, name: str, format: str | None, report: Report) -> None:
    try:
        module = model.get_submodule(name)
    except AttributeError:  # It was a part of some experts.
        return
    if what := _fuse(module):
        report.replaced[name] = what
    elif name and _fused.is_unobserved(module):
        note = ""
        try:
            experts = _experts(module, format)
        except ValueError as error:
            experts, note = _experts(module, None), f" (not {format}: {error})"
        if experts is not None:
            _put(model, name, experts)
            report.replaced[name] = f"fused MoE, {experts.stored.packed.dtype}{note}"


def _set_attention(model: Any, report: Report) -> None:
    """For all of a model's parts or for none, as transformers sets it."""
    parts = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
    why = next(filter(None, map(_recognize.why_attention_stays, parts)), None)
    if not parts:
        why = "it is not part of a transformers model"
    for part in () if why else parts:
        part.set_attn_implementation(_attention.NAME)
    for name, module in model.named_modules():
        if not type(module).__name__.endswith("Attention"):
            continue
        if why or isinstance(module, nn.MultiheadAttention):
            report.left[name] = why or "it is torch's own"
        else:
            report.replaced[name] = "attention"


def _why_left(module: Any) -> str:
    if isinstance(module, nn.Embedding):
        return "a look-up gains nothing from packing"
    if type(module).__name__.lower().endswith("router"):
        return "a router is small, and must stay exact"
    return f"{type(module).__name__} has no replacement"
