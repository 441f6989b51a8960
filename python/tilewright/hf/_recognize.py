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
from tilewright.hf._families import FORMS
from tilewright.hf._mixin import Fused, stock_class

_METHODS = ("forward", *_stock.HELPERS)

# These families make causal masks even if they are bidirectional. "sdpa" drops such a mask where
# there is no padding, and "eager" never does.
_CAUSAL_IF_EAGER = ("gemma", "gemma2")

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


def _has_code_of(kind: type, family: str, name: str, functions: Sequence[str] = ()) -> bool:
    """Whether the class, and these functions of its file, are as those of a known class came."""
    known = _known_class(family, name)
    if known is None or any(_code(kind, one) != _code(known, one) for one in _METHODS):
        return False
    own, other = (sys.modules[one.__module__] for one in (kind, known))
    return (
        all(_code(own, one) and _code(own, one) == _code(other, one) for one in functions)
        and is_unpatched(kind, *_stock.globals_of(kind, *functions))
        and is_unpatched(known)
    )


def calls_like(module: Any, family: str, name: str, functions: Sequence[str]) -> bool:
    """Whether it runs the code that the class `name` in transformers' model `family` came with.

    That includes these functions of the class's file.
    """
    has_own_methods = not vars(module).keys().isdisjoint(_METHODS)
    return not has_own_methods and _has_code_of(stock_class(module), family, name, functions)


def is_like(module: Any, family: str, name: str) -> bool:
    return calls_like(module, family, name, ())


_forms: dict[type, object] = {}


def form_of_class(kind: type) -> object:
    """Returns the entry of FORMS for the code that the class had when it was first recognised."""
    if kind not in _forms and kind.__module__.startswith("transformers.models."):
        # A class that is listed itself comes first, which saves importing the other families.
        for family, name in sorted(FORMS, key=lambda known: known[1] != kind.__name__):
            form = FORMS[family, name]
            if _has_code_of(kind, family, name, getattr(form, "functions", ())):
                _forms[kind] = form
                break
    return _forms.get(kind)


def register_form(kind: type) -> None:
    """Makes a class's form the role of its modules, so that a parent may stand in for them."""
    if not issubclass(kind, Fused) and (form := form_of_class(kind)) is not None:
        functions = _stock.globals_of(kind, *getattr(form, "functions", ()))
        if is_unpatched(kind, *functions):
            _stock.register(kind, form, _stock.code_of(kind, *functions))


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
    if model.config.model_type in _CAUSAL_IF_EAGER and getattr(
        model.config, "use_bidirectional_attention", False
    ):
        return "its result depends on which attention it runs"
    source = _source(sys.modules[type(model).__module__])
    if re.search(r"_attn_implementation (==|!=|in|not in) .*\"sdpa\"", source):
        return "its code depends on which attention it runs"
    return None
