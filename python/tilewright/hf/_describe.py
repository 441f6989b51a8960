"""Describes a layer's modules for `transformer_layer`, by their forms."""

import math
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

import tilewright as tw
from tilewright._ops import layer
from tilewright.hf import _attention, _fused, _packed, _recurrent
from tilewright.hf._activations import activation_of
from tilewright.hf._adapters import projection_of
from tilewright.hf._families import (
    AttentionForm,
    FfnForm,
    LatentForm,
    LayerForm,
    MoeForm,
    NormNames,
    Rotary,
    RouterForm,
)
from tilewright.hf._stock import does_nothing, role_of

_Part = TypeVar("_Part")


class MustBeCalled(Exception):
    """A part is hooked, patched or unknown, so the layer must run part by part."""


def required(part: _Part | None) -> _Part:
    if part is None:
        raise MustBeCalled
    return part


def require(condition: object) -> None:
    if not condition:
        raise MustBeCalled


def child(module: Any, path: str) -> Any:
    """Returns the descendant at a dotted path, or None."""
    for name in path.split("."):
        module = None if module is None else module._modules.get(name)
    return module


def tensor_of(module: Any, name: str) -> Any:
    """Returns a plain parameter or buffer. One that is computed or packed would go stale."""
    require(name in module._parameters or name in module._buffers)
    tensor = getattr(module, name)
    require(tensor is None or type(tensor) in (nn.Parameter, torch.Tensor))
    return tensor


def form_of(module: Any, kind: type[_Part]) -> _Part:
    form = role_of(module)
    return required(form if isinstance(form, kind) else None)


def require_parts(module: Any, parts: tuple[tuple[str, str], ...]) -> None:
    require(all(role_of(child(module, path)) == role for path, role in parts))


class AttentionNeeds(NamedTuple):
    """What a step needs to know of a layer's attention."""

    options: dict[str, Any]
    is_causal: bool
    rotary: Rotary | None
    rotated: range
    """How many elements of a head the angles may rotate."""

    key_heads: int
    sizes: tuple[int, int]
    """Those of what transformers' cache holds as a key and as a value."""


class Described(NamedTuple):
    layer: layer.Layer
    layer_idx: int
    needs: AttentionNeeds | _recurrent.StateShapes
    calls_ffn: tuple[Any, Any] | None = None
    """The names of the FFN's norm and of the FFN, if they are not in `layer`."""


def norm_of(owner: Any, path: str | None, dtype: Any) -> layer.Norm | None:
    if path is None or (role := role_of(module := child(owner, path))) == "identity":
        return None
    require(role in (_fused.RMSNorm.role, _fused.LayerNorm.role))
    norm: layer.Norm = required(module.as_norm(dtype))
    return norm


def _norms(owner: Any, names: NormNames, dtype: Any) -> layer.Norms:
    return layer.Norms(*(norm_of(owner, name, dtype) for name in names))


def _attention_mixer(
    module: Any, form: AttentionForm, dtype: Any
) -> tuple[layer.Mixer, AttentionNeeds]:
    _require_idle(module, form.idle)
    size, qkv = getattr(module, form.head_size), [_projection(module, one) for one in form.qkv]
    has_norms = form.head_norms_if is None or getattr(module, form.head_norms_if)
    norms = [norm_of(module, name, dtype) for name in form.head_norms if has_norms] or [None, None]
    options = {
        "scale": getattr(module, form.scale) if form.scale else None,
        "softcap": getattr(module, form.softcap) if form.softcap else None,
        "sinks": tensor_of(module, form.sinks) if form.sinks else None,
    }
    key_heads = qkv[1].weight.shape[0] // size if qkv[1:] else getattr(module, form.key_heads, 0)
    most = getattr(module, form.rotated or form.head_size, size)
    rotated = range(most if form.rotated else 0, most + 1)
    return layer.SelfAttention(qkv, size, norms[0], norms[1], form.gated), AttentionNeeds(
        options, module.is_causal, form.rotary, rotated, key_heads, (size, size)
    )


def _latent_mixer(module: Any, form: LatentForm, dtype: Any) -> tuple[layer.Mixer, AttentionNeeds]:
    expansion = child(module, "kv_b_proj")
    require(role_of(expansion) == "plain linear" and expansion.bias is None)
    require(tensor_of(expansion, "weight").dtype is dtype)
    is_low_rank, rotated = module.q_lora_rank is not None, module.qk_rope_head_dim
    mixer = layer.LatentAttention(
        module.num_heads,
        _projection(module, "q_a_proj") if is_low_rank else None,
        norm_of(module, "q_a_layernorm", dtype) if is_low_rank else None,
        _projection(module, "q_b_proj" if is_low_rank else "q_proj"),
        _projection(module, "kv_a_proj_with_mqa"),
        required(norm_of(module, "kv_a_layernorm", dtype)),
        expansion.weight,
        form.rotary == "repeated" and bool(module.config.rope_interleave),
    )
    sizes = module.kv_lora_rank, rotated
    options = {"scale": module.scaling}
    return mixer, AttentionNeeds(
        options, module.is_causal, form.rotary, range(rotated, rotated + 1), 1, sizes
    )


