"""Float64 references, with tolerances from the operands."""

import math
import os
import subprocess
import sys

import ml_dtypes
import numpy as np

DTYPES = [np.float32, np.float16, ml_dtypes.bfloat16]
PIPELINES = [
    "auto",
    "small",
    "few_rows",
    "resident_a",
    "preload",
    "decode",
    "pingpong",
    "preload_async",
    "shuffle_k",
    "padded",
]
SCHEDULES = ["auto", "data_parallel", "split_k", "tail_split_k", "stream_k", "single_core_split_k"]

erf = np.vectorize(math.erf, otypes=[float])

ACTIVATIONS = {
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x * (1 + erf(x / 2**0.5)) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
    "silu": lambda x: x / (1 + np.exp(-x)),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "tanh": np.tanh,
}


def random(*shape, dtype=np.float32, seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).uniform(-1, 1, shape)).astype(dtype)


def wide(array):
    return np.asarray(array).astype(np.float64)


def assert_product(result, a, b, then=lambda x: x, *, gain=None):
    """`then` is what follows the product, and `gain` how much it can magnify an error."""
    a, b = wide(a), wide(b)
    exact = then(a @ b)
    tolerance = 2.0**-23 * math.sqrt(a.shape[-1]) * (np.abs(a) @ np.abs(b))
    if gain is not None:
        tolerance = gain * (tolerance + 2.0**-21 * (1 + np.abs(a @ b)))
    limits = ml_dtypes.finfo(result.dtype)
    rounding = float(limits.eps) / 2 * (np.abs(exact) + tolerance + float(limits.tiny))
    assert result.shape == exact.shape
    assert np.all(np.abs(wide(result) - exact) <= tolerance + rounding)


def run_python(*arguments, **environment):
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )
