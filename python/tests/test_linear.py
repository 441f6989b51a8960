import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reference import ACTIVATIONS, DTYPES, assert_product, random, wide

import tilewright as tw


@given(
    st.lists(st.integers(0, 7), max_size=3),
    st.integers(0, 150),
    st.integers(0, 150),
    st.sampled_from(DTYPES),
    st.sampled_from(DTYPES),
    st.booleans(),
)
def test_bias_activation_and_residual(leading, n, k, x_type, w_type, packed):
    x, w = random(*leading, k, dtype=x_type), random(n, k, dtype=w_type)
    bias, residual = random(n, dtype=w_type), random(*leading, n, dtype=x_type, seed=1)
    result = tw.linear(x, tw.pack(w) if packed else w, bias, activation="silu", residual=residual)
    assert result.dtype == x_type
    silu = ACTIVATIONS["silu"]
    assert_product(result, x, w.T, lambda y: silu(y + wide(bias)) + wide(residual), gain=2)


@pytest.mark.parametrize("m", [1, 2, 5, 8, 67, 133, 300])
@pytest.mark.parametrize(("n", "k"), [(1100, 577), (130, 9001)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_layers_of_a_real_size(m, n, k, dtype):
    x, w = random(m, k, dtype=dtype), random(n, k, dtype=dtype)
    assert_product(tw.linear(x, tw.pack(w), out_dtype="f32"), x, w.T)


@pytest.mark.parametrize("dtype", DTYPES)
def test_packed_weights_keep_their_values_and_not_their_source(dtype):
    source = random(37, 51, dtype=dtype).copy()
    values, alive = source.astype(np.float32), weakref.ref(source)
    packed = tw.pack(source)
    del source
    assert alive() is None
    assert packed.shape == (37, 51)
    assert packed.nbytes <= 48 * 52 * np.dtype(dtype).itemsize
    assert np.array_equal(packed.dequantize(), values)
    ids = np.array([[36, 0], [5, 5]], np.int32)
    assert np.array_equal(packed.rows(ids), values[ids])


X, W = random(2, 4), random(3, 4)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: tw.pack(random(4)), ValueError, r"it must be \[N, K\]"),
        (lambda: tw.pack(W).rows([1, 3]), ValueError, r"ids\[1\] is 3"),
        (lambda: tw.pack(W).rows([-1]), ValueError, r"ids\[0\] is -1"),
        (lambda: tw.pack(W).rows([0.5]), TypeError, "ids has type float64"),
        (lambda: tw.pack(np.broadcast_to(W[0, 0], (2**25, 2**25))), MemoryError, "packed weights"),
        (lambda: tw.linear(random(2, 5), tw.pack(W)), ValueError, "last sizes, 5 and 4"),
        (lambda: tw.linear(X, W, residual=X), ValueError, r"residual has shape \[2, 4\]"),
        (lambda: tw.linear(X, W, activations="int8"), ValueError, "activations is 'int8'"),
        (lambda: tw.linear(X, W, out=X[:, :3]), ValueError, "out overlaps x"),
    ],
)
def test_bad_arguments_are_named(call, error, words):
    with pytest.raises(error, match=words):
        call()
