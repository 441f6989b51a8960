"""A write to a cache stores each finite number to within its rounding, or refuses it."""

import ml_dtypes
import numpy as np
import pytest
from reference import random

import tilewright as tw

E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2


def own(dtype, scale=None):
    return tw.PagedKVCache.from_arrays(*np.zeros((2, 2, 16, 2, 20), dtype), scale, scale)


def ours(dtype):
    return tw.PagedKVCache(2, 16, 2, 20, dtype)


def with_element(number, dtype=np.float32):
    tokens = random(3, 2, 20, dtype=dtype)
    tokens[2, 1, 19] = number
    return tokens


@pytest.mark.parametrize(
    ("make", "fitting", "stored", "refused"),
    [
        (lambda: ours("f16"), 65519, 65504, 65520),
        (lambda: ours("bf16"), -3.39e38, -3.3895314e38, -3.4e38),
        (lambda: ours("int8"), 3.39e38, 3.39e38, 3.4028235e38),
        (lambda: ours("fp8"), 3.39e38, 3.39e38, 3.4028235e38),
        (lambda: own(np.float16), -65519, -65504, -7e4),
        (lambda: own(np.float16, 0.5), 32752, 32752, 32760),
        (lambda: own(np.float32, 0.25), 8e37, 8e37, 9e37),
        (lambda: own(np.int8, 0.5), 63.7, 63.5, 63.75),
        (lambda: own(np.int8, 0.5), -64.25, -64, -64.26),
        (lambda: own(np.int8, -0.5), 64.25, 64, 64.26),
        (lambda: own(np.int8, [[9], [0.25]]), 31, 31, 32),
        (lambda: own(E4M3), 464, 448, 465),
        (lambda: own(E5M2, 2), -122879, -114688, -122880),
    ],
)
@pytest.mark.parametrize("side", [0, 1])
def test_the_edge_of_each_range(make, fitting, stored, refused, side):
    cache, slots, tokens = make(), [0, 5, 17], [random(3, 2, 20)] * 2
    tokens[side] = with_element(refused)
    with pytest.raises(
        ValueError, match=rf"{('key', 'value')[side]}\[2, 1, 19\] is .* must be from"
    ):
        cache.write(*tokens, slots)
    assert not np.any(cache.read(range(32)))
    cache.write(*tokens, [0, 5, -1])
    tokens[side] = with_element(fitting)
    cache.write(*tokens, slots)
    assert cache.read(slots)[side][2, 1, 19] == pytest.approx(stored, rel=1e-6)


def test_tokens_of_any_type_and_strides_are_checked():
    for key in (with_element(65536, ml_dtypes.bfloat16), np.asfortranarray(with_element(65536))):
        with pytest.raises(ValueError, match=r"key\[2, 1, 19\] is 65536; .* a cache of f16"):
            ours("f16").write(key, key, [0, 1, 2])


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("dtype", "size"), [("f16", 6e4), ("f32", 3e38), ("int8", 3e38)])
def test_a_key_is_checked_as_it_is_rotated(dtype, size, interleaved):
    key, table = np.full((1, 2, 20), size, np.float32), tw.rope_table(2, 8)
    rotation = {"rope_table": table, "interleaved": interleaved, "offset": 3}
    ours(dtype).write(key, key, [0], positions=[0], **rotation)
    with pytest.raises(ValueError, match="once rotated"):
        ours(dtype).write(key, key, [0], positions=[1], **rotation)


@pytest.mark.parametrize("scale", [0, 1e-40, np.inf, np.nan])
def test_a_scale_that_cannot_be_divided_by_is_refused(scale):
    tokens = np.zeros((1, 2, 20), np.float32)
    own(np.int8, scale).write(tokens, tokens, [0])
    with pytest.raises(ValueError, match=r"value\[0, 0, 0\] is 1, and its value_scale is"):
        own(np.int8, scale).write(tokens, tokens + 1, [0])


@pytest.mark.parametrize(
    ("make", "nan", "infinity"),
    [
        (lambda: ours("f16"), np.nan, np.inf),
        (lambda: ours("int8"), np.nan, np.nan),
        (lambda: ours("fp8"), np.nan, np.nan),
    ],
)
def test_nan_and_infinity_pass(make, nan, infinity):
    cache, key, value = make(), with_element(np.nan), with_element(np.inf)
    cache.write(key, value, [0, 1, 2])
    assert np.array_equal(np.array(cache.read([2]))[:, 0, 1, 19], [nan, infinity], equal_nan=True)
    cache.write(value, key, [0, 1, 2], positions=[1, 1, 1], rope_table=tw.rope_table(2, 20))


@pytest.mark.parametrize(("dtype", "bad"), [(np.int8, np.nan), (np.int8, np.inf), (E4M3, -np.inf)])
def test_nan_and_infinity_never_become_numbers(dtype, bad):
    with pytest.raises(ValueError, match=rf"value\[2, 1, 19\] is {bad}"):
        own(dtype, 1).write(with_element(0), with_element(bad), [0, 1, 2])


def test_an_8_bit_float_keeps_nan():
    cache = own(E4M3)
    cache.write(with_element(np.nan), with_element(0), [0, 1, 2])
    assert np.isnan(cache.read([2])[0][0, 1, 19])


def test_nan_hides_no_large_number_and_the_first_is_named():
    tokens = np.full((4096, 2, 128), np.nan, np.float32)
    tokens[[1000, 4000], 1, 64] = 1e5
    with pytest.raises(ValueError, match=r"key\[1000, 1, 64\] is 1e\+05"):
        tw.PagedKVCache(256, 16, 2, 128, "f16").write(tokens, tokens, np.arange(4096))
