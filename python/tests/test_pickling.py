"""Packed weights are pickled in their formats' published layouts."""

import pickle
from pathlib import Path

import gguf
import numpy as np
import pytest
from checkpoints import BF16, FORMATS, GGUF_SCALES, gguf_bytes, grouped, words
from reference import random

import tilewright as tw

DATA = Path(__file__).parent / "data"


def fields_of(weights):
    _, (version, fields) = weights.__reduce__()
    assert version == 1
    return fields


def assert_round_trip(weights):
    copy = pickle.loads(pickle.dumps(weights))
    assert (copy.dtype, copy.shape) == (weights.dtype, weights.shape)
    assert copy.nbytes <= weights.nbytes
    np.testing.assert_array_equal(copy.dequantize(), weights.dequantize())
    return copy


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_gives_the_same_products_and_its_shards_the_same_values(name):
    weights = FORMATS[name](24, 768)[0]
    x = random(3, 768)
    np.testing.assert_array_equal(tw.linear(x, assert_round_trip(weights)), tw.linear(x, weights))
    for part in (weights[3:20, 300:700], weights[:, 32:512], weights[:0], weights[:, :0]):
        assert_round_trip(part)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, BF16])
def test_floats_are_stored_row_by_row(dtype):
    matrix = random(19, 33).astype(dtype)
    assert fields_of(tw.pack(matrix))["data"] == matrix.tobytes()
    assert_round_trip(tw.pack(matrix))


@pytest.mark.parametrize("name", GGUF_SCALES)
def test_gguf_reads_the_stored_blocks(name):
    kind = gguf.GGMLQuantizationType[name]
    depth, size = gguf.GGML_QUANT_SIZES[kind]
    raw = np.random.default_rng(0).integers(0, 256, (2048, size), np.uint8)
    stored = fields_of(tw.pack_gguf(raw, name, (len(raw), depth)))["data"]
    if name not in ("TQ1_0", "NVFP4"):  # Those have several spellings of one value.
        assert stored == raw.tobytes()
    with np.errstate(invalid="ignore", over="ignore"):
        values = gguf.dequantize(np.frombuffer(stored, np.uint8).reshape(raw.shape), kind)
        np.testing.assert_array_equal(values, gguf.dequantize(raw, kind))


def test_codes_are_stored_as_compressed_tensors_packs_them():
    codes, zeros, scales, g_idx, _ = grouped(16, 64, 4, 32)
    packed = words(codes, 4)
    weights = tw.pack_compressed_tensors(packed, scales, (16, 64), words(zeros.T, 4).T)
    fields = fields_of(weights)
    assert (fields["data"], fields["scales"]) == (packed.tobytes(), scales.tobytes())
    assert (list(fields["zero_points"]), fields["g_idx"]) == (zeros.ravel().tolist(), list(g_idx))


def test_experts_come_back():
    for count in (0, 3):
        experts = tw.quantize(np.float32(random(count, 8, 64)), "q4_0")
        copy = pickle.loads(pickle.dumps(experts))
        np.testing.assert_array_equal(copy.dequantize(), experts.dequantize(), strict=True)


def test_version_1_still_opens():
    """The file has (weights, their values) for each kind of layout. It must never be rewritten."""
    stored = pickle.loads((DATA / "weights_v1.pickle").read_bytes())
    assert len(stored) == 8
    for weights, values in stored:
        assert weights.dequantize().tobytes() == values


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("gptq", {"data": b"123"}, "do not have the sizes"),
        ("gptq", {"g_idx": [-1] * 255 + [1]}, r"g_idx\[0\] is -1"),
        ("gptq", {"zero_points": bytes([16] * 32)}, "zero point .* out of range"),
        ("mxfp8", {"activations": "int8"}, "cannot have that"),
        ("Q4_K", {"n": 17}, "raw has 2304 bytes"),
        ("Q4_K", {"first_column": 256}, "first_column is 256"),
        ("Q4_K", {"format": "q9"}, "q9"),
    ],
)
def test_a_damaged_pickle_is_refused_by_its_cause(name, change, message):
    load, (version, fields) = FORMATS[name](16, 256)[0].__reduce__()
    with pytest.raises(ValueError, match=message):
        load(version, fields | change)


def test_chosen_activations_survive_a_pickle_and_a_slice():
    random = np.random.default_rng(0)
    x, values = (random.standard_normal((rows, 256), np.float32) for rows in (3, 32))
    usual = tw.quantize(values, "q4_0")
    chosen = pickle.loads(pickle.dumps(usual.with_activations("float")[:16]))
    assert np.array_equal(tw.linear(x, chosen), tw.linear(x, usual[:16], activations="float"))
    assert not np.array_equal(tw.linear(x, chosen), tw.linear(x, usual[:16]))
    with pytest.raises(ValueError, match="f32 are not quantised"):
        tw.pack(values).with_activations("int8")


def test_a_later_version_is_refused():
    load, (_, fields) = tw.pack_gguf(gguf_bytes("Q8_0", 1, 32), "Q8_0", (1, 32)).__reduce__()
    with pytest.raises(ValueError, match=r"version 2, .* upgrade"):
        load(2, fields)
