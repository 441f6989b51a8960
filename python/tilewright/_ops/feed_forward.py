"""FFN and MoE. Each function hands its arguments by name to the native side."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from tilewright import _native
from tilewright._ops.experts import PackedExperts
from tilewright._ops.formats import _scales
from tilewright._ops.recording import uncopied
from tilewright._ops.rows import LayerNorm, RMSNorm
from tilewright.expr import Expr


def ffn(
    x: Any,
    up: Any,
    down: Any,
    *,
    gate: Any = None,
    activation: str | Callable[..., Expr] | None = "silu",
    gate_bias: Any = None,
    up_bias: Any = None,
    down_bias: Any = None,
    residual: Any = None,
    norm: RMSNorm | LayerNorm | None = None,
    activations: str = "auto",
    out: Any = None,
    out_dtype: Any = None,
    schedule: str = "auto",
    tile: tuple[int, int] | None = None,
    workers: int | None = None,
) -> Any:
    """down(activation(gate x) * up x) + residual, or down(activation(up x)), in one launch.

    The weights are [N, K], each plain or packed in any format. `activation` is a name, as in
    `linear`; or a function of (gate x, up x), or of up x alone, written with `tilewright.expr`.
    `norm` is applied to x first.
    """
    return _native._ffn(x, up, down, gate, locals())


def _experts(weights: Any, name: str) -> Any:
    if isinstance(weights, _native.PackedWeights):
        raise TypeError(f"{name} is one packed matrix; it must have one for each expert")
    if isinstance(weights, PackedExperts) and not weights:
        return weights.dequantize()  # Dequantising keeps the shape.
    return tuple(weights) if isinstance(weights, Sequence) else weights


def _by_token(routes: Any, x: Any) -> Any:
    """Reshapes an array so that the leading axes that it shares with x become one axis."""
    shape, tokens = tuple(getattr(routes, "shape", ())), tuple(getattr(x, "shape", ()))[:-1]
    if len(shape) in (0, 2) or shape[:-1] != tokens:
        return routes
    return routes.reshape(math.prod(tokens), shape[-1])


def moe_operands(given: dict[str, Any]) -> dict[str, Any]:
    """Returns the weights and the routes among `moe`'s arguments, as the native side takes them."""
    operands = {name: _experts(given[name], name) for name in ("gate_up", "down", "up")}
    return operands | {
        "topk_ids": _by_token(given["topk_ids"], given["x"]),
        "topk_weights": _by_token(_scales(given["topk_weights"]), given["x"]),
    }


def moe(
    x: Any,
    gate_up: Any,
    down: Any,
    topk_ids: Any,
    topk_weights: Any,
    *,
    activation: str | Callable[[Expr, Expr], Expr] | None = "silu",
    up: Any = None,
    gate_bias: Any = None,
    up_bias: Any = None,
    down_bias: Any = None,
    residual: Any = None,
    norm: RMSNorm | LayerNorm | None = None,
    activations: str = "auto",
    out: Any = None,
    out_dtype: Any = None,
    schedule: str = "auto",
    tile: tuple[int, int] | None = None,
    workers: int | None = None,
) -> Any:
    """The sum of topk_weights * the `ffn` of expert topk_ids, both [T, k]. -1 or E is skipped.

    `gate_up` is [E, 2I, H] with the gate first, and `down` is [E, H, I]: arrays, PackedExperts or
    lists of weights. With `up`, `gate_up` is the gate alone. Each bias has a row for each expert.
    """
    weights = _experts(gate_up, "gate_up"), _experts(down, "down"), _experts(up, "up")
    ids = uncopied(_by_token(topk_ids, x), topk_ids, "topk_ids")
    shares = uncopied(_by_token(_scales(topk_weights), x), topk_weights, "topk_weights")
    return _native._moe(x, *weights, ids, shares, locals())


class Routes(NamedTuple):
    """Each token's experts, best first, in the order that `moe` takes."""

    topk_ids: Any
    topk_weights: Any


def route(
    logits: Any,
    top_k: int,
    *,
    scoring: Literal["softmax", "sigmoid"] = "softmax",
    renormalize: bool = True,
    scale: float = 1.0,
    bias: Any = None,
    groups: int = 1,
    top_groups: int | None = None,
) -> Routes:
    """Chooses `top_k` experts for each token of [..., E]: int32 ids, and float32 weights.

    The weights are the scores, divided by their sum if `renormalize`, times `scale`. `bias` is
    added to the scores only to choose by. With `groups`, only the best `top_groups` are chosen
    from: a group is as good as its best expert, or with a bias as its best two together.
    """
    return Routes(*_native._route(logits, top_k, locals()))
