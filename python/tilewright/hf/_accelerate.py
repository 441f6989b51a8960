"""Walks a model, and replaces what `_recognize` knows."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from tilewright._models.loading import return_freed_memory
from tilewright.hf import _activations, _attention, _fused, _packed, _recognize, _recurrent, _stock
from tilewright.hf._activations import activation_of
from tilewright.hf._choices import Choices, Weights
from tilewright.hf._mixin import Fused, fuse, stock_class
from tilewright.hf._parameter import Order, PackedParameter, replace_in_place
from tilewright.hf._recognize import is_like
from tilewright.hf._report import Report
from tilewright.hf._stored import FLOAT_TYPES
from tilewright.torch import threads

_SKIPPED = "it is skipped"

# Each family and class whose code a mixin stands in for. Other families have copies of them.
_MIXERS: dict[tuple[str, str], type[_recurrent.Mixer]] = {
    ("qwen3_5", "Qwen3_5GatedDeltaNet"): _recurrent.GatedDeltaNet,
    ("qwen3_next", "Qwen3NextGatedDeltaNet"): _recurrent.InterleavedGatedDeltaNet,
    ("mamba2", "Mamba2Mixer"): _recurrent.Mamba2Mixer,
}
_NORMS: dict[tuple[str, str], type[Fused]] = {
    ("llama", "LlamaRMSNorm"): _fused.RMSNorm,
    ("gpt_oss", "GptOssRMSNorm"): _fused.RMSNorm,
    ("gemma2", "Gemma2RMSNorm"): _fused.GemmaRMSNorm,
    ("qwen3_5", "Qwen3_5RMSNormGated"): _recurrent.NormThenGate,
    ("mamba2", "Mamba2RMSNormGated"): _recurrent.GateThenNorm,
}


def accelerate(model: Any, weights: Weights = None, *, skip: str | Iterable[str] = ()) -> Report:
    """Puts a transformers model on Tilewright's operators, in place and for inference only.

    The weights are packed and their tensors dropped. They keep their values, unless `weights` is a
    format of `tw.quantize`, such as "q4_0", or "bf16", "f16" or "f32". It may also map patterns of
    module names to formats. Modules that match a pattern in `skip` are left alone. The result says
    what was replaced and what was left. A later change to the model acts as on the stock one.
    """
    _check(model, weights)
    choices, report = Choices(model, weights, skip), Report()
    _activations.register()
    with torch.no_grad(), threads():
        _pack_linears(model, choices, report)
        for name, module in model.named_modules():
            if choices.skips(name) or (_mixer_for(module) and choices.skips(f"{name}.conv1d")):
                continue
            if what := _fuse(module) or _pack_experts(module, choices.format_of([name])):
                report.replaced[name] = what
            if isinstance(module, _recurrent.Mixer):
                report.replaced[f"{name}.conv1d"] = "causal convolution"
        _set_attention(model, choices, report)
        for parameter in model.parameters():
            parameter.requires_grad_(False)
            # A view of the checkpoint would keep all of the file mapped.
            if not _is_packed(parameter) and not parameter.untyped_storage().resizable():
                parameter.data = parameter.data.clone()
    for name, module in model.named_modules():
        ours = name in report.replaced or isinstance(module, Fused)
        if not ours and list(module.parameters(recurse=False)):
            report.left.setdefault(name, _SKIPPED if choices.skips(name) else _why_left(module))
    model.eval()
    return_freed_memory()
    return report


def _check(model: Any, weights: Weights) -> None:
    """Checks the arguments before anything is changed."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is of type {type(model).__name__}; it must be a torch.nn.Module")
    if weights is not None and any(map(_is_packed, model.parameters())):
        raise ValueError("the model is accelerated already; load it again for other weights")
    for name, parameter in model.named_parameters():
        if not parameter.is_cpu:
            raise ValueError(f"{name} is on {parameter.device}; it must be on the CPU")
        if parameter.dtype == torch.float64:
            raise TypeError(f"{name} is float64; it must be float32, float16 or bfloat16")


def _is_packed(weight: Any) -> bool:
    return isinstance(weight, PackedParameter)


def _is_plain_parameter(weight: Any) -> bool:
    return type(weight) is nn.Parameter and weight.dtype in FLOAT_TYPES.values()


def _is_embedding(module: Any) -> bool:
    known = stock_class(module) is nn.Embedding or is_like(
        module, "gemma2", "Gemma2TextScaledWordEmbedding"
    )
    return known and module.max_norm is None


def _obstacle(model: Any, name: str) -> str | None:
    """Why this owner of a linear layer's weight needs it as a tensor."""
    module = model.get_submodule(name)
    parent, _, child = name.rpartition(".")
    if not name:
        return "it is the model itself"
    if stock_class(module) not in (nn.Linear, Conv1D) and not _is_embedding(module):
        return f"its weight is shared with a {type(module).__name__}"
    if not _is_plain_parameter(module.weight):
        return "its weight is not a plain parameter of floats"
    if not _stock.is_unobserved(module):
        return "it has hooks"
    if not _recognize.is_unpatched(stock_class(module), (functional, "linear")):
        return "its code is patched"
    owner = model.get_submodule(parent)
    if _recognize.reads_weight(owner, child) and not _mixer_for(owner):
        return "the model reads its weight"
    return None


