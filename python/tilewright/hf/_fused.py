"""Fused `forward`s for norms, FFNs and decoder layers.

Each is mixed into a module's own class, so the module keeps its parameters, children and hooks,
`isinstance` holds, and the stock `forward` is there for the calls that a fused one cannot serve.
"""

import functools
from typing import Any

import torch
from torch import nn
from torch.compiler import is_compiling

import tilewright as tw
from tilewright.hf import _attention, _cache
from tilewright.hf._packed import PackedLinear
from tilewright.torch._threads import on_torch_threads

_rms_norm = on_torch_threads(tw.rms_norm)
_layer_norm = on_torch_threads(tw.layer_norm)
_ffn = on_torch_threads(tw.ffn)


@functools.cache
def _fused_class(mixin: type, stock: type) -> type:
    return type(f"Fused{stock.__name__}", (mixin, stock), {"__module__": __name__})


def fuse(module: Any, mixin: type, **attributes: Any) -> None:
    stock: type = type(module)
    module.__class__ = _fused_class(mixin, stock)
    vars(module).update(attributes)


def is_unobserved(module: Any) -> bool:
    """Whether nobody would notice if its work were done without calling it."""
    return not (module._forward_hooks or module._forward_pre_hooks or "forward" in module.__dict__)


def _are_plain(kind: type, *modules: Any) -> bool:
    """False once a user has hooked or wrapped any, as an adapter does."""
    return all(isinstance(module, kind) and is_unobserved(module) for module in modules)


class Fused(nn.Module):  # type: ignore[misc]
    """The base of the mixins."""


class RMSNorm(Fused):
    def terms(self) -> tuple[Any, float]:
        return self.weight, self.variance_epsilon

    def forward(self, hidden_states: Any) -> Any:
        operator = torch.ops.tilewright.rms_norm if is_compiling() else _rms_norm
        return operator(hidden_states, *self.terms())


class GemmaRMSNorm(RMSNorm):
    def terms(self) -> tuple[Any, float]:
        return self.weight.float() + 1, self.eps


class LayerNorm(Fused):
    def forward(self, input: Any) -> Any:
        operator = torch.ops.tilewright.layer_norm if is_compiling() else _layer_norm
        return operator(input, self.weight, self.bias, self.eps)


def _feed_forward(x: Any, up: Any, down: Any, gate: Any = None, **options: Any) -> Any:
    compiling = is_compiling()
    form = "handle" if compiling else "packed"
    if gate is not None:
        options.update(gate=getattr(gate.stored, form), gate_bias=gate.bias)
    weights = getattr(up.stored, form), getattr(down.stored, form)
    operator = torch.ops.tilewright.ffn if compiling else _ffn
    return operator(x, *weights, up_bias=up.bias, down_bias=down.bias, **options)


class GatedFfn(Fused):
    fused_activation: str

    def projections(self) -> tuple[Any, Any, Any] | None:
        """None if they must be called one by one."""
        parts = self._modules
        three = parts["up_proj"], parts["down_proj"], parts["gate_proj"]
        return three if _are_plain(PackedLinear, *three) and is_unobserved(self.act_fn) else None

    def forward(self, x: Any) -> Any:
        three = self.projections()
        if three is None:
            return super().forward(x)
        return _feed_forward(x, *three, activation=self.fused_activation)


class Gpt2Ffn(Fused):
    fused_activation: str

    def forward(self, hidden_states: Any) -> Any:
        two = self.c_fc, self.c_proj
        if not (_are_plain(PackedLinear, *two) and is_unobserved(self.act)):
            return super().forward(hidden_states)
        return self.dropout(_feed_forward(hidden_states, *two, activation=self.fused_activation))


class DecoderLayer(Fused):
    """A layer of Llama's shape, with no pass over the activations outside our operators.

    It looks children up in `_modules`, as `nn.Module.__getattr__` would be much of a decode's time.
    """

    def forward(self, hidden_states: Any, *args: Any, **kwargs: Any) -> Any:
        # The argument has both names in transformers 5.
        cache = kwargs.get("cache", kwargs.get("past_key_values"))
        if is_compiling() or args or not self._can_fuse(hidden_states, cache, kwargs):
            return super().forward(hidden_states, *args, **kwargs)
        return _run_layer(self._modules, hidden_states, cache, kwargs)

    def _can_fuse(self, x: Any, cache: Any, kwargs: dict[str, Any]) -> bool:
        parts = self._modules
        attention = parts["self_attn"]
        inner = attention._modules
        norms = [parts["input_layernorm"], parts["post_attention_layernorm"]]
        norms += (inner[name] for name in ("q_norm", "k_norm") if name in inner)
        return (
            not self.training
            and x.ndim == 3
            and x.numel() > 0
            and _cache.is_dynamic(cache)
            and kwargs.get("position_embeddings") is not None
            and is_unobserved(attention)
            and _are_plain(PackedLinear, *(inner.get(f"{name}_proj") for name in "qkvo"))
            and _are_plain(RMSNorm, *norms)
            and attention.config._attn_implementation == _attention.NAME
        )


def _self_attention(attention: Any, x: Any, cache: Any, kwargs: dict[str, Any]) -> Any:
    """Up to the output projection."""
    parts = attention._modules
    batch, length, _ = x.shape
    cos, sin = kwargs["position_embeddings"]
    rotation = _attention.rotation(cos, sin, batch)

    def heads(name: str) -> Any:
        projection = parts[f"{name}_proj"]
        y = tw.linear(x, projection.stored.packed, projection.bias)
        y = y.view(batch, length, -1, attention.head_dim)
        if norm := parts.get(f"{name}_norm"):
            y = tw.rms_norm(y, *norm.terms())
        return (y if name == "v" else _attention.rotate(y, rotation)).transpose(1, 2)

    query, key, value = heads("q"), heads("k"), heads("v")
    if cache is not None:
        key, value = _cache.append(cache, attention.layer_idx, key, value)
    mask = kwargs.get("attention_mask")
    options = {name: kwargs[name] for name in ("is_causal", "output_attentions") if name in kwargs}
    out, _ = _attention.attend(
        attention, query, key, value, mask, scaling=attention.scaling, **options
    )
    return out.view(batch, length, -1)


@on_torch_threads
def _run_layer(parts: dict[str, Any], x: Any, cache: Any, kwargs: dict[str, Any]) -> Any:
    attention, mlp = parts["self_attn"], parts["mlp"]
    normed = tw.rms_norm(x, *parts["input_layernorm"].terms())
    attended = _self_attention(attention, normed, cache, kwargs)
    output = attention._modules["o_proj"]
    x = tw.linear(attended, output.stored.packed, output.bias, residual=x)

    terms = parts["post_attention_layernorm"].terms()
    three = mlp.projections() if _are_plain(GatedFfn, mlp) else None
    if three is None:
        return x + mlp(tw.rms_norm(x, *terms))
    norm = tw.RMSNorm(*terms)
    return _feed_forward(x, *three, activation=mlp.fused_activation, norm=norm, residual=x)
