"""A product to be timed, and the judge of its results."""

import math
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

import tilewright as tw

Array = NDArray[Any]

DTYPES: dict[str, Any] = {"f32": np.float32, "bf16": ml_dtypes.bfloat16, "f16": np.float16}


def aligned(shape: tuple[int, ...], dtype: Any = np.float32) -> Array:
    """An uninitialised array that begins at a cache line, as a framework's tensors do."""
    memory = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + 64, np.uint8)
    start = -memory.ctypes.data % 64
    return np.ndarray(shape, dtype, memory, start)


def aligned_copy(array: Array, dtype: Any = None) -> Array:
    copy = aligned(array.shape, dtype or array.dtype)
    copy[...] = array
    return copy


def poisoned(shape: tuple[int, ...], dtype: Any) -> Array:
    """Makes an output in which any element that is left unwritten fails the check."""
    out = aligned(shape, dtype)
    out[...] = np.nan
    return out


def dtype_name(array: Array) -> str:
    return next(name for name, dtype in DTYPES.items() if array.dtype == dtype)


def random(*shape: int, dtype: str = "f32", scale: float = 1.0) -> Array:
    values = np.random.default_rng(shape).random(shape, np.float32)
    values -= 0.5
    values *= 2 * scale
    return aligned_copy(values, DTYPES[dtype])


def cold_bytes() -> int:
    """Enough memory that a pass over it finds nothing in the caches."""
    return min(6 * tw.info()["caches"]["l3"], 1 << 30)


def right_operands(n: int, k: int, *, dtype: str, transposed: bool, cold: bool) -> list[Array]:
    """Equal K×N matrices, stored as [N, K] if `transposed`; if `cold`, enough to rotate through."""
    first = random(*((n, k) if transposed else (k, n)), dtype=dtype, scale=k**-0.5)
    count = math.ceil(cold_bytes() / first.nbytes) if cold else 1
    stored = [first, *(aligned_copy(first) for _ in range(count - 1))]
    return [matrix.T if transposed else matrix for matrix in stored]


@dataclass(frozen=True)
class QuantizedWeights:
    """How a problem's B is stored."""

    format: str
    nbytes: int
    """The size of the weights in their checkpoint format."""

    copies: int
    quantizes_activations: bool
    gguf: Array | None


@dataclass(frozen=True)
class ScaledRows:
    """A matrix of int8 with one f32 scale for each row."""

    codes: Array
    scales: Array


@dataclass(frozen=True)
class Problem:
    """a @ b for any b of `copies`; with `bias` and `residual`, gelu(a @ b + bias) + residual."""

    a: Array
    copies: list[Array]
    prepack: bool = False
    bias: Array | None = None
    residual: Array | None = None
    quantized: QuantizedWeights | None = None
    """Set if B is quantised. `copies` then holds a single dequantised copy."""

    integers: tuple[ScaledRows, ScaledRows] | None = None
    """A, and B as [N, K], if both are given as int8. `a` then holds A dequantised."""

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.a.shape[0], self.copies[0].shape[1], self.a.shape[1]

    @property
    def dtype(self) -> str:
        return dtype_name(self.a)

    @property
    def transposed(self) -> bool:
        return not self.copies[0].flags.c_contiguous

    @property
    def operations(self) -> int:
        return 2 * math.prod(self.shape)

    @property
    def bytes_read(self) -> int:
        a = self.integers[0].codes if self.integers else self.a
        return a.nbytes + (self.quantized or self.copies[0]).nbytes

    def new_output(self, dtype: Any = None) -> Array:
        return poisoned(self.shape[:2], dtype or self.a.dtype)

    def is_solved_by(self, result: Array) -> bool:
        """Compares a grid of elements, the edges among them, with float64."""
        m, n, k = self.shape
        rows, columns = (np.linspace(0, size - 1, min(size, 37)).astype(int) for size in (m, n))
        grid = np.ix_(rows, columns)
        a, b = self.a[rows].astype(np.float64), self.copies[0][:, columns].astype(np.float64)
        exact = a @ b
        if self.bias is not None and self.residual is not None:
            exact += self.bias[columns]
            exact = exact * (1 + np.vectorize(math.erf)(exact / 2**0.5)) / 2 + self.residual[grid]
        summing = 2**-23 * math.sqrt(k) * (np.abs(a) @ np.abs(b))
        if self.quantized is not None and self.quantized.quantizes_activations:
            step = np.abs(a).max(axis=1, keepdims=True) / 127
            summing += 2 * step * np.linalg.norm(b, axis=0)  # Seven standard deviations.
        rounding = float(ml_dtypes.finfo(self.a.dtype).eps) * (np.abs(exact) + 2**-10)
        return bool(np.all(np.abs(result[grid].astype(np.float64) - exact) <= summing + rounding))


def gemm_problem(
    shape: tuple[int, int, int], *, transposed: bool, prepack: bool = False
) -> Problem:
    """Makes an f32 product. With few rows and a large B, B is made to come from memory."""
    m, n, k = shape
    streams_b = m <= 128 and 16 * m <= n and 4 * n * k > tw.info()["caches"]["l2"]
    copies = right_operands(n, k, dtype="f32", transposed=transposed, cold=streams_b)
    return Problem(random(m, k), copies, prepack)
