"""Fused `forward`s for norms, FFNs and decoder layers.

Each reads its parts and attributes at every call, and runs the stock `forward` if any part is no
longer one that it can compute.
"""

from typing import Any

import torch
from torch.compiler import is_compiling

import tilewright as tw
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
        operator = torch.ops.tilewright.rms_norm if is_compiling() else _rms_norm
        return operator(hidden_states, *terms)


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


def _ffn_terms(up: Any, down: Any, act: Any) -> dict[str, Any] | None:
    """The arguments of `ffn` for those children, or None if they must be called one by one."""
    up, down, activation = linear_terms(up), linear_terms(down), activation_of(act)
    if up is None or down is None or activation is None:
        return None
    return {
        "up": up[0],
        "down": down[0],
        "up_bias": up[1],
        "down_bias": down[1],
        "activation": activation,
    }


class GatedFfn(Fused):
    role = "gated FFN"

    def terms(self) -> dict[str, Any] | None:
        parts = self._modules
        terms = _ffn_terms(parts.get("up_proj"), parts.get("down_proj"), parts.get("act_fn"))
        gate = linear_terms(parts.get("gate_proj"))
        if terms is None or gate is None:
            return None
        terms["gate"], terms["gate_bias"] = gate
        return terms

    def forward(self, x: Any) -> Any:
        terms = self.terms() if runs_stock_code(self) else None
        if terms is None:
            return super().forward(x)
        return (torch.ops.tilewright.ffn if is_compiling() else _ffn)(x, **terms)


class Gpt2Ffn(Fused):
    role = "GPT-2 FFN"

    def forward(self, hidden_states: Any) -> Any:
        parts = self._modules
        terms = _ffn_terms(parts.get("c_fc"), parts.get("c_proj"), parts.get("act"))
        if terms is None or not runs_stock_code(self):
            return super().forward(hidden_states)
        operator = torch.ops.tilewright.ffn if is_compiling() else _ffn
        return self.dropout(operator(hidden_states, **terms))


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
    first = _norm_terms(parts.get("input_layernorm"), x)
    second = _norm_terms(parts.get("post_attention_layernorm"), x)
    mlp = parts.get("mlp")
    if first is None or second is None or mlp is None or x.ndim != 3 or x.numel() == 0:
        return None
    x = _add_attention(parts.get("self_attn"), x, first, kwargs)
    if x is None:
        return None
    terms = mlp.terms() if role_of(mlp) == GatedFfn.role else None
    if terms is None:
        return x + mlp(tw.rms_norm(x, *second))
    return tw.ffn(x, norm=tw.RMSNorm(*second), residual=x, **terms)


def _add_attention(attention: Any, x: Any, norm: Any, kwargs: dict[str, Any]) -> Any:
    """x + attention(norm(x)). Returns None, and has changed nothing, if it must be called."""
    role = role_of(attention)
    if role not in (ATTENTION, NORMED_ATTENTION) or not _attention.is_used_by(attention):
        return None
    if attention.training and attention.attention_dropout:
        return None
    parts = attention._modules
    q, k, v, o = [linear_terms(parts.get(name)) for name in _PROJECTIONS]
    if q is None or k is None or v is None or o is None:
        return None
    q_norm = k_norm = None
    if role == NORMED_ATTENTION:
        q_norm, k_norm = _norm_terms(parts.get("q_norm"), x), _norm_terms(parts.get("k_norm"), x)
        if q_norm is None or k_norm is None:
            return None
    batch, length, _ = x.shape
    head_dim = attention.head_dim
    rotation = _rotary.rotation(kwargs.get("position_embeddings"), batch, length, head_dim)
    # The argument has both names in transformers 5.
    cache = kwargs.get("cache", kwargs.get("past_key_values"))
    if rotation is None or not _cache.is_dynamic(cache):
        return None

    normed = tw.rms_norm(x, *norm)

    def heads(projection: Any, head_norm: Any, rotated: bool) -> Any:
        y = tw.linear(normed, *projection).view(batch, length, -1, head_dim)
        if head_norm is not None:
            y = tw.rms_norm(y, *head_norm)
        return (_rotary.rotate(y, rotation) if rotated else y).transpose(1, 2)

    query, key, value = heads(q, q_norm, True), heads(k, k_norm, True), heads(v, None, False)
    if cache is not None:
        key, value = _cache.append(cache, attention.layer_idx, key, value)
    options: dict[str, Any] = {"attention_mask": None, **kwargs}
    out, _ = _attention.attend(attention, query, key, value, scaling=attention.scaling, **options)
    return tw.linear(out.view(batch, length, -1), *o, residual=x)
