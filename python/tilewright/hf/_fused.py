"""Fused `forward`s for norms and FFNs.

Each reads its parts and attributes at every call, and runs the stock `forward` if any part is no
longer one that it can compute.
"""

from typing import Any

import torch
from torch.compiler import is_compiling

import tilewright as tw
from tilewright._ops.layer import DenseFfn, Norm
from tilewright._ops.rows import ZeroCentredRMSNorm
from tilewright.hf._activations import activation_of
from tilewright.hf._adapters import projection_of
from tilewright.hf._mixin import Fused
from tilewright.hf._stock import needs_gradient, runs_stock_code
from tilewright.torch._threads import on_torch_threads

_rms_norm = on_torch_threads(tw.rms_norm)
_layer_norm = on_torch_threads(tw.layer_norm)
_ffn = on_torch_threads(tw.ffn)

_FFN_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


def rms_norm(x: Any, weight: Any, eps: float, **options: Any) -> Any:
    return (torch.ops.tilewright.rms_norm if is_compiling() else _rms_norm)(
        x, weight, eps, **options
    )


class RMSNorm(Fused):
    role = "RMS norm"

    def terms(self, dtype: Any) -> tuple[Any, float] | None:
        """The weight and epsilon for an operator, or None if only the stock code can use them."""
        weight = self._parameters.get("weight")
        # The stock code promotes its result to the weight's type.
        if weight is None or weight.dtype is not dtype or weight.ndim != 1:
            return None
        return weight, self.variance_epsilon

    def as_norm(self, dtype: Any) -> Norm | None:
        terms = self.terms(dtype)
        return terms and tw.RMSNorm(*terms)

    def forward(self, hidden_states: Any) -> Any:
        usable = hidden_states.dtype is not torch.float64 and runs_stock_code(self)
        terms = self.terms(hidden_states.dtype) if usable else None
        if terms is None or needs_gradient(hidden_states, terms[0]):
            return super().forward(hidden_states)
        return rms_norm(hidden_states, *terms)


class GemmaRMSNorm(RMSNorm):
    def terms(self, dtype: Any) -> tuple[Any, float] | None:
        return self.weight.float() + 1, self.eps

    def as_norm(self, dtype: Any) -> Norm | None:
        weight = self._parameters.get("weight")
        return None if weight is None else ZeroCentredRMSNorm(weight, self.eps)


class LayerNorm(Fused):
    role = "layer norm"

    def as_norm(self, dtype: Any) -> Norm | None:
        own = self._parameters
        if len(self.normalized_shape) != 1 or not own.keys() >= {"weight", "bias"}:
            return None
        return tw.LayerNorm(own["weight"], own["bias"], self.eps)

    def forward(self, input: Any) -> Any:
        usable = input.dtype is not torch.float64 and len(self.normalized_shape) == 1
        if not (usable and runs_stock_code(self)) or needs_gradient(input, self.weight, self.bias):
            return super().forward(input)
        operator = torch.ops.tilewright.layer_norm if is_compiling() else _layer_norm
        return operator(input, self.weight, self.bias, self.eps)


def _feed_forward(x: Any, ffn: DenseFfn | None) -> Any:
    """Returns None if the children must be called, as they must for adapters and gradients."""
    if ffn is None:
        return None
    up, down, gate, activation = ffn
    projections = (up, down) if gate is None else (up, down, gate)
    if any(one.lora for one in projections) or needs_gradient(
        x, *(one.bias for one in projections)
    ):
        return None
    options = {} if gate is None else {"gate": gate.weight, "gate_bias": gate.bias}
    operator = torch.ops.tilewright.ffn if is_compiling() else _ffn
    return operator(
        x,
        up.weight,
        down.weight,
        up_bias=up.bias,
        down_bias=down.bias,
        activation=activation,
        **options,
    )


class GatedFfn(Fused):
    role = "gated FFN"

    def terms(self) -> DenseFfn | None:
        """The FFN for an operator, or None if its children must be called one by one."""
        parts = self._modules
        gate, up, down = (projection_of(parts.get(name)) for name in _FFN_PROJECTIONS)
        activation = activation_of(parts.get("act_fn"))
        if gate is None or up is None or down is None or activation is None:
            return None
        return DenseFfn(up, down, gate, activation)

    def forward(self, x: Any) -> Any:
        out = _feed_forward(x, self.terms() if runs_stock_code(self) else None)
        return super().forward(x) if out is None else out


class Gpt2Ffn(Fused):
    role = "GPT-2 FFN"

    def forward(self, hidden_states: Any) -> Any:
        parts = self._modules
        up, down = projection_of(parts.get("c_fc")), projection_of(parts.get("c_proj"))
        activation = activation_of(parts.get("act"))
        if up is None or down is None or activation is None or not runs_stock_code(self):
            return super().forward(hidden_states)
        out = _feed_forward(hidden_states, DenseFfn(up, down, None, activation))
        return super().forward(hidden_states) if out is None else self.dropout(out)
