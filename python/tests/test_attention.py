"""Dense and variable-length attention."""

import math
import mmap

import ml_dtypes
import numpy as np
import pytest
from attention_reference import assert_close, assert_sequences, exact_attention
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import DTYPES, random, run_python
from strategies import attention_choice, poisoned, restride, score_options

import tilewright as tw

SIZES = st.sampled_from([1, 7, 16, 33, 64, 80, 112])
LENGTHS = st.integers(0, 5) | st.integers(0, 150)


def inputs(queries, keys, size=32, heads=2, dtype=np.float32):
    lengths = queries, keys, keys
    return [random(1, heads, n, size, dtype=dtype, seed=i) for i, n in enumerate(lengths)]


def draw_mask(draw, shape, dtype):
    shape = [draw(st.sampled_from([size, size, 1])) for size in shape][draw(st.integers(0, 3)) :]
    seen = random(*shape) > draw(st.sampled_from([-0.8, 0.0, 0.95]))
    seen[..., : draw(st.integers(0, 60))] &= draw(st.booleans())
    additive = np.where(seen, 3 * random(*shape, seed=1), -np.inf).astype(dtype)
    return restride(draw, draw(st.sampled_from([seen, additive])))


@settings(max_examples=500)
@given(st.data())
def test_any_shape_stride_and_option(data):
    draw = data.draw
    batch, key_heads, group = (draw(st.integers(1, 3)) for _ in range(3))
    heads, queries, keys = key_heads * group, draw(LENGTHS), draw(LENGTHS)
    size, value_size, key_batch = draw(SIZES), draw(SIZES), draw(st.sampled_from([batch, 1]))
    dtype = draw(st.sampled_from(DTYPES))
    stored = draw(st.sampled_from([dtype, dtype, *DTYPES]))
    q = restride(draw, random(batch, heads, queries, size, dtype=dtype))
    k = restride(draw, random(key_batch, key_heads, keys, size, dtype=stored, seed=1))
    v = restride(draw, random(key_batch, key_heads, keys, value_size, dtype=stored, seed=2))
    mask = draw_mask(draw, (batch, heads, queries, keys), dtype) if draw(st.booleans()) else None
    options = score_options(draw, batch, heads) | {
        "is_causal": draw(st.booleans()),
        "causal_align": draw(st.sampled_from(["top_left", "bottom_right"])),
    }
    out = poisoned(draw, (batch, heads, queries, value_size), draw(st.sampled_from(DTYPES)))
    running = attention_choice(draw) | {"enable_gqa": True, "return_lse": True, "out": out}
    results = tw.attention(q, k, v, mask, **options, **running)
    for result, expected in zip(results, exact_attention(q, k, v, mask, **options), strict=True):
        assert_close(result, expected)


@settings(max_examples=150)
@given(st.data())
def test_any_ragged_batch(data):
    draw = data.draw
    lengths = np.array(draw(st.lists(st.tuples(LENGTHS, LENGTHS), min_size=1, max_size=4)))
    starts, key_starts = (np.r_[0, column.cumsum()].astype(np.int32) for column in lengths.T)
    key_heads, group, size = draw(st.integers(1, 2)), draw(st.integers(1, 4)), draw(SIZES)
    dtype, padding = draw(st.sampled_from(DTYPES)), draw(st.integers(0, 2))
    q = restride(draw, random(starts[-1] + padding, key_heads * group, size, dtype=dtype))
    k, v = (
        restride(draw, random(key_starts[-1], key_heads, size, dtype=dtype, seed=i)) for i in (1, 2)
    )
    options = score_options(draw, len(lengths), q.shape[1]) | {"causal": draw(st.booleans())}
    running = attention_choice(draw) | {"return_lse": True, "out": poisoned(draw, q.shape, dtype)}
    results = tw.attention_varlen(q, k, v, starts, key_starts, **options, **running)
    keys, values = (np.split(x, key_starts[1:-1]) for x in (k, v))
    assert_sequences(results, q, keys, values, starts, **options)
    assert np.all(results[0][starts[-1] :] == 0)


@pytest.mark.parametrize("queries", [1, 700])
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_planners_own_tiles(queries, dtype):
    q, k, v = inputs(queries, 1500, 128, dtype=dtype)
    options = {"is_causal": True, "causal_align": "bottom_right"}
    assert_close(tw.attention(q, k, v, **options), exact_attention(q, k, v, **options)[0])


@pytest.mark.parametrize("queries", [1, 9])
def test_latent_attention_has_value_as_a_view_of_key(queries):
    q, k = random(1, 16, queries, 576), random(1, 1, 300, 576)
    assert_close(tw.attention(q, k, k[..., :512]), exact_attention(q, k, k[..., :512])[0])


def test_a_softcap_of_zero_is_none():
    q, k, v = inputs(3, 9)
    assert np.array_equal(tw.attention(q, k, v, softcap=0.0), tw.attention(q, k, v))


