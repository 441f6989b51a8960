"""An encoder's fused `forward`, which runs all its layers on the tokens that are not padding."""

import contextlib
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.compiler import is_compiling
from transformers import modeling_outputs

import tilewright as tw
from tilewright._ops.layer import Norm, Step, transformer_layer
from tilewright.hf import _describe, _recognize, _rotary
from tilewright.hf._families import EncoderForm, LayerForm
from tilewright.hf._memo import remembered
from tilewright.hf._mixin import Fused, stock_class
from tilewright.hf._replay import Replays
from tilewright.hf._stock import (
    does_nothing,
    is_unobserved,
    needs_gradient,
    role_of,
    runs_stock_code,
)
from tilewright.hf._stored import FLOAT_TYPES
from tilewright.torch._threads import on_torch_threads

KEEPS_PADDING = "_tilewright_keeps_padding"

# Beyond this a launch costs nothing beside its work, and a graph would keep much memory.
_MOST_RECORDED_TOKENS = 128

_EMBEDDED = ("token_type_ids", "position_ids", "inputs_embeds")


class Encoder(Fused):
    role = "encoder"

    def forward(
        self, input_ids: Any = None, attention_mask: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        usable = not (is_compiling() or args) and runs_stock_code(self)
        out = _encode(self, input_ids, attention_mask, kwargs) if usable else None
        return super().forward(input_ids, attention_mask, *args, **kwargs) if out is None else out


class _Embeddings:
    """BERT's embeddings before their norm. Calling their five modules takes a tenth of a query."""

    def __init__(self, module: Any, dtype: Any) -> None:
        names = ("word_embeddings", "token_type_embeddings", "position_embeddings")
        tables = [_describe.child(module, name) for name in names]
        _describe.require(role_of(module) == "BERT's embeddings" and does_nothing(module.dropout))
        for table in tables:
            _describe.require(role_of(table) == "plain embedding" and table.max_norm is None)
            _describe.require(type(table.weight) is nn.Parameter and table.weight.dtype is dtype)
        self._words, self._types, self._places = (table.weight for table in tables)
        self._positions, self._usual_types = module.position_ids, module.token_type_ids
        self.norm = _describe.required(_describe.norm_of(module, "LayerNorm", dtype))
        _describe.require(isinstance(self.norm, tw.LayerNorm))

    def __call__(self, ids: Any, kept: Any, token_type_ids: Any = None) -> Any:
        """Returns [tokens, hidden], for the tokens that are `kept` or else for all."""
        positions = self._positions[0, : ids.shape[1]]
        types = self._usual_types[0, positions] if token_type_ids is None else token_type_ids
        if kept is not None:
            ids, types, positions = (
                one.expand(ids.shape).take(kept) for one in (ids, types, positions)
            )
        x = torch.embedding(self._words, ids).add_(torch.embedding(self._types, types))
        return x.add_(torch.embedding(self._places, positions)).flatten(0, -2)


class _Layers:
    """One description of all of an encoder's layers."""

    def __init__(self, model: Any) -> None:
        form, config = _recognize.form_of_class(stock_class(model)), model.config
        assert isinstance(form, EncoderForm)
        self.form, self.dtype = form, model.dtype
        self.returns_dict = getattr(config, "return_dict", True)
        _describe.require(self.dtype in FLOAT_TYPES.values())
        asked = ("is_decoder", "is_causal", "output_hidden_states", "output_attentions")
        _describe.require(not any(getattr(config, name, False) for name in asked))
        _describe.require_parts(model, form.parts)

        self._layers: list[tuple[Any, dict[str, Any], str]] = []
        for module in _describe.child(model, form.layers):
            own = _describe.describe_layer(module, _describe.form_of(module, LayerForm), self.dtype)
            assert isinstance(own.needs, _describe.AttentionNeeds)
            _describe.require(not (own.needs.is_causal or own.calls_ffn))
            kind, options = getattr(module, "attention_type", ""), own.needs.options
            if kind == "sliding_attention":
                options = options | {"window": (config.sliding_window,) * 2}
            self._layers.append((own.layer, options, kind))
        self.kinds = sorted({kind for *_, kind in self._layers}) if form.rotary_embedding else []
        self._replays = Replays(most=_MOST_RECORDED_TOKENS)
        self.has_hooked_embeddings = not all(map(is_unobserved, model.embeddings.modules()))
        self.embeddings = None
        with contextlib.suppress(_describe.MustBeCalled):
            self.embeddings = _Embeddings(model.embeddings, self.dtype)

    def run(self, x: Any, lengths: tuple[int, ...], tables: list[Any], norm: Norm | None) -> Any:
        """x is [tokens, hidden]. `tables` has each token's angles for each of `kinds`.

        `norm` is the embeddings', if x has not been through it.
        """

        def call(x: Any, *tables: Any) -> Any:
            starts, positions = np.cumsum([0, *lengths]), np.arange(len(x))
            ropes = {
                kind: (positions, table, False, 0)
                for kind, table in zip(self.kinds, tables, strict=True)
            }
            out = torch.empty_like(x)
            if norm is not None:
                x = tw.layer_norm(x, norm.weight, norm.bias, norm.eps, out=out)
            for layer, options, kind in self._layers:
                transformer_layer(x, layer, None, Step(options, ropes.get(kind), None, starts), out)
                x = out
            return x

        if len(x) > _MOST_RECORDED_TOKENS:
            return call(x, *tables)
        return self._replays.run(call, (x, *tables), (lengths, norm is None))


def _layers_of(model: Any) -> _Layers | None:
    try:
        return _Layers(model)
    except _describe.MustBeCalled:
        return None


def _lengths(mask: Any, batch: int, length: int) -> tuple[int, ...] | None:
    """Returns each sequence's tokens, or None unless the mask only pads some on the right."""
    if mask is None:
        return (length,) * batch
    if type(mask) is not torch.Tensor or mask.shape != (batch, length) or mask.is_floating_point():
        return None
    kept = mask.numpy() != 0
    if kept.all():
        return (length,) * batch
    if not kept[:, 0].all() or (kept[:, 1:] > kept[:, :-1]).any():
        return None
    return tuple(kept.sum(1).tolist())


@on_torch_threads
def _encode(model: Any, ids: Any, mask: Any, kwargs: dict[str, Any]) -> Any:
    """Returns None if the model must run part by part."""
    given = {name: value for name, value in kwargs.items() if value is not None}
    returns_dict = given.pop("return_dict", None)
    embedded = {name: given.pop(name) for name in _EMBEDDED if name in given}
    vectors = embedded.get("inputs_embeds")
    # Without a mask, positions that start again mark packed sequences.
    if any(value is not False for value in given.values()) or (
        mask is None and "position_ids" in embedded
    ):
        return None
    if (ids is None) == (vectors is None) or needs_gradient(vectors):
        return None
    shape = ids.shape if vectors is None else vectors.shape[:-1]
    if len(shape) != 2 or 0 in shape or (lengths := _lengths(mask, *shape)) is None:
        return None
    batch, length = shape
    is_padded = min(lengths) < length
    layers = None if is_padded and vars(model).get(KEEPS_PADDING) else remembered(model, _layers_of)
    if layers is None or (vectors is not None and vectors.dtype is not layers.dtype):
        return None

    form, parts = layers.form, model._modules
    if torch.is_grad_enabled() and layers.has_hooked_embeddings:  # A hook may start a gradient.
        return None
    positions = None
    if form.rotary_embedding:
        positions = embedded.pop("position_ids", torch.arange(length)[None])
        embedded.pop("token_type_ids", None)
    kept = mask.flatten().nonzero()[:, 0] if is_padded else None

    def unpadded(rows: Any) -> Any:
        return rows if kept is None else rows[kept]

    if layers.embeddings and embedded.keys() <= {"token_type_ids"}:
        x, norm = layers.embeddings(ids, kept, **embedded), layers.embeddings.norm
    else:
        x, norm = unpadded(parts["embeddings"](input_ids=ids, **embedded).flatten(0, 1)), None
    tables = []
    for kind in layers.kinds:
        angles = parts[form.rotary_embedding](x, positions, kind)
        if (rope := _rotary.rotation(angles, "repeated", batch, length)) is None:
            return None
        tables.append(unpadded(rope[1][rope[0]]))
    out = layers.run(x, lengths, tables, norm)
    if form.final_norm:
        out = parts[form.final_norm](out)
    if is_padded:
        out = out.new_zeros((batch * length, out.shape[1])).index_copy_(0, kept, out)

    results = {"last_hidden_state": out.view(batch, length, -1)}
    if form.pooler and parts.get(form.pooler) is not None:
        results["pooler_output"] = parts[form.pooler](results["last_hidden_state"])
    if layers.returns_dict if returns_dict is None else returns_dict:
        return getattr(modeling_outputs, form.output_class)(**results)
    return tuple(results.values())
