"""The modules that hold packed weights.

Each calls its operator directly, and through the dispatcher only while torch is compiling.
"""

from typing import Any

import torch
from torch import nn
from torch.compiler import is_compiling

import tilewright as tw
from tilewright.torch import handle
from tilewright.torch._kernels import gpt_oss_gate
from tilewright.torch._threads import on_torch_threads

FLOAT_TYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}

_linear = on_torch_threads(tw.linear)
_moe = on_torch_threads(tw.moe)


def _fits_bfloat16(weight: Any) -> bool:
    """A few rows at a time, so that it needs little memory and most often stops at once."""
    parts = weight.split(256) if weight.ndim == 2 else weight
    return not any((part.view(torch.int32) & 0xFFFF).any() for part in parts)


class Stored:
    """One weight, [N, K] or [E, N, K], packed. Copies of a model share it, as it never changes."""

    def __init__(self, weight: Any, format: str | None) -> None:
        weight = weight.detach()
        if format is None:
            # Most checkpoints are bfloat16. Loaded as float32, they lose nothing by going back.
            narrow = weight.dtype == torch.float32 and _fits_bfloat16(weight)
            self.packed = tw.pack(weight.bfloat16() if narrow else weight)
        elif format in FLOAT_TYPES:
            self.packed = tw.pack(weight.to(FLOAT_TYPES[format]))
        else:
            self.packed = tw.quantize(weight, format)
        self.handle = handle(self.packed)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Stored":
        return self


class Packed(nn.Module):  # type: ignore[misc]
    """A module whose weights are not tensors."""

    def __init__(self, stored: Stored, dtype: Any) -> None:
        super().__init__()
        self.stored = stored
        # It follows `model.to(dtype)`, and answers `model.dtype` if no other parameter is left.
        self.like = nn.Parameter(torch.empty(0, dtype=dtype), requires_grad=False)

    def unpacked(self) -> Any:
        return torch.from_numpy(self.stored.packed.dequantize()).to(self.like.dtype)

    def extra_repr(self) -> str:
        return f"{self.stored.packed.shape}, {self.stored.packed.dtype}"

    def _load_from_state_dict(self, *_: Any, **_options: Any) -> None:
        raise RuntimeError("an accelerated model's weights are packed; load them before that")

    def _save_to_state_dict(self, *_: Any, **_options: Any) -> None:
        raise RuntimeError(
            "an accelerated model has no state_dict, as its weights are packed; "
            "save the model before tilewright.hf.accelerate"
        )


class PackedLinear(Packed):
    """For `nn.Linear`, or for GPT-2's `Conv1D`, whose weight is `transposed`."""

    def __init__(self, stored: Stored, dtype: Any, bias: Any, transposed: bool) -> None:
        super().__init__(stored, dtype)
        self.out_features, self.in_features = stored.packed.shape
        self.bias = bias
        self.transposed = transposed

    @property
    def weight(self) -> Any:
        """A copy, made anew each time, for code that reads it."""
        return self.unpacked().T if self.transposed else self.unpacked()

    def forward(self, x: Any) -> Any:
        if is_compiling():
            return torch.ops.tilewright.linear(x, self.stored.handle, self.bias)
        return _linear(x, self.stored.packed, self.bias)


class PackedEmbedding(Packed):
    """Reads its rows from the output layer that it is tied to, and multiplies them by `scale`."""

    def __init__(self, stored: Stored, dtype: Any, padding_idx: int | None, scale: Any) -> None:
        super().__init__(stored, dtype)
        self.num_embeddings, self.embedding_dim = stored.packed.shape
        self.padding_idx = padding_idx
        self.register_buffer("embed_scale", scale, persistent=False)

    @property
    def weight(self) -> Any:
        """A copy, made anew each time, for code that reads it."""
        return self.unpacked()

    def forward(self, ids: Any) -> Any:
        dtype = self.like.dtype
        rows = torch.ops.tilewright.embedding(ids, self.stored.handle, out_dtype=dtype)
        return rows if self.embed_scale is None else rows * self.embed_scale.to(dtype)


class PackedMoe(Packed):
    """The experts of Mixtral, Qwen-MoE and their like."""

    def __init__(self, stock: Any, format: str | None, activation: str) -> None:
        super().__init__(Stored(stock.gate_up_proj, format), stock.down_proj.dtype)
        self.down = Stored(stock.down_proj, format)
        self.num_experts = stock.num_experts
        self.activation = activation

    def forward(self, hidden_states: Any, top_k_index: Any, top_k_weights: Any) -> Any:
        routes = top_k_index, top_k_weights
        if is_compiling():
            weights = self.stored.handle, self.down.handle
            return torch.ops.tilewright.moe(
                hidden_states, *weights, *routes, activation=self.activation
            )
        weights = self.stored.packed, self.down.packed
        return _moe(hidden_states, *weights, *routes, activation=self.activation)


class PackedGptOssMoe(Packed):
    """gpt-oss holds its experts transposed, with the columns of gate and up interleaved."""

    def __init__(self, stock: Any, format: str | None) -> None:
        gate_up = stock.gate_up_proj.mT
        super().__init__(Stored(gate_up[:, 0::2], format), gate_up.dtype)
        self.up = Stored(gate_up[:, 1::2], format)
        self.down = Stored(stock.down_proj.mT, format)
        self.gate_bias = nn.Parameter(stock.gate_up_proj_bias[:, 0::2].contiguous())
        self.up_bias = nn.Parameter(stock.gate_up_proj_bias[:, 1::2].contiguous())
        self.down_bias = stock.down_proj_bias
        self.num_experts, self.alpha, self.limit = stock.num_experts, stock.alpha, stock.limit

    def forward(self, hidden_states: Any, router_indices: Any, routing_weights: Any) -> Any:
        routes = router_indices, routing_weights
        biases = {"gate_bias": self.gate_bias, "up_bias": self.up_bias, "down_bias": self.down_bias}
        if is_compiling():
            weights = self.stored.handle, self.down.handle
            gate = {
                "activation": "gpt_oss",
                "gpt_oss_alpha": self.alpha,
                "gpt_oss_limit": self.limit,
            }
            return torch.ops.tilewright.moe(
                hidden_states, *weights, *routes, up=self.up.handle, **gate, **biases
            )
        weights = self.stored.packed, self.down.packed
        gated = gpt_oss_gate(self.alpha, self.limit)
        return _moe(hidden_states, *weights, *routes, up=self.up.packed, activation=gated, **biases)
