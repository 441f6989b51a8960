"""Prints the coefficients in include/tilewright/tile/vector_math.hpp, highest power first."""

import math
from collections.abc import Callable

import numpy as np

Function = Callable[[float], float]


def fit(name: str, f: Function, weight: Function, low: float, high: float, degree: int) -> None:
    """Minimises the largest weighted error by Lawson's reweighted least squares."""
    nodes = np.cos(np.pi * (np.arange(4000) + 0.5) / 4000)
    x = (low + high) / 2 + (high - low) / 2 * nodes
    y = np.array([f(point) for point in x])
    scale = np.array([weight(point) for point in x])
    emphasis = np.ones_like(x)
    for _ in range(200):
        polynomial = np.polynomial.Chebyshev.fit(x, y, degree, w=scale * np.sqrt(emphasis))
        error = np.abs(polynomial(x) - y) * scale
        emphasis *= error / error.mean() + 1e-3
        emphasis /= emphasis.mean()
    coefficients = polynomial.convert(kind=np.polynomial.Polynomial).coef[::-1]
    print(f"{name}: error {error.max():.1e}")
    print("  " + ", ".join(f"{np.float32(value)!s}F" for value in coefficients))


def main() -> None:
    """Each fit is of what remains once the exactly known leading terms are taken out."""
    root = math.sqrt
    fit("exp", lambda r: (math.expm1(r) - r) / r**2, lambda r: r * r, -0.347, 0.347, 4)
    fit("exp2", lambda r: (2**r - 1) / r, lambda r: abs(r) / 2**r, -0.5, 0.5, 4)
    fit("log", lambda r: (math.log1p(r) - r) / r**2, abs, root(0.5) - 1, root(2) - 1, 8)
    fit("tanh", lambda s: (math.tanh(root(s)) / root(s) - 1) / s, abs, 0, 0.625**2, 4)
    fit("erf, near zero", lambda s: math.erf(root(s)) / root(s) - 1, lambda _: 1, 0, 1, 6)
    fit("erf, tail", lambda x: math.log2(math.erfc(x)), math.erfc, 1, 4, 6)
    fit(
        "normal tail",
        lambda x: (math.log2(math.erfc(x / root(2)) / 2) + 1) / x,
        lambda x: x * max(math.erfc(x / root(2)) / 2, 1e-7 * x),
        0,
        6.5,
        5,
    )


if __name__ == "__main__":
    main()
