"""A decoder layer's fused `forward`: one native call for a prompt, and one graph for a token."""

import weakref
from typing import Any

import torch
from torch.compiler import is_compiling

from tilewright._ops.layer import LatentAttention, State, Step, transformer_layer
from tilewright.hf import _batching, _cache, _recognize, _rotary
from tilewright.hf._describe import Attending, Described, MustBeCalled, describe_layer
from tilewright.hf._families import LayerForm
from tilewright.hf._memo import remembered
from tilewright.hf._mixin import Fused, stock_class
from tilewright.hf._recurrent import STOCK_ARGUMENTS, StateShapes
from tilewright.hf._replay import Replays
from tilewright.hf._stock import needs_gradient, runs_stock_code
from tilewright.hf._stored import FLOAT_TYPES
from tilewright.torch._threads import on_torch_threads

_SCORE_CHANGES = frozenset(("dropout", "softcap", "s_aux", "position_bias"))


class DecoderLayer(Fused):
    role = "decoder layer"

    def forward(self, hidden_states: Any, *args: Any, **kwargs: Any) -> Any:
        usable = not (is_compiling() or args) and runs_stock_code(self)
        out = _run_layer(self, hidden_states, kwargs) if usable else None
        return super().forward(hidden_states, *args, **kwargs) if out is None else out


class _Runner:
    """Runs one description of a layer. Each method returns None if it has changed nothing."""

    def __init__(self, described: Described, dtype: Any, out_dtype: Any) -> None:
        self.described, self._dtype, self._out_dtype = described, dtype, out_dtype
        # A graph keeps its cache's memory, and so must not outlive the cache.
        self._replays: weakref.WeakKeyDictionary[Any, Replays] = weakref.WeakKeyDictionary()

    def attend(self, x: Any, needs: Attending, cache: Any, kwargs: dict[str, Any]) -> Any:
        batch, length, _ = x.shape
        mask, index = kwargs.get("attention_mask"), self.described.layer_idx
        if kwargs.get("output_attentions") or not _SCORE_CHANGES.isdisjoint(kwargs):
            return None
        rope = _rotary.rotation(kwargs.get("position_embeddings"), needs.rotary, batch, length)
        if rope is None or rope[1].shape[1] not in needs.rotated or needs_gradient(mask):
            return None
        is_latent = isinstance(self.described.layer.mixer, LatentAttention)
        if "read_index" in kwargs:
            pages = None if is_latent else _batching.pages_of(cache, index, x, kwargs)
            return pages and self._call(
                x,
                pages.cache,
                Step(needs.options | {"causal": True}, rope, pages.slots, pages.tables),
            )

        room = _cache.room_for(
            cache, index, x, _cache.Shape(needs.key_heads, *needs.sizes, is_latent)
        )
        if room is None:
            return None
        stated = kwargs.get("is_causal")
        causal = mask is None and length > 1 and bool(needs.is_causal if stated is None else stated)
        step = room.step(length, needs.options | {"causal": causal}, rope, mask)
        if isinstance(step.sequences, range) or cache is None:
            out = self._call(x, room.cache, step)
        else:
            kept = room.cache

            def call(x: Any, table: Any) -> Any:
                return self._call(x, kept, step._replace(rope=(rope[0], table, *rope[2:])))

            out = self._replays_of(room).run(
                call, (x, rope[1]), id(step.attention.get("attn_mask"))
            )
        room.extend(length)
        return out

    def recur(self, x: Any, shapes: StateShapes, cache: Any, kwargs: dict[str, Any]) -> Any:
        if any(kwargs.get(name) is not None for name in ("attention_mask", *STOCK_ARGUMENTS)):
            return None
        batch, length, _ = x.shape
        step, index = Step({}, dtype=self._dtype), self.described.layer_idx
        layer = None if cache is None else _cache.layer_of(cache, index, _cache.RECURRENT_LAYER)
        if cache is not None and (layer is None or cache.is_recording_past(index)):
            return None
        if layer is None or not layer.has_previous_state[0]:
            states = (
                x.new_zeros((batch, *shapes.convolution), dtype=self._dtype),
                x.new_zeros((batch, *shapes.scan), dtype=torch.float32),
            )
            out = self._call(x, states, step)
            if layer is not None:
                cache.update_conv_state(states[0], index)
                cache.update_recurrent_state(states[1], index)
                layer.cumulative_length_linear.add_(length - shapes.convolution[1])
            return out

        states = layer.conv_states[0], layer.recurrent_states[0]
        if tuple(one.shape for one in states) != tuple(
            (batch, *one) for one in shapes
        ) or needs_gradient(*states):
            return None
        if length > 1:
            out = self._call(x, states, step)
        else:
            places = tuple((one.data_ptr(), one.dtype, one.stride()) for one in states)
            out = self._replays_of(layer).run(lambda x: self._call(x, states, step), (x,), places)
        layer.cumulative_length_linear.add_(length)
        return out

    def _replays_of(self, owner: Any) -> Replays:
        if (replays := self._replays.get(owner)) is None:
            replays = self._replays[owner] = Replays(most=1)
        return replays

    def _call(self, x: Any, state: State, step: Step) -> Any:
        out, hidden = x.new_empty(x.shape, dtype=self._out_dtype), x.shape[2]
        transformer_layer(
            x.reshape(-1, hidden), self.described.layer, state, step, out.view(-1, hidden)
        )
        return out


def _runner(module: Any, x_dtype: Any, block_type: str | None, in_fp32: bool) -> _Runner | None:
    form = _recognize.form_of_class(stock_class(module))
    assert isinstance(form, LayerForm)
    dtype = out_dtype = x_dtype
    if form.residual_in_fp32:  # Such a layer converts its input to its norm's type.
        dtype = module.get_submodule(form.mixer_norms.input).weight.dtype
        out_dtype = torch.float32 if in_fp32 else torch.promote_types(x_dtype, dtype)
    if not {dtype, x_dtype} <= {*FLOAT_TYPES.values()}:
        return None
    try:
        return _Runner(describe_layer(module, form, dtype, block_type), dtype, out_dtype)
    except MustBeCalled:
        return None


@on_torch_threads
def _run_layer(module: Any, x: Any, kwargs: dict[str, Any]) -> Any:
    """Returns None, and has changed nothing, if the layer must run part by part."""
    if x.ndim != 3 or x.numel() == 0 or needs_gradient(x):
        return None
    own = vars(module)
    runner = remembered(
        module, _runner, x.dtype, own.get("block_type"), own.get("residual_in_fp32")
    )
    if runner is None:
        return None
    # The argument has both names in transformers 5.
    cache, needs = kwargs.get("cache", kwargs.get("past_key_values")), runner.described.needs
    if isinstance(needs, Attending):
        out = runner.attend(x, needs, cache, kwargs)
    else:
        out = runner.recur(x, needs, cache, kwargs)
    if out is not None and runner.described.calls_ffn:
        return out + module.mlp(module.post_attention_layernorm(out))
    return out
