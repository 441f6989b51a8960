import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes
from reference import ACTIVATIONS, DTYPES, PIPELINES, assert_product, random, wide

import tilewright as tw


@st.composite
def strided(draw, shape, dtype):
    """Random values whose axes lie in any order, with any step."""
    order = draw(st.permutations(range(len(shape))))
    steps = [draw(st.sampled_from([1, 1, 1, 2, -1])) for _ in shape]
    stored = random(*(shape[axis] * abs(steps[axis]) for axis in order), dtype=dtype)
    return stored.transpose(np.argsort(order))[(*(slice(None, None, step) for step in steps), ...)]


@given(
    mutually_broadcastable_shapes(
        signature=np.matmul.signature, max_dims=3, min_side=0, max_side=5
    ),
    st.sampled_from(PIPELINES),
    st.data(),
)
def test_shapes_and_strides_are_as_in_numpy(shapes, pipeline, data):
    a_type, b_type, out_type = (data.draw(st.sampled_from(DTYPES)) for _ in range(3))
    a = data.draw(strided(shapes.input_shapes[0], a_type))
    b = data.draw(strided(shapes.input_shapes[1], b_type))
    result = tw.matmul(a, b, pipeline=pipeline)
    assert result.dtype == a_type
    assert_product(result, a, b)

    rank = data.draw(st.integers(0, len(shapes.result_shape)))
    sizes = shapes.result_shape[rank:]
    c = data.draw(strided([data.draw(st.sampled_from([1, size])) for size in sizes], a_type))
    out = data.draw(strided(shapes.result_shape, out_type))
    out[...] = np.nan
    assert tw.matmul(a, b, c=c, out=out, pipeline=pipeline) is out
    assert_product(out, a, b, lambda x: x + wide(c), gain=1)


@pytest.mark.parametrize("shape", [(600, 700, 1100), (40, 2100, 300), (1, 3000, 900), (900, 1, 70)])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("order", "CF")
def test_large_products(shape, dtype, order):
    m, n, k = shape
    a, b = random(m, k, dtype=dtype), np.asarray(random(k, n, dtype=dtype), order=order)
    assert_product(tw.matmul(a, b, out_dtype="f32"), a, b)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_alpha_beta_bias_and_activation(activation):
    a, b, c, bias = random(33, 20), random(20, 45), random(33, 45), random(45)
    result = tw.matmul(a, b, c=c, alpha=0.5, beta=-2, bias=bias, activation=activation)
    function = ACTIVATIONS[activation]
    assert_product(result, a, b, lambda x: function(0.5 * x - 2 * wide(c) + bias), gain=2)


@pytest.mark.parametrize("spelling", ["bf16", "bfloat16", ml_dtypes.bfloat16])
def test_out_dtype(spelling):
    assert tw.matmul(random(2, 2), random(2, 2), out_dtype=spelling).dtype == ml_dtypes.bfloat16


def test_read_only_broadcast_and_unaligned_inputs():
    a = np.broadcast_to(random(9), (4, 9))
    b = np.frombuffer(b"\0" + random(9, 20).tobytes(), np.float32, offset=1).reshape(9, 20)
    assert_product(tw.matmul(a, b), a, b)


def test_dlpack_objects():
    class Foreign:
        def __init__(self, array):
            self.array = array

        def __dlpack__(self, **options):
            return self.array.__dlpack__(**options)

        def __dlpack_device__(self):
            return self.array.__dlpack_device__()

    a, b, out = random(5, 9), random(7, 9).T, np.full((5, 7), np.nan, np.float32)
    tw.matmul(Foreign(a), Foreign(b), out=Foreign(out))
    assert_product(out, a, b)


SQUARE = random(4, 4)


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"b": random(5, 4)}, ValueError, "inner sizes, 4 and 5"),
        ({"a": random(2, 4, 4), "b": random(3, 4, 4)}, ValueError, "batch sizes"),
        ({"a": random()}, ValueError, "a has 0 dimensions"),
        ({"a": np.ones((1,) * 9, np.float32)}, ValueError, "at most 8"),
        ({"a": wide(SQUARE)}, TypeError, "a has type float64"),
        ({"b": SQUARE.astype(">f4")}, TypeError, "b has type >f4"),
        ({"b": [[1.0]]}, TypeError, "b is of type list"),
        ({"b": tw.pack(SQUARE)}, TypeError, "pass those to linear"),
        ({"bias": random(3)}, ValueError, r"bias has shape \[3\]"),
        ({"c": random(2, 4, 4)}, ValueError, r"c has shape \[2, 4, 4\]"),
        ({"activation": "swish"}, ValueError, "'swish'; it must be one of relu"),
        ({"pipeline": "fast"}, ValueError, "'fast'; it must be one of auto, small"),
        ({"schedule": "fast"}, ValueError, "schedule is 'fast'"),
        ({"out_dtype": np.int32}, TypeError, "out_dtype is"),
        ({"out_dtype": "f16"}, TypeError, "as out_dtype says"),
        ({"out": random(4, 5)}, ValueError, r"it must be \[4, 4\]"),
        ({"out": np.broadcast_to(SQUARE, (4, 4))}, ValueError, "out is read-only"),
        ({"out": SQUARE}, ValueError, "out overlaps a"),
    ],
)
def test_bad_arguments_are_named_and_nothing_is_written(arguments, error, words):
    out = np.full((4, 4), np.nan, np.float32)
    with pytest.raises(error, match=words):
        tw.matmul(**{"a": SQUARE, "b": SQUARE.T, "out": out} | arguments)
    assert np.isnan(out).all()
    assert np.array_equal(SQUARE, random(4, 4))


@pytest.mark.parametrize("name", ["alpha", "activation", "pipeline"])
def test_an_option_of_the_wrong_type_is_named(name):
    with pytest.raises(TypeError, match=f"^{name} is of type list"):
        tw.matmul(random(2, 2), random(2, 2), **{name: []})