def test_two_three_and_five_dimensions():
    q, k, v = (random(2, 3, 4, 5, 8, seed=i) for i in range(3))
    whole = tw.attention(q, k, v)
    assert_close(whole, exact_attention(q, k, v)[0])
    assert np.array_equal(tw.attention(q[1, 2], k[1, 2], v[1, 2]), whole[1, 2])
    assert np.array_equal(tw.attention(q[1, 2, 3], k[1, 2, 3], v[1, 2, 3]), whole[1, 2, 3])


@pytest.mark.parametrize(("align", "counts"), [("top_left", [1, 2]), ("bottom_right", [4, 5])])
def test_two_queries_on_five_keys(align, counts):
    q, k, v = np.zeros((2, 4), np.float32), random(5, 4), np.eye(5, dtype=np.float32)
    weights = tw.attention(q, k, v, is_causal=True, causal_align=align)
    assert np.array_equal(weights > 0, np.arange(5) < np.array(counts)[:, None])


@pytest.mark.parametrize("softcap", [None, 2.0])
@pytest.mark.parametrize("additive", [False, True])
def test_a_row_that_sees_nothing_is_zero_and_masked_tiles_take_no_weight(additive, softcap):
    q, k, v = inputs(40, 1001)
    seen = np.zeros((40, 1001), bool)
    seen[1:, 997:] = True
    mask = np.where(seen, 0, -np.inf).astype(np.float32) if additive else seen
    out, lse = tw.attention(q, k, v, mask, softcap=softcap, return_lse=True, workers=5)
    assert np.all(out[:, :, 0] == 0)
    assert np.all(lse[:, :, 0] == -np.inf)
    few = exact_attention(q[:, :, 1:], k[:, :, 997:], v[:, :, 997:], softcap=softcap)
    assert_close(out[:, :, 1:], few[0])


def test_masks_of_the_lowest_finite_number_and_huge_scores():
    q, k, v = inputs(20, 50)
    lowest = np.where(np.tri(20, 50, -1), 0, np.finfo(np.float32).min).astype(np.float32)
    out = tw.attention(q, k, v, lowest)
    assert_close(out[:, :, 1:], exact_attention(q[:, :, 1:], k, v, lowest[1:] == 0)[0])
    assert_close(out[:, :, :1], exact_attention(0 * q[:, :, :1], k, v)[0])
    best = (q @ k.swapaxes(-1, -2)).argmax(-1)
    assert np.array_equal(
        tw.attention(q, k, v, scale=1e30), np.take_along_axis(v, best[..., None], 2)
    )


@pytest.mark.parametrize("workers", [1, 7])
@pytest.mark.parametrize("queries", [2, 50])
def test_nan_in_a_query_stays_in_its_row(queries, workers):
    q, k, v = inputs(queries, 600)
    clean = tw.attention(q, k, v, workers=workers)
    q[0, 1, 1, 3] = clean[0, 1, 1] = np.nan
    out, lse = tw.attention(q, k, v, workers=workers, return_lse=True)
    assert np.array_equal(out, clean, equal_nan=True)
    assert np.argwhere(np.isnan(lse)).tolist() == [[0, 1, 1]]


@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("queries", [3, 70])
def test_a_hidden_key_has_no_effect(queries, dtype, poison):
    q, k, v = inputs(queries, 70, dtype=dtype)
    causal = {"is_causal": True, "causal_align": "bottom_right"}
    seen = np.arange(70) % 5 != 4
    masked, past = exact_attention(q, k, v, seen)[0], exact_attention(q, k, v, **causal)[0]
    k[:, :, 69] = v[:, :, 69] = poison
    out = tw.attention(q, k, v, **causal)
    assert_close(out[:, :, :-1], [x[:, :, :-1] for x in past])
    assert np.all(np.isnan(out[:, :, -1].astype(np.float32)))
    k[:, :, ~seen] = v[:, :, ~seen] = poison
    assert_close(tw.attention(q, k, v, seen), masked)


def test_a_sink_counts_once_however_the_keys_are_split():
    q, k, v = np.zeros((1, 1, 8), np.float32), random(1, 320, 8), np.ones((1, 320, 1), np.float32)
    seen = (np.arange(320) < 20) | (np.arange(320) >= 300)  # The middle pieces are empty.
    for workers in (1, 3, 16):
        out, lse = tw.attention(
            q,
            k,
            v,
            seen,
            sinks=np.log([40], dtype=np.float32),
            return_lse=True,
            workers=workers,
            tile=(1, 16),
        )
        assert out.item() == pytest.approx(0.5, rel=1e-6)
        assert lse.item() == pytest.approx(math.log(80), rel=1e-6)


