"""What the decoder needs of a model's files, whatever their format."""

from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

import tilewright as tw
from tilewright._models import ARCHITECTURES
from tilewright._models.rope import Frequencies
from tilewright._models.sampling import Rules
from tilewright._models.text import Text

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"

FLOAT_BYTES = {"f32": 4, "bf16": 2, "f16": 2}

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Experts:
    count: int
    top_k: int
    intermediate: int
    renormalize: bool
    layers: Container[int]
    """The layers that have experts. The others have a dense FFN."""


@dataclass(frozen=True)
class Config:
    architecture: str
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    context: int
    eps: float
    frequencies: Frequencies
    rope_scale: float
    interleaved: bool = False
    experts: Experts | None = None

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads != 0:
            raise ValueError(
                f"the model has {self.heads} heads; its {self.kv_heads} KV heads must divide them"
            )
        if self.head_dim % 2 != 0:
            raise ValueError(f"the model's head_dim is {self.head_dim}; RoPE needs an even one")
        if self.experts and self.experts.top_k > self.experts.count:
            raise ValueError(
                f"the model uses {self.experts.top_k} experts for a token, "
                f"and has only {self.experts.count}"
            )

    @property
    def has_head_norms(self) -> bool:
        return self.architecture.startswith("qwen3")

    def experts_of(self, layer: int) -> Experts | None:
        return self.experts if self.experts and layer in self.experts.layers else None


@dataclass(frozen=True)
class Stored:
    """The bytes of some rows of a tensor. A vector is one row."""

    data: NDArray[np.uint8]
    columns: int
    type: str
    """A float type or a GGUF type, in lower case."""

    def packed(self) -> tw.PackedWeights:
        weights: tw.PackedWeights = tw.pack_gguf(
            self.data, self.type, (len(self.data), self.columns)
        )
        return weights

    def values(self) -> NDArray[Any]:
        if self.type in FLOAT_BYTES:
            return np.asarray(self.data.view(float_type(self.type)))
        return self.packed().dequantize()


def float_type(name: str) -> Any:
    if name != "bf16":
        return {"f32": np.float32, "f16": np.float16}[name]
    import ml_dtypes  # It can take half a second, and so is left out unless weights are converted.

    return ml_dtypes.bfloat16


@dataclass(frozen=True)
class Checkpoint:
    config: Config
    text: Text
    rules: Rules
    shapes: Mapping[str, Shape]
    """Each tensor's shape, by its name in transformers.

    Each expert has its own tensors, and a tied head has none.
    """

    types: Mapping[str, str]
    """Each tensor's type, by the same names: f32, f16, bf16 or a GGUF type in lower case."""

    read: Callable[[str, slice], Stored]
    """Reads the given rows of a tensor, and keeps none of the file in memory."""


def check_architecture(name: object) -> None:
    if name not in ARCHITECTURES:
        known = ", ".join(ARCHITECTURES)
        raise ValueError(f"the model's architecture is '{name}'; it must be one of {known}")


def _mlp_weights(name: str, hidden: int, intermediate: int) -> Iterator[tuple[str, Shape]]:
    yield f"{name}.gate_proj", (intermediate, hidden)
    yield f"{name}.up_proj", (intermediate, hidden)
    yield f"{name}.down_proj", (hidden, intermediate)


def modules(config: Config) -> Iterator[tuple[str, Shape]]:
    """Lists the modules that the decoder reads, except the head, with their weights' shapes."""
    hidden, queries, keys = (
        config.hidden,
        config.heads * config.head_dim,
        config.kv_heads * config.head_dim,
    )
    yield "model.embed_tokens", (config.vocabulary, hidden)
    yield "model.norm", (hidden,)
    for number in range(config.layers):
        layer = f"model.layers.{number}"
        yield f"{layer}.input_layernorm", (hidden,)
        for part, rows in zip("qkv", (queries, keys, keys), strict=True):
            yield f"{layer}.self_attn.{part}_proj", (rows, hidden)
        yield f"{layer}.self_attn.o_proj", (hidden, queries)
        for part in "qk" if config.has_head_norms else "":
            yield f"{layer}.self_attn.{part}_norm", (config.head_dim,)
        yield f"{layer}.post_attention_layernorm", (hidden,)
        if (experts := config.experts_of(number)) is None:
            yield from _mlp_weights(f"{layer}.mlp", hidden, config.intermediate)
            continue
        yield f"{layer}.mlp.gate", (experts.count, hidden)
        for expert in range(experts.count):
            yield from _mlp_weights(f"{layer}.mlp.experts.{expert}", hidden, experts.intermediate)


def check_tensors(
    config: Config,
    shapes: Mapping[str, Shape],
    has_bias: Callable[[str], bool],
    spelled: Callable[[str], str] = str,
) -> None:
    """The tensors must be exactly those that the decoder reads.

    `has_bias` takes a module's name, and `spelled` gives the file's own name for a tensor.
    """
    unread = dict(shapes)

    def take(name: str, shape: Shape) -> None:
        if name not in unread:
            raise ValueError(f"the model has no tensor {spelled(name)}")
        if (found := unread.pop(name)) != shape:
            raise ValueError(
                f"the model's {spelled(name)} has shape {list(found)}; "
                f"by its configuration it must be {list(shape)}"
            )

    if any(name.startswith(f"model.layers.{config.layers}.") for name in shapes):
        raise ValueError(f"the model has more layers than the {config.layers} that it states")
    for module, shape in modules(config):
        take(f"{module}.weight", shape)
        if has_bias(module):
            take(f"{module}.bias", shape[:1])
    if HEAD in shapes:
        take(HEAD, (config.vocabulary, config.hidden))
    if unread:
        raise ValueError(
            f"the model has a tensor {spelled(min(unread))}, which generate does not apply "
            f"in a {config.architecture} of this configuration"
        )
