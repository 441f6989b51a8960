"""Writes GGUF files that have a real model's layer sizes and random weights."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, product
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import ml_dtypes
import numpy as np


@dataclass(frozen=True)
class ModelShape:
    """The sizes of a Qwen3, whose head is tied to its embedding."""

    layers: int
    hidden: int
    heads: int
    kv_heads: int
    intermediate: int
    experts: int = 0
    top_k: int = 8
    head_dim: int = 128
    vocabulary: int = 49152


SHAPES = {
    "Qwen3-0.6B": ModelShape(28, 1024, 16, 8, 3072),
    "6 layers of Qwen3-8B": ModelShape(6, 4096, 32, 8, 12288),
    "4 layers of Qwen3-30B-A3B": ModelShape(4, 2048, 32, 4, 768, experts=128),
}

MIXTURES = {
    "Q4_K_M": ("Q4_K", "Q6_K"),
    "Q4_0": ("Q4_0", "Q4_0"),
    "Q8_0": ("Q8_0", "Q8_0"),
    "BF16": ("BF16", "BF16"),
}
"""The type of most matrices, and that of the embedding and half of the V and down projections."""

_DEVIATION = 0.02

_BLOCK_SCALES = {
    "Q4_0": {0: 4e-3},
    "Q8_0": {0: 3e-4},
    "Q4_K": {0: 8e-5, 2: 6e-4},
    "Q6_K": {208: 1.5e-5},
}
"""A block's f16 scales, by their byte offsets. They give random codes about `_DEVIATION`."""

# If the embedding were as small as the other weights, attention's average over the context would
# outweigh it, and a router would choose nearly the same experts for every token.
_EMBEDDING_GAIN = 512.0

# Tensors are cut from a pool of this many random bytes, because copying is far faster than drawing.
_POOL_BYTES = 4 << 20
_ALIGNMENT = 32


class _Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    type: str
    gain: float = 1.0
    """Every element of a norm's weight, or the factor on a matrix's deviation."""


def _tensors(shape: ModelShape, mixture: str) -> Iterator[_Tensor]:
    usual, finer = MIXTURES[mixture]
    hidden, inner = shape.hidden, shape.intermediate
    queries, keys = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    experts, suffix = ((shape.experts,), "_exps") if shape.experts else ((), "")
    yield _Tensor("token_embd", (shape.vocabulary, hidden), finer, _EMBEDDING_GAIN)
    yield _Tensor("output_norm", (hidden,), "F32", 1 / _EMBEDDING_GAIN)
    for number in range(shape.layers):
        layer, varying = f"blk.{number}", finer if number % 2 else usual
        yield _Tensor(f"{layer}.attn_norm", (hidden,), "F32")
        yield _Tensor(f"{layer}.attn_q", (queries, hidden), usual)
        yield _Tensor(f"{layer}.attn_k", (keys, hidden), usual)
        yield _Tensor(f"{layer}.attn_v", (keys, hidden), varying)
        yield _Tensor(f"{layer}.attn_q_norm", (shape.head_dim,), "F32")
        yield _Tensor(f"{layer}.attn_k_norm", (shape.head_dim,), "F32")
        yield _Tensor(f"{layer}.attn_output", (hidden, queries), usual)
        yield _Tensor(f"{layer}.ffn_norm", (hidden,), "F32")
        if shape.experts:
            yield _Tensor(f"{layer}.ffn_gate_inp", (shape.experts, hidden), "F32")
        yield _Tensor(f"{layer}.ffn_gate{suffix}", (*experts, inner, hidden), usual)
        yield _Tensor(f"{layer}.ffn_up{suffix}", (*experts, inner, hidden), usual)
        yield _Tensor(f"{layer}.ffn_down{suffix}", (*experts, hidden, inner), varying)


