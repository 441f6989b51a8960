"""The schemas of `torch.ops.tilewright`, and their registration.

torch leaves out an argument that equals its default, so each default here must be the kernel's.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.forward_ad import unpack_dual

import tilewright as tw
from tilewright.torch import _gradients, _kernels, _shapes
from tilewright.torch._threads import on_torch_threads

_library = torch.library.Library("tilewright", "DEF")


def _tensors_in(given: Any) -> list[Any]:
    if isinstance(given, list | tuple):
        return [tensor for one in given for tensor in _tensors_in(one)]
    return [given] if isinstance(given, torch.Tensor) else []


def _autograd_kernel(name: str) -> Callable[..., Any]:
    """Makes the autograd kernel.

    Only this kernel sees all gradients, because `torch.func` and compilers hide them from the
    others.
    """
    operator = getattr(torch.ops.tilewright, name).default

    differentiate = _gradients.DIFFERENTIABLE.get(name)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        tensors = _tensors_in((*args, *kwargs.values()))
        has_tangent = any(unpack_dual(one).tangent is not None for one in tensors)
        if has_tangent or (torch.is_grad_enabled() and any(one.requires_grad for one in tensors)):
            if (
                differentiate
                and not has_tangent
                and (out := differentiate(*args, **kwargs)) is not None
            ):
                return out
            raise ValueError(
                f"an input of tilewright.{name} requires a gradient, which it does not compute"
                f"{' with these arguments' if differentiate else ''}; "
                "call it under torch.no_grad(), or detach the input"
            )
        with torch._C._AutoDispatchBelowAutograd():
            return operator(*args, **kwargs)

    return kernel


def _define(
    name: str,
    arguments: str,
    kernel: Callable[..., Any],
    shapes: Callable[..., Any],
    results: str = "Tensor",
) -> None:
    _library.define(f"{name}({arguments}) -> {results}", tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, on_torch_threads(kernel), "CPU")
    _library.impl(name, _autograd_kernel(name), "Autograd")
    torch.library.register_fake(f"tilewright::{name}", shapes, lib=_library)


def _define_attention(
    name: str, arguments: str, kernel: Callable[..., Any], shapes: Callable[..., Any]
) -> None:
    """A schema has a fixed number of results, so `return_lse` is an operator of its own."""
    arguments += (
        ", float? scale=None, int[]? window=None, float? softcap=None, "
        f"Tensor? alibi_slopes=None, Tensor? sinks=None, {_OUT}"
    )
    _define(name, arguments, kernel, shapes)
    with_lse = functools.partial(kernel, return_lse=True)
    _define(f"{name}_with_lse", arguments, with_lse, _shapes.with_lse(shapes), _PAIR)


_PAIR = "(Tensor, Tensor)"
_OUT = "ScalarType? out_dtype=None"
_INPUT = (
    "str? norm=None, Tensor? norm_weight=None, Tensor? norm_bias=None, float? norm_eps=None, "
    f"str activations='auto', {_OUT}"
)
_LAYER = f"Tensor? residual=None, {_INPUT}"
_LOGITS = f"Tensor? bias=None, float? softcap=None, {_INPUT}"
_FEED_FORWARD = (
    "str? activation='silu', float gpt_oss_alpha=1.702, float gpt_oss_limit=7.0, "
    f"Tensor? gate_bias=None, Tensor? up_bias=None, Tensor? down_bias=None, {_LAYER}"
)
_RMS = f"Tensor? weight=None, float eps=1e-06, *, {_OUT}"
_CENTRED = f"Tensor? weight=None, Tensor? bias=None, float eps=1e-05, *, {_OUT}"
_PAIRING = "bool interleaved=False, int offset=0"
_SCALES = "Tensor? key_scale=None, Tensor? value_scale=None"

_define(
    "matmul",
    "Tensor a, Tensor b, *, Tensor? c=None, float alpha=1.0, float beta=1.0, Tensor? bias=None, "
    f"str? activation=None, {_OUT}",
    tw.matmul,
    _shapes.matmul,
)
_define(
    "linear",
    f"Tensor x, Tensor w, Tensor? bias=None, *, str? activation=None, {_LAYER}, "
    "Tensor? lora_a=None, Tensor? lora_b=None, float lora_scale=1.0",
    _kernels.linear,
    _shapes.linear,
)
_define(
    "linear_input_gradient",
    "Tensor gradient, Tensor w",
    _gradients.linear_input_gradient,
    lambda gradient, w: gradient.new_empty((*gradient.shape[:-1], w.shape[1])),
)
_define(
    "linear_logsumexp",
    f"Tensor x, Tensor w, *, {_LOGITS}",
    _kernels.of_logits(tw.linear_logsumexp),
    _shapes.one_for_each_row,
)
_define(
    "linear_cross_entropy",
    f"Tensor x, Tensor w, Tensor targets, *, int ignore_index=-100, {_LOGITS}",
    _kernels.of_logits(tw.linear_cross_entropy),
    _shapes.one_for_each_row,
)
_define(
    "linear_topk",
    f"Tensor x, Tensor w, int k, *, {_LOGITS}",
    _kernels.of_logits(tw.linear_topk),
    _shapes.linear_topk,
    _PAIR,
)
_define(
    "grouped_matmul",
    f"Tensor a, Tensor b, Tensor offs, *, Tensor? bias=None, str? activation=None, {_OUT}",
    tw.grouped_matmul,
    _shapes.grouped_matmul,
)
_define("embedding", f"Tensor ids, Tensor w, *, {_OUT}", _kernels.embedding, _shapes.embedding)

_define(
    "ffn",
    f"Tensor x, Tensor up, Tensor down, *, Tensor? gate=None, {_FEED_FORWARD}",
    _kernels.ffn,
    _shapes.feed_forward,
)
_define(
    "moe",
    "Tensor x, Tensor gate_up, Tensor down, Tensor topk_ids, Tensor topk_weights, *, "
    f"Tensor? up=None, {_FEED_FORWARD}",
    _kernels.moe,
    _shapes.feed_forward,
)
_define(
    "route",
    "Tensor logits, int top_k, *, str scoring='softmax', bool renormalize=True, float scale=1.0, "
    "Tensor? bias=None, int groups=1, int? top_groups=None",
    tw.route,
    _shapes.route,
    _PAIR,
)

_define("rms_norm", f"Tensor x, {_RMS}", tw.rms_norm, _shapes.same)
_define("layer_norm", f"Tensor x, {_CENTRED}", tw.layer_norm, _shapes.same)
_ADD = "Tensor x, Tensor residual"
_define("add_rms_norm", f"{_ADD}, {_RMS}", _kernels.add_rms_norm, _shapes.add_norm, _PAIR)
_define("add_layer_norm", f"{_ADD}, {_CENTRED}", _kernels.add_layer_norm, _shapes.add_norm, _PAIR)
_define(
    "rope",
    f"Tensor x, Tensor positions, Tensor table, *, {_PAIRING}, {_OUT}",
    tw.rope,
    _shapes.same,
)

_STATE = f"Tensor? state=None, Tensor? cu_seqlens=None, {_OUT}"
_define(
    "gated_delta_rule",
    "Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, *, float? scale=None, "
    f"bool qk_l2norm=False, {_STATE}",
    tw.gated_delta_rule,
    _shapes.gated_delta_rule,
    _PAIR,
)
_define(
    "ssd_scan",
    f"Tensor x, Tensor dt, Tensor a, Tensor b, Tensor c, *, Tensor? d=None, {_STATE}",
    tw.ssd_scan,
    _shapes.ssd_scan,
    _PAIR,
)
_define(
    "causal_conv1d",
    f"Tensor x, Tensor weight, Tensor? bias=None, *, str? activation=None, {_STATE}",
    tw.causal_conv1d,
    _shapes.causal_conv1d,
    _PAIR,
)

_define_attention(
    "attention",
    "Tensor query, Tensor key, Tensor value, Tensor? attn_mask=None, *, bool is_causal=False, "
    "bool enable_gqa=False, str causal_align='top_left', Tensor? block_mask=None, "
    "int[2]? block_size=None, Tensor? key_indices=None",
    tw.attention,
    _shapes.attention,
)
_define_attention(
    "attention_varlen",
    "Tensor q, Tensor k, Tensor v, Tensor cu_seqlens_q, Tensor cu_seqlens_k, *, bool causal=False",
    tw.attention_varlen,
    _shapes.ragged_attention,
)
_define_attention(
    "paged_attention",
    "Tensor query, Tensor key_cache, Tensor value_cache, Tensor block_table, Tensor seq_lens, "
    f"Tensor query_start_loc, *, bool causal=True, {_SCALES}",
    _kernels.paged_attention,
    _shapes.ragged_attention,
)
_define(
    "merge_attention",
    f"Tensor[] outs, Tensor[] lses, *, {_OUT}",
    tw.merge_attention,
    _shapes.merge_attention,
    _PAIR,
)
_define(
    "write_cache",
    "Tensor(a!) key_cache, Tensor(b!) value_cache, Tensor key, Tensor value, Tensor slot_mapping, "
    f"*, {_SCALES}, Tensor? positions=None, Tensor? rope_table=None, {_PAIRING}",
    _kernels.write_cache,
    _shapes.nothing,
    "()",
)
