"""Compares the extension with NumPy."""

import mish
import numpy as np

rng = np.random.default_rng(0)
x = rng.standard_normal((33, 200), np.float32)[:, ::2]  # Any strides will do.
weight = rng.standard_normal((70, 100), np.float32)
bias = rng.standard_normal(70, np.float32)

sums = x.astype(np.float64) @ weight.T + bias
exact = sums * np.tanh(np.logaddexp(0, sums))
np.testing.assert_allclose(mish.linear(x, weight, bias), exact, atol=1e-4)

try:
    mish.linear(x, weight.T, bias)
except ValueError as error:
    print(f"Right, and a wrong shape is refused: {error}")
else:
    raise SystemExit("A wrong shape was taken.")
