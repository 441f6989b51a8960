"""The fused operators of `tilewright.dist` on 2 to 8 modelled cards."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tilewright import _native, dist
from tilewright._ops.feed_forward import _experts, moe_operands
from tilewright.aicore._options import FUSED, given_options, types_of
from tilewright.aicore._run import Run, Tuned, run_of

OPERATORS = tuple(name for name in dist.__all__ if name.islower())
"""The names of the distributed operators."""

# The arguments that a rank may give. The others must be left as they are.
_TERMS = ("x", "w", "counts", "bias", "activation", "residual", "epilogue", "out", "out_dtype")
_OF_MOE = (
    "gate_up",
    "down",
    "topk_ids",
    "topk_weights",
    "up",
    "gate_bias",
    "up_bias",
    "down_bias",
    "norm",
)

_DEFAULTS = replace(FUSED, pipeline="pingpong")


def _rank(operator: str, given: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        raise TypeError(f"a rank is a {type(given).__name__}; it must be a dict of its arguments")
    bound = inspect.signature(getattr(dist, operator)).bind(None, **given)
    for name in given.keys() - {*_TERMS, *(_OF_MOE if operator == "moe" else ())}:
        raise ValueError(f"a rank is given {name}, which {operator} on chips does not take")
    bound.apply_defaults()
    own = dict(bound.arguments)
    if operator == "moe":
        return own | moe_operands(own)
    if "counts" not in own and isinstance(own["w"], tuple):
        raise ValueError("w is a pair; on chips it must be one matrix")
    return own | {"w": tuple(_experts(own["w"], "w")) if "counts" in own else (own["w"],)}


def distributed(
    operator: str, ranks: Sequence[Mapping[str, Any]], *, return_run: bool = False, **options: Any
) -> Any:
    """Computes `tilewright.dist.<operator>` through the cards' buffers, and lists the results.

    `ranks` has each rank's arguments by name, without the team. With `return_run`, it gives
    (results, Run).
    """
    if operator not in OPERATORS:
        raise ValueError(f"operator is {operator!r}; it must be one of {', '.join(OPERATORS)}")
    given = given_options(replace(_DEFAULTS, payload="exact"), options, is_distributed=True)
    if given["epilogue"] is not None:
        raise TypeError("each rank has its own epilogue; give it among that rank's arguments")
    own = [_rank(operator, one) for one in ranks]
    results, run = _native._chip_distributed(
        operator, own, given | ({} if return_run else {"skips_hidden": True})
    )
    if not return_run:
        return results
    m, k = own[0]["x"].shape
    return results, run_of(operator, (m, results[0].shape[1], k), given, run, len(own))


def _sizes(
    operator: str, shape: tuple[int, int, int], ranks: int, experts: int, top_k: int
) -> dict[str, Any]:
    sizes: dict[str, Any] = dict(zip("mnk", shape, strict=True))
    return sizes | {"operator": operator, "ranks": ranks, "experts": experts, "top_k": top_k}


def simulate_distributed(
    operator: str,
    m: int,
    n: int,
    k: int,
    *,
    ranks: int,
    experts: int = 1,
    top_k: int = 2,
    dtype: Any = "f16",
    out_dtype: Any = None,
    weights: str | None = None,
    hidden: bool = True,
    **options: Any,
) -> Run:
    """Checks and times one of OPERATORS, with no arithmetic.

    Each rank has an x of M×K and weights of N×K; for "moe", N is the intermediate size. `experts`
    are those of one rank, and all get equal numbers of rows. Without `hidden`, the Run lacks that
    figure and takes half as long to make.
    """
    given = given_options(_DEFAULTS, options, is_distributed=True)
    result = _native._chip_simulate_distributed(
        _sizes(operator, (m, n, k), ranks, experts, top_k),
        types_of(given, dtype, out_dtype, weights),
        given | ({} if hidden else {"skips_hidden": True}),
    )
    return run_of(operator, (m, n, k), given, result, ranks)


def tune_distributed(
    operator: str,
    shape: tuple[int, int, int],
    types: tuple[Any, ...],
    seconds: float,
    progress: Callable[[float], object] | None,
    *,
    ranks: int | None = None,
    experts: int = 1,
    top_k: int = 2,
    **options: Any,
) -> Tuned:
    if operator not in OPERATORS:
        raise ValueError(f"only products and {', '.join(OPERATORS)} can be tuned, not {operator!r}")
    if ranks is None:
        raise TypeError(f"tuning {operator} needs its number of ranks")
    given = given_options(replace(FUSED, swizzle=None), options, is_distributed=True)
    sizes = _sizes(operator, shape, ranks, experts, top_k)
    best, untuned, finished = _native._chip_tune_distributed(
        sizes, types_of(given, *types), given, seconds, progress
    )
    return Tuned(run_of(operator, shape, given, best, ranks), untuned, finished)
