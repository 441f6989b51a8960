"""The layer that `generate` and `hf.accelerate` share. ops/layer.hpp describes each field."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tilewright import _native
from tilewright._ops.cache import PagedKVCache
from tilewright._ops.rows import LayerNorm, RMSNorm
from tilewright._ops.team import Team, collective

Norm = RMSNorm | LayerNorm


class Projection(NamedTuple):
    weight: Any
    bias: Any = None
    lora: tuple[Any, Any, float] | None = None


class SelfAttention(NamedTuple):
    qkv: Sequence[Projection]
    head_size: int
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    gated: bool = False


class LatentAttention(NamedTuple):
    heads: int
    query_down: Projection | None
    query_norm: Norm | None
    query: Projection
    latent: Projection
    latent_norm: Norm
    expansion: Any
    separates_pairs: bool


class RecurrentInputs(NamedTuple):
    projections: Sequence[Projection]
    conv_weight: Any
    conv_bias: Any
    a_log: Any
    dt_bias: Any


class GatedDeltaNet(NamedTuple):
    inputs: RecurrentInputs
    norm: Norm
    interleaved: bool


class Mamba2(NamedTuple):
    inputs: RecurrentInputs
    d: Any
    norm: Norm
    norm_groups: int


Mixer = SelfAttention | LatentAttention | GatedDeltaNet | Mamba2


class DenseFfn(NamedTuple):
    up: Projection
    down: Projection
    gate: Projection | None = None
    activation: str = "silu"


class Experts(NamedTuple):
    """These arguments of `moe`. Packed weights are in tuples."""

    gate_up: Any
    down: Any
    up: Any = None
    activation: Any = "silu"
    gate_bias: Any = None
    up_bias: Any = None
    down_bias: Any = None


class Routing(NamedTuple):
    """The options of `route`."""

    renormalize: bool = True
    scoring: str = "softmax"
    scale: float = 1.0
    bias: Any = None
    groups: int = 1
    top_groups: int | None = None


class RoutedFfn(NamedTuple):
    router: Projection
    top_k: int
    routing: Routing
    experts: Experts
    shared: DenseFfn | None = None
    shared_gate: Projection | None = None


class Norms(NamedTuple):
    input: Norm | None = None
    output: Norm | None = None
    sum: Norm | None = None


class Layer(NamedTuple):
    mixer_norms: Norms
    mixer: Mixer
    output: Projection
    ffn_norms: Norms = Norms()
    ffn: DenseFfn | RoutedFfn | None = None
    parallel: bool = False


class Step(NamedTuple):
    """What the layers of one step share."""

    attention: dict[str, Any]
    """The options of `attention`."""

    rope: tuple[Any, Any, bool, int] | None = None
    """The positions, the table, whether pairs are interleaved, and the offset."""

    slots: Any = None
    sequences: Any = None
    """A tuple of `paged_attention`'s tables, an even batch's range of keys, or `cu_seqlens`."""

    dtype: Any = None
    kept_tokens: Any = None
    team: Team | None = None
    padding_mask: Any = None


State = PagedKVCache | tuple[Any, Any] | None
"""A KV cache, the states of a convolution and of a scan, or nothing."""


def transformer_layer(x: Any, layer: Layer, state: State, step: Step, out: Any) -> None:
    """Adds the tokens of x to the state, and writes the layer's output. `out` may be `x`."""
    own = state._pool if isinstance(state, PagedKVCache) else state
    if step.team is None:
        _native._transformer_layer(x, layer, own, step, out)
    else:
        _on_team(step.team, x, layer, own, step, out)


@collective
def _on_team(_: Team, *arguments: Any) -> None:
    _native._transformer_layer(*arguments)
