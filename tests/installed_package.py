"""Checks what an installed package carries beside its Python code. scripts/test_install runs it."""

import ctypes
import sys
from pathlib import Path

import numpy as np

import tilewright as tw

package = Path(tw.__file__).parent
assert package.is_relative_to(sys.prefix), f"{package} is not the installed one"


def files(folder: Path) -> set[Path]:
    return {path.relative_to(folder) for path in folder.rglob("*")}


assert files(Path(tw.get_include())) == files(Path(__file__).parents[1] / "include")
assert Path(tw.get_cmake_dir(), "tilewright-config.cmake").is_file()
assert Path(tw.get_blas_library()).parent == package

a = np.arange(6, dtype=np.float32).reshape(2, 3)
c = np.full((2, 2), np.nan, np.float32)
row_major, plain, transposed = 101, 111, 112
one, zero = ctypes.c_float(1), ctypes.c_float(0)
ctypes.CDLL(tw.get_blas_library()).cblas_sgemm(
    row_major, plain, transposed, 2, 2, 3, one, a.ctypes, 3, a.ctypes, 3, zero, c.ctypes, 2
)
np.testing.assert_array_equal(c, a @ a.T)
