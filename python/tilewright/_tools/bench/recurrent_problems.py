"""The recurrent operators' problems, for one sequence. Each judges a result against float64."""

from dataclasses import dataclass

import numpy as np

from tilewright._tools.bench.layer_problems import agrees
from tilewright._tools.bench.problem import Array


@dataclass(frozen=True)
class ScanProblem:
    """The gated delta rule, or without `beta`, Mamba-2's scan with q = c, k = b and g = dt × a."""

    q: Array
    k: Array
    v: Array
    g: Array
    state: Array
    """[heads, key size, value size]"""

    copies: int
    """How many copies of the state are cycled through, so that they come from memory."""

    beta: Array | None = None
    dtype = "f32"
    rate = -2.0
    """Every head's a, in Mamba-2's scan."""

    @property
    def shape(self) -> tuple[int, int, int]:
        tokens, heads, size = self.v.shape
        return tokens, heads, size

    @property
    def operations(self) -> int:
        """Those of the plain recurrence. Taking a chunk of tokens at a time needs more."""
        return (4 if self.beta is None else 6) * len(self.v) * self.state.size

    @property
    def bytes_read(self) -> int:
        """This counts the output and the new state too."""
        return 2 * (self.k.nbytes + self.v.nbytes + self.state.nbytes)

    def is_solved_by(self, result: Array) -> bool:
        tokens, heads, size = self.shape
        for head in (0, 1, heads - 1)[:heads]:
            q, k = (one[:, head * one.shape[1] // heads] for one in (self.q, self.k))
            state, exact = self.state[head].astype(np.float64), np.empty((tokens, size))
            for t, (v, g) in enumerate(zip(self.v[:, head], self.g[:, head], strict=True)):
                state *= np.exp(np.float64(g))
                if self.beta is None:
                    state += np.outer(k[t], v * g / self.rate)
                else:
                    state += np.outer(k[t], self.beta[t, head] * (v - k[t] @ state))
                exact[t] = q[t] @ state * (1 if self.beta is None else len(state) ** -0.5)
            if not agrees(result[:, head], exact, self.dtype):
                return False
        return True


@dataclass(frozen=True)
class ConvolutionProblem:
    """A causal convolution with SiLU. `state` is [channels, taps - 1]."""

    x: Array
    weight: Array
    state: Array
    dtype = "f32"

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.x), len(self.weight), self.weight.shape[1]

    @property
    def operations(self) -> int:
        return 2 * len(self.x) * self.weight.size

    @property
    def bytes_read(self) -> int:
        """This counts the output and the new state too."""
        return 2 * (self.x.nbytes + self.state.nbytes) + self.weight.nbytes

    def is_solved_by(self, result: Array) -> bool:
        window = np.concatenate([self.state.T, self.x], dtype=np.float64)
        sums = sum(window[i : i + len(self.x)] * tap for i, tap in enumerate(self.weight.T))
        return agrees(result, sums / (1 + np.exp(-sums)), self.dtype)
