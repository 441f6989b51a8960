"""Products and collectives as separate calls, from us and from the peers."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

import tilewright as tw
from tilewright._tools.bench.peers.pytorch import PyTorch
from tilewright._tools.bench.problem import Array


def _spans(counts: Sequence[int]) -> list[tuple[int, slice]]:
    """Returns the index and the slice of rows of each group that is not empty."""
    ends = itertools.accumulate(counts)
    return [(i, slice(end - counts[i], end)) for i, end in enumerate(ends) if counts[i]]


class Unfused:
    """Our own unfused calls. They can be recorded, so that each kind can be timed alone."""

    name = "unfused"

    def __init__(self, team: tw.dist.Team) -> None:
        self.team = team
        self.products: list[Callable[[], Any]] | None = None
        self.transfers: list[Callable[[], Any]] | None = None

    def array(self, array: Array) -> Any:
        return array

    def numpy(self, array: Any) -> Array:
        return np.asarray(array)

    def weights(self, plain: Array, packed: Any, rows: int) -> Any:
        return packed

    def _call(self, log: list[Any] | None, function: Callable[..., Any], *arguments: Any) -> Any:
        result = function(*arguments)
        if log is not None:
            log.append(partial(function, *arguments, out=result))
        return result

    def linear(self, x: Any, w: Any) -> Any:
        return self._call(self.products, tw.linear, x, w)

    def grouped(self, x: Any, w: Any, counts: list[int]) -> Any:
        def loop(out: Any = None) -> Any:
            out = np.empty((len(x), w.shape[1]), x.dtype) if out is None else out
            for expert, rows in _spans(counts):
                tw.linear(x[rows], w[expert], out=out[rows])
            return out

        return self._call(self.products, loop)

    def experts(self, x: Any, gate_up: Any, down: Any, counts: list[int]) -> Any:
        ids = np.repeat(np.arange(len(counts)), counts)[:, None]
        return self._call(self.products, tw.moe, x, gate_up, down, ids, np.ones(ids.shape, "f"))

    def combine(self, rows: Any, shares: Any) -> Any:
        """Sums [tokens, choices, size] over the choices, weighted by [tokens, choices]."""
        return tw.matmul(shares[:, None], rows, out_dtype=rows.dtype)[:, 0]

    def all_reduce(self, x: Any) -> Any:
        return self._call(self.transfers, self.team.all_reduce, x)

    def reduce_scatter(self, x: Any, sizes: list[int]) -> Any:
        return self._call(self.transfers, self.team.reduce_scatter, x)

    def all_gather(self, x: Any, sizes: list[int]) -> Any:
        return self._call(self.transfers, self.team.all_gather, x)

    def all_to_all(self, x: Any, sent: list[int], coming: list[int]) -> Any:
        return self._call(self.transfers, self.team.all_to_all_v, x, sent)


class Mpi(Unfused):
    """Our products with MPI's own collectives, which add only float32."""

    name = "MPI"

    def __init__(self, team: tw.dist.Team) -> None:
        from mpi4py import MPI

        super().__init__(team)
        self._mpi, self._world = MPI, MPI.COMM_WORLD
        vendor, version = MPI.get_vendor()
        self.version = f"({vendor} {'.'.join(map(str, version))})"

    @staticmethod
    def _bytes(x: Array, rows: list[int]) -> list[Any]:
        return [x.view(np.uint8), [size * x.shape[1] * x.itemsize for size in rows]]

    def all_reduce(self, x: Any) -> Any:
        total = np.empty(x.shape, "f")
        self._world.Allreduce(x.astype("f", copy=False), total)
        return total.astype(x.dtype, copy=False)

    def reduce_scatter(self, x: Any, sizes: list[int]) -> Any:
        total = np.empty((sizes[self.team.rank], x.shape[1]), "f")
        self._world.Reduce_scatter(
            x.astype("f", copy=False), total, [n * x.shape[1] for n in sizes]
        )
        return total.astype(x.dtype, copy=False)

    def all_gather(self, x: Any, sizes: list[int]) -> Any:
        out = np.empty((sum(sizes), x.shape[1]), x.dtype)
        self._world.Allgatherv(x.view(np.uint8), self._bytes(out, sizes))
        return out

    def all_to_all(self, x: Any, sent: list[int], coming: list[int]) -> Any:
        out = np.empty((sum(coming), x.shape[1]), x.dtype)
        self._world.Alltoallv(self._bytes(x, sent), self._bytes(out, coming))
        return out


class Gloo(Unfused):
    """PyTorch's products and gloo's collectives, in one of the ways that they can be called."""

    name = "PyTorch + gloo"

    def __init__(self, team: tw.dist.Team, peer: PyTorch, prepacks: bool, scatters: bool) -> None:
        super().__init__(team)
        self._peer, self._torch, self._dist = peer, peer.torch, peer.torch.distributed
        self._prepacks, self._scatters = prepacks, scatters

    def array(self, array: Array) -> Any:
        return self._peer.tensor(array)

    def numpy(self, array: Any) -> Array:
        return np.asarray(array.float())

    def weights(self, plain: Array, packed: Any, rows: int) -> Any:
        if plain.ndim == 3:
            return [self.weights(own, None, rows // len(plain)) for own in plain]
        if not self._prepacks:
            return self.array(plain)
        return self._torch.ops.mkldnn._reorder_linear_weight(self.array(plain), max(rows, 1))

    def linear(self, x: Any, w: Any) -> Any:
        if w.is_mkldnn:
            return self._torch.ops.mkldnn._linear_pointwise.default(x, w, None, "none", [], "")
        return self._torch.nn.functional.linear(x, w)

    def _joined(self, parts: list[Any], x: Any, w: Any) -> Any:
        return self._torch.cat(parts) if parts else x.new_empty(0, w[0].shape[0])

    def grouped(self, x: Any, w: Any, counts: list[int]) -> Any:
        return self._joined([self.linear(x[rows], w[i]) for i, rows in _spans(counts)], x, w)

    def experts(self, x: Any, gate_up: Any, down: Any, counts: list[int]) -> Any:
        def swiglu(expert: int, rows: slice) -> Any:
            gate, up = self.linear(x[rows], gate_up[expert]).chunk(2, -1)
            return self.linear(self._torch.nn.functional.silu(gate).mul_(up), down[expert])

        return self._joined([*itertools.starmap(swiglu, _spans(counts))], x, down)

    def combine(self, rows: Any, shares: Any) -> Any:
        return rows.mul_(shares[..., None]).sum(1)

    def all_reduce(self, x: Any) -> Any:
        self._dist.all_reduce(x)
        return x

    def reduce_scatter(self, x: Any, sizes: list[int]) -> Any:
        if not self._scatters or sizes[0] != sizes[1]:
            return self.all_reduce(x).split(sizes)[self.team.rank]
        out = x.new_empty(sizes[0], x.shape[1])
        self._dist.reduce_scatter_tensor(out, x)
        return out

    def all_gather(self, x: Any, sizes: list[int]) -> Any:
        if len(x) < sizes[0]:  # The collective accepts only shares of equal size.
            x = self._torch.nn.functional.pad(x, (0, 0, 0, 1))
        out = x.new_empty(2 * sizes[0], x.shape[1])
        self._dist.all_gather_into_tensor(out, x)
        return out[: sum(sizes)]

    def all_to_all(self, x: Any, sent: list[int], coming: list[int]) -> Any:
        out = x.new_empty(sum(coming), x.shape[1])
        self._dist.all_to_all_single(out, x, coming, sent)
        return out
