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
        return tw.pack(random(n, k, dtype=format, scale=k**-0.5))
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
            raise ValueError(f"the keys' type is {self.dtype_b}; it must be f32, f16 or bf16")

        def heads(count: int, tokens: int, dtype: str) -> Any:
            shape = (self.sequences, count, tokens, size)
            return random(*shape, dtype=dtype) if timed else np.zeros(shape, DTYPES[dtype])

        query = heads(self.heads, queries, self.dtype)
        key = heads(self.kv_heads or self.heads, keys, self.dtype_b)
        options = {"is_causal": self.causal, "causal_align": "bottom_right", "enable_gqa": True}
        call = partial(tw.attention, query, out=np.empty_like(query), **options, **choice)
        if not timed:
            return [partial(call, key, key)]
        return [partial(call, key.copy(), key.copy()) for _ in range(_copies(2 * key.nbytes))]

    def _feed_forward(self, timed: bool, choice: dict[str, Any]) -> list[Callable[[], object]]:
        tokens, inner, size = self.shape

        def layers() -> list[tw.PackedWeights]:
            shapes = [(inner, size), (inner, size), (size, inner)]
            return [sample_weights(n, k, self.dtype_b) for n, k in shapes]

        sets = [layers()]
        if timed:
            sets += [layers() for _ in range(_copies(sum(one.nbytes for one in sets[0])) - 1)]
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
