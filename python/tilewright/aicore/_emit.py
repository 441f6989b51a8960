"""Code for a device."""

import builtins
import os
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from tilewright import _native
from tilewright.aicore._fused import timed_options
from tilewright.aicore._options import Options, given_options, types_of
from tilewright.aicore._run import run_of


class DeviceArray(NamedTuple):
    """One of a kernel's pointers to GM."""

    name: str
    dtype: str
    layout: str
    bytes: int
    is_written: bool
    workspace_offset: int | None
    """Where it lies in the workspace, or None if it is the caller's."""

    contents: builtins.bytes
    """What the host must copy to its place in the workspace, if anything."""


@dataclass(frozen=True, eq=False)
class DeviceLaunch:
    """All that the host must know to launch a kernel for one shape."""

    cores: int
    tiling: NDArray[np.int64]
    workspace_bytes: int
    arrays: tuple[DeviceArray, ...]
    """In the order of the kernel's parameters."""

    microseconds: float
    """The modelled time of the emitted program."""


def _launch_of(given: "_native._DeviceLaunch") -> DeviceLaunch:
    cores, data, workspace, listed, microseconds = given
    arrays = tuple(DeviceArray(*own) for own in listed)
    return DeviceLaunch(cores, np.frombuffer(data, np.int64), workspace, arrays, microseconds)


_Native = TypeVar("_Native", bound=_native._DeviceOperator)


@dataclass(frozen=True)
class _DeviceOperator(Generic[_Native]):
    options: Options
    """The options, with the model's choices filled in."""

    _emitted: _Native = field(repr=False)

    @property
    def files(self) -> dict[str, str]:
        """What `write` writes, by the files' names."""
        return self._emitted.files()

    @property
    def text(self) -> str:
        return self._emitted.text()

    def write(self, folder: str | os.PathLike[str]) -> None:
        """Makes the folder, and writes the files. It replaces only unchanged files of its own."""
        self._emitted.write(os.fspath(folder))


class DeviceProduct(_DeviceOperator[_native._DeviceProduct]):
    """A product's kernel in PTO, and the host's side. No such kernel has run on a device."""

    def tiling(self, m: int, n: int, k: int, *, batches: int = 1) -> DeviceLaunch:
        """Checks the product on the model, and encodes what the kernel's text leaves open."""
        return _launch_of(self._emitted.tiling((m, n, k, batches)))


class DeviceAttention(_DeviceOperator[_native._DeviceAttention]):
    """Attention's kernel in PTO, and the host's side. No such kernel has run on a device."""

    def tiling(self, q_len: int, kv_len: int, *, batch: int = 1) -> DeviceLaunch:
        """Checks attention on the model, and encodes what the kernel's text leaves open."""
        return _launch_of(self._emitted.tiling((q_len, kv_len, batch)))


def emit(
    m: int,
    n: int,
    k: int,
    *,
    dtype: Any = "f16",
    out_dtype: Any = None,
    batches: int = 1,
    weights: str | None = None,
    activations: str = "auto",
    **options: Any,
) -> DeviceProduct:
    """Writes the kernel that `simulate` would run, as PTO. It also serves other shapes.

    What PTO cannot express raises ValueError.
    """
    given = given_options(Options(), options)
    problem = m, n, k, batches, types_of(given, dtype, out_dtype, weights, activations)
    product = _native._chip_emit(problem, given)
    return DeviceProduct(run_of("matmul", (m, n, k), given, product.choices()).options, product)


def emit_attention(
    batch: int,
    heads: int,
    q_len: int,
    kv_len: int,
    head_dim: int,
    *,
    kv_heads: int | None = None,
    causal: bool = False,
    block_size: int | None = None,
    value_dim: int | None = None,
    dtype: Any = "f16",
    out_dtype: Any = None,
    **options: Any,
) -> DeviceAttention:
    """Writes the kernel that `simulate_attention` would run, as PTO.

    It also serves other batches and lengths, but one for decoding takes only a few queries. What
    PTO cannot express, such as a `block_size`, raises ValueError.
    """
    sizes, given = dict(locals()), timed_options(options)
    emitted = _native._chip_emit_attention(sizes, types_of(given, dtype, out_dtype), given)
    shape = batch, heads, q_len, kv_len, head_dim
    return DeviceAttention(run_of("attention", shape, given, emitted.choices()).options, emitted)
