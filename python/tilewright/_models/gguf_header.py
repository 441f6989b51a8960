"""The header of a GGUF file.

`gguf.GGUFReader` makes arrays for every string, which for a vocabulary takes seconds, and more
memory than a small model's weights.
"""

import math
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

_STRING, _ARRAY = 8, 9
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))


class Tensor(NamedTuple):
    shape: tuple[int, ...]
    type: str
    offset: int
    row_bytes: int


class _Reader:
    def __init__(self, file: BinaryIO, size: int) -> None:
        self._file, self._size = file, size

    def take(self, count: int) -> bytes:
        if self._file.tell() + count > self._size:
            raise EOFError
        return self._file.read(count)

    def numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        data = self.take(count * struct.calcsize(code))
        return struct.unpack(f"<{count}{code}", data)

    def value(self, kind: int) -> Any:
        if kind == _STRING:
            return self.take(*self.numbers("Q")).decode(errors="surrogateescape")
        if kind != _ARRAY:
            return self.numbers(_NUMBERS[kind])[0]
        (kind,), (count,) = self.numbers("I"), self.numbers("Q")
        if kind == _STRING:
            return [self.value(kind) for _ in range(count)]
        return self.numbers(_NUMBERS[kind], count)

    def tensor(self) -> Tensor:
        shape = self.numbers("Q", *self.numbers("I"))[::-1]
        (number,), (offset,) = self.numbers("I"), self.numbers("Q")
        # A type that is newer than the gguf package is refused later.
        if number not in GGML_QUANT_SIZES:
            return Tensor(shape, f"number {number}", offset, 0)
        columns, block_bytes = GGML_QUANT_SIZES[number]
        kind = GGMLQuantizationType(number).name
        return Tensor(shape, kind, offset, shape[-1] // columns * block_bytes)

    def table(self, count: int, entry: Callable[[], Any]) -> dict[str, Any]:
        entries = {}
        for _ in range(count):
            if (name := self.value(_STRING)) in entries:
                raise ValueError(f"{name} is in it twice")
            entries[name] = entry()
        return entries


def read_header(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The metadata, and each tensor with its offset in the file."""
    size = path.stat().st_size
    with path.open("rb") as file:
        if file.read(8) not in (b"GGUF\2\0\0\0", b"GGUF\3\0\0\0"):
            raise ValueError(f"{path} is no little-endian GGUF file of version 2 or 3")
        reader = _Reader(file, size)
        try:
            count, keys = reader.numbers("Q", 2)
            values = reader.table(keys, lambda: reader.value(*reader.numbers("I")))
            tensors = reader.table(count, reader.tensor)
            start = file.tell() + -file.tell() % values.get("general.alignment", 32)
        except EOFError:
            raise ValueError(f"{path} is cut off in its header") from None
        except (LookupError, ValueError, TypeError, ZeroDivisionError) as error:
            raise ValueError(f"{path} has a damaged header: {error}") from None
    tensors = {name: one._replace(offset=start + one.offset) for name, one in tensors.items()}
    ends = (one.offset + math.prod(one.shape[:-1]) * one.row_bytes for one in tensors.values())
    if (needed := max(ends, default=0)) > size:
        raise ValueError(f"{path} is cut off: it has {size:,} bytes of {needed:,}")
    return values, tensors
