"""Fused `forward`s for the modules that own packed weights.

Each calls its operator directly, and through the dispatcher only while torch is compiling.
"""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import nn
from torch.compiler import is_compiling

import tilewright as tw
from tilewright.hf._activations import activation_of
from tilewright.hf._mixin import Fused
from tilewright.hf._parameter import Order, PackedParameter
from tilewright.hf._stock import role_of, runs_stock_code
from tilewright.torch._kernels import gpt_oss_gate
from tilewright.torch._threads import on_torch_threads

_linear = on_torch_threads(tw.linear)
_moe = on_torch_threads(tw.moe)

# These implementations of experts all compute the same. Any other is the user's own.
_STOCK_EXPERTS = (None, "eager", "auto", "batched_mm", "grouped_mm")


def _operand(weight: Any, order: Order) -> Any:
    """The weight as an operator takes it, or None if only the stock code can use it."""
    if type(weight) is not PackedParameter or weight.order != order:
        return None
    if torch.is_grad_enabled() and weight.requires_grad:
        return None
    return weight.handle if is_compiling() else weight.stored.operand()


class Packed(Fused):
    """A module with packed parameters. This suffices for an embedding, as they look up rows."""

    role = "embedding"

    def _apply(self, fn: Callable[[Any], Any], recurse: bool = True) -> Any:
        """Converts packed parameters in place. torch would replace them, and so undo ties."""
        parameters = self._parameters.items()
        packed = {name: each for name, each in parameters if isinstance(each, PackedParameter)}
        self._parameters.update(dict.fromkeys(packed))
        try:
            super()._apply(fn, recurse)
            for name, parameter in packed.items():
                packed[name] = _converted(parameter, fn)
        finally:
            self._parameters.update(packed)
        return self


def _converted(parameter: Any, convert: Callable[[Any], Any]) -> Any:
    with torch.no_grad():
        value = convert(parameter)
    if value is parameter:
        return parameter
    try:
        parameter.data = value
    except RuntimeError:  # It cannot be packed, and a compiled graph keeps it from changing class.
        return nn.Parameter(value, parameter.requires_grad)
    del value
    if isinstance(parameter, PackedParameter):
        parameter.stored.close()
    return parameter


class Linear(Packed):
    role = "linear"
    order: ClassVar[Order] = "rows"

    def terms(self) -> tuple[Any, Any] | None:
        """The weight and bias for an operator, or None if only the stock code can use them."""
        parameters = self._parameters
        weight = _operand(parameters.get("weight"), self.order)
        return None if weight is None or "bias" not in parameters else (weight, parameters["bias"])

    def forward(self, input: Any) -> Any:
        terms = self.terms() if runs_stock_code(self) else None
        if terms is None:
            return super().forward(input)
        return (torch.ops.tilewright.linear if is_compiling() else _linear)(input, *terms)


class Conv1D(Linear):
    """GPT-2's linear layer, whose weight is transposed."""

    order = "columns"


def linear_terms(module: Any) -> tuple[Any, Any] | None:
    """A child's weight and bias, or None if it must be called."""
    return module.terms() if role_of(module) == "linear" else None


class Experts(Packed):
    """The base of the expert modules.

    `orders` has the layouts of `gate_up_proj` and `down_proj`.
    """

    role = "experts"
    orders: ClassVar[tuple[Order, Order]]
    flags: ClassVar[dict[str, bool]]
    """The attributes that tell transformers' shared implementations what the experts compute."""

    def weights(self) -> tuple[Any, Any] | None:
        """Returns the experts' two weights, or None if only the stock code can run them."""
        own, parameters = self.__dict__, self._parameters
        implementation = getattr(own.get("config"), "_experts_implementation", None)
        if not runs_stock_code(self) or implementation not in _STOCK_EXPERTS:
            return None
        for name, value in self.flags.items():
            if own.get(name, value) != value:
                return None
        gate_up = _operand(parameters.get("gate_up_proj"), self.orders[0])
        down = _operand(parameters.get("down_proj"), self.orders[1])
        return None if gate_up is None or down is None else (gate_up, down)


class MixtralExperts(Experts):
    """The experts of Mixtral, Qwen-MoE and similar models."""

    orders = "rows", "rows"
    flags: ClassVar = {
        "has_gate": True,
        "has_bias": False,
        "is_transposed": False,
        "has_post_expert_norm": False,
    }

    def forward(self, hidden_states: Any, top_k_index: Any, top_k_weights: Any) -> Any:
        activation = activation_of(self._modules.get("act_fn"))
        weights = self.weights() if activation else None
        if weights is None:
            return super().forward(hidden_states, top_k_index, top_k_weights)
        operator = torch.ops.tilewright.moe if is_compiling() else _moe
        return operator(hidden_states, *weights, top_k_index, top_k_weights, activation=activation)


class GptOssExperts(Experts):
    """gpt-oss holds its experts transposed, with the columns of gate and up interleaved."""

    orders = "interleaved", "columns"
    flags: ClassVar = MixtralExperts.flags | {"has_bias": True, "is_transposed": True}

    def forward(self, hidden_states: Any, router_indices: Any, routing_weights: Any) -> Any:
        routes = router_indices, routing_weights
        weights = self.weights()
        if weights is None:
            return super().forward(hidden_states, *routes)
        both = self.gate_up_proj_bias
        biases = {
            "gate_bias": both[:, 0::2],
            "up_bias": both[:, 1::2],
            "down_bias": self.down_proj_bias,
        }
        if is_compiling():
            gate = {"gpt_oss_alpha": self.alpha, "gpt_oss_limit": self.limit}
            return torch.ops.tilewright.moe(
                hidden_states, *weights, *routes, activation="gpt_oss", **gate, **biases
            )
        gated = gpt_oss_gate(self.alpha, self.limit)
        return _moe(hidden_states, *weights, *routes, activation=gated, **biases)
