"""Each fused operator on two ranks, with the same work as separate calls of any backend.

The separate calls are told every size and permutation ahead, which the fused ones must find out.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

import tilewright as tw
from tilewright._tools.bench.comm.backends import Unfused
from tilewright._tools.bench.problem import Array, aligned_copy, cold_bytes, random

HIDDEN, EXPERTS, CHOICES, INNER = 4096, 16, 2, 1024


@dataclass(frozen=True)
class Work:
    x: Array
    shapes: list[tuple[int, ...]]
    """The shapes of this rank's weights."""

    fused: Callable[..., Any]
    """The fused call, which takes (x, *weights)."""

    unfused: Callable[..., Any]
    """The same work as separate calls, which takes (backend, x, *weights)."""


@lru_cache(maxsize=1)
def weights_for(rank: int, dtype: str, *shapes: tuple[int, ...]) -> list[list[tuple[Array, Any]]]:
    """Makes enough plain and packed copies of the weights that they come from memory."""
    made = [random(*shape, dtype=dtype, scale=(2 + rank) * shape[-1] ** -0.5) for shape in shapes]
    count = -(-2 * cold_bytes() // sum(own.nbytes for own in made)) if made else 1
    return [[(aligned_copy(own), tw.pack(own)) for own in made] for _ in range(count)]


def _shares(tokens: int) -> list[int]:
    return [tokens - tokens // 2, tokens // 2]


def _input(team: tw.dist.Team, rows: int, columns: int, dtype: str) -> Array:
    return random(rows, columns, dtype=dtype, scale=1 + team.rank)


def all_reduce(team: tw.dist.Team, size: int, dtype: str) -> Work:
    """Makes an all-reduce of `size` KiB. A backend may add in place."""
    x = np.zeros((size, 256), "f")
    return Work(
        x + _input(team, size, 256, dtype), [], team.all_reduce, lambda on, x: on.all_reduce(x)
    )


def matmul_all_reduce(team: tw.dist.Team, tokens: int, dtype: str) -> Work:
    return Work(
        _input(team, tokens, HIDDEN // 2, dtype),
        [(HIDDEN, HIDDEN // 2)],
        lambda x, w: tw.dist.matmul_all_reduce(team, x, w),
        lambda on, x, w: on.all_reduce(on.linear(x, w)),
    )


def matmul_reduce_scatter(team: tw.dist.Team, tokens: int, dtype: str) -> Work:
    return Work(
        _input(team, tokens, HIDDEN // 2, dtype),
        [(HIDDEN, HIDDEN // 2)],
        lambda x, w: tw.dist.matmul_reduce_scatter(team, x, w),
        lambda on, x, w: on.reduce_scatter(on.linear(x, w), _shares(tokens)),
    )


def all_gather_matmul(team: tw.dist.Team, tokens: int, dtype: str) -> Work:
    return Work(
        _input(team, _shares(tokens)[team.rank], HIDDEN, dtype),
        [(HIDDEN // 2, HIDDEN)],
        lambda x, w: tw.dist.all_gather_matmul(team, x, w),
        lambda on, x, w: on.linear(on.all_gather(x, _shares(tokens)), w),
    )


class _Routing:
    """Random routes for the tokens of both ranks, as one rank sees them."""

    def __init__(self, rank: int, tokens: int) -> None:
        logits = np.random.default_rng(tokens).standard_normal((tokens, EXPERTS), np.float32)
        logits[0, [0, -1]] = 9  # Even one token gives both ranks work.
        ids, shares = (np.array_split(part, 2) for part in tw.route(logits, CHOICES))
        counts = np.array([np.bincount(own.ravel(), minlength=EXPERTS) for own in ids])
        came = np.split(counts, 2, axis=1)[rank]
        self.ids, self.shares, self.counts = ids[rank], shares[rank], counts[rank]
        self.sent: list[int] = self.counts.reshape(2, -1).sum(1).tolist()
        self.coming: list[int] = came.sum(1).tolist()
        self.hosted: list[int] = came.sum(0).tolist()
        self._by_expert = np.argsort(
            np.repeat(np.tile(range(EXPERTS // 2), 2), came.ravel()), kind="stable"
        )
        self._by_rank = np.argsort(self._by_expert)

    def there(self, on: Unfused, rows: Any) -> Any:
        return on.all_to_all(rows, self.sent, self.coming)[self._by_expert]

    def back(self, on: Unfused, rows: Any) -> Any:
        return on.all_to_all(rows[self._by_rank], self.coming, self.sent)


def all_to_all_grouped_matmul(team: tw.dist.Team, tokens: int, dtype: str) -> Work:
    routes = _Routing(team.rank, tokens)
    return Work(
        _input(team, sum(routes.sent), HIDDEN, dtype),
        [(EXPERTS // 2, INNER, HIDDEN)],
        lambda x, w: tw.dist.all_to_all_grouped_matmul(team, x, w, routes.counts),
        lambda on, x, w: on.grouped(routes.there(on, x), w, routes.hosted),
    )


def grouped_matmul_all_to_all(team: tw.dist.Team, tokens: int, dtype: str) -> Work:
    routes = _Routing(team.rank, tokens)
    return Work(
        _input(team, sum(routes.hosted), INNER, dtype),
        [(EXPERTS // 2, HIDDEN, INNER)],
        lambda x, w: tw.dist.grouped_matmul_all_to_all(team, x, w, routes.counts),
        lambda on, x, w: routes.back(on, on.grouped(x, w, routes.hosted)),
    )


def moe(team: tw.dist.Team, tokens: int, dtype: str) -> Work:
    routes = _Routing(team.rank, tokens)
    order = np.argsort(routes.ids.ravel(), kind="stable")
    token_of, place_of = order // CHOICES, np.argsort(order).reshape(-1, CHOICES)

    def unfused(on: Unfused, x: Any, *weights: Any) -> Any:
        results = on.experts(routes.there(on, x[token_of]), weights[0], weights[1], routes.hosted)
        return on.combine(routes.back(on, results)[place_of], on.array(routes.shares))

    return Work(
        _input(team, len(routes.ids), HIDDEN, dtype),
        [(EXPERTS // 2, 2 * INNER, HIDDEN), (EXPERTS // 2, HIDDEN, INNER)],
        lambda x, gate_up, down: tw.dist.moe(team, x, gate_up, down, routes.ids, routes.shares),
        unfused,
    )


OPERATORS = {
    operator.__name__: operator
    for operator in (
        matmul_reduce_scatter,
        matmul_all_reduce,
        all_gather_matmul,
        all_to_all_grouped_matmul,
        grouped_matmul_all_to_all,
        moe,
    )
}
