"""Mixes a fused `forward` into a module's own class.

So the module keeps its parameters, attributes, children and hooks, `isinstance` holds, and the
stock `forward` is there for the calls that a fused one cannot serve.
"""

import functools
from typing import Any, ClassVar

from torch import nn

from tilewright.hf import _stock


class Fused(nn.Module):  # type: ignore[misc]
    """The base of the mixins."""

    role: ClassVar[str]
    """The kind of module that a parent treats this one as. See `_stock.role_of`."""


_stock_classes: dict[type, type] = {}


@functools.cache
def _fused_class(mixin: type, stock: type) -> type:
    fused = type(f"Fused{stock.__name__}", (mixin, stock), {"__module__": __name__})
    _stock_classes[fused] = stock
    return fused


def stock_class(module: Any) -> type:
    """Returns the class that the module had before `fuse`."""
    return _stock_classes.get(type(module), type(module))


def fuse(module: Any, mixin: type[Fused], *functions: _stock.Name) -> None:
    """`functions` are those that the stock `forward` calls, and that the mixin stands in for."""
    stock = stock_class(module)
    kind: type = mixin
    module.__class__ = fused = _fused_class(kind, stock)
    _stock.register(fused, mixin.role, [(stock, "forward"), *_stock.code_of(fused, *functions)])
