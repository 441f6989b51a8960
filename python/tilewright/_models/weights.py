"""One rank's share of a checkpoint, packed."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np

import tilewright as tw
from tilewright._models.checkpoint import Checkpoint, Config, Experts, Stored
from tilewright._models.loading import vocabulary_format
from tilewright._models.products import joined_projections, vocabulary_parts
from tilewright._models.sampling import Floats

FLOATS: dict[str, Any] = {"f32": np.float32, "bf16": ml_dtypes.bfloat16, "f16": np.float16}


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


@dataclass(frozen=True)
class Layer:
    attention_norm: tw.RMSNorm
    qkv: list[tuple[tw.PackedWeights, Floats | None, slice]]
    """The weights, bias and output columns of each product. One suffices unless types differ."""

    head_norms: Floats | None
    """The weights of the per-head norms of the queries and of the keys."""

    output: tw.PackedWeights
    output_bias: Floats | None
    ffn_norm: tw.RMSNorm
    ffn: dict[str, Any]
    """The arguments of `ffn`, or of `moe` if the layer has a router."""

    router: tw.PackedWeights | None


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
        head_norms = None
        if config.has_head_norms:
            head_norms = np.stack(
                [self._vector(f"{attention}.{part}_norm.weight") for part in "qk"]
            )
        columns = range(self.queries.start * width, self.queries.stop * width)
        return Layer(
            self.norm(f"{prefix}.input_layernorm"),
            self._qkv(attention),
            head_norms,
            self._columns(f"{attention}.o_proj", columns),
            self._bias(f"{attention}.o_proj"),
            self.norm(f"{prefix}.post_attention_layernorm"),
            *self._feed_forward(f"{prefix}.mlp", config.experts_of(number)),
        )

    def _qkv(self, attention: str) -> list[tuple[tw.PackedWeights, Floats | None, slice]]:
        width, products, first = self._checkpoint.config.head_dim, [], 0
        heads = {"q": self.queries, "k": self.keys, "v": self.keys}
        for parts in joined_projections(self._checkpoint.types, attention):
            rows = {
                f"{attention}.{part}_proj": range(
                    heads[part].start * width, heads[part].stop * width
                )
                for part in parts
            }
            stored = [self._read(f"{name}.weight", own) for name, own in rows.items()]
            biases = [
                bias for name, own in rows.items() if (bias := self._bias(name, own)) is not None
            ]
            joined = replace(stored[0], data=np.concatenate([one.data for one in stored]))
            weights, end = self._kept(_packed(joined, self._format)), first + len(joined.data)
            products.append(
                (weights, np.concatenate(biases) if biases else None, slice(first, end))
            )
            first = end
        return products

    def _feed_forward(
        self, name: str, experts: Experts | None
    ) -> tuple[dict[str, Any], tw.PackedWeights | None]:
        if experts is None:
            return self._mlp(name), None
        each = [self._mlp(f"{name}.experts.{number}") for number in range(experts.count)]
        roles = {"gate_up": "gate", "up": "up", "down": "down"}
        weights = {
            role: tw.PackedExperts(one[part] for one in each) for role, part in roles.items()
        }
        router = _packed(self._read(f"{name}.gate.weight"), None)
        self.nbytes += router.nbytes
        return weights, router

    def _mlp(self, name: str) -> dict[str, Any]:
        size = self._checkpoint.shapes[f"{name}.up_proj.weight"][0]
        own, weights = share(size, self._ranks, self._rank, 32), dict[str, Any]()
        for part in ("gate", "up"):
            weights[part] = self._kept(
                _packed(self._read(f"{name}.{part}_proj.weight", own), self._format)
            )
            weights[f"{part}_bias"] = self._bias(f"{name}.{part}_proj", own)
        weights["down"] = self._columns(f"{name}.down_proj", own)
        weights["down_bias"] = self._bias(f"{name}.down_proj") if self._rank == 0 else None
        return {role: value for role, value in weights.items() if value is not None}

    def _columns(self, name: str, own: range) -> tw.PackedWeights:
        """Returns some of a weight's columns.

        The whole weight is quantised first, so that the values do not depend on the number of
        ranks.
        """
        whole = _packed(self._read(f"{name}.weight"), self._format)
        return self._kept(whole if len(own) == whole.shape[1] else whole[:, own.start : own.stop])

    def _bias(self, name: str, own: range | None = None) -> Floats | None:
        if f"{name}.bias" not in self._checkpoint.shapes:
            return None
        whole = self._vector(f"{name}.bias")
        return whole if own is None else whole[own.start : own.stop]

    def _vector(self, name: str) -> Floats:
        return self._read(name).data.astype(np.float32)

    def _read(self, name: str, rows: range | None = None) -> Stored:
        rows = range(self._checkpoint.shapes[name][0]) if rows is None else rows
        return self._checkpoint.read(name, slice(rows.start, rows.stop))

    def _kept(self, weights: tw.PackedWeights) -> tw.PackedWeights:
        self.nbytes += weights.nbytes
        return weights


def _packed(stored: Stored, format: str | None) -> Any:
    """Packs a weight. Without a format, its values are kept exactly."""
    data = stored.data
    if stored.gguf_type is not None:
        exact = tw.pack_gguf(data, stored.gguf_type, (len(data), stored.columns))
        if format in (None, stored.gguf_type.lower()):
            return exact
        data = exact.dequantize()
    if format is None:
        return tw.pack(data)
    return (
        tw.pack(data.astype(FLOATS[format], copy=False))
        if format in FLOATS
        else tw.quantize(data, format)
    )
