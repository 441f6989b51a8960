"""GGUF files of one small layer, written key by key. They need no torch."""

import gguf
import numpy as np

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
LETTERS = ["<unk>", "<s>", "</s>", *"▁abcdefghijklmnopqrstuvwxyz"]
SIZE = 64


def write(
    path,
    pieces=LETTERS,
    kinds=None,
    keys=(),
    tensors=(),
    *,
    in_turn=False,
    architecture="llama",
    size=SIZE,
):
    """With `in_turn` each token is followed by the next, and otherwise the weights are random.

    A key or a tensor of None is left out, and a key that begins with a dot is the architecture's.
    """
    writer, random = gguf.GGUFWriter(path, architecture), np.random.default_rng(0)
    values = {
        ".block_count": 1,
        ".context_length": 256,
        ".embedding_length": size,
        ".feed_forward_length": size,
        ".attention.head_count": 2,
        ".attention.layer_norm_rms_epsilon": 1e-5,
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": pieces,
        "tokenizer.ggml.token_type": kinds,
    }
    for key, value in (values | dict(keys)).items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int and value >= 0 else None
        if value is not None:
            name = architecture + key if key.startswith(".") else key
            writer.add_key_value(name, value, kind or gguf.GGUFValueType.get_type(value))

    arrays = {
        f"{name}.weight": np.ones(size)
        for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm")
    }
    for name, offset in (("token_embd", 0), ("output", -1)):
        shape = len(pieces), size
        arrays[f"{name}.weight"] = np.eye(*shape, offset) if in_turn else random.normal(size=shape)
    for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        arrays[f"blk.0.{name}.weight"] = random.normal(0, 0 if in_turn else 0.25, (size, size))
    for name, array in (arrays | dict(tensors)).items():
        if isinstance(array, tuple):
            writer.add_tensor(name, array[0], raw_dtype=array[1])
        elif array is not None:
            writer.add_tensor(name, np.asarray(array, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
