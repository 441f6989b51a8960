"""ggml's recurrent operators, with the nodes by which llama.cpp keeps their states."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tilewright._tools.bench.peers.ggml import Ggml, Tensors, call
from tilewright._tools.bench.peers.library import native_loop
from tilewright._tools.bench.problem import Array
from tilewright._tools.bench.race import Contender
from tilewright._tools.bench.recurrent_problems import ConvolutionProblem, ScanProblem

_F32, _I32 = 0, 26


class _Graphs:
    """Some graphs, and all their tensors."""

    def __init__(self, ggml: Ggml, count: int) -> None:
        self._ggml, self._tensors = ggml, Tensors(ggml.library, 16 + 2 * count)
        self._inputs: list[tuple[int, Array]] = []
        self._calls: list[tuple[int, int]] = []

    def node(self, name: str, *arguments: int) -> int:
        function = getattr(self._ggml.library, f"ggml_{name}")
        return int(call(function, self._tensors.context, *arguments))

    def input(self, array: Array) -> int:
        type = _I32 if array.dtype == np.int32 else _F32
        tensor = self.node("new_tensor_4d", type, *(*array.shape[::-1], 1, 1, 1)[:4])
        self._inputs.append((tensor, np.ascontiguousarray(array)))
        return tensor

    def add(self, *results: int) -> None:
        graph = self.node("new_graph_custom", 16, 0)
        for result in results:
            call(self._ggml.library.ggml_build_forward_expand, graph, result)
        self._calls.append((self._ggml.backend, graph))

    def contender(self, result: int, like: Array, arrange: Callable[[Array], Array]) -> Contender:
        """`result` is the first graph's, and begins with an array that is like `like`."""
        library, out = self._ggml.library, np.empty_like(like)
        self._tensors.allocate(self._ggml.plain)
        for tensor, array in self._inputs:
            self._tensors.fill(tensor, array)

        def read(_kept_alive: object = self) -> Array:
            call(library.ggml_backend_tensor_get, result, out.ctypes.data, 0, out.nbytes)
            return arrange(out)

        run = native_loop(library.ggml_backend_graph_compute, self._calls)
        return Contender(self._ggml.name, run, len(self._calls), read)


class GgmlRecurrent:
    def __init__(self, ggml: Ggml) -> None:
        self._ggml, self.name, self.version = ggml, ggml.name, ggml.version

    def contenders(self, problem: Any) -> Iterator[Contender]:
        scans = isinstance(problem, ScanProblem)
        yield self._scan(problem) if scans else self._convolution(problem)

    def _scan(self, problem: ScanProblem) -> Contender:
        """The operator alone. Each copy's new state is left in that copy's result."""
        graphs = _Graphs(self._ggml, problem.copies)
        order = np.arange(problem.shape[1])
        q, k = graphs.input(problem.q), graphs.input(problem.k)
        if problem.beta is None:
            before_softplus = np.log(np.expm1(problem.g / np.float32(problem.rate)))
            a = np.full((len(order), 1), problem.rate, np.float32)
            x, dt, rates, first = map(
                graphs.input, (problem.v, before_softplus, a, np.zeros(1, np.int32))
            )
            name, before, after = "ssm_scan", [], [x, dt, rates, k, q, first]
        else:
            order = order.reshape(problem.k.shape[1], -1).T.ravel()  # Its key heads repeat in turn.
            own = problem.v, problem.g[..., None], problem.beta[..., None]
            name, before, after = (
                "gated_delta_net",
                [q, k, *(graphs.input(x[:, order]) for x in own)],
                [],
            )
        state = np.ascontiguousarray(problem.state[order].mT)
        results = [
            graphs.node(name, *before, graphs.input(state), *after, 1)
            for _ in range(problem.copies)
        ]
        for result in results:
            graphs.add(result)
        return graphs.contender(results[0], problem.v, lambda out: out[:, np.argsort(order)])

    def _convolution(self, problem: ConvolutionProblem) -> Contender:
        graphs, (tokens, channels, taps) = _Graphs(self._ggml, 1), problem.shape
        x, weight, state = map(graphs.input, (problem.x, problem.weight, problem.state))
        window = graphs.node("concat", state, graphs.node("transpose", x), 0)
        end = graphs.node(
            "view_2d", window, taps - 1, channels, 4 * (tokens + taps - 1), 4 * tokens
        )
        result = graphs.node("silu", graphs.node("ssm_conv", window, weight))
        graphs.add(graphs.node("cpy", end, state), result)
        return graphs.contender(result, problem.x, lambda out: out)
