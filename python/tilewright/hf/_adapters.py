"""PEFT's LoRA layers, as low-rank updates that a fused parent computes within its own products."""

import sys
from typing import Any

from torch.compiler import is_compiling

from tilewright._ops.layer import Projection
from tilewright.hf import _stock
from tilewright.hf._packed import linear_terms
from tilewright.hf._stock import role_of

_ROLE = "LoRA layer"


def adapter_parameters(model: Any) -> set[int]:
    """Returns the ids of the parameters that PEFT has added, which stay plain and trainable."""
    found: set[int] = set()
    for module in model.modules():
        for name in getattr(module, "adapter_layer_names", ()):
            *path, last = name.split(".")
            own = getattr(module.get_submodule(".".join(path)), last, None)
            found.update(map(id, getattr(own, "parameters", tuple)()))
    return found


def _is_lora_layer(module: Any) -> bool:
    """PEFT may be imported after `accelerate`, and so its class is registered when first seen."""
    kind = getattr(sys.modules.get("peft.tuners.lora.layer"), "Linear", None)
    if type(module) is not kind:
        return False
    if role_of(module) is None and _stock.are_original(code := _stock.code_of(kind)):
        _stock.register(kind, _ROLE, code)
    return bool(role_of(module) == _ROLE)


def projection_of(module: Any) -> Projection | None:
    """A packed linear layer, with any one adapter that is active, or None if it must be called."""
    if (terms := linear_terms(module)) is not None:
        return Projection(*terms)
    if (
        is_compiling()
        or not _is_lora_layer(module)
        or (terms := linear_terms(module.base_layer)) is None
    ):
        return None
    if module.disable_adapters and module.merged:  # PEFT's code unmerges it.
        return None
    is_applied = not (module.disable_adapters or module.merged)
    names = [name for name in module.active_adapters if is_applied and name in module.lora_A]
    if not names:
        return Projection(*terms)
    name, *others = names
    a, b, dropout = module.lora_A[name], module.lora_B[name], module.lora_dropout[name]
    if others or name in module.lora_variant or not _stock.does_nothing(dropout):
        return None
    if any(role_of(one) != "plain linear" or one.bias is not None for one in (a, b)):
        return None
    return Projection(*terms, (a.weight, b.weight, float(module.scaling[name])))
