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
from collections.abc import Sequence
from types import CodeType
from typing import Any

from torch import nn
from torch.nn import functional

from tilewright.hf import _stock
from tilewright.hf._mixin import stock_class

_LLAMA_SHAPED = ("Llama", "Mistral", "Mixtral", "Qwen2", "Qwen3", "Qwen2Moe", "Qwen3Moe")

ROTARY = ("apply_rotary_pos_emb", "rotate_half")
"""The functions in an attention class's module that a fused layer replaces."""

# These families lack "sdpa" only because it has no softcap or sinks.
_BEYOND_SDPA = ("gemma2", "gpt_oss")


def _instructions(code: CodeType, docstring: str | None = None) -> tuple[Any, ...]:
    """Returns what the code does, without its docstring and its place in a file."""
    constants = [None if one is docstring else one for one in code.co_consts]
    nested = (_instructions(one) if isinstance(one, CodeType) else one for one in constants)
    return code.co_code, code.co_names, *nested


def _code(owner: Any, name: str) -> tuple[Any, ...] | None:
    function = getattr(owner, name, object)
    if isinstance(function, nn.Module):  # The `kernels` package wraps functions in modules.
        function = inspect.getclosurevars(type(function).forward).nonlocals.get("func", object)
    function = inspect.unwrap(function)
    code = getattr(function, "__code__", None)
    return code and _instructions(code, function.__doc__)


@functools.cache
def _known_class(family: str, name: str) -> Any:
    try:
        return getattr(
            importlib.import_module(f"transformers.models.{family}.modeling_{family}"), name
        )
    except (ImportError, AttributeError):  # Not in this version.
        return None


def is_unpatched(kind: type, *functions: _stock.Name) -> bool:
    """Whether the class, and the functions that it calls, have the code that they came with."""
    return _stock.are_original(_stock.code_of(kind, *functions))


def is_like(module: Any, family: str, name: str) -> bool:
    """Whether it runs the code that the class `name` in transformers' model `family` came with."""
    kind, known = stock_class(module), _known_class(family, name)
    methods = ("forward", *_stock.HELPERS)
    return (
        known is not None
        and all(_code(kind, method) == _code(known, method) for method in methods)
        and vars(module).keys().isdisjoint(methods)
        and is_unpatched(kind)
        and is_unpatched(known)
    )


def calls_like(module: Any, family: str, name: str, functions: Sequence[str]) -> bool:
    """Whether it `is_like` that class, and so are these functions of its file."""
    if not is_like(module, family, name):
        return False
    kind = stock_class(module)
    own, known = (sys.modules[one.__module__] for one in (kind, _known_class(family, name)))
    are_alike = all(_code(own, one) and _code(own, one) == _code(known, one) for one in functions)
    return are_alike and is_unpatched(kind, *_stock.globals_of(kind, *functions))


def _is_stock(module: Any, suffix: str, *functions: str) -> bool:
    kind = stock_class(module)
    return (
        kind.__module__.startswith("transformers.models.")
        and kind.__name__ in [family + suffix for family in _LLAMA_SHAPED]
        and is_unpatched(kind, *_stock.globals_of(kind, *functions))
    )


def is_llama_layer(module: Any) -> bool:
    return _is_stock(module, "DecoderLayer") and _is_stock(module.self_attn, "Attention", *ROTARY)


def has_head_norms(attention: Any) -> bool:
    """Whether its code calls `q_norm` and `k_norm`. Children of those names prove nothing."""
    return "q_norm" in inspect.unwrap(type(attention).forward).__code__.co_names


def is_layer_norm(module: Any) -> bool:
    return (
        stock_class(module) is nn.LayerNorm
        and len(module.normalized_shape) == 1
        and is_unpatched(nn.LayerNorm, (functional, "layer_norm"))
    )


@functools.cache
def _source(code: Any) -> str:
    try:
        return inspect.getsource(code)
    except (OSError, TypeError):
        return ""


def reads_weight(parent: Any, child: str) -> bool:
    """Whether the parent's `forward` reaches into the child for its weight's values."""
    kind: Any = stock_class(parent)
    pattern = rf"self\.{re.escape(child)}\.weight(?!\.(dtype|device|shape)\b)"
    return re.search(pattern, _source(kind.forward)) is not None


def why_attention_stays(model: Any) -> str | None:
    """Returns why a model must keep its own attention, or None if ours computes the same."""
    if not model._can_set_attn_implementation():
        return "it does not use transformers' AttentionInterface"
    if not (model._supports_sdpa or model.config.model_type in _BEYOND_SDPA):
        return "it needs more than scaled_dot_product_attention"
    source = _source(sys.modules[type(model).__module__])
    if re.search(r"_attn_implementation (==|!=|in|not in) .*\"sdpa\"", source):
        return "its code depends on which attention it runs"
    return None
