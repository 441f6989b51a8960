"""Attention behind transformers' `AttentionInterface`, and its rotary embedding."""

import weakref
from typing import Any

import numpy as np
import torch
from torch.compiler import is_compiling
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

import tilewright as tw
from tilewright import _native
from tilewright.torch._threads import on_torch_threads

NAME = "tilewright"

_attention = on_torch_threads(tw.attention)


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
    if dropout:
        raise ValueError(f"attention dropout is {dropout}; it must be 0, as after model.eval()")
    if kwargs.get("output_attentions"):
        raise ValueError(
            "output_attentions needs the scores, which are never stored; call "
            "model.set_attn_implementation('eager') first"
        )
    batch, heads, length, _ = query.shape
    causal = False
    if attention_mask is None and length > 1:
        causal = bool(getattr(module, "is_causal", True) if is_causal is None else is_causal)
    mask = attention_mask if position_bias is None else _biased(attention_mask, position_bias)
    options = {"scale": scaling, "softcap": softcap, "sinks": s_aux}
    if is_compiling():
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


def _biased(mask: Any, bias: Any) -> Any:
    if mask is None:
        return bias
    return torch.where(mask, bias, -torch.inf) if mask.dtype == torch.bool else bias + mask


AttentionInterface.register(NAME, attend)
# Without a mask function of the same name, transformers would pass no mask, even for padding.
AttentionMaskInterface.register(NAME, sdpa_mask)


_latest: tuple[weakref.ref[Any], weakref.ref[Any], tuple[Any, Any]] | None = None


def rotation(cos: Any, sin: Any, batch: int) -> tuple[Any, Any]:
    """The positions and table for `rotate`, from the model's own [B or 1, L, D] cosines and sines.

    So every kind of scaled RoPE works. All layers get the same tensors, and share one table.
    """
    global _latest
    latest = _latest
    if latest and latest[0]() is cos and latest[1]() is sin and len(latest[2][0]) == batch:
        return latest[2]
    rows, length, size = cos.shape
    table = torch.cat((cos[..., : size // 2], sin[..., : size // 2]), -1).float().view(-1, size)
    positions = np.broadcast_to(np.arange(rows * length).reshape(rows, length), (batch, length))
    _latest = weakref.ref(cos), weakref.ref(sin), (positions, table)
    return positions, table


def rotate(x: Any, positions_and_table: tuple[Any, Any]) -> Any:
    """`tw.rope` for positions that are broadcast already, which is most of a small call's time."""
    return _native._rope(x, (*positions_and_table, False, 0), None, None)
