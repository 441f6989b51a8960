"""A decoder layer's fused `forward`: one native call for a prompt, and one graph for a token."""

import weakref
from typing import Any

import torch
from torch.compiler import is_compiling

from tilewright._ops.layer import LatentAttention, State, Step, transformer_layer
from tilewright.hf import _attention, _batching, _cache, _recognize, _rotary
from tilewright.hf._describe import AttentionNeeds, Described, MustBeCalled, describe_layer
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
        usable = not is_compiling() and runs_stock_code(self)
        out = _run_layer(self, hidden_states, args, kwargs) if usable else None
        return super().forward(hidden_states, *args, **kwargs) if out is None else out


class _Runner:
    """Runs one description of a layer. Each method returns None if it has changed nothing."""

    def __init__(self, described: Described, dtype: Any, out_dtype: Any) -> None:
        self.described, self._dtype, self._out_dtype = described, dtype, out_dtype
        # A graph keeps its cache's memory, and so must not outlive the cache.
        self._replays: weakref.WeakKeyDictionary[Any, Replays] = weakref.WeakKeyDictionary()

    def attend(self, x: Any, needs: AttentionNeeds, cache: Any, kwargs: dict[str, Any]) -> Any:
        batch, length, _ = x.shape
        mask, index = kwargs.get("attention_mask"), self.described.layer_idx
        if kwargs.get("output_attentions") or not _SCORE_CHANGES.isdisjoint(kwargs):
            return None
        if needs_gradient(mask) or kwargs.get("encoder_hidden_states") is not None:
            return None
        rope = None
        if needs.rotary:
            rope = _rotary.rotation(kwargs.get("position_embeddings"), needs.rotary, batch, length)
            if rope is None or rope[1].shape[1] not in needs.rotated:
                return None
        is_latent = isinstance(self.described.layer.mixer, LatentAttention)
        if "read_index" in kwargs:
            pages = None if is_latent else _batching.pages_of(cache, index, x, kwargs)
            return pages and self._call(
                x,
                pages.cache,
                Step(needs.options | {"causal": True}, rope, pages.slots, pages.tables),
            )

        buffer = _cache.buffer_for(
            cache, index, x, _cache.Shape(needs.key_heads, *needs.sizes, is_latent)
        )
        if buffer is None:
            return None
        causal = _attention.needs_causal_flag(
            needs.is_causal, kwargs.get("is_causal"), mask, length
        )
        step = buffer.step(length, needs.options | {"causal": causal}, rope, mask)
        if isinstance(step.sequences, range) or cache is None:
            out = self._call(x, buffer.cache, step)
        else:
            kept = buffer.cache

            def call(x: Any, table: Any = None) -> Any:
                return self._call(x, kept, step._replace(rope=rope and (rope[0], table, *rope[2:])))

            out = self._replays_of(buffer).run(
                call, (x, rope[1]) if rope else (x,), id(step.attention.get("attn_mask"))
            )
        buffer.extend(length)
        return out

    def scan(self, x: Any, shapes: StateShapes, cache: Any, kwargs: dict[str, Any]) -> Any:
        if any(kwargs.get(name) is not None for name in STOCK_ARGUMENTS):
            return None
        mask = kwargs.get("attention_mask")
        if mask is not None and (getattr(mask, "shape", ()) != x.shape[:2] or needs_gradient(mask)):
            return None
        own = _cache.states_for(cache, self.described.layer_idx, x, shapes, self._dtype)
        if own is None:
            return None
        states, inputs = own.tensors, (x,) if mask is None else (x, mask[..., None].float())

        def call(x: Any, mask: Any = None) -> Any:
            return self._call(x, states, Step({}, dtype=self._dtype, padding_mask=mask))

        if x.shape[1] > 1 or own.are_new:
            out = call(*inputs)
        else:
            places = tuple((one.data_ptr(), one.dtype, one.stride()) for one in states)
            out = self._replays_of(own.layer).run(call, inputs, places)
        own.extend(x.shape[1])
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


def _form_of(module: Any) -> LayerForm:
    form = _recognize.form_of_class(stock_class(module))
    assert isinstance(form, LayerForm)
    return form


def _runner(module: Any, x_dtype: Any, block_type: str | None, in_fp32: bool) -> _Runner | None:
    form = _form_of(module)
    dtype = out_dtype = x_dtype
    if form.converts_input:
        dtype = module.get_submodule(form.mixer_norms.input).weight.dtype
        out_dtype = torch.float32 if in_fp32 else torch.promote_types(x_dtype, dtype)
    if not {dtype, x_dtype} <= {*FLOAT_TYPES.values()}:
        return None
    try:
        return _Runner(describe_layer(module, form, dtype, block_type), dtype, out_dtype)
    except MustBeCalled:
        return None


@on_torch_threads
def _run_layer(module: Any, x: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Returns None, and has changed nothing, if the layer must run part by part."""
    if x.ndim != 3 or x.numel() == 0 or needs_gradient(x):
        return None
    if args:
        names = _form_of(module).positional[: len(args)]
        if len(names) < len(args) or not kwargs.keys().isdisjoint(names):
            return None
        kwargs = kwargs | dict(zip(names, args, strict=True))
    own = vars(module)
    runner = remembered(
        module, _runner, x.dtype, own.get("block_type"), own.get("residual_in_fp32")
    )
    if runner is None:
        return None
    # The argument has both names in transformers 5.
    cache, needs = kwargs.get("cache", kwargs.get("past_key_values")), runner.described.needs
    if isinstance(needs, AttentionNeeds):
        out = runner.attend(x, needs, cache, kwargs)
    else:
        out = runner.scan(x, needs, cache, kwargs)
    if out is not None and runner.described.calls_ffn:
        norm, ffn = (module.get_submodule(one) for one in runner.described.calls_ffn)
        return out + ffn(norm(out))
    return out
