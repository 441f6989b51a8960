"""One rank's share of a checkpoint, packed."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

import tilewright as tw
from tilewright._models.checkpoint import (
    FLOAT_BYTES,
    Checkpoint,
    Config,
    Experts,
    Stored,
    float_type,
)
from tilewright._models.loading import vocabulary_format
from tilewright._models.products import joined_projections, vocabulary_parts
from tilewright._models.sampling import Floats
from tilewright._ops import layer
from tilewright._ops.layer import DenseFfn, Layer, Norms, Projection, RoutedFfn


def share(size: int, parts: int, part: int, granule: int = 1) -> range:
    """Returns share number `part` of `size` items, which are divided in whole granules."""
    granules = -(-size // granule)
    return range(*(min(size, granule * -(-granules * end // parts)) for end in (part, part + 1)))


def own_heads(config: Config, ranks: int, rank: int) -> tuple[range, range]:
    """Returns a rank's query heads and KV heads. Ranks share KV heads if there are too few."""
    group = config.heads // config.kv_heads
    if ranks <= config.kv_heads:
        kv = share(config.kv_heads, ranks, rank)
        return range(kv.start * group, kv.stop * group), kv
    head = rank * config.kv_heads // ranks
    sharers = share(ranks, config.kv_heads, head)
    queries = share(group, len(sharers), rank - sharers.start)
    return range(head * group + queries.start, head * group + queries.stop), range(head, head + 1)


class Loader:
    """Reads one tensor at a time, so that little more than the packed weights is ever in memory."""

    def __init__(self, checkpoint: Checkpoint, format: str | None, ranks: int, rank: int) -> None:
        self._checkpoint, self._format, self._ranks, self._rank = checkpoint, format, ranks, rank
        self.queries, self.keys = own_heads(checkpoint.config, ranks, rank)
        self.tokens = share(checkpoint.config.vocabulary, ranks, rank, 16)
        self.nbytes = 0

    def vocabulary(self, name: str) -> Iterator[tuple[range, tw.PackedWeights]]:
        format = vocabulary_format(self._format)
        for part in vocabulary_parts(self.tokens):
            yield part, self._kept(_packed(self._read(name, part), format))

    def norm(self, name: str) -> tw.RMSNorm:
        return tw.RMSNorm(self._vector(f"{name}.weight"), self._checkpoint.config.eps)

    def layer(self, number: int) -> Layer:
        config, prefix = self._checkpoint.config, f"model.layers.{number}"
        attention, width = f"{prefix}.self_attn", config.head_dim
        query_norm, key_norm = (
            self.norm(f"{attention}.{part}_norm") if config.has_head_norms else None
            for part in "qk"
        )
        columns = range(self.queries.start * width, self.queries.stop * width)
        qkv = [self._joined(rows) for rows in self._qkv_rows(attention)]
        experts = config.experts_of(number)
        return Layer(
            Norms(self.norm(f"{prefix}.input_layernorm")),
            layer.SelfAttention(qkv, width, query_norm, key_norm),
            self._columns(f"{attention}.o_proj", columns),
            Norms(self.norm(f"{prefix}.post_attention_layernorm")),
            self._moe(f"{prefix}.mlp", experts) if experts else self._mlp(f"{prefix}.mlp"),
        )

    def _qkv_rows(self, attention: str) -> Iterator[dict[str, range]]:
        """Yields the modules of each product, and this rank's rows of them."""
        width = self._checkpoint.config.head_dim
        heads = {"q": self.queries, "k": self.keys, "v": self.keys}
        rows = {part: range(own.start * width, own.stop * width) for part, own in heads.items()}
        for parts in joined_projections(self._checkpoint.types, attention):
            yield {f"{attention}.{part}_proj": rows[part] for part in parts}

    def _joined(self, rows: dict[str, range]) -> Projection:
        """Makes one projection of some rows of each of these modules."""
        first, *rest = (self._read(f"{name}.weight", own) for name, own in rows.items())
        if rest:
            first = replace(first, data=np.concatenate([one.data for one in (first, *rest)]))
        biases = [bias for name, own in rows.items() if (bias := self._bias(name, own)) is not None]
        weight = self._kept(_packed(first, self._format))
        return Projection(weight, np.concatenate(biases) if biases else None)

    def _moe(self, name: str, experts: Experts) -> RoutedFfn:
        each = [self._mlp(f"{name}.experts.{number}") for number in range(experts.count)]
        gates = tuple(one.gate.weight for one in each if one.gate)
        downs, ups = tuple(one.down.weight for one in each), tuple(one.up.weight for one in each)
        return RoutedFfn(
            Projection(self._kept(_packed(self._read(f"{name}.gate.weight"), None))),
            experts.top_k,
            layer.Routing(experts.renormalize),
            layer.Experts(gates, downs, ups),
        )

    def _mlp(self, name: str) -> DenseFfn:
        size = self._checkpoint.shapes[f"{name}.up_proj.weight"][0]
        own = share(size, self._ranks, self._rank, 32)
        gate, up = (self._joined({f"{name}.{part}_proj": own}) for part in ("gate", "up"))
        return DenseFfn(up, self._columns(f"{name}.down_proj", own), gate)

    def _columns(self, name: str, own: range) -> Projection:
        """Returns some of a weight's columns, and its whole bias.

        The whole weight is quantised first, so that the values do not depend on the number of
        ranks.
        """
        whole = _packed(self._read(f"{name}.weight"), self._format)
        part = whole if len(own) == whole.shape[1] else whole[:, own.start : own.stop]
        return Projection(self._kept(part), self._bias(name))

    def _bias(self, name: str, own: range | None = None) -> Floats | None:
        if f"{name}.bias" not in self._checkpoint.shapes:
            return None
        whole = self._vector(f"{name}.bias")
        return whole if own is None else whole[own.start : own.stop]

    def _vector(self, name: str) -> Floats:
        return self._read(name, range(1)).packed().dequantize().ravel()

    def _read(self, name: str, rows: range | None = None) -> Stored:
        rows = range(self._checkpoint.shapes[name][0]) if rows is None else rows
        return self._checkpoint.read(name, slice(rows.start, rows.stop))

    def _kept(self, weights: tw.PackedWeights) -> tw.PackedWeights:
        self.nbytes += weights.nbytes
        return weights


def _packed(stored: Stored, format: str | None) -> Any:
    """Packs a weight. Without a format, its values are kept exactly."""
    if format is None or format == stored.type:
        return stored.packed()
    if format in FLOAT_BYTES:
        return tw.pack(stored.values().astype(float_type(format)))
    return tw.quantize(stored.values(), format)
