"""Attention in float64, with tolerances from the operands."""

import math

import ml_dtypes
import numpy as np
from reference import wide

import tilewright as tw

NARROW_WEIGHTS = tw.info()["isa"] in ("avx512_bf16", "amx", "neon_bf16")


def exact_attention(
    q,
    k,
    v,
    attn_mask=None,
    *,
    is_causal=False,
    causal_align="top_left",
    scale=None,
    window=None,
    softcap=None,
    alibi_slopes=None,
    sinks=None,
):
    """For [..., H, L, D]: the result and the log-sum-exp, each with its tolerance."""
    rounds_weights = NARROW_WEIGHTS and q.dtype == k.dtype == ml_dtypes.bfloat16
    q, k, v = wide(q), wide(k), wide(v)
    k, v = (np.repeat(x, q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    (queries, size), keys = q.shape[-2:], k.shape[-2]
    scale = size**-0.5 if scale is None else scale
    scores = q @ k.swapaxes(-1, -2) * scale
    error = 2.0**-23 * (math.sqrt(size) + 2) * (np.abs(q) @ np.abs(k).swapaxes(-1, -2)) * abs(scale)

    first = keys - queries if causal_align == "bottom_right" else 0
    distance = first + np.arange(queries)[:, None] - np.arange(keys)
    left, right = window or (-1, -1)
    right = 0 if is_causal else right
    seen = ((left < 0) | (distance <= left)) & ((right < 0) | (-distance <= right))
    if softcap is not None:
        scores = softcap * np.tanh(scores / softcap)
    if alibi_slopes is not None:
        scores = scores - wide(alibi_slopes)[..., None, None] * np.abs(distance)
    if attn_mask is not None and attn_mask.dtype == bool:
        seen = seen & attn_mask
    elif attn_mask is not None:
        scores, seen = scores + wide(attn_mask), seen & (wide(attn_mask) != -np.inf)
    scores = np.where(seen, scores, -np.inf)

    sink = -np.inf if sinks is None else wide(sinks)[:, None]
    lse = np.logaddexp(np.logaddexp.reduce(scores, -1, initial=-np.inf), sink)
    finite_lse = np.where(np.isfinite(lse), lse, 0)
    weights = np.exp(scores - finite_lse[..., None])
    error = error + 2.0**-21 * (1 + np.abs(np.where(seen, scores, 0)))
    relative = (weights * error).sum(-1) + 2.0**-23 * (math.sqrt(keys) + 8)
    spread = (weights * (error + relative[..., None] + 2.0**-8 * rounds_weights)) @ np.abs(v)
    return (weights @ v, spread), (lse, relative + 2.0**-22 * np.abs(finite_lse))


def assert_close(result, expected):
    exact, tolerance = expected
    limits = ml_dtypes.finfo(result.dtype)
    assert result.shape == exact.shape
    finite = np.isfinite(exact)
    assert np.array_equal(wide(result)[~finite], exact[~finite])
    exact, tolerance = exact[finite], np.broadcast_to(tolerance, finite.shape)[finite]
    rounding = float(limits.eps) / 2 * (np.abs(exact) + tolerance + float(limits.tiny))
    assert np.all(np.abs(wide(result)[finite] - exact) <= tolerance + rounding)


def assert_sequences(results, q, keys, values, starts, *, causal, alibi_slopes=None, **options):
    """For (out, lse) of packed queries, and lists of each sequence's keys and values."""
    for i, (k, v) in enumerate(zip(keys, values, strict=True)):
        own = slice(starts[i], starts[i + 1])
        slopes = alibi_slopes if np.ndim(alibi_slopes) < 2 else alibi_slopes[i]
        expected = exact_attention(
            *(x.swapaxes(0, 1) for x in (q[own], k, v)),
            is_causal=causal,
            causal_align="bottom_right",
            alibi_slopes=slopes,
            **options,
        )
        for result, exact in zip(results, expected, strict=True):
            assert_close(result[own].swapaxes(0, 1), exact)
