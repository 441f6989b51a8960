"""`tilewright demo`: fused operators beside the NumPy that they replace."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

import tilewright as tw
from tilewright._tools.bench.problem import Array, random
from tilewright._tools.bench.race import Contender, race, repeating


@dataclass(frozen=True)
class Comparison:
    operator: str
    shape: str
    seconds: float
    numpy_seconds: float
    speedup: float
    error: float
    """The largest difference from float64, divided by the largest element."""

    numpy_error: float


def _compare(
    operator: str,
    shape: str,
    fused: Callable[[], Array],
    unfused: Callable[..., Array],
    *inputs: Array,
) -> Comparison:
    exact = unfused(*(array.astype(np.float64) for array in inputs))
    widened = [array.astype(np.float32) for array in inputs]  # NumPy multiplies nothing narrower.

    def error(result: Array) -> float:
        return float(np.abs(result - exact).max() / np.abs(exact).max())

    ours = Contender("Tilewright", repeating(lambda _: fused()))
    theirs = Contender("NumPy", repeating(lambda _: unfused(*widened)))
    race([ours, theirs], [], rounds=5)
    seconds, numpy_seconds = ours.timing.seconds, theirs.timing.seconds
    errors = error(fused()), error(unfused(*widened))
    return Comparison(operator, shape, seconds, numpy_seconds, numpy_seconds / seconds, *errors)


def _gelu_tanh(x: Array) -> Array:
    result: Array = 0.5 * x * (1 + np.tanh(0.7978845608028654 * (x + 0.044715 * x * x * x)))
    return result


def _silu(x: Array) -> Array:
    result: Array = x / (1 + np.exp(-x))
    return result


def comparisons() -> Iterator[Comparison]:
    m, n, k = 512, 1536, 576
    shape = f"{m}×{n}×{k}"
    x, bias, residual = random(m, k), random(n), random(m, n)
    up = random(n, k, scale=0.1)
    gate = up[::-1].copy()
    packed_up, packed_gate = tw.pack(up), tw.pack(gate)

    yield _compare("x @ w", shape, lambda: tw.matmul(x, up.T), lambda x, w: x @ w.T, x, up)
    yield _compare(
        "gelu(x @ w + bias) + residual",
        shape,
        lambda: tw.linear(x, packed_up, bias, activation="gelu_tanh", residual=residual),
        lambda x, w, bias, residual: _gelu_tanh(x @ w.T + bias) + residual,
        *(x, up, bias, residual),
    )
    yield _compare(
        "silu(x @ gate) * (x @ up)",
        shape,
        lambda: tw.linear(x, (packed_gate, packed_up), epilogue=lambda g, u: tw.expr.silu(g) * u),
        lambda x, gate, up: _silu(x @ gate.T) * (x @ up.T),
        *(x, gate, up),
    )
    yield _compare(
        "30 * tanh(x @ w / 30), by tw.expr",
        shape,
        lambda: tw.linear(x, packed_up, epilogue=lambda acc: 30 * tw.expr.tanh(acc / 30)),
        lambda x, w: 30 * np.tanh(x @ w.T / 30),
        *(x, up),
    )

    tokens, weight = random(4, 4096), random(4096, 4096, dtype="bf16", scale=0.02)
    packed = tw.pack(weight)
    yield _compare(
        "silu(x @ w), w in bf16",
        "4×4096×4096",
        lambda: tw.linear(tokens, packed, activation="silu"),
        lambda x, w: _silu(x @ w.T),
        *(tokens, weight),
    )