def test_partial_results_merge_into_the_whole():
    q, k, v = inputs(9, 100)
    sinks = random(2)
    parts = [
        tw.attention(
            q, k[:, :, a:b], v[:, :, a:b], return_lse=True, sinks=sinks if b == 30 else None
        )
        for a, b in [(0, 0), (0, 30), (30, 31), (31, 100)]
    ]
    parts[0][0][...] = np.nan  # An empty part's values do not count.
    merged = tw.merge_attention(*zip(*parts, strict=True))
    for result, expected in zip(merged, exact_attention(q, k, v, sinks=sinks), strict=True):
        assert_close(result, expected)
    out, lse = tw.merge_attention([parts[0][0]] * 2, [parts[0][1]] * 2)
    assert np.all(out == 0)
    assert np.all(lse == -np.inf)


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_in_batch_invariant_mode_a_decode_has_its_prefills_bits(dtype, batch_invariant):
    q, k, v = inputs(700, 700, 40, dtype=dtype)
    options = {"is_causal": True, "causal_align": "bottom_right", "window": (333, 0)}
    whole = tw.attention(q, k, v, **options, out_dtype=np.float32)
    for first, end, workers in [(699, 700, 8), (300, 301, 2), (250, 301, 3), (4, 5, 1)]:
        part = (q[:, :, first:end], k[:, :, :end], v[:, :, :end])
        out = tw.attention(*part, **options, workers=workers, out_dtype=np.float32)
        assert np.array_equal(out, whole[:, :, first:end])


def test_offsets_past_32_bits():
    stride = (1 << 31) + 64
    memory = mmap.mmap(-1, 2 * (2 * stride + 64), flags=mmap.MAP_PRIVATE | 0x4000)  # No reserve.
    far = np.ndarray((1, 3, 16), np.float16, memory, strides=(0, 2 * stride, 2))
    far[...] = near = random(1, 3, 16, dtype=np.float16)
    assert np.array_equal(tw.attention(far, far, far), tw.attention(near, near, near))


def test_32k_tokens_take_no_memory_for_their_scores():
    script = """
import resource, numpy as np, tilewright as tw
x, out = np.ones((2, 1, 32768, 16), np.float32)
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
tw.attention(x, x, x, is_causal=True, out=out)
assert np.allclose(out, 1)
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
"""
    run = run_python("-c", script, TILEWRIGHT_NUM_THREADS="2")
    assert run.returncode == 0, run.stderr
    assert int(run.stdout) < 32 << 10  # KiB. The scores would take 4 GiB.


Q, K, V = inputs(3, 5, 8, heads=4)


@pytest.mark.parametrize(
    ("error", "message", "changes"),
    [
        (ValueError, "same last size", {"key": K[..., :7]}),
        (ValueError, "only their last sizes", {"value": V[:, :, :4]}),
        (ValueError, "without enable_gqa", {"key": K[:, :2], "value": V[:, :2]}),
        (
            ValueError,
            "3 heads must divide",
            {"key": K[:, :3], "value": V[:, :3], "enable_gqa": True},
        ),
        (TypeError, "value is f16", {"value": V.astype(np.float16)}),
        (TypeError, "query has type float64", {"query": Q.astype(np.float64)}),
        (ValueError, r"broadcast to \[1, 4, 3, 5\]", {"attn_mask": np.ones((3, 4), bool)}),
        (
            TypeError,
            "attn_mask has type int32; it must be bool",
            {"attn_mask": np.ones((3, 5), np.int32)},
        ),
        (ValueError, "window is", {"window": (-2, 0)}),
        (ValueError, "two integers", {"window": 3}),
        (ValueError, "softcap", {"softcap": -1.0}),
        (ValueError, "scale", {"scale": math.nan}),
        (ValueError, "causal_align is 'left'", {"causal_align": "left"}),
        (ValueError, r"alibi_slopes has shape \[3\]", {"alibi_slopes": random(3)}),
        (ValueError, r"sinks has shape \[2\]", {"sinks": random(2)}),
        (ValueError, "multiple of 16", {"tile": (4, 10)}),
        (ValueError, "out overlaps query", {"out": Q}),
    ],
)
def test_a_wrong_argument_is_named_and_nothing_is_written(error, message, changes):
    out = np.full(Q.shape, 7, np.float32)
    with pytest.raises(error, match=message):
        tw.attention(**{"query": Q, "key": K, "value": V, "out": out} | changes)
    assert np.all(out == 7)


@pytest.mark.parametrize(
    ("starts", "key_starts", "message"),
    [
        ([0, 4, 3], [0, 2, 6], r"cu_seqlens_q\[2\] is 3"),
        ([0, 3, 6], [0, 2, 7], r"cu_seqlens_k\[2\] is 7"),
        ([1, 3, 6], [0, 2, 6], "must begin with 0"),
        ([0, 3, 6], [0, 6], "cu_seqlens_k has 2 elements"),
    ],
)
def test_offsets_that_fall_or_overrun_are_refused(starts, key_starts, message):
    x = random(6, 2, 8)
    with pytest.raises(ValueError, match=message):
        tw.attention_varlen(x, x, x, starts, key_starts)
