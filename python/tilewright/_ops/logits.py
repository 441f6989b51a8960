"""Reductions of a language model's logits, which are never stored."""

from typing import Any, NamedTuple

from tilewright import _native
from tilewright._ops.rows import LayerNorm, RMSNorm


class TopK(NamedTuple):
    values: Any
    """The largest logits as [..., k], in descending order."""

    indices: Any
    """The columns of those logits, as [..., k]."""


def linear_logsumexp(
    x: Any,
    w: Any,
    *,
    bias: Any = None,
    softcap: float | None = None,
    norm: RMSNorm | LayerNorm | None = None,
    activations: str = "auto",
    out: Any = None,
    out_dtype: Any = None,
) -> Any:
    """log(sum(exp(logits))) for each row of x, in float32, where logits = x @ w.T + bias.

    The logits are never stored. With `softcap`, each becomes softcap * tanh(logit / softcap).
    `w`, `norm` and `activations` are as in `linear`.
    """
    return _native._linear_logsumexp(x, w, (bias, softcap, norm, activations), out, out_dtype)


def linear_cross_entropy(
    x: Any,
    w: Any,
    targets: Any,
    *,
    ignore_index: int = -100,
    bias: Any = None,
    softcap: float | None = None,
    norm: RMSNorm | LayerNorm | None = None,
    activations: str = "auto",
    out: Any = None,
    out_dtype: Any = None,
) -> Any:
    """-log(softmax(logits)[target]) for each row of x, or 0 if its target is `ignore_index`.

    `targets` has x's shape without its last axis. The rest is as in `linear_logsumexp`.
    """
    options = bias, softcap, norm, activations
    return _native._linear_cross_entropy(x, w, targets, ignore_index, options, out, out_dtype)


def linear_topk(
    x: Any,
    w: Any,
    k: int,
    *,
    bias: Any = None,
    softcap: float | None = None,
    norm: RMSNorm | LayerNorm | None = None,
    activations: str = "auto",
    out_dtype: Any = None,
) -> TopK:
    """The k largest logits of each row of x, in float32, and their columns in int64.

    NaN ranks above every number, and of equal logits the earlier comes first. The rest is as in
    `linear_logsumexp`.
    """
    return TopK(*_native._linear_topk(x, w, k, (bias, softcap, norm, activations), out_dtype))
