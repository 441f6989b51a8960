"""Products of quantised weights and of integers."""

import gguf
import ml_dtypes
import numpy as np
import pytest
from checkpoints import FORMATS, INTEGER_FORMATS, from_gguf, from_gptq, from_int8, generator
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import ACTIVATIONS, DTYPES, PIPELINES, SCHEDULES, assert_product, random, wide

import tilewright as tw

choices = st.just({}) | st.fixed_dictionaries(
    {
        "schedule": st.sampled_from(SCHEDULES),
        "pipeline": st.sampled_from(PIPELINES),
        "workers": st.integers(1, 9),
    },
    optional={
        "tile": st.tuples(
            st.integers(1, 20), st.sampled_from([16, 48, 80]), st.sampled_from([32, 96, 128, 512])
        )
    },
)


def integers(*shape, dtype=np.int8):
    limits = np.iinfo(dtype)
    return generator(*shape).integers(limits.min, limits.max + 1, shape).astype(dtype)


def values_of(x):
    k = x.shape[-1]

    def spread(array):
        array = wide(0 if array is None else array)
        return (
            array if array.shape[-1:] in ((), (1,)) else np.repeat(array, x.group_size, -1)[..., :k]
        )

    return (wide(x.values) - spread(x.zero_points)) * spread(x.scales)


