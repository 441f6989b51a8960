"""The transformer operators' problems. Each judges a sample of a result against float64."""

import math
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from tilewright._tools.bench.problem import Array, dtype_name, poisoned


def _sample(size: int) -> list[int]:
    return sorted({0, size // 3, size - 1})


def agrees(result: Array, exact: Array, dtype: str) -> bool:
    """Compares two results, allowing for peers that round intermediates to the operands' type."""
    eps = 2.0**-14 if dtype == "f32" else 4 * float(ml_dtypes.finfo(ml_dtypes.bfloat16).eps)
    return bool(np.all(np.abs(result.astype(np.float64) - exact) <= eps * np.abs(exact).max()))


@dataclass(frozen=True)
class AttentionProblem:
    """Causal attention, aligned bottom-right. Each sequence has arrays of [heads, tokens, size]."""

    queries: list[Array]
    keys: list[Array]
    values: list[Array]
    copies: int = 1
    """How many copies of the keys and values are cycled through, so that they come from memory."""

    stored_bytes: int | None = None
    """The size of the keys and values, if they are stored in another type."""

    @property
    def shape(self) -> tuple[int, int, int]:
        tokens = sum(query.shape[1] for query in self.queries)
        return tokens, max(key.shape[1] for key in self.keys), self.keys[0].shape[2]

    @property
    def dtype(self) -> str:
        return dtype_name(self.queries[0])

    @property
    def operations(self) -> int:
        """The number of operations that are not masked."""
        pairs = zip(self.queries, self.keys, strict=True)
        return sum(2 * query.size * (2 * key.shape[1] - query.shape[1] + 1) for query, key in pairs)

    @property
    def bytes_read(self) -> int:
        return self.stored_bytes or sum(array.nbytes for array in (*self.keys, *self.values))

    def new_output(self) -> Array:
        heads, _, size = self.queries[0].shape
        return poisoned((self.shape[0], heads, size), self.queries[0].dtype)

    def is_solved_by(self, result: Array) -> bool:
        """`result` is [tokens, heads, size]."""
        first = 0
        for query, key, value in zip(self.queries, self.keys, self.values, strict=True):
            heads, tokens, size = query.shape
            for head, token in ((h, t) for h in _sample(heads) for t in _sample(tokens)):
                seen = head * len(key) // heads, slice(key.shape[1] - tokens + token + 1)
                scores = key[seen].astype(np.float64) @ query[head, token].astype(np.float64)
                weights = np.exp((scores - scores.max()) / math.sqrt(size))
                exact = weights @ value[seen].astype(np.float64) / weights.sum()
                if not agrees(result[first + token, head], exact, self.dtype):
                    return False
            first += tokens
        return True


@dataclass(frozen=True)
class ExpertsProblem:
    """SwiGLU. Call number i adds i × the number of choices to each id, so that it meets other
    weights. An FFN has one choice, and its experts are copies."""

    x: Array
    gate_up: Array
    down: Array
    ids: Array
    weights: Array

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.x), self.down.shape[2], self.x.shape[1]

    @property
    def dtype(self) -> str:
        return dtype_name(self.x)

    @property
    def operations(self) -> int:
        return 6 * math.prod(self.shape) * int(self.ids.shape[1])

    @property
    def bytes_read(self) -> int:
        return len(np.unique(self.ids)) * 3 * int(self.down[0].nbytes)

    @property
    def turns(self) -> list[Array]:
        """Returns the expert ids for each call."""
        experts, choices = len(self.down), self.ids.shape[1]
        return [(self.ids + shift) % experts for shift in range(0, experts, choices)]

    def new_output(self) -> Array:
        return poisoned(self.x.shape, self.x.dtype)

    def is_solved_by(self, result: Array) -> bool:
        for token in _sample(len(self.x)):
            exact = np.zeros(self.x.shape[1])
            for expert, weight in zip(self.ids[token], self.weights[token], strict=True):
                both = self.gate_up[expert].astype(np.float64) @ self.x[token].astype(np.float64)
                gate, up = np.split(both, 2)
                hidden = gate / (1 + np.exp(-gate)) * up
                exact += float(weight) * self.down[expert].astype(np.float64) @ hidden
            if not agrees(result[token], exact, self.dtype):
                return False
        return True
