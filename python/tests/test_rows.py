"""The norms and RoPE."""

import math

import numpy as np
import pytest
from attention_reference import assert_close
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import DTYPES, random, wide
from strategies import poisoned, restride

import tilewright as tw


def exact_norm(x, weight, bias, eps, centres):
    x = wide(x)
    centred = x - x.mean(-1, keepdims=True) if centres else x
    gain = (1 if weight is None else wide(weight)) / np.sqrt(
        (centred**2).mean(-1, keepdims=True) + eps
    )
    shift = 0 if bias is None else wide(bias)
    sizes = np.abs(gain) * (np.abs(centred) + centres * np.abs(x).mean(-1, keepdims=True))
    return centred * gain + shift, 2.0**-23 * (4 + math.log2(x.shape[-1])) * (sizes + np.abs(shift))


@settings(max_examples=200)
@given(st.data())
def test_any_norm(data):
    draw = data.draw
    size = draw(st.sampled_from([1, 15, 64, 1024, 2500]))
    shape = (*draw(st.lists(st.integers(0, 4), max_size=3)), size)

    def array(*own, seed, optional=True):
        values = draw(st.sampled_from([1, 3000])) * random(*own, seed=seed) + draw(
            st.sampled_from([0, 50])
        )
        values = restride(draw, values.astype(draw(st.sampled_from(DTYPES))))
        return None if optional and draw(st.booleans()) else values

    centres, x = draw(st.booleans()), array(*shape, seed=0, optional=False)
    weight, residual = array(size, seed=1), array(*shape, seed=2)
    bias = array(size, seed=3) if centres else None
    options = {"eps": 1e-3, "residual": residual, "out": poisoned(draw, shape, np.float32)}
    result = (
        tw.layer_norm(x, weight, bias, **options) if centres else tw.rms_norm(x, weight, **options)
    )
    if residual is not None:
        expected = (x.astype(np.float32) + residual.astype(np.float32)).astype(residual.dtype)
        result, x = result
        assert np.array_equal(x, expected)
    assert_close(result, exact_norm(x, weight, bias, 1e-3, centres))


@pytest.mark.parametrize(("size", "value"), [(768, 3.3), (1000, 10000.1), (4099, -0.7)])
def test_layer_norm_of_a_constant_row_is_zero(size, value):
    assert not np.any(tw.layer_norm(np.full((1, size), value, np.float32), eps=1e-12))


def test_one_row_of_positions_serves_a_batch():
    x, table = random(2, 3, 4, 8), tw.rope_table(9, 8)
    assert np.array_equal(tw.rope(x, [[5, 6, 7]], table)[1], tw.rope(x[1], [5, 6, 7], table))


def test_a_norm_and_its_residual_in_place_on_many_rows():
    x, residual, weight = random(300, 1000), random(300, 1000, seed=1), random(1000)
    total = x + residual
    out, added = tw.rms_norm(x, weight, residual=residual, residual_out=residual, out=x)
    assert out is x
    assert added is residual
    assert np.array_equal(residual, total)
    assert_close(x, exact_norm(total, weight, None, 1e-6, False))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rows", [(1,), (5,), (3, 70)])
@pytest.mark.parametrize("form", ["plain", "packed", "q4_0", "int4"])
def test_a_prologue_gives_the_bits_of_the_norm_and_then_the_product(
    form, rows, dtype, batch_invariant
):
    x, w = random(*rows, 2 * 384, dtype=dtype)[..., ::2], random(50, 384, dtype=dtype)
    w = w if form == "plain" else tw.pack(w) if form == "packed" else tw.quantize(w, form)
    weight, bias = random(2, 384, dtype=dtype)
    for norm, normed in (
        (tw.RMSNorm(weight, 1e-3), tw.rms_norm(x, weight, 1e-3)),
        (tw.LayerNorm(weight, bias), tw.layer_norm(x, weight, bias)),
    ):
        assert np.array_equal(tw.linear(x, w, norm=norm, workers=3), tw.linear(normed, w))


@settings(max_examples=100)
@given(st.data())
def test_any_rotation(data):
    draw = data.draw
    pairs, offset, rest = (
        draw(st.sampled_from([0, 1, 9, 64])),
        *(draw(st.sampled_from([0, 5])) for _ in range(2)),
    )
    tokens, interleaved = draw(st.lists(st.integers(0, 3), max_size=2)), draw(st.booleans())
    x = restride(
        draw, random(*tokens, 3, offset + 2 * pairs + rest, dtype=draw(st.sampled_from(DTYPES)))
    )
    positions = np.random.default_rng(0).integers(0, 3000, tokens)

    angles = positions[..., None, None] * 500.0 ** (-np.arange(pairs) / max(pairs, 1))
    first = offset + np.arange(pairs) * (2 if interleaved else 1)
    second = first + (1 if interleaved else pairs)
    exact = wide(x)
    turned = (exact[..., first] + 1j * exact[..., second]) * np.exp(1j * angles)
    exact[..., first], exact[..., second] = turned.real, turned.imag

    out = x if draw(st.booleans()) else poisoned(draw, x.shape, x.dtype)
    table = tw.rope_table(3000, 2 * pairs, 500.0)
    tw.rope(x, positions, table, interleaved=interleaved, offset=offset, out=out)
    assert_close(out, (exact, 2.0**-22))


def test_a_table_of_a_models_own_frequencies_is_exact_far_out():
    table = tw.rope_table(1 << 20, 2, frequencies=[0.7], scale=2)
    angle = 0.7 * ((1 << 20) - 1)
    assert np.array_equal(table[-1], np.float32([2 * math.cos(angle), 2 * math.sin(angle)]))


X = random(2, 3, 8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tw.rms_norm(X, random(7)), r"weight has shape \[7\]; it must be \[8\]"),
        (lambda: tw.rms_norm(X, None, -1), "eps is"),
        (lambda: tw.layer_norm(X, residual=X[:1]), "residual has shape"),
        (lambda: tw.rms_norm(X, out=X[::-1]), "out overlaps x"),
        (lambda: tw.rms_norm(X, residual=X, residual_out=X, out=X), "residual_out overlaps out"),
        (lambda: tw.linear(X, X[0], norm=tw.RMSNorm(random(3))), "weight has shape"),
        (lambda: tw.rope(X, [0, 5], tw.rope_table(5, 8)), r"positions\[1\] is 5"),
        (lambda: tw.rope(X, [0, 1, 2], tw.rope_table(5, 8)), r"must broadcast to \[2\]"),
        (lambda: tw.rope(X, [0, 1], tw.rope_table(5, 8), offset=1), "within a head's 8"),
        (lambda: tw.rope_table(5, 7), "must be even"),
    ],
)
def test_a_wrong_argument_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("norm", [tw.rms_norm, tw.layer_norm])
def test_a_row_whose_squares_overflow_is_normalised(norm):
    x = random(3, 100)
    assert np.allclose(norm(x * 2.0**100, None, eps=0), norm(x, None, eps=0), rtol=1e-6, atol=0)
