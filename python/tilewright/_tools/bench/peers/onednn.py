"""oneDNN 3, through its C interface."""

import ctypes
import weakref
from collections.abc import Iterator, Sequence
from ctypes import byref, c_float, c_int, c_int64, c_void_p
from itertools import starmap
from pathlib import Path
from typing import Any

import numpy as np

from tilewright._tools.bench.peers.library import load, native_loop
from tilewright._tools.bench.problem import Array, Problem, ScaledRows, aligned, aligned_copy
from tilewright._tools.bench.race import Contender

# From dnnl_types.h.
_CPU = _IN_ORDER = _ANY_FORMAT = 1
_TYPES = {"float16": 1, "bfloat16": 2, "float32": 3, "int8": 5}
_SOURCE, _DESTINATION, _WEIGHTS, _BIAS, _SCALES_OF = 1, 17, 33, 41, 4096
_SECOND_POST_OP_INPUT = 2 * 32768 | 2
_QUERY_WEIGHTS, _QUERY_IMPLEMENTATION = 131, 8
_GELU_ERF, _ADD = 0x31, 0x1FFF0


class _Argument(ctypes.Structure):
    _fields_ = (("role", c_int), ("memory", c_void_p))


class _UnsupportedError(Exception):
    pass


def _dims(values: Sequence[int]) -> Any:
    return (c_int64 * 12)(*values)


