"""Finding and calling C libraries."""

import ctypes
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tilewright import _native

_WORDS = 13


def load(names: Sequence[str], folders: Sequence[Path]) -> ctypes.CDLL | None:
    """Deep binding keeps one BLAS from calling into another's functions of the same name."""
    paths = [folder / name for folder in (*folders, Path(sys.prefix, "lib")) for name in names]
    for candidate in (*map(str, paths), *names):
        try:
            return ctypes.CDLL(candidate, os.RTLD_LOCAL | os.RTLD_DEEPBIND)
        except OSError:
            continue
    return None


def text(function: Any, *arguments: int) -> str:
    """Calls a function that returns a C string."""
    function.restype = ctypes.c_char_p
    return str(function(*arguments).decode())


def native_loop(function: Any, calls: Sequence[Sequence[Any]]) -> Callable[[int, int], None]:
    """A Contender's `run`, given the arguments for each copy: integers as they are, and arrays and
    ctypes objects by their address."""
    address = ctypes.cast(function, ctypes.c_void_p).value or 0
    words = [[*map(_word, call), *[0] * (_WORDS - len(call))] for call in calls]

    def run(copy: int, count: int, _kept_alive: object = calls) -> None:
        _native._repeat_c_call(address, words[copy], count)

    return run


def _word(argument: Any) -> int:
    if isinstance(argument, int):
        return argument
    if isinstance(argument, np.ndarray):
        return int(argument.ctypes.data)
    return ctypes.addressof(argument)
