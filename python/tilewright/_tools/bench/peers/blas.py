"""OpenBLAS, BLIS and MKL, through the Fortran interface. That is column-major, so each computes
the transpose: outᵀ = bᵀ aᵀ."""

import ctypes
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from ctypes import c_char, c_float, c_int
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tilewright import _native
from tilewright._tools.bench.peers.library import load, native_loop, text
from tilewright._tools.bench.problem import Array, Problem, aligned
from tilewright._tools.bench.race import Contender

_PRINT_BLIS_KERNELS = """
import ctypes, sys
blis = ctypes.CDLL(sys.argv[1])
blis.bli_init()
print(blis.bli_arch_query_id())
"""


def _by_reference(*arguments: Any) -> list[Any]:
    kinds: dict[type, Any] = {int: c_int, float: c_float, bytes: c_char}
    return [kinds[type(value)](value) if type(value) in kinds else value for value in arguments]


@dataclass
class Blas:
    name: str
    version: str
    library: ctypes.CDLL

    def contenders(self, problem: Problem) -> Iterator[Contender]:
        if problem.dtype != "f32" or problem.bias is not None:
            return
        m, n, k = problem.shape
        a = problem.a
        form, rows, columns = (b"T", k, n) if problem.transposed else (b"N", n, k)

        out = problem.new_output()
        gemm = [(form, b"N", n, m, k, 1.0, b, rows, a, k, 0.0, out, n) for b in problem.copies]
        yield self._contender("sgemm_", gemm, out)
        if m == 1:
            out = problem.new_output()
            gemv = [(form, rows, columns, 1.0, b, rows, a, 1, 0.0, out, 1) for b in problem.copies]
            yield self._contender("sgemv_", gemv, out)
        if problem.prepack and hasattr(self.library, "sgemm_pack_get_size_"):
            out = problem.new_output()
            packed = [self._pack(form, n, m, k, b, rows) for b in problem.copies]
            compute = [(b"P", b"N", n, m, k, b, rows, a, k, 0.0, out, n) for b in packed]
            yield self._contender("sgemm_compute_", compute, out)

    def _contender(self, function: str, calls: Sequence[Sequence[Any]], out: Array) -> Contender:
        run = native_loop(self.library[function], [_by_reference(*call) for call in calls])
        return Contender(self.name, run, len(calls), lambda: out)

    def _pack(self, form: bytes, n: int, m: int, k: int, b: Array, stride: int) -> Array:
        size = self.library.sgemm_pack_get_size_
        size.restype = ctypes.c_size_t
        packed = aligned((size(*map(ctypes.byref, _by_reference(b"A", n, m, k))),), np.uint8)
        arguments = _by_reference(b"A", form, n, m, k, 1.0, b, stride, packed)
        native_loop(self.library.sgemm_pack_, [arguments])(0, 1)
        return packed


def _guide_blis(library: ctypes.CDLL) -> None:
    """On a CPU that it does not know, BLIS takes generic kernels that are ten times slower. It
    chooses once, and aborts if told of kernels that it lacks, so child processes try first."""

    def kernels(**environment: str) -> str | None:
        command = [sys.executable, "-I", "-c", _PRINT_BLIS_KERNELS, library._name]
        child = subprocess.run(command, env=os.environ | environment, capture_output=True)
        return text(library.bli_arch_string, int(child.stdout)) if child.stdout else None

    if kernels() != "generic":
        return
    # The kernels are chosen by number, because BLIS 0.9 does not accept names.
    for isa, name, number in (("avx512", "skx", "0"), ("avx2", "haswell", "3")):
        if isa in _native.info()["available_isas"] and kernels(BLIS_ARCH_TYPE=number) == name:
            os.environ["BLIS_ARCH_TYPE"] = number
            return


def find(threads: int, folders: Sequence[Path]) -> Iterator[Blas]:
    if library := load(["libopenblas.so.0"], folders):
        library.openblas_set_num_threads(threads)
        yield Blas("OpenBLAS", text(library.openblas_get_config).split()[1], library)
    if library := load(["libblis.so.5", "libblis.so.4"], folders):
        _guide_blis(library)
        library.bli_thread_set_num_threads(ctypes.c_int64(threads))
        yield Blas("BLIS", text(library.bli_info_get_version_str), library)
    if library := load(["libmkl_rt.so.3", "libmkl_rt.so.2"], folders):
        library.MKL_Set_Num_Threads(threads)
        description = ctypes.create_string_buffer(256)
        library.MKL_Get_Version_String(description, len(description))
        yield Blas("MKL", description.value.decode().split("Version ")[1].split("-")[0], library)
