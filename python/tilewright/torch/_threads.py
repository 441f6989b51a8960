"""Lends torch's threads to the operators, as two pools that spin would slow each other."""

import contextlib
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

import torch

from tilewright import _native

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

if torch.backends.openmp.is_available():
    _native._find_openmp(torch._C.__file__)


@contextlib.contextmanager
def threads() -> Iterator[None]:
    """Inside it, this thread's calls of `tw.linear` and the rest run on torch's threads.

    They use as many as `torch.get_num_threads()` gives on entry.
    """
    previous = _native._lend_threads(torch.get_num_threads())
    try:
        yield
    finally:
        _native._lend_threads(previous)


def on_torch_threads(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Wraps `function` as if in `threads()`, without the microseconds of a context manager."""

    def lent(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        previous = _native._lend_threads(torch.get_num_threads())
        try:
            return function(*args, **kwargs)
        finally:
            _native._lend_threads(previous)

    return lent