def assert_integer_product(result, x, values, reach=None):
    """Offsets are multiplied apart from the codes, so rounding follows the size of both."""
    a, b = values_of(x), wide(values).T
    if reach is None:
        reach = 2 * np.abs(a).max(axis=-1, keepdims=True) * 2 * np.abs(b).max(axis=0)
    terms = -(-len(b) // 32) * 32  # The padding is summed too, as a code and an offset that cancel.
    assert np.all(np.abs(result - a @ b) <= 2.0**-23 * terms * reach)


@settings(max_examples=20)
@given(
    m=st.sampled_from([1, 2, 3, 7, 35]),
    n=st.integers(1, 90),
    dtype=st.sampled_from(DTYPES),
    choice=choices,
)
@pytest.mark.parametrize("name", FORMATS)
def test_float_activations_give_the_product_with_the_dequantised_weights(name, m, n, dtype, choice):
    packed, values, _ = FORMATS[name](n, 768)
    x = random(768, m, dtype=dtype).T
    assert_product(
        tw.linear(x, packed, activations="float", out_dtype="f32", **choice), x, values.T
    )


@settings(max_examples=20)
@given(
    m=st.sampled_from([1, 2, 3, 7, 35]),
    n=st.integers(1, 90),
    mode=st.sampled_from(["int8", "int4"]),
    choice=choices,
)
@pytest.mark.parametrize("name", [name for name in INTEGER_FORMATS if "act-order" not in name])
def test_quantising_on_the_fly_gives_the_bits_of_quantising_ahead(name, m, n, mode, choice):
    packed, values, _ = FORMATS[name](n, 768)
    x = random(m, 768)
    ahead = tw.quantize_activations(x, mode)
    result = tw.linear(x, packed, activations=mode, **choice)
    assert np.array_equal(result, tw.linear(ahead, packed, **choice))
    assert_integer_product(result, ahead, values)


@pytest.mark.parametrize(("mode", "largest"), [("int8", 127), ("int4", 7)])
def test_activations_are_rounded_in_groups_of_32(mode, largest):
    x = random(2, 3, 100) * np.repeat(np.float32([1, 1e4, 1e-20, 0]), 32)[:100]
    ahead = tw.quantize_activations(x, mode)
    assert ahead.scales.shape == (2, 3, 4)
    assert np.abs(ahead.values).max() == largest
    assert np.all(
        np.abs(values_of(ahead) - x) <= 0.5001 * np.repeat(ahead.scales, 32, -1)[..., :100]
    )


@pytest.mark.parametrize("m", [1, 150, 300])
@pytest.mark.parametrize("name", INTEGER_FORMATS)
def test_the_error_is_no_worse_than_with_ggmls_activations(name, m):
    """ggml rounds them to Q8_0 or, for its K formats, to groups that are coarser still."""
    packed, values, _ = FORMATS[name](300, 4352)
    x = generator(m).standard_t(4, (m, 4352)).astype(np.float32) * 3000
    q8_0 = gguf.GGMLQuantizationType.Q8_0
    rounded = gguf.dequantize(gguf.quantize(x, q8_0), q8_0)
    exact = wide(x) @ wide(values).T
    ours = np.linalg.norm(tw.linear(x, packed, activations="int8") - exact)
    theirs = np.linalg.norm(wide(rounded) @ wide(values).T - exact)
    # The two differ by chance: a little with the same groups, and more with others.
    assert ours <= theirs * (1 + (4 if "act-order" in name else 0.2) / (m * 300) ** 0.5)


@given(
    leading=st.sampled_from([(), (1,), (2,), (5,), (3, 7)]),
    k=st.sampled_from([0, 1, 100, 512, 1300]),
    dtype=st.sampled_from([np.int8, np.uint8]),
    group=st.sampled_from(["tensor", "token", 32, 128, 20]),
    zero_points=st.booleans(),
    weights=st.sampled_from(
        [
            {},
            {"block": (128, 128)},
            {"dtype": np.uint8, "symmetric": False},
            {"block": (1, 64), "symmetric": False},
        ]
    ),
    choice=choices,
)
def test_w8a8_with_every_kind_of_scale(leading, k, dtype, group, zero_points, weights, choice):
    packed, values, _ = from_int8(37, k or 8, **weights)
    packed, values = (packed, values) if k else (packed[:, :0], values[:, :0])
    size = None if isinstance(group, str) else group
    shape = () if group == "tensor" else (*leading, max(-(-k // size), 1) if size else 1)
    x = tw.QuantizedActivations(
        integers(*leading, k, dtype=dtype),
        np.asarray(random(*shape) / 4 + 1),
        integers(*shape, dtype=dtype) if zero_points else None,
        size,
    )
    # A few values need not show how far their codes reach.
    assert_integer_product(tw.linear(x, packed, **choice), x, values, 255 * 1.25 * 255 * 0.02)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("zero_point", [None, 3])
def test_activations_quantised_by_token_go_with_every_format_and_shard(name, zero_point):
    packed, values, _ = FORMATS[name](20, 512)
    for columns in (slice(None), slice(5, 301)):
        x = tw.QuantizedActivations(integers(6, 512)[:, columns], random(6) + 2, zero_point)
        assert_integer_product(tw.linear(x, packed[:, columns]), x, values[:, columns])


@pytest.mark.parametrize(("dtype", "zero_point"), [(np.int8, -3), (np.uint8, 101)])
def test_requantising_rounds_to_even_and_saturates(dtype, zero_point):
    x, w = integers(9, 64) // 16, integers(40, 64) // 16
    bias, limits = np.arange(40, dtype=np.float32) * 9, np.iinfo(dtype)
    result = tw.linear(
        tw.QuantizedActivations(x, 1.0),
        tw.pack_int8(w, 1.0),
        bias,
        activation="relu",
        out_scale=2,
        out_zero_point=zero_point,
        out_dtype=dtype,
    )
    exact = np.rint(np.maximum(wide(x) @ wide(w).T + bias, 0) / 2) + zero_point
    assert exact.max() > limits.max
    assert result.dtype == dtype
    assert np.array_equal(result, exact.clip(limits.min, limits.max))


@pytest.mark.parametrize("mode", ["float", "int8"])
def test_two_products_share_the_activations_and_an_epilogue(mode):
    packed, _, _ = from_gguf("Q4_K", 100, 1024)
    gate, up, x, residual = packed[:50], packed[50:], random(2, 9, 1024), random(2, 9, 50)
    fused = tw.linear(
        x, (gate, up), activations=mode, epilogue=lambda g, u: tw.expr.silu(g) * u + residual
    )
    g, u = (wide(tw.linear(x, w, activations=mode)) for w in (gate, up))
    assert np.allclose(fused, ACTIVATIONS["silu"](g) * u + residual, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("mode", ["float", "int8"])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_what_is_not_finite_stays_in_its_row(mode, bad):
    x = random(6, 256)
    x[4, 77] = bad
    finite = np.isfinite(tw.linear(x, from_gguf("Q4_0", 20, 256)[0], activations=mode))
    assert not finite[4].any()
    assert np.delete(finite, 4, 0).all()


@pytest.mark.parametrize("name", FORMATS)
def test_batch_invariant_mode_holds(name):
    packed, x = FORMATS[name](40, 2304)[0], random(150, 2304)
    tw.set_batch_invariant(True)
    try:
        for mode in ("float", "int8") if name in INTEGER_FORMATS else ("float",):
            whole = tw.linear(x, packed, activations=mode)
            for rows in (1, 2, 5, 6, 11):
                assert np.array_equal(
                    tw.linear(x[9 : 9 + rows], packed, activations=mode), whole[9 : 9 + rows]
                )
    finally:
        tw.set_batch_invariant(False)


def test_auto_is_each_formats_usual_choice():
    x, weight = random(4, 256), random(16, 256)
    usual = [(tw.quantize(weight, name), "int8") for name in ("int8", "int4", "q4_0", "mxfp4")]
    for packed, mode in [
        *usual,
        (tw.quantize(weight, "fp8"), "float"),
        (from_gptq(16, 256)[0], "float"),
    ]:
        assert np.array_equal(tw.linear(x, packed), tw.linear(x, packed, activations=mode))


@given(
    st.sampled_from([((), ()), ((3,), ()), ((2, 1), (3,))]),
    st.tuples(st.integers(0, 20), st.integers(0, 70), st.sampled_from([0, 1, 33, 64, 700])),
    st.tuples(*[st.sampled_from([np.int8, np.uint8])] * 2),
    st.tuples(*[st.sampled_from(["rows", "columns", "reversed"])] * 3),
    choices,
)
def test_integers_give_exact_int32(batches, shape, types, forms, choice):
    def stored(array, form):
        if form == "columns":
            return array.swapaxes(-1, -2).copy().swapaxes(-1, -2)
        return array[..., ::-1, ::-1] if form == "reversed" else array

    m, n, k = shape
    a = stored(integers(*batches[0], m, k, dtype=types[0]), forms[0])
    b = stored(integers(*batches[1], k, n, dtype=types[1]), forms[1])
    exact = a.astype(np.int64) @ b.astype(np.int64)
    out = stored(np.full(exact.shape, 12345, np.int32), forms[2])
    assert np.array_equal(tw.matmul(a, b, out=out, **choice), exact)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (np.uint8(255), np.int8(127)),
        (np.int8(-128), np.int8(-128)),
        (np.uint8(255), np.int8(-128)),
        (np.uint8(255), np.uint8(255)),
    ],
)
@pytest.mark.parametrize("k", [1, 2, 33025])
def test_nothing_saturates(a, b, k):
    result = tw.matmul(np.full((5, k), a), np.full((k, 17), b))
    assert result.dtype == np.int32
    assert np.all(result == int(a) * int(b) * k)


def test_a_sum_beyond_32_bits_is_refused():
    a, b = np.full((2, 3, 33026), 255, np.uint8), np.full((33026, 2), 255, np.uint8)
    out = np.zeros((2, 3, 2), np.int32)
    for operands, options in [((a, b), {"out": out}), ((a[0, 0], b[:, 0]), {"alpha": 0.5})]:
        with pytest.raises(ValueError, match="is 2147515650; it must fit in 32 bits"):
            tw.matmul(*operands, **options)
    assert not out.any()
    b[0] = 0
    assert np.all(tw.matmul(a, b[::-1]) == 255 * 255 * 33025)


def test_integer_terms_stay_exact_and_others_go_through_floats():
    a, b = integers(7, 300, dtype=np.uint8), integers(300, 21)
    exact, bias, c = (
        a.astype(np.int64) @ b,
        integers(21, dtype=np.int32) // 4,
        integers(7, 21, dtype=np.int32) // 4,
    )
    expected = exact + bias + c
    assert np.array_equal(tw.matmul(a, b, bias=bias, c=c, out=c), expected)

    by_token, by_channel = random(7, 1), random(21)
    scaled = tw.matmul(a, b, epilogue=lambda acc: acc * by_token * by_channel)
    assert scaled.dtype == np.float32
    assert np.allclose(scaled, exact * wide(by_token) * by_channel, rtol=3e-7, atol=0)
    assert np.array_equal(
        tw.matmul(a, b, alpha=2**-10, out_dtype=np.int8), np.rint(exact / 1024).clip(-128, 127)
    )
    assert np.array_equal(
        tw.matmul(a, b, epilogue=lambda acc: tw.expr.round_to_integer(acc / 4)), np.rint(exact / 4)
    )


X, BYTES = random(4, 64), integers(4, 64)
Q4, FP8 = (tw.quantize(random(4, 64), name) for name in ("q4_0", "fp8"))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: tw.linear(X, FP8, activations="int8"),
            ValueError,
            "levels of fp8_e4m3 are not integers",
        ),
        (
            lambda: tw.linear(X, Q4, activations="int2"),
            ValueError,
            "'int2'; it must be auto, float",
        ),
        (lambda: tw.linear(X[:, :32], Q4), ValueError, "32 and 64, must be equal"),
        (lambda: tw.linear(X, Q4, tile=(4, 16, 48)), ValueError, "multiple of 32"),
        (
            lambda: tw.linear(X, (Q4, FP8), epilogue=lambda g, u: g * u),
            TypeError,
            "second w is fp8_e4m3",
        ),
        (lambda: tw.linear(X, Q4, out_dtype=np.int8), TypeError, "unless it is requantised"),
        (lambda: tw.linear(X, Q4, out_scale=0), ValueError, "out_scale is 0"),
        (lambda: tw.linear(X, Q4, out_scale=1, out_zero_point=200), ValueError, "from -128 to 127"),
        (lambda: tw.linear(BYTES, Q4), TypeError, "x has type int8"),
        (
            lambda: tw.linear(tw.QuantizedActivations(BYTES, random(3)), Q4),
            ValueError,
            r"scales has shape \[3, 1\]",
        ),
        (lambda: tw.linear(tw.QuantizedActivations(BYTES, 1.0), X), TypeError, "must be quantised"),
        (lambda: tw.matmul(BYTES, X.T), TypeError, "a is i8 and b is f32"),
        (
            lambda: tw.matmul(BYTES, BYTES.T, alpha=2, out_dtype=np.int32),
            TypeError,
            "i32, which is exact",
        ),
    ],
)
def test_a_bad_call_is_refused_by_its_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("mode", ["fast", "fast and batch-invariant"])
def test_fast_math_gives_a_matrix_unit_many_rows_in_bf16(mode):
    gate, up = (tw.quantize(random(rows, 96)[:40], "q4_0") for rows in (40, 41))
    x = random(2, 40, 96)[:, :33]

    def product(x, w):
        return tw.linear(x, w, activations="int8")

    tw.set_batch_invariant(mode != "fast")
    try:
        few, many = product(x[0, :31], gate), product(x, gate)
        tw.set_fast_math(True)
        fast_few, fast_many = product(x[0, :31], gate), product(x, gate)
        fast_pair = tw.linear(x, (gate, up), epilogue=lambda g, u: g + u)
    finally:
        tw.set_fast_math(False)
        tw.set_batch_invariant(False)

    has_unit = tw.info()["isa"] == "amx"
    np.testing.assert_array_equal(
        fast_few, fast_many[0, :31] if has_unit and mode != "fast" else few
    )
    if not has_unit:
        np.testing.assert_array_equal(fast_many, many)
        return
    x, gate, up = (v.astype(ml_dtypes.bfloat16) for v in (x, gate.dequantize(), up.dequantize()))
    assert_product(fast_many, x, gate.T)
    assert_product(fast_pair, np.concatenate([x, x], -1), np.concatenate([gate, up], -1).T)
