"""The functions that pickles call.

Users store pickles, so this module's name, these functions' names and what each version of their
arguments means must never change. docs/quantisation.md describes the format.
"""

from typing import Any

from tilewright import _native
from tilewright._native import PackedWeights
from tilewright._ops.experts import PackedExperts

VERSION = 1


def _check(version: int) -> None:
    if version != VERSION:
        raise ValueError(
            f"the pickle has packed weights of version {version}, and this Tilewright reads up to "
            f"version {VERSION}; upgrade it"
        )


def reduce_weights(weights: PackedWeights) -> tuple[Any, ...]:
    return load_weights, (VERSION, _native._unpack(weights))


def load_weights(version: int, fields: dict[str, Any]) -> PackedWeights:
    _check(version)
    return _native._pack_published(**fields)


def load_experts(version: int, experts: list[PackedWeights], n: int, k: int) -> PackedExperts:
    _check(version)
    return PackedExperts(experts, (n, k))


def load_parameter(version: int, fields: dict[str, Any]) -> Any:
    from tilewright.hf._parameter import PackedParameter

    _check(version)
    return PackedParameter.of_packed(**fields)


def new_module(kind: type) -> Any:
    return object.__new__(kind)


def restore_module(module: Any, state: dict[str, Any]) -> None:
    """A pickle has a fused module's stock class, so that the fused ones stay free to change."""
    from tilewright.hf._replace import replace

    module.__setstate__(state)
    replace(module)
