"""The GGUF files that are timed. Each exists only while it is in use, unless it is the user's."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from importlib import util
from pathlib import Path

from tilewright._tools.bench.model.random_gguf import MIXTURES, SHAPES, write_random_gguf


@dataclass(frozen=True)
class ModelFile:
    name: str
    """What the labels of its rows begin with."""

    open: Callable[[], AbstractContextManager[Path]]
    """Gives the file's absolute path, with the file in the page cache."""


@contextmanager
def _temporary(write: Callable[[Path], None]) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.gguf").absolute()
        try:
            write(path)
        except OSError as error:
            raise OSError(
                f"{path} cannot be written ({error}); TMPDIR can name another folder"
            ) from None
        yield path


@contextmanager
def _cached(path: Path) -> Iterator[Path]:
    with path.open("rb") as file, Path("/dev/null").open("wb") as nowhere:
        shutil.copyfileobj(file, nowhere, 1 << 20)
    yield path.absolute()


def check_extra() -> None:
    for module in ("gguf", "tokenizers"):
        if util.find_spec(module) is None:
            raise ValueError(f"this suite needs {module}; install the extra [generate]")


def real_shapes() -> list[ModelFile]:
    return [
        ModelFile(
            f"{name} {mixture}", partial(_temporary, partial(write_random_gguf, shape, mixture))
        )
        for name, shape in SHAPES.items()
        for mixture in MIXTURES
    ]


def files_of(name: str, path: Path) -> list[ModelFile]:
    """A GGUF file is timed as it is. A Llama's folder is converted to each of three formats."""
    if not path.is_dir():
        return [ModelFile(name, partial(_cached, path))]
    from tilewright._tools.bench.model.to_gguf import write_gguf

    return [
        ModelFile(
            f"{name} generate {weights}",
            partial(_temporary, partial(write_gguf, path, weights=weights)),
        )
        for weights in ("bf16", "q8_0", "q4_0")
    ]


def find_model(model: str) -> tuple[str, Path]:
    """Returns a short name for what `--model` names, and its local file or folder."""
    from tilewright._models.source import locate

    return Path(model).absolute().name, locate(model)
