"""The safetensors files of a folder: which of them count, and what they hold."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401  It teaches NumPy bfloat16.
import numpy as np
from safetensors import SafetensorError, safe_open

from tilewright._models.checkpoint import EMBEDDING, HEAD, Shape, Stored
from tilewright._models.files import check_present, read_json

_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"

# Older releases of transformers saved these buffers. It computes them anew, and so do we.
_HARMLESS = re.compile(r"\.rotary_emb\.inv_freq$")


class Tensor(NamedTuple):
    file: Path
    name: str
    shape: Shape
    type: str

    def read(self, rows: slice) -> Stored:
        with safe_open(self.file, "numpy") as file:
            tensor = file.get_slice(self.name)
            data = tensor[rows] if rows.start != rows.stop else tensor[:1][:0]
        return Stored(data, self.shape[-1])


def weight_files(
    folder: Path, config: Mapping[str, Any], exists: Callable[[str], bool]
) -> list[str]:
    """Lists the files that transformers loads. It prefers a single file to an index of shards."""
    named = config.get("transformers_weights")
    candidates = [named] if named else [_WHOLE, _INDEX]
    if (first := next(filter(exists, candidates), None)) is None:
        pickled = any(folder.glob("pytorch_model*.bin"))
        hint = "; generate does not read pytorch_model.bin" if pickled else ""
        raise ValueError(f"{folder} has no {' and no '.join(candidates)}{hint}")
    if not first.endswith(".json"):
        return [first]
    shards = read_json(folder / first).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(one, str) for one in shards.values()):
        raise ValueError(f"{folder / first} has no weight_map from tensors to files")
    return sorted(set(shards.values()))


def _tensors_in(path: Path) -> list[Tensor]:
    check_present(path)
    try:
        with safe_open(path, "numpy") as file:
            names = [name for name in file.keys() if not _HARMLESS.search(name)]  # noqa: SIM118
            parts = {name: file.get_slice(name) for name in names}
            found = {name: (part.get_dtype(), part.get_shape()) for name, part in parts.items()}
    except SafetensorError as error:
        raise ValueError(f"{path} is cut off or damaged: {error}") from None
    for name, (dtype, _) in found.items():
        if dtype not in ("F32", "F16", "BF16"):
            raise ValueError(f"the model's {name} is {dtype}; it must be F32, F16 or BF16")
    return [
        Tensor(path, name, tuple(shape), dtype.lower()) for name, (dtype, shape) in found.items()
    ]


def _are_equal(one: Tensor, other: Tensor) -> bool:
    if (one.shape, one.type) != (other.shape, other.type) or len(one.shape) != 2:
        return False
    count = one.shape[0]
    parts = (slice(first, min(first + 1024, count)) for first in range(0, count, 1024))
    pairs = ((one.read(rows).data, other.read(rows).data) for rows in parts)
    return all(np.array_equal(a.view(np.uint8), b.view(np.uint8)) for a, b in pairs)


def find_tensors(folder: Path, config: Mapping[str, Any], *, tied: bool) -> dict[str, Tensor]:
    tensors = dict[str, Tensor]()
    for part in weight_files(folder, config, lambda name: (folder / name).exists()):
        for tensor in _tensors_in(folder / part):
            if (other := tensors.setdefault(tensor.name, tensor)) is not tensor:
                raise ValueError(f"{tensor.name} is both in {other.file} and in {tensor.file}")

    # transformers ties the embedding and the head only if one is missing or they are equal.
    if not tied and HEAD not in tensors:
        raise ValueError(f"the model has no tensor {HEAD}, and its embeddings are not tied")
    if tied and HEAD in tensors:
        embedding = tensors.setdefault(EMBEDDING, tensors[HEAD])
        if embedding is tensors[HEAD] or _are_equal(embedding, tensors[HEAD]):
            del tensors[HEAD]
    return tensors
