"""The values of one weight: packed, or unpacked while something may write to them.

A write can come through any view of a tensor, or through NumPy, where we cannot see it. So `open`
unpacks the weight into a real tensor, which is the weight for as long as anybody else refers to
its memory. After that it is packed again, when it is next multiplied or another weight is opened.
A loop over all of a model's weights therefore has only one or two unpacked at a time.
"""

import copy
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch

import tilewright as tw
from tilewright.torch import threads

FLOAT_TYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}

_lock = threading.RLock()
_opened: "weakref.WeakSet[Stored]" = weakref.WeakSet()

on_opening: list[Callable[[], None]] = []
"""These are called whenever a weight is unpacked, to let go of any packed one that they hold."""


def _fits_bfloat16(weight: Any) -> bool:
    """Whether bfloat16 holds every value. Testing a few rows at a time saves memory and time."""
    parts = weight.split(256) if weight.ndim == 2 else weight
    return not any((part.view(torch.int32) & 0xFFFF).any() for part in parts)


def _pack(matrix: Any, format: str | None) -> Any:
    if format is None:
        # Most checkpoints are bfloat16. Loaded as float32, they lose nothing by going back.
        narrow = matrix.dtype == torch.float32 and _fits_bfloat16(matrix)
        return tw.pack(matrix.bfloat16() if narrow else matrix)
    if format in FLOAT_TYPES:
        return tw.pack(matrix.to(FLOAT_TYPES[format]))
    return tw.quantize(matrix, format)


def gate_first(experts: Any) -> Any:
    """Reorders rows that alternate between gate and up, as gpt-oss's do, for `moe`."""
    return torch.cat((experts[:, 0::2], experts[:, 1::2]), 1)


def _references(tensor: Any) -> int:
    """Counts the tensors and the Python references that share its storage, plus a constant."""
    storage = tensor.untyped_storage()
    return int(torch._C._storage_Use_Count(storage._cdata)) + sys.getrefcount(storage)


_UNSHARED = _references(torch.empty(1, device="cpu"))


class Stored:
    """One weight, [N, K] or [E, N, K].

    If it is `interleaved`, its rows alternate between gate and up, and are packed with the gate's
    first. Packed weights are never written, so copies of a model share them until one is changed.
    """

    def __init__(self, packed: Any, meta: Any, format: str | None, interleaved: bool) -> None:
        """`meta` has the weight's shape, strides and type. `format` is tried after a write."""
        self.packed, self.meta, self.format, self.interleaved = packed, meta, format, interleaved
        self._tensor: Any = None
        self._pinned = False
        self._borrowed = False
        self._packed_as = meta.dtype  # The weight's type when it was last closed.

    @staticmethod
    def pack(matrix: Any, format: str | None, interleaved: bool) -> "Stored":
        """Rounds `matrix` to `format`, and keeps no reference to it."""
        stored = Stored(None, torch.empty_like(matrix, device="meta"), format, interleaved)
        stored.packed = _pack(stored._gate_first(matrix), format)
        return stored

    @property
    def is_open(self) -> bool:
        return self._tensor is not None

    @property
    def format_name(self) -> str:
        """The format that the values are packed in, or were before they were opened."""
        return str(self.packed.dtype if self.packed is not None else self.format or "floats")

    def operand(self) -> Any:
        """The weights for an operator: packed, unless somebody can still write to them."""
        packed = self.packed
        if self._tensor is None and packed is not None:
            return packed
        with _lock:
            self._pinned = False
            self.close()
            return self.packed if self._tensor is None else self._gate_first(self._tensor.detach())

    def read(self) -> Any:
        """The values, as a tensor that the caller must not write to or keep."""
        with _lock:
            return self._unpack(self.packed) if self._tensor is None else self._tensor.detach()

    def open(self, pin: bool = False) -> Any:
        """A tensor whose memory is the weight's for as long as it, or any view of it, lives.

        An address keeps nothing alive, so `pin` keeps the memory until the next `operand`.
        """
        with _lock:
            if self._tensor is None:
                self._close_others()
                self._hold(self._unpack(self.packed))
            self._pinned |= pin
            return self._tensor.detach()

    def close(self) -> None:
        """Packs the weight again, unless somebody can still write to it."""
        with _lock:
            if self._tensor is None or self._is_reachable():
                return
            with threads():
                self.packed = self._repack(self._tensor)
            self._tensor, self._packed_as = None, self.meta.dtype
            _opened.discard(self)

    def is_view(self, matrix: Any) -> bool:
        """Whether `matrix` is all of the tensor that `open` gave."""
        tensor = self._tensor
        return tensor is not None and tensor.dtype == matrix.dtype and tensor.is_set_to(matrix)

    def successor(self, matrix: Any) -> "Stored":
        """A weight of the same format that is open on the memory of `matrix`."""
        with _lock:
            self._close_others()
            other = copy.copy(self)
            other.meta = torch.empty_like(matrix, device="meta")
            other._pinned = False
            # NumPy or a mapped file owns such memory, and we cannot count who else refers to it.
            other._borrowed = not matrix.untyped_storage().resizable()
            other._hold(matrix.detach())
            return other

    def __deepcopy__(self, memo: dict[int, Any]) -> "Stored":
        with _lock:
            self.close()
            other = copy.copy(self)
            other._pinned = other._borrowed = False
            if self._tensor is not None:
                other._hold(self._tensor.clone())
                other.close()
            return other

    def _hold(self, tensor: Any) -> None:
        self._tensor = tensor
        _opened.add(self)
        for function in on_opening:
            function()
        # Floats can be packed again exactly. Quantised weights are kept in case nothing is written.
        packed = self.packed
        if packed is not None and (packed.dtype in FLOAT_TYPES or packed.shape != tensor.shape):
            self.packed = None

    def _close_others(self) -> None:
        for other in list(_opened):
            if other is not self:
                other.close()

    def _is_reachable(self) -> bool:
        tensor = self._tensor
        return bool(
            self._pinned or self._borrowed or tensor.is_shared() or _references(tensor) > _UNSHARED
        )

    def _repack(self, matrix: Any) -> Any:
        """Packs the values exactly, as rounding to the format again would undo a small change."""
        if self.packed is not None:
            unwritten = self._unpack(self.packed, self._packed_as).to(matrix.dtype)
            if torch.equal(unwritten, matrix):
                return self.packed
        ordered = self._gate_first(matrix)
        if self.format is not None:
            try:
                packed = _pack(ordered, self.format)
            except ValueError:  # The format cannot hold this shape or these values.
                return _pack(ordered, None)
            if torch.equal(self._unpack(packed), matrix):
                return packed
        return _pack(ordered, None)

    def _gate_first(self, matrix: Any) -> Any:
        return gate_first(matrix) if self.interleaved else matrix

    def _unpack(self, packed: Any, dtype: Any = None) -> Any:
        # A tensor that is made in inference mode could not be written outside it.
        with torch.inference_mode(False), threads():
            matrix = torch.empty_like(self.meta, dtype=dtype, device="cpu")
            pairs = zip(matrix, packed, strict=True) if matrix.ndim == 3 else [(matrix, packed)]
            for target, source in pairs:
                values = torch.from_numpy(source.dequantize())
                if self.interleaved:
                    target[0::2], target[1::2] = values.chunk(2)
                else:
                    target.copy_(values)
        return matrix
