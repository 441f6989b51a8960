"""The header of a GGUF file.

`gguf.GGUFReader` makes arrays for every string, which for a vocabulary takes seconds, and more
memory than a small model's weights.
"""

import math
import mmap
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))


class Tensor(NamedTuple):
    shape: tuple[int, ...]
    type: str
    offset: int
    row_bytes: int


class _Reader:
    def __init__(self, data: mmap.mmap, position: int) -> None:
        self._data, self.position = data, position

    def take(self, count: int) -> bytes:
        first, self.position = self.position, self.position + count
        if self.position > len(self._data):
            raise EOFError
        return self._data[first : self.position]

    def strings(self, count: int) -> list[str]:
        """It calls no other method, as a vocabulary has hundreds of thousands of strings."""
        data, end, strings = self._data, self.position, []
        try:
            for _ in range(count):
                first = end + 8
                end = first + _LENGTH.unpack_from(data, end)[0]
                strings.append(data[first:end].decode("utf-8", "surrogateescape"))
        except (struct.error, OverflowError):
            raise EOFError from None
        if end > len(data):
            raise EOFError
        self.position = end
        return strings

    def numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        data = self.take(count * struct.calcsize(code))
        return struct.unpack(f"<{count}{code}", data)

    def value(self, kind: int) -> Any:
        if kind == _STRING:
            return self.strings(1)[0]
        if kind != _ARRAY:
            return self.numbers(_NUMBERS[kind])[0]
        (kind,), (count,) = self.numbers("I"), self.numbers("Q")
        if kind == _STRING:
            return self.strings(count)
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
        reader = _Reader(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), file.tell())
        try:
            count, keys = reader.numbers("Q", 2)
            values = reader.table(keys, lambda: reader.value(*reader.numbers("I")))
            tensors = reader.table(count, reader.tensor)
            start = reader.position + -reader.position % values.get("general.alignment", 32)
        except EOFError:
            raise ValueError(f"{path} is cut off in its header") from None
        except (LookupError, ValueError, TypeError, ZeroDivisionError) as error:
            raise ValueError(f"{path} has a damaged header: {error}") from None
    tensors = {name: one._replace(offset=start + one.offset) for name, one in tensors.items()}
    ends = (one.offset + math.prod(one.shape[:-1]) * one.row_bytes for one in tensors.values())
    if (needed := max(ends, default=0)) > size:
        raise ValueError(f"{path} is cut off: it has {size:,} bytes of {needed:,}")
    return values, tensors
