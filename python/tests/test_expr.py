import ml_dtypes
import numpy as np
import pytest
from reference import ACTIVATIONS, assert_product, erf, random, wide

import tilewright as tw
from tilewright import expr

A, B = random(21, 9), random(9, 70)
ROW, COLUMN, MATRIX = random(21), random(70), random(21, 70)


def evaluate(function, x):
    """`function` of exactly the values x."""
    return tw.matmul(np.ones(1, np.float32), np.asarray(x, np.float32)[None], epilogue=function)


@pytest.mark.parametrize(
    ("fused", "plain"),
    [
        *((getattr(expr, name), function) for name, function in ACTIVATIONS.items()),
        (expr.erf, erf),
        (expr.exp, np.exp),
        (lambda x: expr.log(abs(x) + 1), lambda x: np.log(abs(x) + 1)),
        (lambda x: expr.log1p(x * x), lambda x: np.log1p(x * x)),
        (lambda x: expr.sqrt(expr.abs(x)), lambda x: abs(x) ** 0.5),
        (lambda x: expr.minimum(expr.maximum(x, -1), 2), lambda x: np.clip(x, -1, 2)),
        (lambda x: expr.where(x > 0, x, x / 8), lambda x: np.where(x > 0, x, x / 8)),
        *(
            (function, function)
            for function in [
                lambda x: (1 - x) / (4 + x),
                lambda x: -x + x**3 + (+x) ** np.int64(2),
                lambda x: 1 * ((x > 0) & (x < 1)) + 2 * ((x < -1) | ~(x < 2)),
                lambda x: 2 / (x + 5) ** -2,
                lambda x: 1 * (x <= 0) + 2 * (x >= 1) + 4 * (x == 2) + 8 * (x != -1) + (x < -2),
            ]
        ),
    ],
)
def test_functions_and_operators(fused, plain):
    x = np.arange(-3, 3, 1 / 16)
    np.testing.assert_allclose(evaluate(fused, x), plain(x), rtol=1e-6, atol=1e-6)


def test_arrays_broadcast_from_either_side():
    def epilogue(acc):
        return MATRIX + expr.silu(COLUMN * acc + expr.per_row(ROW)) - expr.per_column(COLUMN)

    def plain(x):
        return MATRIX + ACTIVATIONS["silu"](COLUMN * x + ROW[:, None]) - COLUMN

    assert_product(tw.matmul(A, B, epilogue=epilogue), A, B, plain, gain=2)


def test_it_follows_the_built_in_terms():
    result = tw.matmul(A, B, bias=COLUMN, activation="relu", epilogue=lambda y: 1 - y)
    assert_product(result, A, B, lambda x: 1 - np.maximum(x + COLUMN, 0), gain=1)


def test_store_and_cast():
    kept = np.full((21, 70), np.nan, np.float32)
    result = tw.matmul(A, B, epilogue=lambda acc: expr.cast(expr.store(acc, kept), "bf16"))
    assert_product(kept, A, B)
    assert np.array_equal(result, kept.astype(ml_dtypes.bfloat16).astype(np.float32))


def test_a_store_counts_even_if_its_value_is_unused():
    kept = np.full((21, 70), np.nan, np.float32)

    def epilogue(acc):
        expr.store(acc * 2, kept)
        return acc

    assert_product(tw.matmul(A, B, epilogue=epilogue), A, B)
    assert_product(kept / 2, A, B)


def test_masks_and_lists():
    mask, scales = MATRIX > 0, [1, 2, 4] * 7
    result = tw.matmul(A, B, epilogue=lambda acc: expr.where(mask, acc, 0) / expr.per_row(scales))
    assert_product(result, A, B, lambda x: mask * x / np.array(scales)[:, None])


@pytest.mark.parametrize("prepare", [tw.pack, np.asarray])
def test_gating_two_products(prepare):
    gate, up = B.T, random(70, 9)
    result = tw.linear(A, (prepare(gate), prepare(up)), epilogue=lambda g, u: expr.silu(g) * u)
    linear = wide(A) @ wide(up).T
    assert_product(result, A, B, lambda x: ACTIVATIONS["silu"](x) * linear, gain=8)


def doubled_many_times(x):
    for _ in range(100):
        x = x + x
    return x


