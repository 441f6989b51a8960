"""A model in one GGUF file, under transformers' names."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np

import tilewright as tw
from tilewright._models import gguf_config, gguf_text
from tilewright._models.checkpoint import FLOAT_BYTES, Checkpoint, Config, Stored, check_tensors
from tilewright._models.files import check_present, map_bytes
from tilewright._models.gguf_header import Tensor, read_header
from tilewright._models.settings import Settings

# Each module's name in GGUF, and in transformers. A {} is a layer's number, and then an expert's.
_MODULES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
} | {
    f"blk.{{}}.{own}": f"model.layers.{{}}.{name}"
    for own, name in {
        "attn_norm": "input_layernorm",
        "attn_output": "self_attn.o_proj",
        "ffn_norm": "post_attention_layernorm",
        "ffn_gate_inp": "mlp.gate",
        **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
        **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
        **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
        **{f"ffn_{part}_exps": f"mlp.experts.{{}}.{part}_proj" for part in ("gate", "up", "down")},
    }.items()
}
_OWN_MODULES = {name: own for own, name in _MODULES.items()}
_NUMBER = re.compile(r"(?<=\.)(?:0|[1-9][0-9]*)(?=\.)")


def _renamed(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Gives the tensors transformers' names.

    Only known modules' weights and biases are accepted.
    """
    renamed = {}
    for own, tensor in tensors.items():
        module, _, role = _NUMBER.sub("{}", own).rpartition(".")
        if module not in _MODULES or role not in ("weight", "bias") or "{}" in own:
            raise ValueError(f"the model has a tensor {own}, which generate does not apply")
        name, layer = f"{_MODULES[module]}.{role}", _NUMBER.findall(own)
        if not module.endswith("_exps"):
            renamed[name.format(*layer)] = tensor
            continue
        if len(tensor.shape) != 3:
            raise ValueError(f"the model's {own} has shape {list(tensor.shape)}; it needs 3 axes")
        for expert in range(tensor.shape[0]):
            offset = tensor.offset + expert * tensor.shape[1] * tensor.row_bytes
            renamed[name.format(*layer, expert)] = tensor._replace(
                shape=tensor.shape[1:], offset=offset
            )
    return renamed


def _own_name(name: str) -> str:
    module, _, role = _NUMBER.sub("{}", name).rpartition(".")
    return f"{_OWN_MODULES[module]}.{role}".format(*_NUMBER.findall(name))


def _read(path: Path, tensor: Tensor, rows: slice) -> Stored:
    shape, kind, offset, row_bytes = tensor
    count = rows.stop - rows.start
    data = map_bytes(path, offset + rows.start * row_bytes, count * row_bytes)
    return Stored(data.reshape(count, row_bytes), shape[-1], kind.lower())


def _check_types(tensors: dict[str, Tensor]) -> None:
    """Checks each type before any weight is packed, by packing zero rows of it."""
    for name, (shape, kind, _, _) in tensors.items():
        if kind.lower() in FLOAT_BYTES:
            continue
        if len(shape) == 1:
            raise ValueError(f"the model's {name} is {kind}; it must be F32, F16 or BF16")
        try:
            tw.pack_gguf(np.empty(0, np.uint8), kind, (0, shape[-1]))
        except ValueError as error:
            raise ValueError(f"the model's {name} cannot be loaded: {error}") from None


def _with_rope_factors(config: Config, path: Path, factors: Tensor) -> Config:
    """Applies Llama 3's RoPE scaling, which the file stores as a divisor for each frequency."""
    if factors.shape != config.frequencies.shape:
        raise ValueError(
            f"the model's rope_freqs.weight has shape {list(factors.shape)}; "
            f"by its configuration it must be {list(config.frequencies.shape)}"
        )
    divisors = _read(path, factors, slice(0, 1)).packed().dequantize()[0]
    if not (divisors > 0).all():
        raise ValueError("the model's rope_freqs.weight is damaged: each value must be above 0")
    return replace(config, frequencies=config.frequencies / divisors)


def open_gguf(path: Path) -> Checkpoint:
    check_present(path)
    keys, stored = read_header(path)
    values = Settings(str(path), keys)
    config = gguf_config.config_of(values, {name: one.shape for name, one in stored.items()})
    text, stops = gguf_text.text_of(values)
    rules = gguf_config.rules_of(values, stops)
    values.refuse_unread(
        [*gguf_config.harmless_keys(values), *gguf_text.HARMLESS_KEYS],
        "remove it with gguf-new-metadata --remove-metadata",
    )

    _check_types(stored)
    is_llama = config.architecture == "llama"
    if is_llama and (factors := stored.pop("rope_freqs.weight", None)):
        config = _with_rope_factors(config, path, factors)
    tensors = _renamed(stored)
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    # llama.cpp applies a bias to these modules whenever the file has one.
    biased = "_proj" if is_llama else ("q_proj", "k_proj", "v_proj")
    check_tensors(
        config,
        shapes,
        lambda module: module.endswith(biased) and f"{module}.bias" in shapes,
        _own_name,
    )
    types = {name: tensor.type.lower() for name, tensor in tensors.items()}
    return Checkpoint(
        config, text, rules, shapes, types, lambda name, rows: _read(path, tensors[name], rows)
    )