def _pack_linears(model: Any, choices: Choices, report: Report) -> None:
    """One weight at a time, for all its owners or for none, so that there is no second copy."""
    owners = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if not _is_packed(parameter):
            owners[id(parameter)].append(name.rpartition("."))
    groups = [
        [path for path, _, _ in names]
        for names in owners.values()
        if any(attribute == "weight" for _, _, attribute in names)
    ]
    for names in groups:
        kinds = {stock_class(model.get_submodule(name)) for name in names}
        if not kinds & {nn.Linear, Conv1D}:
            continue
        obstacle = next(filter(None, (_obstacle(model, name) for name in names)), None)
        if Conv1D in kinds and len(kinds) > 1:
            obstacle = "its weight is shared, transposed"
        if any(map(choices.skips, names)):
            obstacle = _SKIPPED
        if obstacle:
            report.left.update(dict.fromkeys(names, obstacle))
        else:
            _pack_shared(model, names, choices.format_of(names), report)


def _pack(weights: list[tuple[Any, Order]], format: str | None) -> tuple[list[Any], str]:
    """Packs all the weights in `format` if it can hold them, and otherwise as they are.

    The returned string says which format was used.
    """
    try:
        packed, note = [PackedParameter.pack(each, format, order) for each, order in weights], ""
    except ValueError as error:
        packed = [PackedParameter.pack(each, None, order) for each, order in weights]
        note = f" (not {format}: {error})"
    return packed, packed[0].stored.packed.dtype + note


def _install(owners: list[Any], name: str, packed: Any) -> None:
    """Installs a parameter, in place if torch allows, so that references to it stay valid."""
    try:
        replace_in_place(getattr(owners[0], name), packed)
    except RuntimeError:
        for owner in owners:
            setattr(owner, name, packed)


def _pack_shared(model: Any, names: list[str], format: str | None, report: Report) -> None:
    modules = [model.get_submodule(name) for name in names]
    linear = _packed.Conv1D if isinstance(modules[0], Conv1D) else _packed.Linear
    [packed], what = _pack([(modules[0].weight, linear.order)], format)
    _install(modules, "weight", packed)
    for name, module in zip(names, modules, strict=True):
        if _is_embedding(module):
            fuse(module, _packed.Packed)
            report.replaced[name] = "rows of the packed output layer"
        else:
            fuse(module, linear, (functional, "linear"))
            report.replaced[name] = f"packed linear, {what}"


def _pack_experts(module: Any, format: str | None) -> str | None:
    """Packs and fuses a module of experts. Returns a description, or None if it is unchanged."""
    names = ("gate_up_proj", "down_proj")
    weights = [module._parameters.get(name) for name in names]
    if not (all(map(_is_plain_parameter, weights)) and _stock.is_unobserved(module)):
        return None
    mixin: type[_packed.Experts]
    if is_like(module, "gpt_oss", "GptOssExperts"):
        mixin = _packed.GptOssExperts
    elif is_like(module, "mixtral", "MixtralExperts") and activation_of(module.act_fn):
        mixin = _packed.MixtralExperts
    else:
        return None
    packed, what = _pack(list(zip(weights, mixin.orders, strict=True)), format)
    for name, weight in zip(names, packed, strict=True):
        _install([module], name, weight)
    fuse(module, mixin)
    return f"fused MoE, {what}"


def _has_packed(module: Any, child: str) -> bool:
    return isinstance(module._modules.get(child), _packed.Linear)


def _mixer_for(module: Any) -> type[_recurrent.Mixer] | None:
    known = _MIXERS.items()
    return next(
        (one for name, one in known if _recognize.calls_like(module, *name, one.functions)), None
    )


def _fuse(module: Any) -> str | None:
    """Fuses a module that is recognised. Returns a description, or None if it is unchanged."""
    if mixer := _mixer_for(module):
        fuse(module, mixer, *_stock.globals_of(stock_class(module), *mixer.functions))
        return mixer.role
    for known, norm in _NORMS.items():
        if is_like(module, *known):
            fuse(module, norm)
            return norm.role
    if _recognize.is_layer_norm(module):
        fuse(module, _fused.LayerNorm, (functional, "layer_norm"))
        return "layer norm"
    if _recognize.is_llama_layer(module):
        kind = type(module.self_attn)
        normed = _recognize.has_head_norms(module.self_attn)
        code = _stock.code_of(kind, *_stock.globals_of(kind, *_recognize.ROTARY))
        _stock.register(kind, _fused.NORMED_ATTENTION if normed else _fused.ATTENTION, code)
        fuse(module, _fused.DecoderLayer)
        return "fused layer"
    mixin: type[Fused]
    if _has_packed(module, "gate_proj") and is_like(module, "llama", "LlamaMLP"):
        mixin, activation = _fused.GatedFfn, activation_of(module.act_fn)
    elif _has_packed(module, "c_fc") and is_like(module, "gpt2", "GPT2MLP"):
        mixin, activation = _fused.Gpt2Ffn, activation_of(module.act)
    else:
        return None
    if activation is None:
        return None
    fuse(module, mixin)
    return f"fused FFN, {activation}"


def _set_attention(model: Any, choices: Choices, report: Report) -> None:
    """Sets our attention for all of a model's parts or for none, as transformers does."""
    parts = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
    why = next(filter(None, map(_recognize.why_attention_stays, parts)), None)
    if not parts:
        why = "it is not part of a transformers model"
    own = {
        name: one for name, one in model.named_modules() if type(one).__name__.endswith("Attention")
    }
    if own and all(map(choices.skips, own)):
        why = _SKIPPED
    for part in () if why else parts:
        part.set_attn_implementation(_attention.NAME)
    for name, module in own.items():
        if why or isinstance(module, nn.MultiheadAttention):
            report.left[name] = why or "it is torch's own"
        elif choices.skips(name):
            _attention.leave_to_stock(module)
            report.left[name] = _SKIPPED
        else:
            report.replaced[name] = "attention"


def _why_left(module: Any) -> str:
    if isinstance(module, nn.Embedding):
        return "a look-up gains nothing from packing"
    if type(module).__name__.lower().endswith("router"):
        return "a router is small, and must stay exact"
    return f"{type(module).__name__} has no replacement"
