"""Says whether a module still computes what its stock code did when we recognised it.

A fused `forward` does the work of several modules without calling them. That is only right while
nobody has hooked, subclassed or patched them, so it asks before every call, and otherwise runs the
stock `forward`. These checks are most of the Python work of a decode, so they only compare
identities, and read a module's dictionaries without `nn.Module.__getattr__`.
"""

import sys
from collections.abc import Iterable
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import torch
from torch import nn
from torch.compiler import is_compiling
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

from tilewright import _native

Name = tuple[Any, str]
"""A class or a Python module, and one of its attributes."""

Definitions = tuple[tuple[Any, str, Any], ...]
"""Names, each with the value that it had."""

HELPERS = ("_norm", "_apply_gate", "expand_kv", "feed_forward_chunk", "_create_attention_masks")
"""The methods that a stock `forward` of ours may call."""

_CAPTURING = "transformers.utils.output_capturing"
_LIBRARIES = ("torch.", "transformers.", "kernels.")

_roles: dict[type, tuple[Any, Definitions]] = {}


def _home(function: Any) -> str:
    """Returns a function's defining module. `functools.wraps` copies `__module__`, but not this."""
    return str(function.__globals__.get("__name__")) if isinstance(function, FunctionType) else ""


def is_original(owner: Any, name: str) -> bool:
    """Whether it is still the function that was defined there, under only libraries' decorators."""
    function: Any = getattr(owner, name, None)
    if isinstance(function, BuiltinFunctionType):
        return function.__name__ == name
    if isinstance(function, nn.Module):  # The `kernels` package wraps functions in modules.
        kind = type(function)
        return kind.__module__ == owner.__name__ and _home(kind.forward).startswith("kernels.")
    while hasattr(function, "__wrapped__") and _home(function).startswith(_LIBRARIES):
        function = function.__wrapped__
    if not isinstance(function, FunctionType) or hasattr(function, "__wrapped__"):
        return False
    place = _home(function), function.__qualname__
    if isinstance(owner, ModuleType):
        return place == (owner.__name__, name)
    if name in ("__call__", "_apply_gate") and place[0].startswith(_LIBRARIES):
        return True  # Both are assigned from functions of other names.
    return any(place == (base.__module__, f"{base.__qualname__}.{name}") for base in owner.__mro__)


def code_of(kind: type, *functions: Name) -> list[Name]:
    """What a call of a module of this class runs, given the functions that its `forward` uses."""
    methods = ("__call__", "forward", *(name for name in HELPERS if hasattr(kind, name)))
    return [*((kind, name) for name in methods), *functions]


def globals_of(kind: type, *names: str) -> list[Name]:
    """Returns those names as attributes of the Python module that defines the class."""
    return [(sys.modules[kind.__module__], name) for name in names]


def are_original(names: Iterable[Name]) -> bool:
    return all(is_original(*name) for name in names)


def snapshot(names: Iterable[Name]) -> Definitions:
    return tuple((owner, name, getattr(owner, name)) for owner, name in names)


def are_unchanged(definitions: Definitions) -> bool:
    """This is Python so that torch.compile can trace it."""
    for owner, name, value in definitions:  # noqa: SIM110 (A generator takes twice as long.)
        if getattr(owner, name) is not value:
            return False
    return True


def register(kind: type, role: object, names: Iterable[Name]) -> None:
    """Modules of exactly this class have `role` while those names have their first values."""
    if kind not in _roles:
        _roles[kind] = role, snapshot(names)


def watched_code(kind: type) -> list[Name]:
    """Returns the names on which the role of a class depends, if it has one."""
    return [(owner, name) for owner, name, _ in _roles.get(kind, (None, ()))[1]]


def _has_own_helper(module: Any) -> bool:
    own = module.__dict__
    for name in HELPERS:  # noqa: SIM110 (A generator takes twice as long.)
        if name in own:
            return True
    return False


def runs_stock_code(module: Any) -> bool:
    """Whether a module's fused `forward`, once called, may stand in for its stock one."""
    if not is_compiling() and _native._is_recording():
        raise ValueError("a graph is recording, and cannot record a model's own torch code")
    known = _roles.get(type(module))
    return known is not None and not _has_own_helper(module) and are_unchanged(known[1])


def needs_gradient(*tensors: Any) -> bool:
    """Whether a gradient must reach one of them. Only `linear` and attention pass one on."""
    return bool(torch.is_grad_enabled()) and any(
        one is not None and one.requires_grad for one in tensors
    )


def is_capturing() -> bool:
    """Whether transformers is collecting the outputs of a model's parts, such as hidden states."""
    if is_compiling():
        return True
    collector = getattr(sys.modules.get(_CAPTURING), "_active_collector", None)
    return collector is None or bool(collector.get())


def is_unobserved(module: Any) -> bool:
    """Whether it has neither hooks nor a `forward` of its own.

    transformers leaves its hooks in place once it has collected outputs. Idle ones do not count.
    """
    if module._forward_pre_hooks or "forward" in module.__dict__:
        return False
    hooks = module._forward_hooks
    return not hooks or (
        not is_capturing() and all(_home(one) == _CAPTURING for one in hooks.values())
    )


def role_of(module: Any) -> Any:
    """Returns what a parent may compute in place of the module, or None if it must be called.

    A role is a name, or a form of `_families`.
    """
    known = _roles.get(type(module))
    if known is None or _global_forward_hooks or _global_forward_pre_hooks:
        return None
    if not is_unobserved(module) or _has_own_helper(module):
        return None
    return known[0] if are_unchanged(known[1]) else None


def does_nothing(module: Any) -> bool:
    role = role_of(module)
    return bool(role == "identity" or (role == "dropout" and not (module.training and module.p)))