def _recurrent_mixer(module: Any, dtype: Any) -> tuple[layer.Mixer, _recurrent.StateShapes]:
    norm, convolution = child(module, "norm"), child(module, "conv1d")
    require(role_of(norm) == module.norm_class.role and isinstance(norm, module.norm_class))
    require(module.activation in _recurrent.SILU and norm.weight.dtype is dtype)
    require(getattr(norm, "activation", "silu") in _recurrent.SILU)
    inputs = layer.RecurrentInputs(
        [_projection(module, name) for name in module.projections],
        tensor_of(convolution, "weight"),
        tensor_of(convolution, "bias"),
        tensor_of(module, "A_log"),
        tensor_of(module, "dt_bias"),
    )
    gain = tw.RMSNorm(tensor_of(norm, "weight"), norm.variance_epsilon)
    if isinstance(module, _recurrent.GatedDeltaNet):
        is_interleaved = isinstance(module, _recurrent.InterleavedGatedDeltaNet)
        return layer.GatedDeltaNet(inputs, gain, is_interleaved), module.state_shapes()
    require(tuple(module.time_step_limit) == (0, math.inf))
    groups = module.intermediate_size // norm.group_size
    return layer.Mamba2(inputs, tensor_of(module, "D"), gain, groups), module.state_shapes()


def _projection(owner: Any, path: str) -> layer.Projection:
    return required(projection_of(child(owner, path)))


def _require_idle(owner: Any, paths: tuple[str, ...]) -> None:
    require(all(does_nothing(child(owner, path)) for path in paths))


def _dense_ffn(module: Any, form: FfnForm | None = None) -> layer.DenseFfn:
    if form is None and role_of(module) == _fused.GatedFfn.role:
        terms: layer.DenseFfn = required(module.terms())
        return terms
    form = form or form_of(module, FfnForm)
    _require_idle(module, form.idle)
    up, down = _projection(module, form.up), _projection(module, form.down)
    return layer.DenseFfn(up, down, None, required(activation_of(child(module, form.activation))))


def _routing(router: Any, form: RouterForm) -> layer.Routing:
    given = form.renormalize
    routing = layer.Routing(bool(getattr(router, given) if isinstance(given, str) else given))
    if form.grouping == "none":
        return routing
    routing = routing._replace(scale=router.routed_scaling_factor)
    if form.grouping == "by sigmoid":
        routing = routing._replace(
            scoring="sigmoid", bias=tensor_of(router, "e_score_correction_bias")
        )
    elif router.topk_method != "group_limited_greedy":
        require(router.topk_method == "greedy")
        return routing
    # If the chosen groups have too few experts, the stock code takes others.
    require(router.top_k <= router.topk_group * router.num_experts // router.num_group)
    return routing._replace(groups=router.num_group, top_groups=router.topk_group)


def _ffn(module: Any, takes_scores: bool) -> layer.DenseFfn | layer.RoutedFfn:
    form = role_of(module)
    if not isinstance(form, MoeForm):
        require(not takes_scores)
        return _dense_ffn(module)
    router, experts = child(module, form.router), child(module, "experts")
    router_form = form_of(router, RouterForm)
    require(form.returns_scores == takes_scores)
    require(not (form.jitter and module.training and getattr(module, form.jitter)))
    require(role_of(experts) == _packed.Experts.role)
    return layer.RoutedFfn(
        layer.Projection(
            tensor_of(router, "weight"), tensor_of(router, "bias") if router_form.has_bias else None
        ),
        router.top_k,
        _routing(router, router_form),
        required(experts.terms()),
        _dense_ffn(child(module, form.shared)) if form.shared else None,
        _projection(module, form.shared_gate) if form.shared_gate else None,
    )


def describe_layer(
    module: Any, form: LayerForm, dtype: Any, block_type: str | None = None
) -> Described:
    """Raises MustBeCalled if the layer cannot run as one call."""
    require_parts(module, form.parts)
    _require_idle(module, form.idle)
    name = form.mixer if isinstance(form.mixer, str) else required(form.mixer.get(block_type or ""))
    role = role_of(own := child(module, name))
    needs: AttentionNeeds | _recurrent.StateShapes
    if role == _recurrent.Mixer.role:
        (mixer, needs), output = _recurrent_mixer(own, dtype), "out_proj"
    elif isinstance(role, LatentForm):
        (mixer, needs), output = _latent_mixer(own, role, dtype), "o_proj"
    else:
        role = form_of(own, AttentionForm)
        (mixer, needs), output = _attention_mixer(own, role, dtype), role.output
    require(not isinstance(needs, AttentionNeeds) or _attention.runs_our_operator(own))

    without_ffn = layer.Layer(
        _norms(module, form.mixer_norms, dtype),
        mixer,
        _projection(module, form.output) if form.output else _projection(own, output),
    )
    if form.ffn is None:
        return Described(without_ffn, own.layer_idx, needs)
    try:
        if isinstance(form.ffn, FfnForm):
            ffn: layer.DenseFfn | layer.RoutedFfn = _dense_ffn(module, form.ffn)
        else:
            ffn = _ffn(child(module, form.ffn), form.takes_scores)
        norms = _norms(module, form.ffn_norms, dtype)
    except MustBeCalled:
        if not form.may_call_ffn:
            raise
        return Described(without_ffn, own.layer_idx, needs, (form.ffn_norms.input, form.ffn))
    whole = without_ffn._replace(ffn_norms=norms, ffn=ffn, parallel=form.parallel)
    return Described(whole, own.layer_idx, needs)
