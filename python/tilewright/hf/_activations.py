"""The activations, and the other simple modules, that a fused parent can compute."""

import functools
from typing import Any

from torch import nn
from torch.nn import functional
from transformers import activations

from tilewright.hf import _stock

# Each class, our name for it, and the function of `torch.nn.functional` that it calls.
_KNOWN = (
    (nn, "Identity", "identity", "dropout"),
    (nn, "Dropout", "dropout", "dropout"),
    (nn, "Embedding", "plain embedding", "embedding"),
    (nn, "Linear", "plain linear", "linear"),
    (nn, "SiLU", "silu", "silu"),
    (nn, "ReLU", "relu", "relu"),
    (activations, "SiLUActivation", "silu", "silu"),
    (activations, "GELUActivation", "gelu", "gelu"),
    (activations, "GELUTanh", "gelu_tanh", "gelu"),
    (activations, "NewGELUActivation", "gelu_tanh", "gelu"),
)
_NAMES = ("silu", "relu", "gelu", "gelu_tanh")


def register() -> None:
    """Registers the activations that this version of transformers has, unless they are patched."""
    for package, class_name, name, function in _KNOWN:
        if (kind := getattr(package, class_name, None)) and not _stock.watched_code(kind):
            code = _stock.code_of(kind, (functional, function))
            if _stock.are_original(code):
                _stock.register(kind, name, code)


def activation_of(module: Any) -> str | None:
    """Returns our name for an activation module, or None if the module must be called."""
    name: str | None = _stock.role_of(module)
    if name not in _NAMES:
        return None
    # The GELUs of transformers call the function in their attribute `act`.
    act = getattr(module, "act", None) if "act" in module._modules else module.__dict__.get("act")
    if act is None:
        return name
    if isinstance(act, functools.partial):
        is_tanh = act.func is functional.gelu and act.keywords == {"approximate": "tanh"}
        return name if is_tanh and name == "gelu_tanh" else None
    return name if act is functional.gelu and name == "gelu" else None
