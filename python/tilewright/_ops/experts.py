"""Packed weights of [E, N, K]."""

from collections.abc import Iterable, Sequence
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from tilewright._native import PackedWeights


class PackedExperts(Sequence[PackedWeights]):
    """PackedWeights for each expert of `moe`, which `pack`, `quantize` and `pack_gguf` make."""

    def __init__(
        self, experts: Iterable[PackedWeights], shape: tuple[int, int] | None = None
    ) -> None:
        """`shape` is each expert's, and is needed if there are none."""
        self._experts = tuple(experts)
        if not all(isinstance(expert, PackedWeights) for expert in self._experts):
            raise TypeError("each expert must be PackedWeights")
        shapes = {expert.shape for expert in self._experts} | ({shape} if shape else set())
        if len(shapes) != 1:
            raise ValueError(f"the experts have shapes {sorted(shapes)}; they must have one")
        [self._shape] = shapes

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self), *self._shape

    @property
    def nbytes(self) -> int:
        return sum(expert.nbytes for expert in self._experts)

    @property
    def dtype(self) -> str:
        """The first expert's type, or "f32" if there are no experts."""
        return self._experts[0].dtype if self._experts else "f32"

    def dequantize(self) -> NDArray[np.float32]:
        return np.array([expert.dequantize() for expert in self._experts], "f").reshape(self.shape)

    def __len__(self) -> int:
        return len(self._experts)

    def __iter__(self) -> Any:
        return iter(self._experts)

    @overload
    def __getitem__(self, index: int) -> PackedWeights: ...
    @overload
    def __getitem__(self, index: slice) -> "PackedExperts": ...
    def __getitem__(self, index: int | slice) -> "PackedWeights | PackedExperts":
        """Some of the experts, without a copy."""
        if isinstance(index, slice):
            return PackedExperts(self._experts[index], self._shape)
        return self._experts[index]

    def __repr__(self) -> str:
        return f"PackedExperts(shape={self.shape}, dtype={self.dtype!r})"