class OneDnn:
    name = "oneDNN"

    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library
        library.dnnl_version.restype = ctypes.POINTER(c_int * 3)
        library.dnnl_primitive_desc_query_md.restype = c_void_p
        library.dnnl_memory_desc_get_size.restype = ctypes.c_size_t
        self.version = ".".join(map(str, library.dnnl_version().contents))
        self._engine = self._create("engine", _CPU, ctypes.c_size_t(0))
        self._stream = self._create("stream", self._engine, _IN_ORDER)

    def contenders(self, problem: Problem) -> Iterator[Contender]:
        """Yields oneDNN's methods.

        Without 16-bit units, it may still take 16-bit weights with f32.
        """
        if problem.quantized is not None:
            if problem.integers is not None:
                yield from self._integer_matmul(problem, *problem.integers)
            return
        activations = [problem.a]
        if problem.dtype != "f32":
            activations.append(aligned_copy(problem.a, np.float32))
        for a in activations:
            try:
                yield self._matmul(problem, a)
            except _UnsupportedError:
                continue

    def _matmul(self, problem: Problem, a: Array) -> Contender:
        out = problem.new_output(a.dtype)
        arrays = {_SOURCE: a, _DESTINATION: out}
        attributes = None
        if problem.bias is not None and problem.residual is not None:
            arrays |= {_BIAS: problem.bias[None], _SECOND_POST_OP_INPUT: problem.residual}
            attributes = self._gelu_then_add(problem.residual)
        return self._contender(arrays, problem.copies, attributes, prepack=problem.prepack)

    def _integer_matmul(
        self, problem: Problem, a: ScaledRows, b: ScaledRows
    ) -> Iterator[Contender]:
        """Yields nothing if the result is wrong: without VNNI, oneDNN's sums may saturate.

        Not all its kernels take a scale for each token, so those are applied outside its time.
        """
        assert problem.quantized is not None
        out, attributes = problem.new_output(), self._create("primitive_attr")
        arrays = {_SOURCE: a.codes, _DESTINATION: out, _SCALES_OF | _WEIGHTS: b.scales}
        self._call("primitive_attr_set_scales_mask", attributes, _WEIGHTS, 1 << 1)  # Along N.
        copies = [b.codes.T] * problem.quantized.copies
        try:
            contender = self._contender(arrays, copies, attributes, prepack=True)
        except _UnsupportedError:
            return
        contender.result = lambda: out * a.scales[:, None]
        contender.run(0, 1)
        if problem.is_solved_by(contender.result()):
            yield contender

    def _contender(
        self,
        arrays: dict[int, Array],
        copies: list[Array],
        attributes: c_void_p | None,
        *,
        prepack: bool,
    ) -> Contender:
        """`arrays` has every argument but the weights, by its role."""
        forms = {role: self._form_of(array) for role, array in arrays.items()}
        plan = self._create(
            "matmul_primitive_desc",
            self._engine,
            forms[_SOURCE],
            self._form_of(copies[0], free=prepack),
            forms.get(_BIAS),
            forms[_DESTINATION],
            attributes,
        )
        implementation = ctypes.c_char_p()
        self._call("primitive_desc_query", plan, _QUERY_IMPLEMENTATION, 0, byref(implementation))
        if (implementation.value or b"").startswith(b"ref"):  # Scalar code, for checking only.
            raise _UnsupportedError

        form = c_void_p(self._library.dnnl_primitive_desc_query_md(plan, _QUERY_WEIGHTS, 0))
        weights = [self._reorder(b, form) if prepack else b for b in copies]
        shared = {role: self._memory(forms[role], array) for role, array in arrays.items()}
        primitive = self._create("primitive", plan)
        calls = [
            self._launch(primitive, shared | {_WEIGHTS: self._memory(form, b)}) for b in weights
        ]
        run = native_loop(self._library.dnnl_primitive_execute, calls)
        weakref.finalize(run, self._release, primitive, arrays, weights)
        return Contender(self.name, run, len(calls), lambda: arrays[_DESTINATION])

    def _gelu_then_add(self, residual: Array) -> c_void_p:
        operations, attributes = self._create("post_ops"), self._create("primitive_attr")
        self._call("post_ops_append_eltwise", operations, _GELU_ERF, c_float(0), c_float(0))
        self._call("post_ops_append_binary", operations, _ADD, self._form_of(residual))
        self._call("primitive_attr_set_post_ops", attributes, operations)
        return attributes

    def _reorder(self, b: Array, form: c_void_p) -> Array:
        packed = aligned((self._library.dnnl_memory_desc_get_size(form),), np.uint8)
        plain, engine = self._form_of(b), self._engine
        plan = self._create("reorder_primitive_desc", plain, engine, form, engine, None)
        memories = {_SOURCE: self._memory(plain, b), _DESTINATION: self._memory(form, packed)}
        launch = self._launch(self._create("primitive", plan), memories)
        native_loop(self._library.dnnl_primitive_execute, [launch])(0, 1)
        return packed

    def _form_of(self, array: Array, *, free: bool = False) -> c_void_p:
        """If `free`, oneDNN chooses the layout."""
        described = (array.ndim, _dims(array.shape), _TYPES[array.dtype.name])
        if free:
            return self._create("memory_desc", *described, _ANY_FORMAT, how="_with_tag")
        strides = [
            stride // array.itemsize if size > 1 else array.size
            for size, stride in zip(array.shape, array.strides, strict=True)
        ]
        return self._create("memory_desc", *described, _dims(strides), how="_with_strides")

    def _memory(self, form: c_void_p, array: Array) -> c_void_p:
        return self._create("memory", form, self._engine, c_void_p(array.ctypes.data))

    def _launch(self, primitive: c_void_p, memories: dict[int, c_void_p]) -> list[Any]:
        arguments = (_Argument * len(memories))(*starmap(_Argument, memories.items()))
        return [primitive.value, self._stream.value, len(memories), arguments]

    def _release(self, primitive: c_void_p, *_borrowed: object) -> None:
        self._call("primitive_destroy", primitive)

    def _create(self, kind: str, *arguments: Any, how: str = "") -> c_void_p:
        handle = c_void_p()
        self._call(f"{kind}_create{how}", byref(handle), *arguments)
        return handle

    def _call(self, function: str, *arguments: Any) -> None:
        if self._library[f"dnnl_{function}"](*arguments) != 0:
            raise _UnsupportedError(function)


def find(threads: int, folders: Sequence[Path]) -> OneDnn | None:
    library = load(["libdnnl.so.3"], folders)
    if library is None or not hasattr(library, "omp_set_num_threads"):
        return None
    library.omp_set_num_threads(threads)
    return OneDnn(library)
