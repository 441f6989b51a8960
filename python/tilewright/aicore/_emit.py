"""Code for a device."""

import os
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewright import _native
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


@dataclass(frozen=True, eq=False)
class DeviceLaunch:
    """All that the host must know to launch a kernel for one shape."""

    cores: int
    tiling: NDArray[np.int64]
    workspace_bytes: int
    arrays: tuple[DeviceArray, ...]
    """In the order of the kernel's parameters."""


@dataclass(frozen=True)
class DeviceProduct:
    """A product's kernel in PTO, and the host's side. No such kernel has run on a device."""

    options: Options
    """The options, with the model's choices filled in."""

    _product: _native._DeviceProduct = field(repr=False)

    @property
    def files(self) -> dict[str, str]:
        """What `write` writes, by the files' names."""
        return self._product.files()

    @property
    def text(self) -> str:
        return self.files["product.pto"]

    def tiling(self, m: int, n: int, k: int, *, batches: int = 1) -> DeviceLaunch:
        """Checks the product on the model, and encodes what the kernel's text leaves open."""
        cores, data, workspace, arrays = self._product.tiling((m, n, k, batches))
        tiling = np.frombuffer(data, np.int64)
        return DeviceLaunch(cores, tiling, workspace, tuple(DeviceArray(*own) for own in arrays))

    def write(self, folder: str | os.PathLike[str]) -> None:
        """Makes the folder, and writes the files. It replaces only unchanged files of its own."""
        self._product.write(os.fspath(folder))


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
