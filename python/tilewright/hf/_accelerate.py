"""Walks a model, packs its weights, and replaces what `_replace` knows."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from tilewright._models.loading import return_freed_memory
from tilewright.hf import (
    _adapters,
    _attention,
    _encoders,
    _packed,
    _recognize,
    _recurrent,
    _replace,
    _stock,
)
from tilewright.hf._choices import Choices, Weights
from tilewright.hf._mixin import Fused, stock_class
from tilewright.hf._parameter import Order, PackedParameter, replace_in_place
from tilewright.hf._report import Report
from tilewright.torch import threads

_SKIPPED = "it is skipped"


def accelerate(
    model: Any,
    weights: Weights = None,
    *,
    skip: str | Iterable[str] = (),
    keep_padding: bool = False,
) -> Report:
    """Puts a transformers model on Tilewright's operators, in place.

    The weights are packed and their tensors dropped. They keep their values, unless `weights` is a
    format of `tw.quantize`, such as "q4_0", or "bf16", "f16" or "f32". It may also map patterns of
    module names to formats. Modules that match a pattern in `skip` are left alone. An encoder gives
    zeros for padding, unless `keep_padding`. The result says what was replaced and what was left. A
    later change to the model acts as on the stock one.
    """
    _check(model, weights)
    return accelerate_chosen(model, Choices(model, weights, skip), keep_padding)


def accelerate_chosen(model: Any, choices: Choices, keep_padding: bool) -> Report:
    report, adapters = Report(), _adapters.adapter_parameters(model)
    # Such a head takes a softmax over all positions, and so reads the states of padding.
    keep_padding |= any(
        type(one).__name__.endswith("ForQuestionAnswering") for one in model.modules()
    )
    with torch.no_grad(), threads():
        notes = _pack_linears(model, choices, adapters, report)
        modules = dict(model.named_modules())
        for name, module in reversed(modules.items()):
            if choices.skips(name) or (
                _replace.mixer_for(module) and choices.skips(f"{name}.conv1d")
            ):
                continue
            note = notes.get(name) or _pack_experts(module, choices.format_of([name]))
            if what := _replace.replace(module):
                report.replaced[name] = what + note
            if isinstance(module, _recurrent.Mixer):
                report.replaced[f"{name}.conv1d"] = "causal convolution"
            if isinstance(module, _encoders.Encoder):
                setattr(module, _encoders.KEEPS_PADDING, keep_padding)
        _set_attention(model, choices, report)
        for parameter in model.parameters():
            if id(parameter) not in adapters:
                parameter.requires_grad_(False)
            # A view of the checkpoint would keep all of the file mapped.
            if not _is_packed(parameter) and not parameter.untyped_storage().resizable():
                parameter.data = parameter.data.clone()
    for name, module in modules.items():
        if name in report.replaced:
            report.replaced[name] = report.replaced.pop(name)  # This restores the model's order.
        elif not isinstance(module, Fused) and list(module.parameters(recurse=False)):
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


def _pack_linears(
    model: Any, choices: Choices, adapters: set[int], report: Report
) -> dict[str, str]:
    """One weight at a time, for all its owners or for none, so that there is no second copy.

    Returns the notes of `_pack`, by module.
    """
    owners, notes = defaultdict(list), dict[str, str]()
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
        obstacle = next(
            filter(None, (_replace.why_weight_stays(model, name) for name in names)), None
        )
        if id(model.get_submodule(names[0]).weight) in adapters:
            obstacle = "it is part of an adapter"
        if Conv1D in kinds and len(kinds) > 1:
            obstacle = "its weight is shared, transposed"
        if any(map(choices.skips, names)):
            obstacle = _SKIPPED
        if obstacle:
            report.left.update(dict.fromkeys(names, obstacle))
        else:
            modules = [model.get_submodule(name) for name in names]
            order: Order = "columns" if Conv1D in kinds else "rows"
            [packed], note = _pack([(modules[0].weight, order)], choices.format_of(names))
            _install(modules, "weight", packed)
            notes |= dict.fromkeys(names, note)
    return notes


def _pack(weights: list[tuple[Any, Order]], format: str | None) -> tuple[list[Any], str]:
    """Packs all the weights in `format` if it can hold them, and otherwise as they are.

    The returned note says why the format was not used, or is empty.
    """
    try:
        packed, note = [PackedParameter.pack(each, format, order) for each, order in weights], ""
    except ValueError as error:
        packed = [PackedParameter.pack(each, None, order) for each, order in weights]
        note = f" (not {format}: {error})"
    return packed, note


def _install(owners: list[Any], name: str, packed: Any) -> None:
    """Installs a parameter, in place if torch allows, so that references to it stay valid."""
    try:
        replace_in_place(getattr(owners[0], name), packed)
    except RuntimeError:
        for owner in owners:
            setattr(owner, name, packed)


def _pack_experts(module: Any, format: str | None) -> str:
    """Packs a module's weights if they are those of experts. Returns the note of `_pack`."""
    weights = [module._parameters.get(name) for name in _packed.EXPERT_WEIGHTS]
    is_plain = all(map(_replace.is_plain_parameter, weights)) and _stock.is_unobserved(module)
    if not is_plain or (mixin := _replace.experts_mixin(module)) is None:
        return ""
    packed, note = _pack(list(zip(weights, mixin.orders, strict=True)), format)
    for name, weight in zip(_packed.EXPERT_WEIGHTS, packed, strict=True):
        _install([module], name, weight)
    return note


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
