"""ggml's CPU backend, with its weights as they are and as it repacks them."""

import ctypes
import mmap
from collections.abc import Iterator, Sequence
from ctypes import c_bool, c_char_p, c_size_t, c_void_p
from pathlib import Path
from typing import Any

from tilewright._tools.bench.peers.library import load, native_loop, text
from tilewright._tools.bench.problem import Array, Problem
from tilewright._tools.bench.race import Contender

_F32 = 0
_TYPES = {
    "q4_0": 2,
    "q4_1": 3,
    "q5_0": 6,
    "q5_1": 7,
    "q8_0": 8,
    "q4_k": 12,
    "q5_k": 13,
    "q6_k": 14,
    "iq4_nl": 20,
    "mxfp4": 39,
    "q2_k": 10,
    "q3_k": 11,
    "iq1_s": 19,
    "iq1_m": 29,
    "iq2_xxs": 16,
    "iq2_xs": 17,
    "iq2_s": 22,
    "iq3_xxs": 18,
    "iq3_s": 21,
    "iq4_xs": 23,
    "tq1_0": 34,
    "tq2_0": 35,
    "nvfp4": 40,
}


class _Parameters(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("memory", c_void_p), ("no_alloc", c_bool))


def call(function: Any, *arguments: Any, returns: Any = c_void_p) -> Any:
    """Integers are passed as 64 bits, which also serves the pointers among them."""
    function.restype = returns
    return function(*(c_void_p(value) if type(value) is int else value for value in arguments))


class Tensors:
    """A ggml context and its memory, which are freed with this."""

    def __init__(self, library: ctypes.CDLL, count: int) -> None:
        self.library, self.buffer = library, None
        self.context = call(library.ggml_init, _Parameters(count * 4096 + 65536, None, True))

    def new(self, type: int, rows: int, columns: int) -> int:
        return int(call(self.library.ggml_new_tensor_2d, self.context, type, columns, rows))

    def allocate(self, kind: int) -> None:
        """Allocates the tensors in huge pages, as our own weights are."""
        library = self.library
        self.buffer = call(library.ggml_backend_alloc_ctx_tensors_from_buft, self.context, kind)
        base = call(library.ggml_backend_buffer_get_base, self.buffer)
        size = call(library.ggml_backend_buffer_get_size, self.buffer)
        call(ctypes.CDLL(None).madvise, base - base % mmap.PAGESIZE, size, mmap.MADV_HUGEPAGE)

    def fill(self, tensor: int, array: Array) -> None:
        call(self.library.ggml_backend_tensor_set, tensor, array.ctypes.data, 0, array.nbytes)

    def __del__(self) -> None:
        call(self.library.ggml_backend_buffer_free, self.buffer)
        call(self.library.ggml_free, self.context)


class Ggml:
    name = "ggml"

    def __init__(self, library: ctypes.CDLL, threads: int) -> None:
        self.library = library
        self._ignore = ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_void_p)(lambda *_: None)
        call(library.ggml_log_set, self._ignore, None)
        self.backend = call(library.ggml_backend_cpu_init)
        call(library.ggml_backend_cpu_set_n_threads, self.backend, threads)
        self._device = call(library.ggml_backend_get_device, self.backend)
        self.plain = call(library.ggml_backend_cpu_buffer_type)
        self._kinds = [self.plain, *self._repacking_kinds()]
        self.version = (
            f"{text(library.ggml_version)} ({text(library.ggml_commit).removesuffix('-dirty')})"
        )
        self._source: Array | None = None
        self._weights: list[tuple[Tensors, list[int]]] = []

    def contenders(self, problem: Problem) -> Iterator[Contender]:
        if (weights := problem.quantized) is None or weights.gguf is None:
            return
        if weights.gguf is not self._source:
            self._source, self._weights = weights.gguf, []
            for kind in self._kinds:
                self._load(kind, _TYPES[weights.format], weights.gguf, weights.copies, problem)
        for _, tensors in self._weights:
            yield self._contender(tensors, problem)

    def _repacking_kinds(self) -> Iterator[int]:
        registry = call(self.library.ggml_backend_cpu_reg)
        name = c_char_p(b"ggml_backend_dev_get_extra_bufts")
        address = call(self.library.ggml_backend_reg_get_proc_address, registry, name)
        kinds = ctypes.CFUNCTYPE(ctypes.POINTER(c_void_p), c_void_p)(address)(self._device)
        yield from iter(iter(kinds).__next__, None)

    def _load(self, kind: int, type: int, raw: Array, copies: int, problem: Problem) -> None:
        m, n, k = problem.shape
        held, probe = Tensors(self.library, copies), Tensors(self.library, 2)
        tensors = [held.new(type, n, k) for _ in range(copies)]
        held.allocate(kind)
        product = call(self.library.ggml_mul_mat, probe.context, tensors[0], probe.new(_F32, m, k))
        if call(self.library.ggml_backend_dev_supports_op, self._device, product, returns=c_bool):
            for tensor in tensors:
                held.fill(tensor, raw)
            self._weights.append((held, tensors))

    def _contender(self, weights: list[int], problem: Problem) -> Contender:
        """Every copy's graph writes the same output, so that it is as warm as ours."""
        library, (m, _, k) = self.library, problem.shape
        shared, graphs = Tensors(library, 2), Tensors(library, len(weights))
        x = shared.new(_F32, m, k)
        result = call(library.ggml_mul_mat, shared.context, weights[0], x)
        shared.allocate(self.plain)
        shared.fill(x, problem.a)
        out = problem.new_output()
        shared.fill(result, out)

        calls = []
        for tensor in weights:
            product = call(library.ggml_mul_mat, graphs.context, tensor, x)
            call(
                library.ggml_backend_tensor_alloc,
                shared.buffer,
                product,
                call(library.ggml_get_data, result),
            )
            graph = call(library.ggml_new_graph_custom, graphs.context, 4, 0)
            call(library.ggml_build_forward_expand, graph, product)
            calls.append((self.backend, graph))

        def read(_kept_alive: object = (shared, graphs)) -> Array:
            call(library.ggml_backend_tensor_get, result, out.ctypes.data, 0, out.nbytes)
            return out

        return Contender(
            self.name, native_loop(library.ggml_backend_graph_compute, calls), len(calls), read
        )


def find(threads: int, folders: Sequence[Path]) -> Ggml | None:
    """Looks for ggml only in `folders`, as a distribution's build may not suit this CPU."""
    library = load([str(folder.absolute() / "libggml-cpu.so") for folder in folders], [])
    return Ggml(library, threads) if library else None
