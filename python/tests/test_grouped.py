from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reference import DTYPES, PIPELINES, SCHEDULES, assert_product, random, wide

import tilewright as tw

sizes = st.lists(st.sampled_from([0, 0, 1, 2, 7, 40, 130]), max_size=9)
choices = st.fixed_dictionaries(
    {
        "schedule": st.sampled_from(SCHEDULES),
        "pipeline": st.sampled_from(PIPELINES),
        "workers": st.none() | st.integers(1, 256),
        "tile": st.sampled_from([None, (12, 16, 16)]),
    }
)
dtypes = st.sampled_from(DTYPES)


@given(sizes, choices, dtypes, st.booleans(), st.integers(0, 3))
def test_groups_of_rows(sizes, choice, dtype, transposed, unused):
    offs = np.cumsum(sizes, dtype=np.int32)
    a, bias = random(sum(sizes) + unused, 50, dtype=dtype), random(len(sizes), 37)
    b = random(len(sizes), 37, 50).swapaxes(1, 2) if transposed else random(len(sizes), 50, 37)
    out = np.full((len(a), 37), np.nan, dtype)
    tw.grouped_matmul(a, b, offs, bias=bias, activation="relu", out=out, **choice)
    for g, (begin, end) in enumerate(pairwise([0, *offs])):
        then = lambda x, g=g: np.maximum(x + bias[g], 0)  # noqa: E731
        assert_product(out[begin:end], a[begin:end], b[g], then, gain=1)
    assert np.all(wide(out[sum(sizes) :]) == 0)


@given(sizes, choices, dtypes)
def test_groups_along_k(sizes, choice, dtype):
    offs = np.cumsum(sizes, dtype=np.int64)
    a, b = random(sum(sizes), 19, dtype=dtype).T, random(sum(sizes), 37, dtype=dtype)
    out = np.full((len(sizes), 19, 37), np.nan, np.float32)
    tw.grouped_matmul(a, b, offs, out=out, **choice)
    for g, (begin, end) in enumerate(pairwise([0, *offs])):
        assert_product(out[g], a[:, begin:end], b[begin:end])


@given(st.lists(st.tuples(*[st.integers(0, 70)] * 3), max_size=6), choices, dtypes)
def test_a_list_of_unrelated_shapes(shapes, choice, dtype):
    lefts = [random(m, k, dtype=dtype) for m, _, k in shapes]
    rights = [random(k, n, dtype=dtype) for _, n, k in shapes]
    results = tw.grouped_matmul(lefts, rights, **choice)
    for result, a, b in zip(results, lefts, rights, strict=True):
        assert_product(result, a, b)


def test_an_epilogue_sees_the_whole_outputs_rows():
    a, b, scale = random(30, 20), random(512, 20, 9), random(30)
    offs = np.minimum(np.arange(1, 513), 30)
    out = tw.grouped_matmul(a, b, offs, epilogue=lambda acc: acc * tw.expr.per_row(scale))
    assert_product(out[:, None], a[:, None], b[:30], lambda x: x * scale[:, None, None], gain=1)


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"offs": [4, 3]}, ValueError, r"offs\[1\] is 3; it must be from 4"),
        ({"offs": [-1, 3]}, ValueError, r"offs\[0\] is -1"),
        ({"offs": [4, 7]}, ValueError, "to 6, the rows of a"),
        ({"offs": [6]}, ValueError, "one for each of offs"),
        ({"offs": [[2, 6]]}, ValueError, "must be a vector"),
        ({"offs": [2.0, 6.0]}, TypeError, "offs has type float64"),
        ({"offs": None}, ValueError, "offs must be given"),
        ({"b": random(2, 5, 3)}, ValueError, r"must be \[T, K\] and \[G, K, N\]"),
        ({"bias": random(6, 3)}, ValueError, "a row for each of offs"),
        ({"schedule": "fast"}, ValueError, "schedule is 'fast'"),
    ],
)
def test_bad_arguments_are_named_and_nothing_is_written(arguments, error, words):
    out = np.full((6, 3), np.nan, np.float32)
    usual = {"a": random(6, 4), "b": random(2, 4, 3), "offs": [2, 5], "out": out}
    with pytest.raises(error, match=words):
        tw.grouped_matmul(**usual | arguments)
    assert np.isnan(out).all()


def test_a_bad_product_in_a_list_is_named_and_nothing_is_written():
    a, outs = random(4, 4), list(np.full((2, 4, 4), np.nan, np.float32))
    with pytest.raises(ValueError, match=r"in product 1, b has shape \[5, 4\]"):
        tw.grouped_matmul([a, a], [a, random(5, 4)], out=outs)
    with pytest.raises(ValueError, match="out of product 0 overlaps a of product 1"):
        tw.grouped_matmul([a, outs[0]], [a, a], out=outs)
    with pytest.raises(TypeError, match="b of product 1 is f16"):
        tw.grouped_matmul([a, a], [a, a.astype(np.float16)], out=outs)
    assert np.isnan(outs).all()
