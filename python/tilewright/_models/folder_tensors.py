"""The safetensors files of a folder: which of them count, and what they hold."""

import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from tilewright._models.checkpoint import EMBEDDING, FLOAT_BYTES, HEAD, Shape, Stored
from tilewright._models.files import check_present, map_bytes, read_json

_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"

# Older releases of transformers saved these buffers. It computes them anew, and so do we.
_HARMLESS = re.compile(r"\.rotary_emb\.inv_freq$")


class Tensor(NamedTuple):
    file: Path
    name: str
    shape: Shape
    type: str
    offset: int

    def read(self, rows: slice) -> Stored:
        count, row_bytes = rows.stop - rows.start, self.shape[-1] * FLOAT_BYTES[self.type]
        data = map_bytes(self.file, self.offset + rows.start * row_bytes, count * row_bytes)
        return Stored(data.reshape(count, row_bytes), self.shape[-1], self.type)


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
        safe_open(path, "numpy")  # It checks the header, but does not tell where the tensors lie.
    except SafetensorError as error:
        raise ValueError(f"{path} is cut off or damaged: {error}") from None
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()
    tensors = []
    for name, entry in header.items():
        if name == "__metadata__" or _HARMLESS.search(name):
            continue
        if (dtype := entry["dtype"]).lower() not in FLOAT_BYTES:
            raise ValueError(f"the model's {name} is {dtype}; it must be F32, F16 or BF16")
        offset = start + entry["data_offsets"][0]
        tensors.append(Tensor(path, name, tuple(entry["shape"]), dtype.lower(), offset))
    return tensors


def _are_equal(one: Tensor, other: Tensor) -> bool:
    if (one.shape, one.type) != (other.shape, other.type) or len(one.shape) != 2:
        return False
    count = one.shape[0]
    parts = (slice(first, min(first + 1024, count)) for first in range(0, count, 1024))
    pairs = ((one.read(rows).data, other.read(rows).data) for rows in parts)
    return all(np.array_equal(a, b) for a, b in pairs)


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
