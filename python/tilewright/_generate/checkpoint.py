"""What the decoder needs of a model's files, whatever their format."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright._generate.text import Text

ARCHITECTURES = ("llama", "qwen2", "qwen3", "qwen3_moe")


@dataclass(frozen=True)
class Config:
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    context: int
    eps: float
    frequencies: NDArray[np.float64]
    """By how much each pair of a head turns from one position to the next."""

    rope_scale: float = 1.0
    interleaved: bool = False
    top_k: int = 0
    renormalize: bool = True


@dataclass(frozen=True)
class Stored:
    """Rows of a tensor: floats, or the bytes of a GGUF type."""

    data: NDArray[Any]
    columns: int
    gguf_type: str | None = None


@dataclass(frozen=True)
class Checkpoint:
    config: Config
    text: Text
    shapes: Mapping[str, tuple[int, ...]]
    """By transformers' names. Each expert has tensors of its own."""

    read: Callable[[str, slice], Stored]
    """Reads just these rows, and keeps none of the file in memory."""

    def require(self, name: str, *shape: int) -> None:
        if name not in self.shapes:
            raise ValueError(f"the model has no tensor {name}")
        if self.shapes[name] != shape:
            raise ValueError(
                f"the model's {name} has shape {list(self.shapes[name])}; "
                f"by its configuration it must be {list(shape)}"
            )


def check_architecture(name: object) -> None:
    if name not in ARCHITECTURES:
        known = ", ".join(ARCHITECTURES)
        raise ValueError(f"the model's architecture is '{name}'; it must be one of {known}")


def config_from(values: Mapping[str, Any]) -> Config:
    """From the keys of transformers' config.json."""

    def size(name: str, default: int | None = None) -> int:
        value = default if values.get(name) is None else values[name]
        if not isinstance(value, int) or value < 1:
            raise ValueError(f"the model's {name} is {value!r}; it must be a positive integer")
        return value

    check_architecture(values.get("model_type"))
    unsupported = {
        "quantization_config": "is quantised by another library; give its original, or a GGUF",
        "use_sliding_window": "has a sliding window, which this decoder lacks",
    }
    for name, fault in unsupported.items():
        if values.get(name):
            raise ValueError(f"the model {fault}")
    if values.get("hidden_act", "silu") != "silu":
        raise ValueError(f"the model's hidden_act is '{values['hidden_act']}'; it must be silu")

    hidden, heads = size("hidden_size"), size("num_attention_heads")
    kv_heads, head_dim = size("num_key_value_heads", heads), size("head_dim", hidden // heads)
    if heads % kv_heads != 0:
        raise ValueError(f"the model has {heads} heads; its {kv_heads} KV heads must divide them")
    context = size("max_position_embeddings")
    rope = {
        "rope_theta": values.get("rope_theta") or 1e4,
        "original_max_position_embeddings": context,
    }
    rope |= values.get("rope_scaling") or values.get("rope_parameters") or {}
    plain = {"partial_rotary_factor": 1, "mscale": None, "truncate": True}
    for name, usual in plain.items():
        if (value := {**values, **rope}.get(name)) not in (usual, None):
            raise ValueError(f"the model's RoPE has {name} {value}, which this decoder lacks")
    return Config(
        size("num_hidden_layers"),
        hidden,
        heads,
        kv_heads,
        head_dim,
        size("vocab_size"),
        context,
        float(values.get("rms_norm_eps", 1e-6)),
        *_rotation(head_dim, rope),
        top_k=size("num_experts_per_tok") if values["model_type"] == "qwen3_moe" else 0,
        renormalize=bool(values.get("norm_topk_prob")),
    )


def _rotation(head_dim: int, rope: Mapping[str, Any]) -> tuple[NDArray[np.float64], float]:
    """The frequencies, and the scale of the table. Scaling slows the pairs that turn slowly."""
    kind, theta = rope.get("rope_type") or rope.get("type") or "default", rope["rope_theta"]
    pairs = np.arange(head_dim // 2)
    frequencies: NDArray[np.float64] = theta ** (-2.0 * pairs / head_dim)
    factor, trained = rope.get("factor") or 1.0, rope["original_max_position_embeddings"]
    if kind in ("default", "linear"):
        return frequencies / (factor if kind == "linear" else 1), 1.0

    scale = 1.0
    if kind == "llama3":
        low, high = rope.get("low_freq_factor", 0), rope.get("high_freq_factor", 0)
        if not low < high:
            raise ValueError("the model's llama3 RoPE needs low_freq_factor < high_freq_factor")
        slowed = (high - trained * frequencies / math.tau) / (high - low)
    elif kind == "yarn":
        turns = np.array([rope.get("beta_fast") or 32, rope.get("beta_slow") or 1])
        first, last = head_dim * np.log(trained / math.tau / turns) / (2 * math.log(theta))
        first, last = max(math.floor(first), 0), min(math.ceil(last), head_dim - 1)
        slowed = (pairs - first) / max(last - first, 1e-3)
        scale = rope.get("attention_factor") or 1 + 0.1 * math.log(max(factor, 1))
    else:
        raise ValueError(
            f"the model's RoPE is '{kind}'; it must be default, linear, llama3 or yarn"
        )
    return frequencies * (1 - np.clip(slowed, 0, 1) * (1 - 1 / factor)), scale