@pytest.mark.parametrize(
    ("epilogue", "error", "words"),
    [
        ("gelu", TypeError, "it must be a function"),
        (lambda acc: None, TypeError, "returned NoneType"),
        (lambda acc: acc if acc > 0 else 0, TypeError, "use tw.expr.where"),
        (lambda acc: acc + ROW, ValueError, r"has shape \[21\]; it must broadcast"),
        (lambda acc: acc + wide(COLUMN), TypeError, "float64"),
        (lambda acc: acc * np.complex64(1j), TypeError, "complex64"),
        (lambda acc: acc + np.ma.masked_less(COLUMN, 0), TypeError, "masked array"),
        (lambda acc: acc**1.5, ValueError, "whole number or 0.5"),
        (lambda acc: expr.store(acc, COLUMN), ValueError, "must have the output's shape"),
        (lambda acc: expr.store(acc, MATRIX) + MATRIX, ValueError, "overlaps"),
        (doubled_many_times, ValueError, "more than 64 steps"),
        (lambda acc: sum((COLUMN.copy() for _ in range(17)), acc), ValueError, "more than 16"),
    ],
)
def test_mistakes_are_explained(epilogue, error, words):
    with pytest.raises(error, match=words):
        tw.matmul(A, B, epilogue=epilogue)


@pytest.mark.parametrize("op", ["sum", "max", "min"])
@pytest.mark.parametrize("batch", [(), (3,)])
@pytest.mark.parametrize("choice", [{}, {"schedule": "stream_k", "tile": (6, 32, 4), "workers": 5}])
def test_reductions(op, batch, choice):
    a = random(*batch, 21, 9)
    rows, columns = (
        np.empty((*batch, 21), np.float32),
        np.empty((*batch, 140), np.float32)[..., ::2],
    )
    everything = np.empty((), np.float32)

    def epilogue(acc):
        expr.reduce(acc, everything, op)
        return expr.reduce_columns(expr.reduce_rows(acc, rows, op) * 2, columns, op) + 1

    out = tw.matmul(a, B, epilogue=epilogue, **choice)
    product = wide(a) @ wide(B)
    np.testing.assert_allclose(out, 2 * product + 1, atol=1e-5)
    for got, axis, factor in ((rows, -1, 1), (columns, -2, 2), (everything, None, 1)):
        np.testing.assert_allclose(got, factor * getattr(product, op)(axis), atol=1e-4)


def test_reductions_of_nothing_and_of_nan():
    sums, largest = np.ones((2, 21), np.float32)
    both = lambda acc: expr.reduce_rows(expr.reduce_rows(acc, sums), largest, "max")  # noqa: E731
    tw.matmul(A, B[:, :0], epilogue=both)
    assert (sums == 0).all()
    assert (largest == -np.inf).all()
    tw.matmul(
        A, B, epilogue=lambda acc: both(acc + np.where(np.eye(21, 70, 60), np.nan, 0).astype("f"))
    )
    for result in (sums, largest):
        assert np.isnan(result).tolist() == [True] * 10 + [False] * 11


@pytest.mark.usefixtures("batch_invariant")
def test_row_sums_are_batch_invariant():
    x, w = random(50, 64), tw.quantize(random(3000, 64), "q8_0")

    def sums(rows, threads, **more):
        tw.set_num_threads(threads)
        out = np.empty(rows, np.float32)
        tw.linear(x[:rows], w, epilogue=lambda acc: expr.reduce_rows(acc, out), **more)
        return out[0]

    assert sums(1, 1) == sums(50, 3) == sums(7, 2, tile=(3, 48, 32))
    lora = (random(4, 64), random(3000, 4), 0.0)
    assert sums(1, 1, lora=lora) == sums(50, 3, lora=lora)


def test_wrong_reductions_are_refused():
    out = np.zeros((21, 70), np.float32)
    for error, words, epilogue in [
        (ValueError, "must broadcast", lambda x: expr.reduce_rows(x, np.empty(20, np.float32))),
        (ValueError, "overlaps out", lambda x: expr.reduce_rows(x, out[:, 0])),
        (ValueError, "'sum', 'max' or 'min'", lambda x: expr.reduce_rows(x, ROW.copy(), "mean")),
        (TypeError, "writes to an array", lambda x: expr.reduce_rows(x, [0] * 21)),
    ]:
        with pytest.raises(error, match=words):
            tw.matmul(A, B, epilogue=epilogue, out=out)
    assert not out.any()
    with pytest.raises(ValueError, match="must be element-wise"):
        tw.aicore.matmul(A, B, epilogue=lambda x: expr.reduce_rows(x, ROW.copy()))


def test_groups_reduce_apart():
    b, sums = random(2, 9, 70), np.empty((2, 70), np.float32)
    out = tw.grouped_matmul(A, b, [8, 21], epilogue=lambda x: expr.reduce_columns(x, sums))
    np.testing.assert_allclose(sums, [out[:8].sum(0), out[8:].sum(0)], atol=1e-5)
