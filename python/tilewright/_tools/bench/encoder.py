"""The suite of encoders, through `hf.accelerate`."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np

import tilewright as tw
from tilewright._tools.bench.heat import Entry, Heat, Shape, name_of
from tilewright._tools.bench.problem import Array
from tilewright._tools.bench.race import Contender

_MODELS = {
    "MiniLM-L6": {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6},
    "bert-base": {},
}
_BATCHES: list[Shape] = [(1, 12, 12), (16, 128, 128), (32, 20, 200)]

# How far a result may lie from float32's, as a share of its length.
_TOLERANCES = {"f32": 1e-4, "bf16": 0.03, "int8": 0.1}


@dataclass(frozen=True)
class EncoderProblem:
    shape: Shape
    """The sequences, and the tokens of the shortest and of the longest."""

    precision: str
    model: Any
    """The stock model, in float32."""

    ids: Array
    mask: Array
    expected: Array
    """The last states of the tokens that are not padding."""

    @property
    def dtype(self) -> str:
        return "bf16" if self.precision == "bf16" else "f32"

    @property
    def _weights(self) -> int:
        return sum(one.numel() for one in self.model.encoder.parameters())

    @property
    def operations(self) -> int:
        lengths, config = self.mask.sum(1), self.model.config
        attention = 4 * config.num_hidden_layers * config.hidden_size * int(lengths @ lengths)
        return int(2 * self._weights * lengths.sum() + attention)

    @property
    def bytes_read(self) -> int:
        return self._weights * {"f32": 4, "bf16": 2, "int8": 1}[self.precision]

    def is_solved_by(self, result: Array) -> bool:
        error = np.linalg.norm(result[self.mask != 0] - self.expected)
        return bool(error <= _TOLERANCES[self.precision] * np.linalg.norm(self.expected))


@lru_cache(maxsize=1)
def _stock(name: str) -> Any:
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.BertConfig(**_MODELS[name], attn_implementation="sdpa")
    return transformers.BertModel(config, add_pooling_layer=False).eval().requires_grad_(False)


@lru_cache(maxsize=1)
def _accelerated(name: str, precision: str) -> Any:
    model = copy.deepcopy(_stock(name))
    has_bf16_units = tw.info()["isa"] in ("avx512_bf16", "amx")
    is_bf16 = precision == "bf16" or (precision == "int8" and has_bf16_units)
    tw.hf.accelerate(model.bfloat16() if is_bf16 else model, precision)
    return model


def _prepare(label: str, name: str, precision: str, shape: Shape) -> list[Entry]:
    import torch

    torch.set_num_threads(tw.get_num_threads())
    stock, model, random = _stock(name), _accelerated(name, precision), np.random.default_rng(0)
    batch, shortest, longest = shape
    if not shortest <= longest <= stock.config.max_position_embeddings:
        raise ValueError(
            f"the shape is {name_of(shape)}; it must be batch×shortest×longest, up to 512"
        )
    lengths = random.permutation(np.linspace(longest, shortest, batch).round())
    mask = (np.arange(longest) < lengths[:, None]).astype(np.int64)
    ids = random.integers(1, stock.config.vocab_size, mask.shape) * mask
    inputs = torch.from_numpy(ids), torch.from_numpy(mask)
    expected = stock(*inputs)[0].numpy()[mask != 0]

    def run(_: int, count: int) -> None:
        with torch.inference_mode():
            for _call in range(count):
                model(*inputs)

    problem = EncoderProblem(shape, precision, stock, ids, mask, expected)
    return [Entry(problem, Contender(label, run, 1, lambda: model(*inputs)[0].float().numpy()))]


def encoder(shapes: list[Shape] | None) -> Iterator[Heat]:
    """BERT's shapes with random weights. Peers get the batch padded to its longest sequence."""
    for name in _MODELS:
        for precision in _TOLERANCES:
            for shape in shapes or _BATCHES:
                label = f"{name_of(shape)} {name} {precision}"
                yield Heat(label, partial(_prepare, label, name, precision, shape))
