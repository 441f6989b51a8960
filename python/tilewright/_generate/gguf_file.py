"""A model in one GGUF file, under transformers' names."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from tilewright._generate.checkpoint import Checkpoint, Stored, check_architecture, config_from
from tilewright._generate.gguf_header import Tensor, read_header
from tilewright._generate.gguf_text import text_of

_FLOATS: dict[str, Any] = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}

_KEYS = {
    "num_hidden_layers": "block_count",
    "hidden_size": "embedding_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "max_position_embeddings": "context_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "rope_theta": "rope.freq_base",
    "num_experts_per_tok": "expert_used_count",
}
_ROPE_KEYS = {
    "type": "type",
    "factor": "factor",
    "original_max_position_embeddings": "original_context_length",
}

# They are applied in this order.
_NAMES = {
    r"^token_embd": "model.embed_tokens",
    r"^output_norm": "model.norm",
    r"^output\.": "lm_head.",
    r"^blk": "model.layers",
    r"attn_norm": "input_layernorm",
    r"ffn_norm": "post_attention_layernorm",
    r"attn_([qk])_norm": r"self_attn.\1_norm",
    r"attn_([qkv]|o)(utput)?\.": r"self_attn.\1_proj.",
    r"ffn_gate_inp": "mlp.gate",
    r"ffn_(gate|up|down)_exps": r"mlp.experts.{}.\1_proj",
    r"ffn_(gate|up|down)": r"mlp.\1_proj",
}


def _renamed(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    renamed = {}
    for name, tensor in tensors.items():
        for pattern, replacement in _NAMES.items():
            name = re.sub(pattern, replacement, name)
        if len(tensor.shape) != 3:
            renamed[name] = tensor
            continue
        for expert in range(tensor.shape[0]):
            offset = tensor.offset + expert * tensor.shape[1] * tensor.row_bytes
            renamed[name.replace("{}", str(expert))] = tensor._replace(
                shape=tensor.shape[1:], offset=offset
            )
    return renamed


def open_gguf(path: Path) -> Checkpoint:
    values, stored = read_header(path)
    tensors, architecture = _renamed(stored), values.get("general.architecture")
    if values.get("split.count", 1) > 1:
        raise ValueError(
            f"{path} is one of {values['split.count']} parts; merge them into one file"
        )
    model_type = {"qwen3moe": "qwen3_moe"}.get(str(architecture), architecture)
    check_architecture(model_type)

    def read(name: str, rows: slice) -> Stored:
        shape, kind, offset, row_bytes = tensors[name]
        if len(shape) == 1:
            whole = np.fromfile(path, np.uint8, row_bytes, offset=offset)
            return Stored(whole.view(_FLOATS[kind])[rows], shape[0])
        count = rows.stop - rows.start
        data = np.fromfile(
            path, np.uint8, count * row_bytes, offset=offset + rows.start * row_bytes
        ).reshape(count, row_bytes)
        return (
            Stored(data.view(_FLOATS[kind]), shape[1])
            if kind in _FLOATS
            else Stored(data, shape[1], kind)
        )

    def found(keys: dict[str, str], prefix: str) -> dict[str, Any]:
        return {name: values[prefix + key] for name, key in keys.items() if prefix + key in values}

    try:
        scaling = found(_ROPE_KEYS, f"{architecture}.rope.scaling.")
        config = config_from(
            found(_KEYS, f"{architecture}.")
            | {"model_type": model_type, "vocab_size": stored["token_embd.weight"].shape[0]}
            | {
                "norm_topk_prob": True,
                "rope_scaling": {} if scaling.get("type") == "none" else scaling,
            }
        )
        text = text_of(values)
    except KeyError as error:
        raise ValueError(f"{path} has no {error.args[0]}") from None

    # For Llama, the converter orders each head's rows so that a pair is two neighbours.
    config = replace(config, interleaved=architecture == "llama")
    if "rope_freqs.weight" in tensors:
        config = replace(
            config, frequencies=config.frequencies / read("rope_freqs.weight", slice(None)).data
        )
    return Checkpoint(config, text, {name: tensor.shape for name, tensor in tensors.items()}, read)
