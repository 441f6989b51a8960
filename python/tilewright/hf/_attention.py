"""Attention behind transformers' `AttentionInterface`."""

import sys
from typing import Any

import torch
from torch.compiler import is_compiling
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import tilewright as tw
from tilewright.hf._stock import needs_gradient
from tilewright.torch._gradients import can_differentiate_attention
from tilewright.torch._threads import on_torch_threads

NAME = "tilewright"

_IS_SKIPPED = "_tilewright_skips"

_attention = on_torch_threads(tw.attention)


def leave_to_stock(module: Any) -> None:
    """Has `attend` run the stock attention for one module. A model's modules share one setting."""
    setattr(module, _IS_SKIPPED, True)


def attend(
    module: Any,
    query: Any,
    key: Any,
    value: Any,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Any = None,
    position_bias: Any = None,
    **kwargs: Any,
) -> tuple[Any, None]:
    """[B, H, L, D] to [B, L, H, D], under the masks of "sdpa".

    Those include any sliding window, and are None only where a causal flag says the same.
    """
    if kwargs.get("output_attentions"):
        raise ValueError(
            "output_attentions needs the scores, which are never stored; call "
            "model.set_attn_implementation('eager') first"
        )
    if "read_index" in kwargs and attention_mask is None:
        return _attend_packed(
            query, key, value, kwargs, scale=scaling, softcap=softcap, sinks=s_aux
        ), None
    batch, heads, length, _ = query.shape
    causal = needs_causal_flag(
        getattr(module, "is_causal", True), is_causal, attention_mask, length
    )
    trains = needs_gradient(query, key, value, attention_mask, s_aux, position_bias)
    lacks_gradient = trains and not (
        softcap is None
        and position_bias is None
        and can_differentiate_attention(query, key, value, attention_mask)
    )
    # Our operator supports neither dropout nor float64.
    if dropout or lacks_gradient or query.dtype is torch.float64 or hasattr(module, _IS_SKIPPED):
        inputs, common = (module, query, key, value), {"dropout": dropout, "scaling": scaling}
        if softcap is None and s_aux is None:
            bias = {} if position_bias is None else {"position_bias": position_bias}
            out, _ = sdpa_attention_forward(
                *inputs, attention_mask, is_causal=causal, **common, **bias
            )
        else:
            additive = _additive(attention_mask, causal, query, key)
            out, _ = _eager_attention(module)(*inputs, additive, softcap=softcap, **common)
        return out, None
    mask = attention_mask if position_bias is None else _biased(attention_mask, position_bias)
    options = {"scale": scaling, "softcap": softcap, "sinks": s_aux}
    if is_compiling() or trains:
        out = torch.ops.tilewright.attention(
            query, key, value, mask, is_causal=causal, enable_gqa=True, **options
        )
        return out.transpose(1, 2).contiguous(), None
    # Learned queries have a batch of 1.
    out = query.new_empty((key.shape[0] if batch == 1 else batch, length, heads, value.shape[-1]))
    _attention(
        query,
        key,
        value,
        mask,
        is_causal=causal,
        enable_gqa=True,
        out=out.transpose(1, 2),
        **options,
    )
    return out, None


def _attend_packed(query: Any, key: Any, value: Any, kwargs: dict[str, Any], **options: Any) -> Any:
    """Serves continuous batching, whose cache has gathered each sequence's keys end to end."""
    starts = kwargs["cu_seq_lens_q"], kwargs["cu_seq_lens_k"]
    if isinstance(starts[1], dict):
        raise ValueError(
            "this model does not tell its attention where the sequences of a continuous batch lie; "
            "call model.set_attn_implementation('eager') first"
        )
    window = kwargs.get("sliding_window")
    inputs = (one[0].transpose(0, 1) for one in (query, key, value))
    return torch.ops.tilewright.attention_varlen(
        *inputs, *starts, causal=True, window=(window - 1, 0) if window else None, **options
    )[None]


def needs_causal_flag(by_default: bool, stated: bool | None, mask: Any, queries: int) -> bool:
    """The rule of "sdpa": a mask says everything, and a single query sees all the keys."""
    return mask is None and queries > 1 and bool(by_default if stated is None else stated)


def _eager_attention(module: Any) -> Any:
    """Returns the model's own eager attention, which unlike "sdpa" has its softcap or sinks."""
    for kind in type(module).__mro__:
        if eager := getattr(sys.modules[kind.__module__], "eager_attention_forward", None):
            return eager
    raise ValueError(
        f"{type(module).__name__} needs its own attention for dropout or float64; call "
        "model.set_attn_implementation('eager') first"
    )


def _additive(mask: Any, causal: bool, query: Any, key: Any) -> Any:
    """Converts a mask for "sdpa" to the additive mask that "eager" takes."""
    if causal:
        mask = query.new_ones((1, 1, query.shape[2], key.shape[2]), dtype=torch.bool).tril()
    if mask is None or mask.dtype != torch.bool:
        return mask
    return query.new_zeros(mask.shape).masked_fill(~mask, torch.finfo(query.dtype).min)


def _biased(mask: Any, bias: Any) -> Any:
    if mask is None:
        return bias
    return torch.where(mask, bias, -torch.inf) if mask.dtype == torch.bool else bias + mask


AttentionInterface.register(NAME, attend)
# Without a mask function of the same name, transformers would pass no mask, even for padding.
AttentionMaskInterface.register(NAME, sdpa_mask)


def runs_our_operator(module: Any) -> bool:
    """Whether an attention module would call `attend`, and that our operator."""
    is_ours = module.config._attn_implementation == NAME and ALL_ATTENTION_FUNCTIONS[NAME] is attend
    has_dropout = module.training and getattr(module, "attention_dropout", 0)
    return bool(is_ours and _IS_SKIPPED not in vars(module) and not has_dropout)
