from collections import Counter
from dataclasses import fields

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reference import DTYPES, SCHEDULES, assert_product, random

import tilewright as tw


def test_the_stream_k_example():
    plan = tw.explain(512, 2048, 1280, workers=20, tile=(128, 256, 256), schedule="stream_k")
    assert plan.grid == (4, 8, 5)
    assert [items[-1][2:] for items in plan.work] == [(0, 5)] * 20
    assert [sum(end - begin for *_, begin, end in items[:-1]) for items in plan.work] == [3] * 20
    assert plan.balance == 1
    whole = tw.explain(512, 2048, 1280, workers=20, tile=plan.tile, schedule="data_parallel")
    assert (whole.balance, whole.workspace_bytes) == (pytest.approx(0.8), 0)


@given(st.tuples(*[st.integers(1, 3000)] * 3), st.integers(1, 256), st.sampled_from(SCHEDULES))
def test_explained_work_covers_each_step_once(shape, workers, schedule):
    plan = tw.explain(*shape, workers=workers, tile=(128, 256, 256), schedule=schedule)
    assert len(plan.work) == workers
    items = [item for items in plan.work for item in items]
    steps = Counter((row, column, k) for row, column, *span in items for k in range(*span))
    assert steps == Counter(np.ndindex(plan.grid))
    assert 0 < plan.balance <= 1 + 1e-12
    if schedule == "stream_k":
        assert plan.workspace_bytes <= 2 * 128 * 256 * 4 * workers


def test_a_plan_has_its_reason_and_can_be_followed(tmp_path):
    plan = tw.explain(16, 16, 100_000, workers=96)
    assert plan.schedule in plan.reason
    assert plan.workspace_bytes > 0
    assert plan.arithmetic_intensity == pytest.approx(2 * 16 * 16 / (2 * 16 * 4), rel=1e-3)
    a, b = random(16, 100_000), random(100_000, 16)
    choice = {field.name: getattr(plan, field.name) for field in fields(tw.Choice)}
    assert_product(tw.matmul(a, b, **choice), a, b)
    plan.plot(tmp_path / "plan.png")
    assert (tmp_path / "plan.png").read_bytes().startswith(b"\x89PNG")


def test_a_swizzle_orders_the_tiles():
    def order(swizzle):
        [items] = tw.explain(3, 32, 1, workers=1, tile=(1, 16, 1), swizzle=swizzle).work
        return [item[:2] for item in items]

    assert order((2, 0)) == order(2) == [(0, 0), (1, 0), (0, 1), (1, 1), (2, 1), (2, 0)]
    assert order((1, 1)) == [(0, 0), (1, 0), (2, 0), (2, 1), (1, 1), (0, 1)]


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"m": -1}, ValueError, "no size may be negative"),
        ({"m": 1 << 70}, ValueError, "64 bits"),
        ({"m": 1.5}, TypeError, "m is of type float"),
        ({"workers": 0}, ValueError, "workers is 0"),
        ({"tile": (8, 16)}, ValueError, "three sizes"),
        ({"tile": (8, 0, 8)}, ValueError, "must be positive"),
        ({"tile": (1, 1, 1)}, ValueError, "give a larger tile"),
        ({"swizzle": (2, 3)}, ValueError, "swizzle is"),
        ({"dtype": "f64"}, TypeError, "dtype is f64"),
        ({"layout_b": "zN"}, ValueError, "layout_b is 'zN'"),
        ({"pipeline": "preload_async", "stages": 1}, ValueError, "would deadlock"),
    ],
)
def test_explain_names_a_bad_argument(arguments, error, words):
    with pytest.raises(error, match=words):
        tw.explain(**{"m": 4096, "n": 4096, "k": 4096} | arguments)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("n", "k"), [(1100, 2051), (24, 30000), (1, 700)])
def test_batch_invariance(batch_invariant, dtype, n, k):
    x, w = random(300, k, dtype=dtype), random(n, k, dtype=dtype)
    packed, by_rows = tw.pack(w), w.T.copy()
    operators = [
        lambda x: tw.linear(x, packed, activation="silu", out_dtype="f32"),
        lambda x: tw.linear(x, w, out_dtype="f32"),
        lambda x: tw.matmul(x, by_rows, out_dtype="f32"),
        lambda x: tw.grouped_matmul(x, np.stack([by_rows] * 2), [len(x) // 3, len(x)]),
    ]
    for operator in operators:
        whole = operator(x)
        for rows, threads in ((1, 1), (3, 7), (20, 2), (170, 5)):
            tw.set_num_threads(threads)
            assert operator(x[9 : 9 + rows]).tobytes() == whole[9 : 9 + rows].tobytes()
    assert_product(operators[1](x), x, w.T)
