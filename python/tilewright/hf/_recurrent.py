"""Fused `forward`s for the layers that carry a state: gated delta networks and Mamba-2's mixer.

They call their projections and their norm as the stock code does, so those may be hooked or
adapted.
"""

import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import torch
from torch.compiler import is_compiling
from torch.nn import functional

import tilewright as tw
from tilewright.hf._fused import rms_norm
from tilewright.hf._mixin import Fused
from tilewright.hf._stock import needs_gradient, runs_stock_code
from tilewright.torch._threads import on_torch_threads

SILU = ("silu", "swish")
_CONVOLUTION = (
    "apply_mask_to_padding_states",
    "causal_conv1d_forward",
    "causal_conv1d_fn",
    "causal_conv1d_update",
)

# The stock code deals with packed sequences, and with the cache's earlier name.
STOCK_ARGUMENTS = ("cu_seq_lens_q", "cu_seqlens", "seq_idx", "cache_params")


def _stateful(name: str) -> Callable[..., Any]:
    """Returns an operator that overwrites its `state` if it `updates`."""
    eager = on_torch_threads(getattr(tw, name))

    def run(*args: Any, state: Any, updates: bool = True, **options: Any) -> Any:
        if not is_compiling():
            return eager(*args, state=state, state_out=state if updates else None, **options)
        out, last = getattr(torch.ops.tilewright, name)(*args, state=state, **options)
        return out, state.copy_(last) if updates and state is not None else last

    return run


_causal_conv1d, _gated_delta_rule, _ssd_scan = map(
    _stateful, ("causal_conv1d", "gated_delta_rule", "ssd_scan")
)


def _without_padding(x: Any, mask: Any) -> Any:
    return x if mask is None else (x * mask[:, :, None]).to(x.dtype)


class NormThenGate(Fused):
    """The norm of a gated delta network."""

    role = "gated RMS norm"

    def forward(self, hidden_states: Any, gate: Any) -> Any:
        usable = self.weight.dtype is hidden_states.dtype is not torch.float64
        if not (usable and self.activation in SILU and runs_stock_code(self)) or needs_gradient(
            hidden_states, gate, self.weight
        ):
            return super().forward(hidden_states, gate)
        normed = rms_norm(hidden_states, self.weight, self.variance_epsilon)
        return normed.mul_(functional.silu(gate))


class GateThenNorm(Fused):
    """Mamba-2's norm, of each group of heads."""

    role = "gated RMS norm"

    def forward(self, hidden_states: Any, gate: Any = None) -> Any:
        if (
            gate is None
            or hidden_states.dtype is not torch.float32
            or not runs_stock_code(self)
            or needs_gradient(hidden_states, gate)
        ):
            return super().forward(hidden_states, gate)
        groups = (
            functional.silu(gate.float()).mul_(hidden_states).unflatten(-1, (-1, self.group_size))
        )
        return self.weight * rms_norm(groups, None, self.variance_epsilon).flatten(-2)


class StateShapes(NamedTuple):
    """Those of one sequence."""

    convolution: tuple[int, int]
    scan: tuple[int, int, int]


class Mixer(Fused):
    """The base of the layers. A short convolution comes before each one's recurrence."""

    role = "recurrent mixer"
    functions: ClassVar[tuple[str, ...]]
    """The functions in the stock class's module that `mix` stands in for."""

    projections: ClassVar[tuple[str, ...]]
    """The children that read the layer's input, in the order that a fused layer takes them."""

    norm_class: ClassVar[type[Fused]]

    def scan_shape(self) -> tuple[int, int, int]:
        raise NotImplementedError

    def state_shapes(self) -> StateShapes:
        channels, _, taps = self.conv1d.weight.shape
        return StateShapes((channels, taps), self.scan_shape())

    def mix(self, x: Any, state: Any, cache: Any, mask: Any) -> tuple[Any, Any]:
        """Returns the layer's output and its recurrent state, which may be `state` overwritten."""
        raise NotImplementedError

    def forward(
        self, hidden_states: Any, cache: Any = None, attention_mask: Any = None, **kwargs: Any
    ) -> Any:
        # To roll a cache back, as assisted generation does, the stock code keeps several states.
        usable = (
            runs_stock_code(self)
            and hidden_states.dtype is not torch.float64
            and not (torch.is_grad_enabled() and needs_gradient(hidden_states, *self.parameters()))
            and self.activation in SILU
            and all(kwargs.get(name) is None for name in STOCK_ARGUMENTS)
            and (cache is None or not cache.is_recording_past(self.layer_idx))
        )
        if not usable:
            given = {} if cache is None else {"cache": cache}
            return super().forward(hidden_states, attention_mask=attention_mask, **given, **kwargs)
        state = None if cache is None else cache.get_recurrent_state(self.layer_idx, state_idx=0)
        out, state = self.mix(
            _without_padding(hidden_states, attention_mask), state, cache, attention_mask
        )
        if cache is not None:
            cache.update_recurrent_state(state, self.layer_idx)
        return out

    def convolve(self, x: Any, cache: Any) -> Any:
        """x is [B, L, channels]. As in the stock code, one token updates the cache in place."""
        layer, weight, bias = self.layer_idx, self.conv1d.weight, self.conv1d.bias
        state = None if cache is None else cache.get_conv_state(layer, state_idx=0)
        is_step = state is not None and x.shape[1] == 1
        out, _ = _causal_conv1d(x, weight, bias, state=state, updates=is_step, activation="silu")
        if is_step:
            cache.increase_count(layer, 0)
        elif cache is not None:
            cache.update_conv_state(x.mT, layer, state_idx=0, conv_kernel_size=weight.shape[-1])
        return out