def _describe_model(writer: Any, shape: ModelShape) -> None:
    writer.add_block_count(shape.layers)
    writer.add_context_length(32768)
    writer.add_embedding_length(shape.hidden)
    writer.add_feed_forward_length(shape.intermediate)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_key_length(shape.head_dim)
    writer.add_value_length(shape.head_dim)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_freq_base(1e6)
    if shape.experts:
        writer.add_expert_count(shape.experts)
        writer.add_expert_used_count(shape.top_k)
        writer.add_expert_feed_forward_length(shape.intermediate)


def _describe_vocabulary(writer: Any, size: int) -> None:
    """The tokens are one that ends a text, the 256 bytes, and pairs of bytes to fill the rest."""
    from gguf import TokenType
    from tokenizers.pre_tokenizers import ByteLevel

    letters = sorted(ByteLevel.alphabet())
    pairs = list(islice(product(letters, letters), size - len(letters) - 1))
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list(["<|endoftext|>", *letters, *map("".join, pairs)])
    writer.add_token_types([TokenType.CONTROL.value] + [TokenType.NORMAL.value] * (size - 1))
    writer.add_token_merges([*map(" ".join, pairs)])
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(0)


def _random_blocks(kind: str, gain: float, block_bytes: int) -> Any:
    """Returns a pool of blocks of that type, with one block in each row of bytes."""
    random, count = np.random.default_rng(0), _POOL_BYTES // block_bytes
    if kind not in _BLOCK_SCALES:
        values = random.standard_normal((count, 1), np.float32) * (_DEVIATION * gain)
        return values.astype(ml_dtypes.bfloat16 if kind == "BF16" else np.float32).view(np.uint8)
    blocks = random.integers(256, size=(count, block_bytes), dtype=np.uint8)
    if kind == "Q8_0":  # Its quantiser never gives -128, and ggml relies on that.
        blocks[blocks == 128] = 0
    for offset, scale in _BLOCK_SCALES[kind].items():
        blocks[:, offset : offset + 2] = np.array([scale * gain], np.float16).view(np.uint8)
    if kind == "Q4_0":
        # Its codes average -0.5. Unless the scales' signs vary, every product adds to one direction
        # of the hidden state, which soon outweighs the token.
        blocks[::2, 1] ^= 0x80
    return blocks


def _write_blocks(file: BinaryIO, pool: Any, count: int, random: np.random.Generator) -> None:
    """Each piece starts at a random block of the pool, so that rows and experts differ."""
    while count > 0:
        piece = pool[random.integers(len(pool) // 2) :][:count]
        file.write(piece.data)
        count -= len(piece)


def write_random_gguf(shape: ModelShape, mixture: str, path: Path) -> None:
    """Writes the same file every time, and holds only a few MB of it in memory."""
    import gguf

    def blocks_of(tensor: _Tensor) -> tuple[int, int]:
        elements, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[tensor.type]]
        return math.prod(tensor.shape) // elements, size

    tensors = list(_tensors(shape, mixture))
    writer = gguf.GGUFWriter(path, "qwen3moe" if shape.experts else "qwen3")
    _describe_model(writer, shape)
    _describe_vocabulary(writer, shape.vocabulary)
    for tensor in tensors:
        kind, size = gguf.GGMLQuantizationType[tensor.type], math.prod(blocks_of(tensor))
        writer.add_tensor_info(f"{tensor.name}.weight", tensor.shape, np.float32, size, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()

    random, pools = np.random.default_rng(1), {}
    with path.open("ab") as file:
        for tensor in tensors:
            file.write(bytes(-file.tell() % _ALIGNMENT))
            if len(tensor.shape) == 1:
                file.write(np.full(tensor.shape, tensor.gain, np.float32).tobytes())
                continue
            count, block_bytes = blocks_of(tensor)
            if (key := (tensor.type, tensor.gain)) not in pools:
                pools[key] = _random_blocks(*key, block_bytes)
            _write_blocks(file, pools[key], count, random)
        # The system would otherwise write the file to disk while the contenders are timed.
        file.flush()
        os.fsync(file.fileno())
