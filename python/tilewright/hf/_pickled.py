"""How packed parameters and fused modules are pickled.

Users store pickles, so this module's name, its public functions' names and what each version of
their arguments means must never change.
"""

import copy
import copyreg
from typing import Any

from torch import nn

from tilewright._pickled import VERSION, check_version
from tilewright.hf._mixin import Fused, stock_class
from tilewright.hf._parameter import PackedParameter, foreign_attributes
from tilewright.hf._replace import replace


def load_parameter(version: int, fields: dict[str, Any], attributes: dict[str, Any]) -> Any:
    check_version(version)
    parameter = PackedParameter.of_packed(**fields)
    vars(parameter).update(attributes)
    return parameter


def new_module(kind: type) -> Any:
    return object.__new__(kind)


def restore_module(module: Any, state: dict[str, Any]) -> None:
    module.__setstate__(state)
    replace(module)


def _reduce_parameter(parameter: Any) -> Any:
    """A parameter stays packed. A state dict's entry becomes a plain tensor, as stock's is."""
    if not isinstance(parameter, nn.Parameter):
        return parameter.clone().__reduce_ex__(2)
    stored = copy.deepcopy(parameter.stored)  # The copy is packed, even if this one is open.
    fields = {"packed": stored.packed, "order": parameter.order, "dtype": parameter.dtype}
    fields |= {"format": stored.format, "requires_grad": parameter.requires_grad}
    return load_parameter, (VERSION, fields, foreign_attributes(parameter))


def _reduce_module(module: Any, _protocol: Any) -> Any:
    """A pickle has a fused module's stock class, so that the fused ones stay free to change."""
    return new_module, (stock_class(module),), module.__getstate__(), None, None, restore_module


copyreg.pickle(PackedParameter, _reduce_parameter)
Fused.__reduce_ex__ = _reduce_module  # type: ignore[method-assign]
