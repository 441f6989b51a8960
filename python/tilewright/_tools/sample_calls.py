"""Calls of attention, an FFN or a MoE on made-up operands, to explain, tune or profile by shape."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import tilewright as tw
from tilewright import _native
from tilewright._tools.bench.heat import Shape
from tilewright._tools.bench.problem import DTYPES, cold_bytes, random

OPERATORS = ("attention", "ffn", "moe")


def sample_weights(n: int, k: int, format: str) -> tw.PackedWeights:
    """Packed [N, K] weights in a type, a format of `quantize` or a GGUF type."""
    if format in DTYPES:
        row = random(k, dtype=format, scale=k**-0.5)
        packed: tw.PackedWeights = tw.pack(np.broadcast_to(row, (n, k)))
        return packed
    return _native._sample_weights(format, n, k)


@dataclass(frozen=True)
class SampleCall:
    """`shape` is queries × keys × head size for attention, else tokens × intermediate × input."""

    operator: str
    shape: Shape
    dtype: str = "f32"
    dtype_b: str = "f32"
    """The type of the keys and values, or of the weights."""

    sequences: int = 1
    heads: int = 32
    kv_heads: int | None = None
    causal: bool = False
    experts: int = 8
    top_k: int = 2

    def prepare(self, *, timed: bool, **choice: Any) -> tuple[Callable[[], object], int]:
        """Returns the call, and the number of copies of its operands that it cycles through.

        If the call is to be `timed`, operands that outgrow L2 get enough copies to come from
        memory, as they do in a model.
        """
        make = self._attention if self.operator == "attention" else self._feed_forward
        calls = make(timed, choice)
        turns = itertools.cycle(calls)
        return lambda: next(turns)(), len(calls)

    def _attention(self, timed: bool, choice: dict[str, Any]) -> list[Callable[[], object]]:
        queries, keys, size = self.shape
        if self.dtype_b not in DTYPES:
            return self._paged_attention(timed, choice)

        def heads(count: int, tokens: int, dtype: str) -> Any:
            shape = (self.sequences, count, tokens, size)
            return random(*shape, dtype=dtype) if timed else np.zeros(shape, DTYPES[dtype])

        query = heads(self.heads, queries, self.dtype)
        key = heads(self.kv_heads or self.heads, keys, self.dtype_b)
        options: dict[str, Any] = {
            "is_causal": self.causal,
            "causal_align": "bottom_right",
            "enable_gqa": True,
        }
        call = partial(tw.attention, query, out=np.empty_like(query), **options, **choice)
        if not timed:
            return [partial(call, key, key)]
        return [partial(call, key.copy(), key.copy()) for _ in range(_copies(2 * key.nbytes))]

    def _paged_attention(self, timed: bool, choice: dict[str, Any]) -> list[Callable[[], object]]:
        """Only a cache has the types of one byte."""
        queries, keys, size = self.shape
        kv_heads, page = self.kv_heads or self.heads, 16
        table = np.arange(self.sequences * math.ceil(keys / page)).reshape(self.sequences, -1)
        slots = np.arange(table.size * page)

        def cache() -> tw.PagedKVCache:
            own = tw.PagedKVCache(table.size, page, kv_heads, size, dtype=self.dtype_b)
            if timed:
                rows = random(len(slots), kv_heads, size)
                own.write(rows, rows, slots)
            return own

        query = random(self.sequences * queries, self.heads, size, dtype=self.dtype)
        tables = table, np.full(self.sequences, keys), np.arange(self.sequences + 1) * queries
        options: dict[str, Any] = choice | {"causal": self.causal, "out": np.empty_like(query)}
        copies = _copies(2 * len(slots) * kv_heads * size) if timed else 1
        return [
            partial(tw.paged_attention, query, cache(), *tables, **options) for _ in range(copies)
        ]

    def _feed_forward(self, timed: bool, choice: dict[str, Any]) -> list[Callable[[], object]]:
        tokens, inner, size = self.shape

        def layers() -> list[tw.PackedWeights]:
            gate = sample_weights(inner, size, self.dtype_b)
            up = sample_weights(inner, size, self.dtype_b) if timed else gate
            return [gate, up, sample_weights(size, inner, self.dtype_b)]

        sets = [layers()]
        if timed:  # Past this many, experts share their weights, which no cache can tell.
            nbytes = sum(one.nbytes for one in sets[0])
            enough = math.ceil(cold_bytes() / nbytes)
            count = _copies(nbytes) if self.operator == "ffn" else min(enough, self.experts)
            sets += [layers() for _ in range(count - 1)]
        x = random(tokens, size, dtype=self.dtype)
        choice = choice | {"out": np.empty_like(x)}
        if self.operator == "ffn":
            return [partial(tw.ffn, x, up, down, gate=gate, **choice) for gate, up, down in sets]

        each = itertools.islice(itertools.cycle(sets), self.experts)
        gate, up, down = map(tw.PackedExperts, zip(*each, strict=True))
        scores = np.random.default_rng(0).random((8, tokens, self.experts), np.float32)
        routes = [tw.route(one, self.top_k)._asdict() for one in scores]
        return [partial(tw.moe, x, gate, down, up=up, **one, **choice) for one in routes]


def _copies(nbytes: int) -> int:
    return math.ceil(cold_bytes() / nbytes) if nbytes > tw.info()["caches"]["l2"] else 1
