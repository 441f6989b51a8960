"""The operators whose schemas differ from the Python functions: a schema holds only tensors,
numbers and strings."""

from collections.abc import Callable
from typing import Any

import torch

import tilewright as tw
from tilewright import _native, expr
from tilewright.torch._handles import weights_of


def _take_norm(options: dict[str, Any]) -> tw.RMSNorm | tw.LayerNorm | None:
    kind, weight, bias, eps = (
        options.pop(name, None) for name in ("norm", "norm_weight", "norm_bias", "norm_eps")
    )
    given = {} if eps is None else {"eps": eps}
    if kind == "layer":
        return tw.LayerNorm(weight, bias, **given)
    if kind == "rms" and bias is None:
        return tw.RMSNorm(weight, **given)
    if kind is None and weight is None and bias is None and eps is None:
        return None
    raise ValueError(
        f"norm is {kind!r}; it must be 'layer', 'rms' without norm_bias, or None without "
        "norm_weight, norm_bias and norm_eps"
    )


def gpt_oss_gate(alpha: float, limit: float) -> Callable[[expr.Expr, expr.Expr], expr.Expr]:
    def gated(gate: expr.Expr, up: expr.Expr) -> expr.Expr:
        gate = expr.minimum(gate, limit)
        up = expr.maximum(expr.minimum(up, limit), -limit)
        return gate * expr.sigmoid(alpha * gate) * (up + 1)

    return gated


def _feed_forward_options(options: dict[str, Any]) -> dict[str, Any]:
    alpha, limit = options.pop("gpt_oss_alpha", 1.702), options.pop("gpt_oss_limit", 7.0)
    if options.get("activation") == "gpt_oss":
        options["activation"] = gpt_oss_gate(alpha, limit)
    options["norm"] = _take_norm(options)
    return options


def _take_lora(options: dict[str, Any]) -> tuple[Any, Any, float] | None:
    a, b = (weights_of(options.pop(name, None), name) for name in ("lora_a", "lora_b"))
    scale = options.pop("lora_scale", 1.0)
    if (a is None) != (b is None) or (a is None and scale != 1):
        raise ValueError("a low-rank update needs both lora_a and lora_b")
    return None if a is None else (a, b, scale)


def linear(x: Any, w: Any, bias: Any = None, **options: Any) -> Any:
    norm, lora = _take_norm(options), _take_lora(options)
    return tw.linear(x, weights_of(w, "w"), bias, norm=norm, lora=lora, **options)


def of_logits(operator: Callable[..., Any]) -> Callable[..., Any]:
    def kernel(x: Any, w: Any, *arguments: Any, **options: Any) -> Any:
        norm = _take_norm(options)
        return operator(x, weights_of(w, "w"), *arguments, norm=norm, **options)

    return kernel


def ffn(x: Any, up: Any, down: Any, *, gate: Any = None, **options: Any) -> Any:
    up, down, gate = weights_of(up, "up"), weights_of(down, "down"), weights_of(gate, "gate")
    return tw.ffn(x, up, down, gate=gate, **_feed_forward_options(options))


def moe(x: Any, gate_up: Any, down: Any, *routes: Any, up: Any = None, **options: Any) -> Any:
    weights = weights_of(gate_up, "gate_up"), weights_of(down, "down")
    return tw.moe(x, *weights, *routes, up=weights_of(up, "up"), **_feed_forward_options(options))


def embedding(ids: Any, w: Any, *, out_dtype: Any = None) -> Any:
    weights = weights_of(w, "w")
    if weights is w or w.ndim != 2:
        raise TypeError("w must be the handle of one packed matrix")
    if isinstance(weights, tw.PackedWeights):
        rows = torch.from_numpy(weights.rows(ids))
    else:  # A model's weight is a tensor while somebody holds a view of it.
        rows = torch.embedding(weights, ids)
    return rows.to(out_dtype or torch.float32)


def paged_attention(query: Any, key_cache: Any, value_cache: Any, *tables: Any, **rest: Any) -> Any:
    # `from_arrays` is avoided, because it would count as a write to the tensors.
    cache = tw.PagedKVCache.__new__(tw.PagedKVCache)
    scales = rest.pop("key_scale", None), rest.pop("value_scale", None)
    cache._pool = _native._Cache.view(key_cache, value_cache, *scales, False)
    return tw.paged_attention(query, cache, *tables, **rest)


def write_cache(
    key_cache: Any,
    value_cache: Any,
    *tokens: Any,
    key_scale: Any = None,
    value_scale: Any = None,
    **rotation: Any,
) -> None:
    cache = tw.PagedKVCache.from_arrays(key_cache, value_cache, key_scale, value_scale)
    cache.write(*tokens, **rotation)


def add_rms_norm(x: Any, residual: Any, *rest: Any, **options: Any) -> Any:
    return tw.rms_norm(x, *rest, residual=residual, **options)


def add_layer_norm(x: Any, residual: Any, *rest: Any, **options: Any) -> Any:
    return tw.layer_norm(x, *rest, residual=residual, **options)
