"""Fused `forward`s for the modules that own packed weights.

Each calls its operator directly, and through the dispatcher only while torch is compiling.
"""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import nn
from torch.compiler import is_compiling

import tilewright as tw
from tilewright._ops import layer
from tilewright.hf._activations import activation_of
from tilewright.hf._mixin import Fused
from tilewright.hf._parameter import Order, PackedParameter
from tilewright.hf._stock import needs_gradient, role_of, runs_stock_code
from tilewright.torch._handles import handle_of_source
from tilewright.torch._kernels import gpt_oss_gate
from tilewright.torch._threads import on_torch_threads

_linear = on_torch_threads(tw.linear)
_moe = on_torch_threads(tw.moe)

EXPERT_WEIGHTS = ("gate_up_proj", "down_proj")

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
        if not is_compiling() and not needs_gradient(input, terms[1]):
            return _linear(input, *terms)
        return torch.ops.tilewright.linear(input, self._parameters["weight"].handle, terms[1])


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

    def options(self) -> dict[str, Any] | None:
        """Returns the other arguments of `moe`, or None if only the stock code knows them."""
        raise NotImplementedError

    def gated(self, gate: Any, up: Any) -> Any:
        """The activation, in torch's operators."""
        raise NotImplementedError

    def terms(self) -> layer.Experts | None:
        weights, options = self.weights(), self.options()
        if weights is None or options is None:
            return None
        gate_up, down = (
            tuple(one) if isinstance(one, tw.PackedExperts) else one for one in weights
        )
        return layer.Experts(gate_up, down, **options)

    def compute(self, x: Any, ids: Any, shares: Any) -> Any:
        """Returns None if only the stock code can run the experts."""
        weights, options = self.weights(), self.options()
        if weights is None or options is None:
            return None
        if needs_gradient(x, shares, *self._parameters.values()):
            is_packed = all(isinstance(one, tw.PackedExperts) for one in weights)
            return self._one_by_one(x, ids, shares, weights, options) if is_packed else None
        operator = torch.ops.tilewright.moe if is_compiling() else _moe
        return operator(x, *weights, ids, shares, **options)

    def _one_by_one(self, x: Any, ids: Any, shares: Any, weights: Any, options: Any) -> Any:
        """Runs each expert through `linear`, which passes gradients on."""

        def linear(x: Any, packed: Any) -> Any:
            return torch.ops.tilewright.linear(
                x, handle_of_source(lambda: packed, packed.shape, (0, 0))
            )

        def biased(values: Any, name: str, expert: int) -> Any:
            return values + options[name][expert] if name in options else values

        out = torch.zeros_like(x)
        for expert in ids[ids < len(weights[0])].unique().tolist():
            tokens, choices = torch.where(ids == expert)
            gate, up = linear(x[tokens], weights[0][expert]).chunk(2, -1)
            inner = self.gated(biased(gate, "gate_bias", expert), biased(up, "up_bias", expert))
            own = biased(linear(inner, weights[1][expert]), "down_bias", expert)
            out.index_add_(0, tokens, (own * shares[tokens, choices, None]).to(out.dtype))
        return out


class MixtralExperts(Experts):
    """The experts of Mixtral, Qwen-MoE and similar models."""

    orders = "rows", "rows"
    flags: ClassVar = {
        "has_gate": True,
        "has_bias": False,
        "is_transposed": False,
        "has_post_expert_norm": False,
    }

    def options(self) -> dict[str, Any] | None:
        activation = activation_of(self._modules.get("act_fn"))
        return None if activation is None else {"activation": activation}

    def gated(self, gate: Any, up: Any) -> Any:
        return self.act_fn(gate) * up

    def forward(self, hidden_states: Any, top_k_index: Any, top_k_weights: Any) -> Any:
        out = self.compute(hidden_states, top_k_index, top_k_weights)
        return super().forward(hidden_states, top_k_index, top_k_weights) if out is None else out


class GptOssExperts(Experts):
    """gpt-oss holds its experts transposed, with the columns of gate and up interleaved."""

    orders = "interleaved", "columns"
    flags: ClassVar = MixtralExperts.flags | {"has_bias": True, "is_transposed": True}

    def options(self) -> dict[str, Any] | None:
        both = self.gate_up_proj_bias
        biases = {
            "gate_bias": both[:, 0::2],
            "up_bias": both[:, 1::2],
            "down_bias": self.down_proj_bias,
        }
        if is_compiling():
            return biases | {
                "activation": "gpt_oss",
                "gpt_oss_alpha": self.alpha,
                "gpt_oss_limit": self.limit,
            }
        return biases | {"activation": gpt_oss_gate(self.alpha, self.limit)}

    def gated(self, gate: Any, up: Any) -> Any:
        return self._apply_gate(torch.stack((gate, up), -1).flatten(-2))

    def forward(self, hidden_states: Any, router_indices: Any, routing_weights: Any) -> Any:
        out = self.compute(hidden_states, router_indices, routing_weights)
        return (
            super().forward(hidden_states, router_indices, routing_weights) if out is None else out
        )
