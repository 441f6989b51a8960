"""Loading, quantising and slicing weights."""

import gguf
import ml_dtypes
import numpy as np
import pytest
from checkpoints import (
    BF16,
    E4M3,
    E5M2,
    FORMATS,
    from_compressed_tensors,
    from_gguf,
    from_gptq,
    gguf_bytes,
    grouped,
    scales_of,
    words,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import assert_product, random

import tilewright as tw


@pytest.mark.parametrize("name", FORMATS)
def test_values_are_the_checkpoints_own_and_take_little_more_room(name):
    packed, values, source_bytes = FORMATS[name](272, 768)
    assert packed.shape == (272, 768)
    assert np.array_equal(packed.dequantize(), values)
    assert np.array_equal(packed.rows([[271, 0], [17, 17]]), values[[[271, 0], [17, 17]]])
    assert packed.nbytes <= 1.1 * source_bytes


@pytest.mark.parametrize("kind", gguf.GGMLQuantizationType, ids=lambda kind: kind.name)
def test_any_bytes_have_the_values_that_gguf_gives_them(kind):
    """That covers every scale, finite or not, and every entry of a codebook."""
    depth, size = gguf.GGML_QUANT_SIZES[kind]
    raw = np.random.default_rng(0).integers(0, 256, (2048, size), np.uint8)
    try:
        with np.errstate(invalid="ignore", over="ignore"):
            values = gguf.dequantize(raw, kind)
    except NotImplementedError:
        with pytest.raises(ValueError, match=f"'{kind.name}'; it must be one of"):
            tw.pack_gguf(raw, kind, (len(raw), depth))
    else:
        ours = tw.pack_gguf(raw, kind, values.shape).dequantize()
        assert np.array_equal(ours, values, equal_nan=True)


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("size", [8, 16, 20, 48])
def test_small_and_odd_groups_are_not_padded(size, bits, symmetric):
    packed, values, source_bytes = from_compressed_tensors(1024, 960, bits, size, symmetric)
    assert np.array_equal(packed.dequantize(), values)
    assert packed.nbytes <= 1.1 * source_bytes
    for m in (1, 9, 13):
        x = random(m, 960)
        assert_product(tw.linear(x, packed), x, values.T)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("shards", [2, 8, 16])
def test_a_shard_of_an_act_order_checkpoint_takes_its_codes_and_the_scales(shards, bits):
    n, k = 1024, 2048
    packed, values, source_bytes = from_gptq(n, k, bits, shuffled=True)
    shard, own = packed[:, : k // shards], values[:, : k // shards]
    others_codes = n * (k - k // shards) * bits // 8
    assert shard.nbytes <= 1.1 * (source_bytes - others_codes)
    assert np.array_equal(shard.dequantize(), own)
    x = np.random.default_rng(0).choice(np.float32([-127, 127]), (5, k // shards))  # Exact as int8.
    for activations in ("float", "int8"):
        assert_product(tw.linear(x, shard, activations=activations), x, own.T)


@settings(max_examples=25)
@given(data=st.data())
@pytest.mark.parametrize("name", FORMATS)
def test_slices_cut_anywhere_and_again(name, data):
    packed, values, _ = FORMATS[name](37, 512)
    for _ in range(2):
        ends = [
            st.integers(0, size) | st.integers(0, size // 32).map(lambda count: 32 * count)
            for size in values.shape
        ]
        index = tuple(slice(*sorted([data.draw(end), data.draw(end)])) for end in ends)
        packed, values = packed[index], values[index]
        assert np.array_equal(packed.dequantize(), values)
        for m in (1, 5):
            x = random(m, values.shape[1])
            assert_product(tw.linear(x, packed, activations="float"), x, values.T)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, BF16])
def test_floats_are_sliced_too_and_a_shard_is_as_small_as_its_share(dtype):
    weight = random(64, 1024, dtype=dtype)
    assert np.array_equal(tw.pack(weight)[3:-9, 5:72].dequantize(), weight[3:-9, 5:72])
    for packed in (tw.pack(weight), tw.quantize(weight, "q4_0"), tw.quantize(weight, "int4")):
        assert max(packed[:32].nbytes, packed[:, 512:].nbytes) <= 0.52 * packed.nbytes


@pytest.mark.parametrize("name", ["q8_0", "q4_0", "mxfp4"])
@pytest.mark.parametrize("dtype", [np.float32, BF16])
def test_ggufs_formats_are_quantised_as_its_library_does(name, dtype):
    weight = random(40, 256, dtype=dtype)
    weight[3, :64] = 0
    kind = gguf.GGMLQuantizationType[name.upper()]
    theirs = gguf.dequantize(gguf.quantize(weight.astype(np.float32), kind), kind)
    assert np.array_equal(tw.quantize(weight, name).dequantize(), theirs)


@pytest.mark.parametrize(("name", "steps"), [("int8", 127), ("int4", 7.5)])
@pytest.mark.parametrize("group_size", [None, -1, 16, 50])
def test_integers_are_within_half_a_step(name, steps, group_size):
    weight = random(19, 333) * np.logspace(-20, 20, 19, dtype=np.float32)[:, None]
    error = np.abs(tw.quantize(weight, name, group_size=group_size).dequantize() - weight)
    assert np.all(error <= 0.5001 / steps * np.abs(weight).max(axis=1, keepdims=True))


@pytest.mark.parametrize(
    ("name", "dtype", "largest"), [("fp8", E4M3, 448), ("fp8_e5m2", E5M2, 57344)]
)
def test_fp8_rounds_as_ml_dtypes_does(name, dtype, largest):
    weight = random(20, 1000) ** 9
    scales = np.abs(weight).max(axis=1, keepdims=True) / np.float32(largest)
    assert np.array_equal(
        tw.quantize(weight, name).dequantize(),
        (weight / scales).astype(dtype).astype(np.float32) * scales,
    )


def test_mxfp8_scales_each_block_by_a_power_of_two():
    blocks = random(40, 32) ** 5
    scales = np.exp2(np.floor(np.log2(np.abs(blocks).max(axis=1, keepdims=True))) - 8)
    expected = np.clip(blocks / scales, -448, 448).astype(E4M3).astype(np.float32) * scales
    assert np.array_equal(
        tw.quantize(blocks.reshape(10, 128), "mxfp8").dequantize(), expected.reshape(10, 128)
    )


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_every_fp8_code_keeps_its_value(dtype):
    codes = np.arange(256, dtype=np.uint8).view(dtype)
    for weight in (codes.reshape(2, 128), np.roll(codes, 1).reshape(8, 32)):
        assert np.array_equal(
            tw.pack_fp8(weight, 0.5).dequantize(), weight.astype(np.float32) / 2, equal_nan=True
        )


@pytest.mark.parametrize(
    ("shape", "block"),
    [
        ((), (200, 320)),
        ((200,), (1, 320)),
        ((200, 1), (1, 320)),
        ((200, 5), (1, 64)),
        ((2, 3), (128, 128)),
    ],
)
def test_the_scales_shape_says_what_they_cover(shape, block):
    codes, scales = random(200, 320, dtype=E4M3), scales_of(*shape, dtype=np.float32)
    spread = np.kron(scales.reshape(-(-200 // block[0]), -1), np.ones(block, np.float32))
    assert np.array_equal(
        tw.pack_fp8(codes, scales).dequantize(), codes.astype(np.float32) * spread[:200, :320]
    )


def test_gptq_needs_no_g_idx_and_takes_uneven_groups():
    codes, zeros, scales, _, values = grouped(16, 320, 4, 128)
    tensors = words(codes, 4).T, words(zeros.T, 4), scales.T
    assert np.array_equal(tw.pack_gptq(*tensors, checkpoint_format="gptq_v2").dequantize(), values)

    g_idx = np.random.default_rng(0).choice([0, 2], 320, p=[0.1, 0.9])
    values = (codes - zeros[:, g_idx]).astype(np.float32) * scales[:, g_idx]
    assert np.array_equal(
        tw.pack_gptq(*tensors, g_idx, checkpoint_format="gptq_v2").dequantize(), values
    )


def test_a_gptq_zero_point_of_0_borrows_from_its_neighbour():
    codes, zeros = np.full((1, 8), 0x55555555, np.int32), np.int32([[0x55555550 - 0x11111111]])
    values = tw.pack_gptq(codes, zeros, np.ones((1, 8), np.float16)).dequantize()
    assert values[:, 0].tolist() == [5, 0, 0, 0, 0, 0, 0, 0]


def test_mx_exponents_may_have_their_own_type():
    elements, exponents = np.full((1, 16), 0x22, np.uint8), np.uint8([[130]])
    packed = tw.pack_mx(elements, exponents.view(ml_dtypes.float8_e8m0fnu))
    assert np.all(packed.dequantize() == 8)


def test_eight_bits_are_told_from_four_in_a_short_row():
    packed = tw.pack_compressed_tensors(np.zeros((1, 2), np.int32), 1.0, (1, 8))
    assert np.all(packed.dequantize() == -128)


def test_compressed_tensors_may_be_plain_int8():
    codes, zeros, scales, _, values = grouped(20, 100, 8, 100)
    weight, zero_point = (np.int8(x - 128) for x in (codes, zeros))
    assert np.array_equal(
        tw.pack_compressed_tensors(weight, scales, weight_zero_point=zero_point).dequantize(),
        values,
    )


def test_a_gguf_file_loads_whole(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "llama")
    for name in ("Q4_K", "Q6_K", "Q5_0", "Q8_0"):
        writer.add_tensor(
            name, gguf_bytes(name, 48, 512), raw_dtype=gguf.GGMLQuantizationType[name]
        )
    writer.add_tensor("F16", random(48, 512, dtype=np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    for tensor in gguf.GGUFReader(tmp_path / "model.gguf").tensors:
        packed = tw.pack_gguf(tensor.data, tensor.tensor_type, tensor.shape[::-1])
        assert packed.dtype == tensor.name.lower()
        assert np.array_equal(packed.dequantize(), gguf.dequantize(tensor.data, tensor.tensor_type))


RAW, BYTES = gguf_bytes("Q4_0", 16, 64), np.zeros((16, 192), np.int8)
QWEIGHT, QZEROS, SCALES = np.zeros((16, 8), np.int32), np.zeros((2, 1), np.int32), scales_of(2, 8)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: tw.pack_gguf(RAW.ravel()[1:], "Q4_0", (16, 64)),
            ValueError,
            "575 bytes; it must have 576",
        ),
        (
            lambda: tw.pack_gguf(RAW, "Q4_K", (16, 64)),
            ValueError,
            "K is 64; it must be a multiple of 256",
        ),
        (
            lambda: tw.pack_gguf(RAW, "Q8_K", (16, 64)),
            ValueError,
            "'Q8_K'; it must be one of Q8_0",
        ),
        (lambda: tw.pack_gguf(RAW, "Q4_0", (64, 16)), ValueError, r"not \(K, N\)"),
        (lambda: tw.pack_gguf(RAW, "Q4_0", (-16, -64)), ValueError, "N must be from 0"),
        (lambda: tw.pack_gguf(random(16, 9), "Q4_0", (16, 64)), TypeError, "raw has type float32"),
        (lambda: tw.quantize(random(4, 48), "q4_0"), ValueError, "multiple of 32"),
        (lambda: tw.quantize(random(4, 32), "q3"), ValueError, "'q3'; it must be one of int8"),
        (
            lambda: tw.quantize(random(4, 32) * np.inf, "int8"),
            ValueError,
            r"weight\[0, 0\].*finite",
        ),
        (
            lambda: tw.quantize(random(4, 32) * 1e9, "q4_0"),
            ValueError,
            "small enough for the scales",
        ),
        (lambda: tw.quantize(random(32), "int8"), ValueError, r"must be \[N, K\]"),
        (lambda: tw.pack_int8(BYTES, scales_of(15)), ValueError, r"scales has shape \[15\]"),
        (lambda: tw.pack_int8(BYTES, scales_of(16, 5)), ValueError, r"scales has shape \[16, 5\]"),
        (lambda: tw.pack_int8(BYTES, scales_of(16, 2)), ValueError, "96 or 128 columns"),
        (
            lambda: tw.pack_int8(BYTES, scales_of(2, 2), block=(8, 64)),
            ValueError,
            r"must be \[2, 3\]",
        ),
        (lambda: tw.pack_int8(BYTES, 1.0, 128), ValueError, "zero point of row 0"),
        (lambda: tw.pack_int8(BYTES, 1.0, [1, 2]), ValueError, r"zero_points has shape \[2\]"),
        (
            lambda: tw.pack_fp8(BYTES, 1.0),
            TypeError,
            "int8; it must be float8_e4m3fn or float8_e5m2",
        ),
        (lambda: tw.pack_mx(RAW[:, :32], RAW[:, :3]), ValueError, r"must be \[16, 2\]"),
        (lambda: tw.pack_mx(RAW[:, :32], RAW[:, :2] | 255), ValueError, "stands for NaN"),
        (lambda: tw.pack_gptq(QWEIGHT, QZEROS, SCALES.T), ValueError, r"scales has shape \[8, 2\]"),
        (lambda: tw.pack_gptq(QWEIGHT, QZEROS.T, SCALES), ValueError, r"qzeros has shape \[1, 2\]"),
        (lambda: tw.pack_gptq(QWEIGHT, QZEROS, SCALES, [2] * 128), ValueError, r"g_idx\[0\] is 2"),
        (lambda: tw.pack_gptq(QWEIGHT, QZEROS, SCALES, [0]), ValueError, "g_idx has 1 elements"),
        (
            lambda: tw.pack_gptq(QWEIGHT, QZEROS, SCALES, [0] * 128, group_size=32),
            ValueError,
            "must have 4",
        ),
        (lambda: tw.pack_gptq(QWEIGHT, QZEROS, SCALES * np.nan), ValueError, "must be finite"),
        (lambda: tw.pack_gguf(RAW, "Q4_0", (32, 32)), ValueError, "raw has 16 rows"),
        (lambda: tw.QuantizedActivations(BYTES, 1.0, 2**40), ValueError, "out of range"),
        (
            lambda: tw.QuantizedActivations(BYTES.reshape(2, 8, 192), np.ones(16, "f4")),
            ValueError,
            r"have shape \[16\]",
        ),
        (lambda: tw.pack_gptq(QWEIGHT, QZEROS, SCALES, bits=3), ValueError, "bits is 3"),
        (lambda: tw.pack_gptq(QWEIGHT, QZEROS, SCALES, group_size=32), ValueError, "must have 4"),
        (lambda: tw.pack_awq(QWEIGHT, QZEROS, SCALES), ValueError, r"must be \[groups, 64\]"),
        (lambda: tw.pack_compressed_tensors(QWEIGHT, SCALES), ValueError, "weight_shape is None"),
        (
            lambda: tw.pack_compressed_tensors(QWEIGHT, SCALES, (16, 64)),
            ValueError,
            "weight_scale has",
        ),
        (lambda: from_gguf("Q4_0", 16, 64)[0][::2], ValueError, "step of 2"),
        (lambda: from_gptq(16, 128)[0][3], TypeError, "must be a slice"),
        (lambda: from_gptq(16, 128)[0].rows([16]), ValueError, r"ids\[0\] is 16"),
    ],
)
def test_a_bad_checkpoint_is_refused_by_its_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()
