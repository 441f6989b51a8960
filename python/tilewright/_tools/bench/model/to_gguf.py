"""Writes a Llama folder as a GGUF file, so that both sides run the very same weights."""

import json
from pathlib import Path

import gguf
import numpy as np

from tilewright._models.folder import open_folder


def write_gguf(folder: Path, path: Path, weights: str) -> None:
    """Writes the file as llama.cpp would, with at least 8 bits for the embedding and the head."""
    checkpoint = open_folder(folder)
    config, tokens = checkpoint.config, json.loads(checkpoint.text.tokenizer.to_str())
    if config.architecture != "llama" or tokens["model"].get("byte_fallback"):
        raise ValueError(
            f"{folder} cannot be converted to GGUF, as it is not a Llama with a byte-level "
            "tokenizer; give a GGUF file of the model, or --only accelerate"
        )

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.layers)
    writer.add_embedding_length(config.hidden)
    writer.add_feed_forward_length(config.intermediate)
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(config.kv_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_context_length(config.context)
    writer.add_layer_norm_rms_eps(config.eps)
    writer.add_rope_freq_base(float(config.frequencies[1] ** (-config.head_dim / 2)))
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    pieces = map(checkpoint.text.tokenizer.id_to_token, range(config.vocabulary))
    writer.add_token_list([piece or f"[{number}]" for number, piece in enumerate(pieces)])
    added = {token["id"] for token in tokens["added_tokens"]}
    writer.add_token_types([3 if number in added else 1 for number in range(config.vocabulary)])
    writer.add_token_merges([" ".join(pair) for pair in tokens["model"]["merges"]])
    writer.add_eos_token_id(min(checkpoint.rules.stops, default=0))

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.layers)
    for name, shape in checkpoint.shapes.items():
        stored = checkpoint.read(name, slice(0, shape[0] if len(shape) > 1 else 1))
        data = stored.values().astype(np.float32).reshape(shape)
        if "q_proj" in name or "k_proj" in name:
            data = (
                data.reshape(-1, 2, config.head_dim // 2, *shape[1:]).swapaxes(1, 2).reshape(shape)
            )
        kept = "q8_0" if weights == "q4_0" and "layers" not in name else weights
        kind = gguf.GGMLQuantizationType[kept.upper() if len(shape) > 1 else "F32"]
        writer.add_tensor(
            names.get_name(name, (".weight", ".bias")), gguf.quantize(data, kind), raw_dtype=kind
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
