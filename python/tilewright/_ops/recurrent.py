"""Layers that carry a state from token to token. Each returns (out, state).

Arrays of tokens are [B, T, ...], or [T, ...]. With `cu_seqlens`, sequences lie end to end in a
batch of 1. `state` has one entry for each sequence, and is zeros by default. It is only read,
unless it is also `state_out`.
"""

from typing import Any

from tilewright import _native


def gated_delta_rule(
    q: Any,
    k: Any,
    v: Any,
    g: Any,
    beta: Any,
    *,
    state: Any = None,
    cu_seqlens: Any = None,
    scale: float | None = None,
    qk_l2norm: bool = False,
    out: Any = None,
    state_out: Any = None,
    out_dtype: Any = None,
) -> tuple[Any, Any]:
    """For each token: S = exp(g) * S;  S += beta * outer(k, v - k @ S);  out = scale * q @ S.

    q and k are [B, T, key heads, K], v is [B, T, heads, V], g and beta are [B, T, heads], and the
    state is [sequences, heads, K, V]. `scale` is K ** -0.5 by default. With `qk_l2norm`, q and k
    are first scaled to a length of 1. Returns (out, state).
    """
    shared = state, cu_seqlens, out, state_out, out_dtype
    return _native._gated_delta_rule(q, k, v, g, beta, scale, qk_l2norm, shared)


def ssd_scan(
    x: Any,
    dt: Any,
    a: Any,
    b: Any,
    c: Any,
    *,
    d: Any = None,
    state: Any = None,
    cu_seqlens: Any = None,
    out: Any = None,
    state_out: Any = None,
    out_dtype: Any = None,
) -> tuple[Any, Any]:
    """Mamba-2's scan. For each token: S = exp(dt * a) * S + dt * outer(x, b);  out = S @ c + d * x.

    x is [B, T, heads, P], and dt is [B, T, heads], after any bias and softplus. a is [heads], b and
    c are [B, T, groups, N], and d is [heads] or [heads, P]. The state is [sequences, heads, P, N].
    Returns (out, state).
    """
    return _native._ssd_scan(x, dt, a, b, c, d, (state, cu_seqlens, out, state_out, out_dtype))


def causal_conv1d(
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    state: Any = None,
    cu_seqlens: Any = None,
    activation: str | None = None,
    out: Any = None,
    state_out: Any = None,
    out_dtype: Any = None,
) -> tuple[Any, Any]:
    """Convolves each channel of x, [B, T, channels], over a token and those before it.

    `weight` is [channels, taps] or [channels, 1, taps], and its last tap meets the newest token.
    The state is the last inputs, as [sequences, channels, taps - 1] or wider. Returns (out, state).
    """
    shared = state, cu_seqlens, out, state_out, out_dtype
    return _native._causal_conv1d(x, weight, bias, activation, shared)
