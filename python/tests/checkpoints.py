"""Quantised weights in each format's published layout, with the values that they stand for."""

import gguf
import ml_dtypes
import numpy as np

import tilewright as tw

E4M3, E5M2, BF16 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.bfloat16

# Where each block has its f16 scales.
GGUF_SCALES = {
    "Q8_0": [0],
    "Q4_0": [0],
    "Q4_1": [0, 2],
    "Q5_0": [0],
    "Q5_1": [0, 2],
    "Q4_K": [0, 2],
    "Q5_K": [0, 2],
    "Q6_K": [208],
    "IQ4_NL": [0],
    "MXFP4": [],
    "Q2_K": [80, 82],
    "Q3_K": [108],
    "IQ1_S": [0],
    "IQ1_M": [],
    "IQ2_XXS": [0],
    "IQ2_XS": [0],
    "IQ2_S": [0],
    "IQ3_XXS": [0],
    "IQ3_S": [0],
    "IQ4_XS": [0],
    "TQ1_0": [52],
    "TQ2_0": [64],
    "NVFP4": [],
}


def generator(*seed):
    return np.random.default_rng(seed)


def scales_of(*shape, dtype=np.float16):
    return generator(1, *shape).uniform(0.001, 0.02, shape).astype(dtype)


def gguf_bytes(name, n, k):
    depth, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    rng = generator(n, k)
    blocks = rng.integers(0, 256, (n * k // depth, size), np.uint8)
    for offset in GGUF_SCALES[name]:
        scales = rng.uniform(-0.01, 0.01, (len(blocks), 1)).astype(np.float16)
        blocks[:, offset : offset + 2] = scales.view(np.uint8)
    if name == "MXFP4":
        blocks[:, 0] = rng.integers(115, 125, len(blocks))
    if name == "NVFP4":
        blocks[:, :4] %= 24
    if name == "IQ1_M":  # Its scale's sign and three bits of its exponent are in the last byte.
        blocks[:, -1] &= 0x9F
    return blocks.reshape(n, -1)


def from_gguf(name, n, k):
    raw = gguf_bytes(name, n, k)
    values = gguf.dequantize(raw, gguf.GGMLQuantizationType[name])
    return tw.pack_gguf(raw, name, (n, k)), values, raw.nbytes


def words(codes, bits, order=None):
    """Packs the last axis into int32, the first code in the lowest bits."""
    count = 32 // bits
    padded = np.pad(codes, [(0, 0), (0, -codes.shape[1] % count)]).astype(np.uint32)
    grouped = padded.reshape(len(codes), -1, count)[..., order or slice(None)]
    return np.bitwise_or.reduce(grouped << (bits * np.arange(count, dtype=np.uint32)), -1).view(
        np.int32
    )


def grouped(n, k, bits, size, *, symmetric=False, shuffled=False, dtype=np.float16):
    rng, groups = generator(n, k, bits), -(-k // size)
    codes = rng.integers(0, 1 << bits, (n, k))
    zeros = (
        np.full((n, groups), 1 << (bits - 1))
        if symmetric
        else rng.integers(0, 1 << bits, (n, groups))
    )
    if not symmetric:
        zeros[0, 0], zeros[-1, -1] = 0, (1 << bits) - 1
    scales = scales_of(n, groups, dtype=dtype)
    g_idx = (rng.permutation(k) if shuffled else np.arange(k)) // size
    values = (codes - zeros[:, g_idx]).astype(np.float32) * scales[:, g_idx].astype(np.float32)
    return codes, zeros, scales, g_idx.astype(np.int32), values


def from_gptq(n, k, bits=4, size=128, version="gptq", **options):
    codes, zeros, scales, g_idx, values = grouped(n, k, bits, size, **options)
    qzeros = words(zeros.T, bits)
    if version == "gptq":  # GPTQModel lowers whole words, so a zero point of 0 borrows.
        qzeros = qzeros - words(np.ones((1, 32 // bits), np.int64), bits)
    tensors = words(codes, bits).T.copy(), qzeros, scales.T.copy(), g_idx
    packed = tw.pack_gptq(*tensors, bits=bits, checkpoint_format=version)
    return packed, values, sum(tensor.nbytes for tensor in tensors)


def from_awq(n, k, size=64):
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    codes, zeros, scales, _, values = grouped(-(-n // 8) * 8, k, 4, size)
    tensors = words(codes.T, 4, order), words(zeros.T, 4, order), scales.T.copy()
    packed = tw.pack_awq(*tensors, group_size=size)
    return packed[:n], values[:n], sum(tensor.nbytes for tensor in tensors)


def from_compressed_tensors(n, k, bits, size, symmetric):
    codes, zeros, scales, _, values = grouped(n, k, bits, size, symmetric=symmetric, dtype=BF16)
    weight, zero_point = words(codes, bits), None if symmetric else words(zeros.T, bits).T
    packed = tw.pack_compressed_tensors(
        weight, scales, np.array([n, k]), zero_point, group_size=size
    )
    return packed, values, weight.nbytes + scales.nbytes + (0 if symmetric else zero_point.nbytes)


def spread(scales, n, k, block):
    return np.repeat(np.repeat(scales, block[0], 0), block[1], 1)[:n, :k]


def from_int8(n, k, block=None, dtype=np.int8, symmetric=True):
    block, limits, rng = block or (1, k), np.iinfo(dtype), generator(n, k)
    codes = rng.integers(limits.min, limits.max + 1, (n, k)).astype(dtype)
    scales = scales_of(-(-n // block[0]), -(-k // block[1]), dtype=np.float32)
    zeros = rng.integers(limits.min, limits.max + 1, scales.shape) * (not symmetric)
    values = (codes - spread(zeros, n, k, block)).astype(np.float32) * spread(scales, n, k, block)
    packed = tw.pack_int8(codes, scales, None if symmetric else zeros, block=block)
    return packed, values, codes.nbytes + scales.nbytes


def small_floats(n, k, dtype):
    codes = generator(n, k).integers(0, 256, (n, k), np.uint8).view(dtype)
    codes[~np.isfinite(codes.astype(np.float32))] = 0
    return codes


def from_fp8(n, k, dtype, block):
    codes, scales = (
        small_floats(n, k, dtype),
        scales_of(-(-n // block[0]), -(-k // block[1]), dtype=np.float32),
    )
    values = codes.astype(np.float32) * spread(scales, n, k, block)
    return tw.pack_fp8(codes, scales, block=block), values, codes.nbytes + scales.nbytes


def from_mx(n, k, dtype):
    exponents = generator(n, k).integers(110, 125, (n, k // 32), np.uint8)
    if dtype == ml_dtypes.float4_e2m1fn:
        nibbles = generator(k, n).integers(0, 16, (n, k), np.uint8)
        levels, elements = nibbles.view(dtype), nibbles[:, ::2] | nibbles[:, 1::2] << 4
    else:
        levels = elements = small_floats(n, k, dtype)
    values = levels.astype(np.float32) * spread(np.exp2(exponents - np.float32(127)), n, k, (1, 32))
    return tw.pack_mx(elements, exponents), values, elements.nbytes + exponents.nbytes


def _with(make, *arguments, **keywords):
    return lambda n, k: make(n, k, *arguments, **keywords)


# Each gives (packed, values, the source's bytes) for n, and a k that is a multiple of 256.
INTEGER_FORMATS = {
    **{name: lambda n, k, name=name: from_gguf(name, n, k) for name in GGUF_SCALES},
    "gptq": from_gptq,
    "gptq v2 in groups of 32": _with(from_gptq, size=32, version="gptq_v2"),
    "gptq in groups of 16": _with(from_gptq, size=16),
    "gptq symmetric, act-order": _with(from_gptq, symmetric=True, shuffled=True),
    "gptq 8 bits, act-order": _with(from_gptq, bits=8, size=64, shuffled=True),
    "gptq with a partial group": _with(from_gptq, size=96),
    "awq": from_awq,
    "compressed int4": _with(from_compressed_tensors, 4, 32, True),
    "compressed int4 with zero points": _with(from_compressed_tensors, 4, 128, False),
    "compressed int8": _with(from_compressed_tensors, 8, 128, True),
    "int8": from_int8,
    "uint8 in blocks with zero points": _with(from_int8, (128, 128), np.uint8, False),
    "mxfp4": _with(from_mx, ml_dtypes.float4_e2m1fn),
}
FORMATS = INTEGER_FORMATS | {
    "e4m3 in blocks": _with(from_fp8, E4M3, (128, 128)),
    "e5m2 by rows": _with(from_fp8, E5M2, (1, 1 << 20)),
    "mxfp8": _with(from_mx, E4M3),
}
