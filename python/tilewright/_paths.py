"""Where the package keeps what C and C++ projects need."""

from pathlib import Path

from tilewright import _native


def _installed(name: str) -> str:
    # The files are beside the extension, which an editable install keeps apart from the sources.
    path = Path(str(_native.__file__)).with_name(name)
    if not path.exists():
        raise FileNotFoundError(f"{path} is missing; install the package with pip to have it")
    return str(path)


def get_include() -> str:
    """The folder to put on a compiler's include path."""
    return _installed("include")


def get_cmake_dir() -> str:
    """The value of `tilewright_DIR` with which CMake's `find_package` finds this installation."""
    return _installed("cmake")


def get_blas_library() -> str:
    """The path of libtilewright_blas.so, to link or to preload."""
    return _installed("libtilewright_blas.so")
