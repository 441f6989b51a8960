"""What the caller of `accelerate` has asked for each module: a format, or to leave it alone."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

import tilewright as tw
from tilewright._models.loading import vocabulary_format
from tilewright.hf._stored import FLOAT_TYPES
from tilewright.torch import threads

Weights = str | Mapping[str, str | None] | None

# Routers are tiny, and a rounding error in one would pick another expert.
_ROUTERS = ("gate", "router", "shared_expert_gate")


def _matches(name: str, pattern: str) -> bool:
    """Whether the pattern is some consecutive parts of the name."""
    return bool(pattern) and fnmatchcase(f".{name}.", f"*.{pattern}.*")


def _owners_of_weights(modules: Mapping[str, Any]) -> list[list[str]]:
    """Returns the names of the modules that share each weight of a linear layer or of experts."""
    owners, packable = defaultdict(list), set()
    for name, module in modules.items():
        for attribute, parameter in module.named_parameters(recurse=False):
            owners[id(parameter)].append(name)
            if isinstance(module, nn.Linear | Conv1D) or attribute == "gate_up_proj":
                packable.add(id(parameter))
    return [owners[key] for key in packable]


def check_format(format: Any) -> None:
    if format is not None and not isinstance(format, str):
        raise TypeError(
            f"weights is of type {type(format).__name__}; it must be a string, or map patterns of "
            "names to strings"
        )
    if format is not None and format not in FLOAT_TYPES:
        try:
            with threads():
                tw.quantize(torch.zeros(1, 128, dtype=torch.float32), format)
        except ValueError as error:
            raise ValueError(f"weights: {error}; or f32, f16 or bf16") from None


class Choices:
    def __init__(self, model: Any, weights: Weights, skip: str | Iterable[str] | None) -> None:
        """Checks the arguments. A pattern that matches nothing is taken for a mistake."""
        self._formats = dict(weights) if isinstance(weights, Mapping) else {"*": weights}
        self._skipped = [skip] if isinstance(skip, str) else list(skip or ())
        self._output_layer = getattr(model, "get_output_embeddings", lambda: None)()
        self._modules = dict(model.named_modules(remove_duplicate=False))
        for format in self._formats.values():
            check_format(format)
        for argument, patterns in (("weights", self._formats), ("skip", self._skipped)):
            for pattern in patterns:
                if not isinstance(pattern, str):
                    raise TypeError(f"{argument} has {pattern!r}; a pattern must be a string")
                if not any(_matches(name, pattern) for name in self._modules):
                    raise ValueError(f"{argument} has '{pattern}', which matches no module's name")
        if isinstance(weights, Mapping):
            used = {self._pattern_for(owners) for owners in _owners_of_weights(self._modules)}
            if idle := [pattern for pattern in weights if pattern not in used]:
                raise ValueError(
                    f"weights has '{idle[0]}', which is the first match of no weight to pack"
                )

    def skips(self, name: str) -> bool:
        return any(_matches(name, pattern) for pattern in self._skipped)

    def format_of(self, owners: Sequence[str]) -> str | None:
        """Returns the format for a weight, given the modules that share it."""
        if (pattern := self._pattern_for(owners)) is None:
            return None
        format = self._formats[pattern]
        if any(f".{name}".endswith(f".{pattern}") for name in owners):
            return format  # It names the module itself, so no safeguard applies.
        if owners[0].rpartition(".")[2] in _ROUTERS:
            return None
        is_output = any(self._modules[name] is self._output_layer for name in owners)
        return vocabulary_format(format) if is_output else format

    def _pattern_for(self, owners: Sequence[str]) -> str | None:
        matching = (one for one in self._formats if any(_matches(name, one) for name in owners))
        return next(matching, None)
