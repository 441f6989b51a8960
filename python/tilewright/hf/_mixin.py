"""Mixes a fused `forward` into a module's own class.

So the module keeps its parameters, attributes, children and hooks, `isinstance` holds, and the
stock `forward` is there for the calls that a fused one cannot serve.
"""

import copy
import functools
from typing import Any, ClassVar

from torch import nn
from transformers import PreTrainedModel

from tilewright.hf import _stock


class Fused(nn.Module):  # type: ignore[misc]
    """The base of the mixins."""

    role: ClassVar[str]
    """The kind of module that a parent treats this one as. See `_stock.role_of`."""

    # `_pickled` gives this class a `__reduce_ex__` of a form that the `copy` module cannot use.

    def __copy__(self) -> Any:
        other = object.__new__(type(self))
        other.__setstate__(vars(self))
        return other

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        other = memo[id(self)] = object.__new__(type(self))
        other.__setstate__(copy.deepcopy(nn.Module.__getstate__(self), memo))
        return other


_stock_classes: dict[type, type] = {}


@functools.cache
def _fused_class(mixin: Any, stock: Any) -> type:
    name, members = f"Fused{stock.__name__}", dict[str, Any](__module__=__name__)
    if issubclass(stock, PreTrainedModel):
        # Libraries look a model up by its class's name and file, and read its arguments.
        @functools.wraps(stock.forward)
        def forward(*args: Any, **kwargs: Any) -> Any:
            return mixin.forward(*args, **kwargs)

        name, members = stock.__name__, {"__module__": stock.__module__, "forward": forward}
    fused = type(name, (mixin, stock), members)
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
