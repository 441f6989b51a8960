"""Reads the files that users save."""

import io
import json
import mmap
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray


def decode(data: bytes, name: object) -> str:
    """Decodes UTF-8, or the UTF-16 or UTF-32 that Windows writes, with any line ending."""
    try:
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeError as error:
        raise ValueError(f"{name} is not Unicode text; save it as UTF-8 ({error})") from None
    if "\0" in text:  # UTF-16 without a byte order mark has such characters.
        raise ValueError(f"{name} has a NUL in it, and so is not text; save it as UTF-8")
    return text


def check_present(path: Path) -> None:
    if not path.is_file():
        raise ValueError(f"{path.parent} has no {path.name}")
    with path.open("rb") as file:
        if file.read(23) == b"version https://git-lfs":
            raise ValueError(f"{path} is only a Git LFS pointer; fetch it with git lfs pull")


def read_text(path: Path) -> str:
    check_present(path)
    return decode(path.read_bytes(), path)


def read_json(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        value = json.loads(text)
    except ValueError as error:
        raise ValueError(f"{path} is cut off or damaged: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{path} is damaged: it must hold a JSON object")
    return value


def map_bytes(path: Path, offset: int, count: int) -> NDArray[np.uint8]:
    """Maps part of a file until the array is freed, so that only that part counts as memory."""
    if count == 0:
        return np.empty(0, np.uint8)
    skipped = offset % mmap.ALLOCATIONGRANULARITY
    if path.stat().st_size < offset + count:
        raise ValueError(f"{path} was cut short while it was being read")
    with path.open("rb") as file:
        pages = mmap.mmap(
            file.fileno(),
            skipped + count,
            mmap.MAP_SHARED | mmap.MAP_POPULATE,
            mmap.PROT_READ,
            offset=offset - skipped,
        )
    return np.frombuffer(pages, np.uint8, count, skipped)
