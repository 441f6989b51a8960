"""Teams of ranks, and their collectives."""

import atexit
import functools
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

import numpy as np

from tilewright import _native

_P = ParamSpec("_P")
_R = TypeVar("_R")


def _or_refuse(
    team: "_native._Team", function: Callable[_P, _R], /, *arguments: _P.args, **options: _P.kwargs
) -> _R:
    """Reports an error in this rank's arguments to the other ranks, which would otherwise wait."""
    begun = team.calls
    try:
        return function(*arguments, **options)
    except BaseException as error:
        if team.calls == begun:
            team.refuse((str(error) or repr(error)).encode(errors="replace").decode())
        raise


def collective(
    function: Callable[Concatenate["Team", _P], _R],
) -> Callable[Concatenate["Team", _P], _R]:
    """Marks a call that all the ranks make."""

    @functools.wraps(function)
    def call(team: "Team", *arguments: _P.args, **options: _P.kwargs) -> _R:
        if not isinstance(team, Team):
            raise TypeError(f"team is of type {type(team).__name__}; it must be a Team")
        if not team._turn.acquire(blocking=False):
            team._native.refuse_second_call()
        try:
            return _or_refuse(team._native, function, team, *arguments, **options)
        finally:
            team._turn.release()

    return call  # type: ignore[return-value]


class Team:
    """One rank's membership of a team. All ranks make the same calls, in the same order.

    A call that one rank refuses, or that differs between them, raises on every rank, and the team
    goes on. Once a rank is lost or late, every call raises CommError.
    """

    rank: int
    size: int
    spans_hosts: bool
    """Whether some of its ranks are reached through MPI."""

    def __init__(self, native: "_native._Team") -> None:
        """Use `from_env` or `from_mpi`."""
        self._native, self._turn = native, threading.Lock()
        self.rank, self.size, self.spans_hosts = native.rank, native.size, native.spans_hosts
        _open.add(self)

    @classmethod
    def from_env(
        cls, timeout: float = 60.0, *, stage_bytes: int | None = None, host: str | None = None
    ) -> "Team":
        """The ranks that a launcher such as `tilewright launch`, torchrun, mpirun or srun started.

        It is a team of one only if nothing in the environment suggests other ranks. If a launcher
        has not said enough to form the team, it raises ValueError.

        No wait for another rank lasts longer than `timeout` seconds. `stage_bytes` bounds one
        transfer. Under mpirun, ranks that give different `host` names share no memory.
        """
        return cls(_native._join(None, timeout, stage_bytes, host))

    @classmethod
    def from_mpi(
        cls,
        comm: Any,
        timeout: float = 60.0,
        *,
        stage_bytes: int | None = None,
        host: str | None = None,
    ) -> "Team":
        """The ranks of an mpi4py communicator, which is duplicated."""
        if not hasattr(comm, "py2f") or not hasattr(comm, "Is_inter"):
            raise TypeError(f"comm is of type {type(comm).__name__}; it must be mpi4py's")
        if comm and comm.Is_inter():
            raise ValueError("comm is an intercommunicator; it must be of one group")
        return cls(_native._join(comm.py2f(), timeout, stage_bytes, host))

    def close(self) -> None:
        """Leaves the team, as the end of the process does too."""
        if not self._turn.acquire(blocking=False):
            raise ValueError("the team is in a call; it cannot be closed meanwhile")
        try:
            self._native.close()
        finally:
            self._turn.release()

    def __enter__(self) -> "Team":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Team(rank={self.rank}, size={self.size})"

    @collective
    def barrier(self) -> None:
        """Returns once every rank has called it."""
        self._native.barrier()

    @collective
    def all_reduce(self, x: Any, *, out: Any = None) -> Any:
        """The sum of every rank's x, in float32 and in the order of the ranks. `out` may be x."""
        return self._native.reduce(x, out, True)

    @collective
    def reduce_scatter(self, x: Any, *, out: Any = None) -> Any:
        """Returns this rank's rows of the ranks' sum. Rows are divided as by numpy.array_split."""
        return self._native.reduce(x, out, False)

    @collective
    def all_gather(self, x: Any, *, out: Any = None) -> Any:
        """Every rank's x, concatenated along the first axis, in which they may differ."""
        return self._gather(x, out)[0]

    @collective
    def all_to_all_v(
        self, x: Any, counts: Any, *, out: Any = None, return_counts: bool = False
    ) -> Any:
        """Rank r gets the next counts[r] rows of x. The result has what comes from each in turn.

        With `return_counts`, it returns (result, how many rows came from each rank).
        """
        result = self._gather(x, out, counts)
        return result if return_counts else result[0]

    def _gather(self, x: Any, out: Any, *counts: Any) -> tuple[Any, Any]:
        dtype = getattr(x, "dtype", None)
        if (name := _name_if_sent_as_bytes(dtype)) is None or not x.ndim:
            return self._native.gather(x, out, *counts)
        if out is not None and getattr(out, "dtype", None) != dtype:
            raise TypeError(f"out must be {name}, as x is")
        arrays = _as_bytes(x), None if out is None else _as_bytes(out)
        self._native.agree(f"a collective of {name}")
        result, came = _or_refuse(self._native, self._native.gather, *arrays, *counts)
        return (result.view(dtype)[..., 0] if out is None else out), came


_SENT_AS_BYTES = frozenset(("bool", "int16", "int64", "uint16", "uint32", "uint64", "float64"))


@functools.cache
def _name_if_sent_as_bytes(dtype: Any) -> str | None:
    name = str(dtype).removeprefix("torch.")
    return name if name in _SENT_AS_BYTES else None


def _as_bytes(array: Any) -> Any:
    """Returns a view of the bytes, with a new last axis for each element's bytes."""
    byte = np.uint8 if isinstance(array, np.ndarray) else sys.modules["torch"].uint8
    return array[..., None].view(byte)


_open: "weakref.WeakSet[Team]" = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    """Closes every team while MPI is still running."""
    for team in list(_open):
        if not team._turn.locked():
            team.close()