class GatedDeltaNet(Mixer):
    """Qwen3.5's."""

    functions = (
        *_CONVOLUTION,
        "torch_chunk_gated_delta_rule",
        "torch_recurrent_gated_delta_rule",
        "l2norm",
    )
    projections: ClassVar[tuple[str, ...]] = ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a")
    norm_class = NormThenGate

    def scan_shape(self) -> tuple[int, int, int]:
        return self.num_v_heads, self.head_k_dim, self.head_v_dim

    def project(self, x: Any) -> tuple[Any, Any, Any, Any]:
        """Returns the queries, keys and values side by side, the output's gate, and b and a."""
        return self.in_proj_qkv(x), self.in_proj_z(x), self.in_proj_b(x), self.in_proj_a(x)

    def mix(self, x: Any, state: Any, cache: Any, mask: Any) -> tuple[Any, Any]:
        qkv, z, b, a = self.project(x)
        q, k, v = self.convolve(qkv, cache).split([self.key_dim, self.key_dim, self.value_dim], -1)
        q, k = (one.unflatten(-1, (-1, self.head_k_dim)) for one in (q, k))
        g = -self.A_log.float().exp() * functional.softplus(a.float() + self.dt_bias)
        size = self.head_v_dim
        out, state = _gated_delta_rule(
            q, k, v.unflatten(-1, (-1, size)), g, b.sigmoid(), state=state, qk_l2norm=True
        )
        out = self.norm(out.view(-1, size), z.reshape(-1, size))
        return self.out_proj(out.reshape(*x.shape[:2], self.value_dim)), state


class InterleavedGatedDeltaNet(GatedDeltaNet):
    """Qwen3-Next's, whose projections have the parts of each key head together."""

    projections = ("in_proj_qkvz", "in_proj_ba")

    def project(self, x: Any) -> tuple[Any, Any, Any, Any]:
        *qkv, z, b, a = self.fix_query_key_value_ordering(self.in_proj_qkvz(x), self.in_proj_ba(x))
        return torch.cat([one.flatten(2) for one in qkv], -1), z, b, a


class Mamba2Mixer(Mixer):
    functions = (
        *_CONVOLUTION,
        "mamba2_scan_forward",
        "mamba2_chunk_scan",
        "mamba2_selective_state_update",
    )
    projections = ("in_proj",)
    norm_class = GateThenNorm

    def scan_shape(self) -> tuple[int, int, int]:
        return self.num_heads, self.head_dim, self.ssm_state_size

    def mix(self, x: Any, state: Any, cache: Any, mask: Any) -> tuple[Any, Any]:
        inner, states = self.intermediate_size, self.n_groups * self.ssm_state_size
        gate, mixed, dt = self.in_proj(x).split([inner, self.conv_dim, self.num_heads], -1)
        values, b, c = _without_padding(self.convolve(mixed, cache), mask).split(
            [inner, states, states], -1
        )
        b, c = (one.unflatten(-1, (self.n_groups, -1)) for one in (b, c))
        dt = functional.softplus(dt.float() + self.dt_bias)
        least, most = self.time_step_limit
        # The stock code applies no limit in a single step.
        if (least > 0 or most < math.inf) and (state is None or x.shape[1] > 1):
            dt = dt.clamp(least, most)
        values, a = values.unflatten(-1, (self.num_heads, -1)), -self.A_log.float().exp()
        out, state = _ssd_scan(values, dt, a, b, c, d=self.D, state=state, out_dtype=torch.float32)
        return self.out_proj(self.norm(out.flatten(2), gate).to(x.dtype)), state
