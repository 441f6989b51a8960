"""How packed weights are pickled.

Users store pickles, so this module's name, these functions' names and what each version of their
arguments means must never change. docs/quantisation.md describes the format.
"""

import copyreg
from typing import Any

from tilewright import _native
from tilewright._native import PackedWeights
from tilewright._ops.experts import PackedExperts

VERSION = 1


def check_version(version: int) -> None:
    if version != VERSION:
        raise ValueError(
            f"the pickle has packed weights of version {version}, and this Tilewright reads up to "
            f"version {VERSION}; upgrade it"
        )


def reduce_weights(weights: PackedWeights) -> tuple[Any, ...]:
    return load_weights, (VERSION, _native._unpack(weights))


def load_weights(version: int, fields: dict[str, Any]) -> PackedWeights:
    check_version(version)
    return _native._pack_published(**fields)


def load_experts(version: int, experts: list[PackedWeights], n: int, k: int) -> PackedExperts:
    check_version(version)
    return PackedExperts(experts, (n, k))


copyreg.pickle(PackedExperts, lambda own: (load_experts, (VERSION, list(own), *own.shape[1:])))
