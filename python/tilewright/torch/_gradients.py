"""Gradients through `linear` and `attention`, so that adapters can be trained on packed weights.

Each function here returns None for a call whose gradient it does not compute.
"""

from collections.abc import Callable
from typing import Any

import torch

import tilewright as tw
from tilewright.torch._handles import weights_of

_ROWS_AT_ONCE = 1024


def linear_input_gradient(gradient: Any, w: Any) -> Any:
    """gradient @ w. Packed weights are unpacked a few rows at a time."""
    weights = weights_of(w, "w")
    if not isinstance(weights, tw.PackedWeights):
        return tw.matmul(gradient, weights)
    total = gradient.new_zeros((*gradient.shape[:-1], w.shape[1]), dtype=torch.float32)
    for first in range(0, len(w), _ROWS_AT_ONCE):
        part = slice(first, first + _ROWS_AT_ONCE)
        rows = torch.from_numpy(weights[part].dequantize())
        if gradient.dtype is torch.bfloat16:
            rows = rows.bfloat16()
        tw.matmul(gradient[..., part], rows, c=total, out=total)
    return total.to(gradient.dtype)


def _summed_outer(left: Any, right: Any, like: Any) -> Any:
    """leftᵀ @ right over all the tokens, in the type of `like`."""
    left, right = (one.reshape(-1, one.shape[-1]).to(like.dtype) for one in (left, right))
    return left.T @ right


class _Linear(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, x: Any, w: Any, bias: Any, a: Any, b: Any, options: Any) -> Any:
        needs_x = w.requires_grad or a is not None
        ctx.save_for_backward(x if needs_x else None, w, a, b)
        ctx.scale, ctx.bias_shape = options.get("lora_scale", 1.0), getattr(bias, "shape", None)
        return torch.ops.tilewright.linear(x, w, bias, lora_a=a, lora_b=b, **options)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
        x, w, a, b = ctx.saved_tensors
        wants_x, wants_w, wants_bias, wants_a, wants_b, _ = ctx.needs_input_grad
        through = torch.ops.tilewright.linear_input_gradient
        narrow = None if a is None else through(gradient, b) * ctx.scale
        of_x = through(gradient, w) if wants_x else None
        if of_x is not None and narrow is not None:
            of_x += through(narrow, a)
        return (
            of_x,
            _summed_outer(gradient, x, w) if wants_w else None,
            gradient.sum_to_size(ctx.bias_shape) if wants_bias else None,
            _summed_outer(narrow, x, a) if wants_a else None,
            _summed_outer(gradient, torch.ops.tilewright.linear(x, a) * ctx.scale, b)
            if wants_b
            else None,
            None,
        )


def linear(x: Any, w: Any, bias: Any = None, **options: Any) -> Any:
    a, b = options.pop("lora_a", None), options.pop("lora_b", None)
    if options.keys() - {"lora_scale", "activations", "out_dtype"}:
        return None
    return _Linear.apply(x, w, bias, a, b, options)


class _Attention(torch.autograd.Function):  # type: ignore[misc]
    """The backward pass is torch's flash kernel, which needs only our result and log-sum-exp."""

    @staticmethod
    def forward(ctx: Any, q: Any, k: Any, v: Any, mask: Any, sinks: Any, options: Any) -> Any:
        out, lse = torch.ops.tilewright.attention_with_lse(q, k, v, mask, sinks=sinks, **options)
        ctx.save_for_backward(q, k, v, mask, sinks, out, lse)
        ctx.options = options
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
        q, k, v, mask, sinks, out, lse = ctx.saved_tensors
        lse = lse.masked_fill(lse.isneginf(), 0)  # A query with no keys must not give NaN.
        if mask is not None:
            if mask.dtype is torch.bool:
                mask = q.new_zeros(mask.shape).masked_fill(~mask, -torch.inf)
            mask = mask.to(q.dtype)[(None,) * (4 - mask.ndim)]
        group = q.shape[1] // k.shape[1]
        backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
        of_q, of_k, of_v = backward(
            *(one.contiguous() for one in (gradient, q)),
            *(one.repeat_interleave(group, 1).contiguous() for one in (k, v)),
            out,
            lse,
            0.0,
            ctx.options.get("is_causal", False),
            attn_mask=mask,
            scale=ctx.options.get("scale"),
        )
        of_sinks = None
        if ctx.needs_input_grad[4]:
            shares = (sinks[:, None] - lse).exp()
            of_sinks = -(shares * (gradient.float() * out).sum(-1)).sum((0, 2))
        of_k, of_v = (one.unflatten(1, (-1, group)).sum(2) for one in (of_k, of_v))
        return of_q, of_k, of_v, None, of_sinks, None


def can_differentiate_attention(query: Any, key: Any, value: Any, mask: Any) -> bool:
    return bool(
        query.ndim == key.ndim == 4
        and query.dtype is key.dtype is value.dtype
        and (query.shape[0], query.shape[3]) == (value.shape[0], value.shape[3])
        and min(query.numel(), key.numel()) > 0
        and (mask is None or not mask.requires_grad)
    )


def attention(query: Any, key: Any, value: Any, attn_mask: Any = None, **options: Any) -> Any:
    sinks = options.pop("sinks", None)
    is_plain = options.keys() <= {"is_causal", "enable_gqa", "scale"}
    if not (is_plain and can_differentiate_attention(query, key, value, attn_mask)):
        return None
    return _Attention.apply(query, key, value, attn_mask, sinks, options)


DIFFERENTIABLE: dict[str, Callable[..., Any]] = {"linear": linear, "attention": attention}
