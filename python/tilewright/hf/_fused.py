"""Fused `forward`s for norms, FFNs and decoder layers.

Each reads its parts and attributes at every call, and runs the stock `forward` if any part is no
longer one that it can compute.
"""

from typing import Any

import torch
from torch.compiler import is_compiling

import tilewright as tw
from tilewright._ops import decoder
from tilewright.hf import _attention, _cache, _rotary
from tilewright.hf._activations import activation_of
from tilewright.hf._mixin import Fused
from tilewright.hf._packed import linear_terms
from tilewright.hf._stock import role_of, runs_stock_code
from tilewright.torch._threads import on_torch_threads

_rms_norm = on_torch_threads(tw.rms_norm)
_layer_norm = on_torch_threads(tw.layer_norm)
_ffn = on_torch_threads(tw.ffn)

ATTENTION = "attention"
NORMED_ATTENTION = "attention with q_norm and k_norm"

_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj")
_FFN_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


def rms_norm(x: Any, weight: Any, eps: float, **options: Any) -> Any:
    return (torch.ops.tilewright.rms_norm if is_compiling() else _rms_norm)(
        x, weight, eps, **options
    )


class RMSNorm(Fused):
    role = "RMS norm"

    def terms(self, x: Any) -> tuple[Any, float] | None:
        """The weight and epsilon for an operator, or None if only the stock code can use them."""
        weight = self._parameters.get("weight")
        # The stock code promotes its result to the weight's type.
        if weight is None or weight.dtype is not x.dtype or weight.ndim != 1:
            return None
        return weight, self.variance_epsilon

    def forward(self, hidden_states: Any) -> Any:
        usable = hidden_states.dtype is not torch.float64 and runs_stock_code(self)
        terms = self.terms(hidden_states) if usable else None
        if terms is None:
            return super().forward(hidden_states)
        return rms_norm(hidden_states, *terms)


class GemmaRMSNorm(RMSNorm):
    def terms(self, x: Any) -> tuple[Any, float] | None:
        return self.weight.float() + 1, self.eps


def _norm_terms(module: Any, x: Any) -> Any:
    """A child's weight and epsilon, or None if it must be called."""
    return module.terms(x) if role_of(module) == RMSNorm.role else None


class LayerNorm(Fused):
    role = "layer norm"

    def forward(self, input: Any) -> Any:
        usable = input.dtype is not torch.float64 and len(self.normalized_shape) == 1
        if not (usable and runs_stock_code(self)):
            return super().forward(input)
        operator = torch.ops.tilewright.layer_norm if is_compiling() else _layer_norm
        return operator(input, self.weight, self.bias, self.eps)


def _feed_forward(x: Any, up: decoder.Projection, down: decoder.Projection, **options: Any) -> Any:
    operator = torch.ops.tilewright.ffn if is_compiling() else _ffn
    return operator(x, up[0], down[0], up_bias=up[1], down_bias=down[1], **options)


class GatedFfn(Fused):
    role = "gated FFN"

    def terms(self) -> decoder.GatedFfn | None:
        """The FFN for an operator, or None if its children must be called one by one."""
        parts = self._modules
        gate, up, down = (linear_terms(parts.get(name)) for name in _FFN_PROJECTIONS)
        activation = activation_of(parts.get("act_fn"))
        if gate is None or up is None or down is None or activation is None:
            return None
        return decoder.GatedFfn(gate, up, down, activation)

    def forward(self, x: Any) -> Any:
        terms = self.terms() if runs_stock_code(self) else None
        if terms is None:
            return super().forward(x)
        (gate, gate_bias), up, down, activation = terms
        return _feed_forward(x, up, down, gate=gate, gate_bias=gate_bias, activation=activation)


class Gpt2Ffn(Fused):
    role = "GPT-2 FFN"

    def forward(self, hidden_states: Any) -> Any:
        parts = self._modules
        up, down = linear_terms(parts.get("c_fc")), linear_terms(parts.get("c_proj"))
        activation = activation_of(parts.get("act"))
        if up is None or down is None or activation is None or not runs_stock_code(self):
            return super().forward(hidden_states)
        return self.dropout(_feed_forward(hidden_states, up, down, activation=activation))


class DecoderLayer(Fused):
    """A layer of Llama's shape, with no pass over the activations outside our operators."""

    role = "decoder layer"

    def forward(self, hidden_states: Any, *args: Any, **kwargs: Any) -> Any:
        usable = not (is_compiling() or args) and runs_stock_code(self)
        out = _run_layer(self._modules, hidden_states, kwargs) if usable else None
        return super().forward(hidden_states, *args, **kwargs) if out is None else out


@on_torch_threads
def _run_layer(parts: dict[str, Any], x: Any, kwargs: dict[str, Any]) -> Any:
    """Returns None, and has changed nothing, if the layer must run part by part."""
    attention, mlp = parts.get("self_attn"), parts.get("mlp")
    if attention is None or mlp is None or x.ndim != 3 or x.numel() == 0:
        return None
    if (layer := _layer_terms(parts, x)) is None:
        return None
    batch, length, hidden = x.shape
    head_dim = attention.head_dim
    rotation = _rotary.rotation(kwargs.get("position_embeddings"), batch, length, head_dim)
    options = _attention.layer_options(attention, length, kwargs)
    if rotation is None or options is None:
        return None
    # The argument has both names in transformers 5.
    cache = kwargs.get("cache", kwargs.get("past_key_values"))
    key_heads = layer.qkv[1][0].shape[0] // head_dim
    room = _cache.room_for(cache, attention.layer_idx, x, key_heads, head_dim)
    if room is None:
        return None

    rope = rotation.positions, rotation.table, False, 0
    step = decoder.DecoderStep(rope, room.slots(length), room.length + length, options)
    out = x.new_empty(x.shape)
    decoder.decoder_layer(x.reshape(-1, hidden), layer, room.cache, step, out.view(-1, hidden))
    room.extend(length)
    if layer.ffn is None and layer.ffn_norm is not None:
        return out + mlp(tw.rms_norm(out, layer.ffn_norm.weight, layer.ffn_norm.eps))
    return out


def _layer_terms(parts: dict[str, Any], x: Any) -> decoder.DecoderLayer | None:
    """Describes a layer, without its FFN if that must be called. None means that all must be."""
    attention, mlp = parts["self_attn"], parts["mlp"]
    role = role_of(attention)
    if role not in (ATTENTION, NORMED_ATTENTION):
        return None
    own = attention._modules
    modules = [parts.get("input_layernorm"), parts.get("post_attention_layernorm")]
    if role == NORMED_ATTENTION:
        modules += own.get("q_norm"), own.get("k_norm")
    norms = [tw.RMSNorm(*terms) for one in modules if (terms := _norm_terms(one, x))]
    projections = [terms for name in _PROJECTIONS if (terms := linear_terms(own.get(name)))]
    if len(norms) < len(modules) or len(projections) < len(_PROJECTIONS):
        return None
    query_norm, key_norm = norms[2:] or (None, None)
    ffn = mlp.terms() if role_of(mlp) == GatedFfn.role else None
    return decoder.DecoderLayer(
        norms[0], projections[:3], query_norm, key_norm, projections[3], norms[1], ffn
    )
