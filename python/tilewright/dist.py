"""Tensor and expert parallelism: products that are fused with their transfers between ranks.

Weights are [N, K], plain or packed in any format. The operators share these options:

- `bias`, `activation`, `residual`, `epilogue`, `activations`, `out`, `out_dtype`: as in `linear`.
- `payload`: "exact" sends inputs in their type and results in float32; "bf16" and "int8" narrow.
- `cluster`: (rows from each rank, columns) of one transfer, in the planner's place.
- `comm_workers`: how many threads only communicate. With 0, all compute and communicate in turn.
"""

from collections.abc import Callable
from typing import Any, Literal

from tilewright import _native
from tilewright._native import CommError
from tilewright._ops.feed_forward import _experts, moe_operands
from tilewright._ops.rows import LayerNorm, RMSNorm
from tilewright._ops.team import Team
from tilewright._ops.team import collective as _collective
from tilewright.expr import Expr

__all__ = [
    "CommError",
    "Team",
    "all_gather_matmul",
    "all_to_all_grouped_matmul",
    "grouped_matmul_all_to_all",
    "matmul_all_reduce",
    "matmul_reduce_scatter",
    "moe",
]

_Payload = Literal["exact", "bf16", "int8"]
_Epilogue = Callable[..., Expr] | None


@_collective
def matmul_reduce_scatter(
    team: Team,
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    activation: str | None = None,
    residual: Any = None,
    epilogue: _Epilogue = None,
    before: _Epilogue = None,
    norm: RMSNorm | LayerNorm | None = None,
    residual_out: Any = None,
    activations: str = "auto",
    out: Any = None,
    out_dtype: Any = None,
    payload: _Payload = "exact",
    cluster: tuple[int, int] | None = None,
    comm_workers: int = 0,
) -> Any:
    """Returns this rank's rows of `matmul_all_reduce`, divided as by numpy.array_split."""
    return _native._matmul_reduce(team._native, x, w, False, locals())


@_collective
def matmul_all_reduce(
    team: Team,
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    activation: str | None = None,
    residual: Any = None,
    epilogue: _Epilogue = None,
    before: _Epilogue = None,
    norm: RMSNorm | LayerNorm | None = None,
    residual_out: Any = None,
    activations: str = "auto",
    out: Any = None,
    out_dtype: Any = None,
    payload: _Payload = "exact",
    cluster: tuple[int, int] | None = None,
    comm_workers: int = 0,
) -> Any:
    """epilogue(activation(Σ before(x @ w.T) + bias) + residual), where each rank has a part of K.

    If `w` is a tuple of two, `before` gets both products. `norm` applies to the result; with a
    residual it returns (the norm, the sum), as `rms_norm` does.
    """
    return _native._matmul_reduce(team._native, x, w, True, locals())


@_collective
def all_gather_matmul(
    team: Team,
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    activation: str | None = None,
    residual: Any = None,
    epilogue: _Epilogue = None,
    return_gathered: bool = False,
    gathered_out: Any = None,
    activations: str = "auto",
    out: Any = None,
    out_dtype: Any = None,
    payload: _Payload = "exact",
    cluster: tuple[int, int] | None = None,
    comm_workers: int = 0,
) -> Any:
    """linear(team.all_gather(x), w), where each rank has its own part of N.

    If `w` is a tuple of two, `epilogue` gets both products. With `return_gathered`, it returns
    (result, the gathered x), which goes into `gathered_out` if that is given.
    """
    result, gathered, _ = _native._all_gather_matmul(team._native, x, w, locals())
    return (result, gathered) if return_gathered else result


@_collective
def all_to_all_grouped_matmul(
    team: Team,
    x: Any,
    w: Any,
    counts: Any,
    *,
    bias: Any = None,
    activation: str | None = None,
    residual: Any = None,
    epilogue: _Epilogue = None,
    return_gathered: bool = False,
    gathered_out: Any = None,
    return_counts: bool = False,
    activations: str = "auto",
    out: Any = None,
    out_dtype: Any = None,
    payload: _Payload = "exact",
    cluster: tuple[int, int] | None = None,
    comm_workers: int = 0,
) -> Any:
    """Sends rows to the ranks that hold their experts, and multiplies them there.

    `w` is this rank's experts, [E, N, K], which follow the earlier ranks'. The rows of x are in the
    order of all the experts, with `counts` for each. The result is in the order of this rank's
    experts, and within each in that of the ranks. After it come, if they are asked for, the rows
    that were multiplied, and their counts as [E, ranks].
    """
    result, gathered, came = _native._all_to_all_grouped_matmul(
        team._native, x, _experts(w, "w"), locals()
    )
    more = [gathered] if return_gathered else []
    more += [came.reshape(-1, team.size)] if return_counts else []
    return (result, *more) if more else result


@_collective
def grouped_matmul_all_to_all(
    team: Team,
    x: Any,
    w: Any,
    counts: Any,
    *,
    bias: Any = None,
    activation: str | None = None,
    epilogue: _Epilogue = None,
    residual: Any = None,
    after: _Epilogue = None,
    norm: RMSNorm | LayerNorm | None = None,
    residual_out: Any = None,
    activations: str = "auto",
    out: Any = None,
    out_dtype: Any = None,
    payload: _Payload = "exact",
    cluster: tuple[int, int] | None = None,
    comm_workers: int = 0,
) -> Any:
    """Multiplies rows by this rank's experts, and sends them back to the ranks they came from.

    It reverses the transfer of `all_to_all_grouped_matmul`, and takes the `counts` that this rank
    gave to that call. x is ordered like that call's result, and the result like that call's x.
    `bias`, `activation` and `epilogue` apply before the transfer, and `residual`, `after` and
    `norm` apply after it.
    """
    return _native._grouped_matmul_all_to_all(team._native, x, _experts(w, "w"), locals())


@_collective
def moe(
    team: Team,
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
    payload: _Payload = "exact",
    cluster: tuple[int, int] | None = None,
    comm_workers: int = 0,
) -> Any:
    """`tilewright.moe` of this rank's tokens, with the experts divided between the ranks.

    The weights and biases are those of this rank's experts, which follow the earlier ranks' and may
    be none. `topk_ids` counts the experts of all.
    """
    given = locals()
    return _native._expert_parallel_moe(team._native, x, *moe_operands(given).values(), given)
