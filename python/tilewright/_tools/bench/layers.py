"""The suites of the transformer operators."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import numpy as np

import tilewright as tw
from tilewright._tools.bench.heat import Entry, Heat, Shape, name_of
from tilewright._tools.bench.layer_problems import AttentionProblem, ExpertsProblem
from tilewright._tools.bench.problem import Array, aligned, aligned_copy, cold_bytes, random
from tilewright._tools.bench.race import Contender, repeating

_BLOCK_SIZE = 16


def attention(shapes: list[Shape] | None) -> Iterator[Heat]:
    """Causal prefill. A shape is length × heads × head size, with 4 or 3 heads to a KV head."""

    def prepare(label: str, shape: Shape, dtype: str) -> list[Entry]:
        length, heads, size = shape
        key_heads = heads // next(group for group in (4, 3, 1) if heads % group == 0)
        query = random(heads, length, size, dtype=dtype, scale=3)
        key, value = random(2, key_heads, length, size, dtype=dtype)
        problem = AttentionProblem([query], [key], [value])
        out = aligned_copy(problem.new_output().swapaxes(0, 1))
        call = partial(tw.attention, query, key, value, is_causal=True, enable_gqa=True, out=out)
        return [
            Entry(
                problem,
                Contender(label, repeating(lambda _: call()), 1, lambda: out.swapaxes(0, 1)),
            )
        ]

    usual = [(length, *heads) for heads in ((32, 128), (9, 64)) for length in (512, 2048, 8192)]
    for dtype in ("f32", "bf16"):
        for shape in shapes or usual:
            label = f"{name_of(shape)} {dtype}"
            yield Heat(label, partial(prepare, label, shape, dtype))


def _paged(
    label: str, problem: AttentionProblem, make: Callable[[int], tw.PagedKVCache], shuffled: bool
) -> Entry:
    lengths = [key.shape[1] for key in problem.keys]
    counts = [-(-length // _BLOCK_SIZE) for length in lengths]
    order = (
        np.random.default_rng(0).permutation(sum(counts)) if shuffled else np.arange(sum(counts))
    )
    table = np.zeros((len(counts), max(counts)), np.int32)
    table[np.arange(max(counts)) < np.array(counts)[:, None]] = order
    slots = [
        (_BLOCK_SIZE * row[:, None] + np.arange(_BLOCK_SIZE)).ravel()[:length]
        for row, length in zip(table, lengths, strict=True)
    ]

    def filled() -> tw.PagedKVCache:
        cache = make(sum(counts))
        for key, value, own in zip(problem.keys, problem.values, slots, strict=True):
            cache.write(key.swapaxes(0, 1), value.swapaxes(0, 1), own)
        return cache

    caches = [filled()]
    # The reference must use the rounded values that the cache holds.
    if caches[0].dtype != problem.dtype:
        keys, values = zip(*(caches[0].read(own) for own in slots), strict=True)
        held = [[array.swapaxes(0, 1) for array in side] for side in (keys, values)]
        problem = AttentionProblem(problem.queries, held[0], held[1], stored_bytes=caches[0].nbytes)
    caches += [filled() for _ in range(_copies(problem.bytes_read) - 1)]

    query, out = np.stack(problem.queries)[:, :, 0], problem.new_output()
    step = table, np.array(lengths), np.arange(len(lengths) + 1)
    run = repeating(lambda copy: tw.paged_attention(query, caches[copy], *step, out=out))
    return Entry(problem, Contender(label, run, len(caches), lambda: out))


def _copies(size: int) -> int:
    return min(math.ceil(cold_bytes() / size), 64)


def decode(shapes: list[Shape] | None) -> Iterator[Heat]:
    """One token of each sequence, with heads 32/8. A shape is batch × length × head size."""

    def prepare(label: str, lengths: list[int], size: int, dtype: str) -> list[Entry]:
        queries = list(random(len(lengths), 32, 1, size, dtype=dtype, scale=8))
        keys, values = zip(
            *(random(2, 8, length, size, dtype=dtype) for length in lengths), strict=True
        )
        problem = AttentionProblem(queries, list(keys), list(values))
        problem = replace(problem, copies=_copies(problem.bytes_read))

        def pool(stored: str) -> Callable[[int], tw.PagedKVCache]:
            return lambda blocks: tw.PagedKVCache(blocks, _BLOCK_SIZE, 8, size, stored)

        def arrays(blocks: int) -> tw.PagedKVCache:
            return tw.PagedKVCache.from_arrays(
                *aligned((2, blocks, _BLOCK_SIZE, 8, size), keys[0].dtype)
            )

        others = {"the caller's arrays": arrays, "int8": pool("int8"), "fp8": pool("fp8")}
        return [
            *(
                _paged(f"{label}, {name}", problem, make, True)
                for name, make in others.items()
                if dtype == "bf16"
            ),
            _paged(f"{label} in order", problem, pool(dtype), False),
            _paged(f"{label} shuffled", problem, pool(dtype), True),
        ]

    batches = {
        name_of(s): ([s[1]] * s[0], s[2]) for s in shapes or [(1, 32768, 128), (8, 8192, 128)]
    }
    if not shapes:
        batches["ragged"] = [20000, 37, 9000, 1, 3000, 700, 150, 12001, 5000, 2222], 128
    for dtype in ("bf16", "f32"):
        for name, batch in batches.items():
            yield Heat(f"{name} {dtype}", partial(prepare, f"{name} {dtype}", *batch, dtype))


@lru_cache(maxsize=1)
def _experts(count: int, inner: int, size: int, dtype: str, alike: bool) -> tuple[Array, Array]:
    def matrices(n: int, k: int) -> Array:
        made = random(1 if alike else count, n, k, dtype=dtype, scale=2 * k**-0.5)
        return aligned_copy(np.broadcast_to(made, (count, n, k)))

    return matrices(2 * inner, size), matrices(size, inner)


def _entry(label: str, problem: ExpertsProblem, call: Callable[[int, Array], Any]) -> Entry:
    out = problem.new_output()
    run = repeating(lambda turn: call(turn, out))
    return Entry(problem, Contender(label, run, len(problem.turns), lambda: out))


def ffn(shapes: list[Shape] | None) -> Iterator[Heat]:
    """SwiGLU on packed weights that come from memory. A shape is tokens × intermediate × hidden."""

    def prepare(label: str, shape: Shape, dtype: str) -> list[Entry]:
        m, inner, size = shape
        x = random(m, size, dtype=dtype)
        weights = _experts(_copies(3 * inner * size * x.itemsize), inner, size, dtype, True)
        problem = ExpertsProblem(x, *weights, np.zeros((m, 1), int), np.ones((m, 1)))
        gate, up, down = map(tw.pack, (weights[0][:, :inner], weights[0][:, inner:], weights[1]))
        hidden = aligned((m, inner), x.dtype)

        def paired(i: int, out: Array) -> None:
            tw.linear(x, (gate[i], up[i]), epilogue=lambda g, u: tw.expr.silu(g) * u, out=hidden)
            tw.linear(hidden, down[i], out=out)

        return [
            _entry(f"{label} unfused", problem, paired),
            _entry(label, problem, lambda i, out: tw.ffn(x, up[i], down[i], gate=gate[i], out=out)),
        ]

    usual = [(m, *sizes) for sizes in ((1536, 576), (8192, 2048)) for m in (1, 16, 512)]
    for dtype in ("f32", "bf16"):
        for shape in shapes or usual:
            label = f"{name_of(shape)} {dtype}"
            yield Heat(label, partial(prepare, label, shape, dtype))


def moe(shapes: list[Shape] | None) -> Iterator[Heat]:
    """64 packed experts, top 8. Skewed routing picks the i-th about 1 / i as often as the first."""

    def prepare(label: str, shape: Shape, dtype: str, skewed: bool) -> list[Entry]:
        m, inner, size = shape
        logits = np.random.default_rng(m).gumbel(size=(m, 64)) - skewed * np.log(np.arange(1, 65))
        ids, shares = tw.route(logits.astype(np.float32), 8)
        x, weights = random(m, size, dtype=dtype), _experts(64, inner, size, dtype, False)
        problem = ExpertsProblem(x, *weights, ids, shares)
        (gate_up, down), turns = map(tw.pack, weights), problem.turns
        return [
            _entry(
                label, problem, lambda i, out: tw.moe(x, gate_up, down, turns[i], shares, out=out)
            )
        ]

    for dtype in ("f32", "bf16"):
        for shape in shapes or [(m, 768, 2048) for m in (1, 16, 512)]:
            for routing in ("even", "skewed")[: 1 + (shape[0] > 1)]:
                label = f"{name_of(shape)} {dtype} {routing}"
                yield Heat(label, partial(prepare, label, shape, dtype, routing == "skewed"))
