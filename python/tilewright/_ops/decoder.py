"""The decoder layer that `generate` and `hf.accelerate` share. ops/decoder.hpp defines it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tilewright import _native
from tilewright._ops.cache import PagedKVCache
from tilewright._ops.rows import RMSNorm
from tilewright._ops.team import Team, collective

Projection = tuple[Any, Any]
"""The weights, and a bias or None."""


class GatedFfn(NamedTuple):
    gate: Projection
    up: Projection
    down: Projection
    activation: str = "silu"


class RoutedFfn(NamedTuple):
    """A mixture of SwiGLU experts. `gate`, `up` and `down` have the weights of each."""

    router: Any
    top_k: int
    renormalize: bool
    gate: tuple[Any, ...]
    up: tuple[Any, ...]
    down: tuple[Any, ...]


class DecoderLayer(NamedTuple):
    attention_norm: RMSNorm
    qkv: Sequence[Projection]
    """Their outputs, side by side, are the query heads, the key heads and the value heads."""

    query_norm: RMSNorm | None
    key_norm: RMSNorm | None
    output: Projection
    ffn_norm: RMSNorm | None = None
    ffn: GatedFfn | RoutedFfn | None = None
    """Without one, the layer ends after attention."""


class DecoderStep(NamedTuple):
    """What the layers of one step share."""

    rope: tuple[Any, Any, bool, int]
    """The positions, the table, whether pairs are interleaved, and the offset."""

    slots: Any
    sequences: tuple[Any, Any, Any] | int
    """The tables of `paged_attention`, or every sequence's length if each has one block."""

    attention: dict[str, Any]
    """The options of `attention`."""

    kept_tokens: Any = None
    """If they are given, only these tokens go on after attention."""

    team: Team | None = None


def decoder_layer(
    x: Any, layer: DecoderLayer, cache: PagedKVCache, step: DecoderStep, out: Any
) -> None:
    """Adds the tokens of x to the cache, and writes the layer's output. `out` may be `x`."""
    if step.team is None:
        _native._decoder_layer(x, layer, cache._pool, step, out)
    else:
        _on_team(step.team, x, layer, cache._pool, step, out)


@collective
def _on_team(_: Team, *arguments: Any) -> None:
    _native._decoder_layer(*arguments)
