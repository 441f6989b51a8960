"""Says which modules compute something that we have.

Names and attributes prove nothing: many a model's MLP has Llama's, and a clamp besides. But
transformers copies code between models, so a module is recognised by having the same code as one
that we know.
"""

import functools
import importlib
import inspect
import re
import sys
from typing import Any

from torch import nn

_LLAMA_SHAPED = ("Llama", "Mistral", "Mixtral", "Qwen2", "Qwen3", "Qwen2Moe", "Qwen3Moe")

# They have no "sdpa" only for want of softcap or sinks.
_BEYOND_SDPA = ("gemma2", "gpt_oss")

_ACTIVATIONS = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "ReLU": "relu",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
}


def _code(kind: type, method: str) -> tuple[Any, ...] | None:
    code = getattr(inspect.unwrap(getattr(kind, method, object)), "__code__", None)
    return code and (code.co_code, code.co_names, code.co_consts)


@functools.cache
def _has_code_of(kind: type, family: str, name: str) -> bool:
    try:
        known = getattr(
            importlib.import_module(f"transformers.models.{family}.modeling_{family}"), name
        )
    except (ImportError, AttributeError):  # Not in this version.
        return False
    methods = ("forward", "_norm", "_apply_gate")
    return all(_code(kind, method) == _code(known, method) for method in methods)


def is_like(module: Any, family: str, name: str) -> bool:
    """Whether it runs the code of the class `name` in transformers' model `family`."""
    kind: type = type(module)
    return "forward" not in vars(module) and _has_code_of(kind, family, name)


def activation_of(module: Any) -> str | None:
    """Our name for it."""
    kind = type(module)
    is_stock = kind.__module__.startswith(("torch.nn.", "transformers.activations"))
    return _ACTIVATIONS.get(kind.__name__) if is_stock else None


def _is_stock(module: Any, suffix: str) -> bool:
    kind = type(module)
    names = [family + suffix for family in _LLAMA_SHAPED]
    return kind.__module__.startswith("transformers.models.") and kind.__name__ in names


def is_llama_layer(module: Any) -> bool:
    return _is_stock(module, "DecoderLayer") and _is_stock(module.self_attn, "Attention")


def is_layer_norm(module: Any) -> bool:
    return type(module) is nn.LayerNorm and len(module.normalized_shape) == 1


@functools.cache
def _source(code: Any) -> str:
    try:
        return inspect.getsource(code)
    except (OSError, TypeError):
        return ""


def reads_weight(parent: Any, child: str) -> bool:
    """Whether the parent's `forward` reaches into the child for its weight."""
    return f"self.{child}.weight" in _source(type(parent).forward)


def why_attention_stays(model: Any) -> str | None:
    """None if this transformers model computes the same with our attention as with its own."""
    if not model._can_set_attn_implementation():
        return "it does not use transformers' AttentionInterface"
    if not (model._supports_sdpa or model.config.model_type in _BEYOND_SDPA):
        return "it needs more than scaled_dot_product_attention"
    source = _source(sys.modules[type(model).__module__])
    if re.search(r"_attn_implementation (==|!=|in|not in) .*\"sdpa\"", source):
        return "its code depends on which attention it runs"
    return None
