"""Routing, and the experts' FFNs."""

import numpy as np
import pytest
from attention_reference import assert_close
from checkpoints import FORMATS, gguf_bytes
from ffn_reference import exact_moe
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import ACTIVATIONS, DTYPES, random, wide
from strategies import WORKERS, poisoned, restride

import tilewright as tw


def experts(count, size, inner, dtype=np.float32):
    return random(count, 2 * inner, size, dtype=dtype), random(count, size, inner, dtype=dtype)


def routes(tokens, choices, count):
    return np.random.default_rng(0).integers(0, count, (tokens, choices)), random(tokens, choices)


@settings(max_examples=300)
@given(st.data())
def test_any_shape_routing_and_option(data):
    draw = data.draw
    count, tokens, choices = (
        draw(st.integers(1, 6)),
        draw(st.integers(0, 40)),
        draw(st.integers(0, 3)),
    )
    size, inner = (draw(st.sampled_from([1, 24, 64, 130])) for _ in range(2))
    dtype = draw(st.sampled_from(DTYPES))

    def in_some_form(weights):
        forms = [tw.pack, lambda w: tw.quantize(w, "int8"), lambda w: [*map(tw.pack, w)], list]
        return draw(st.sampled_from([*forms, lambda w: restride(draw, w)]))(weights)

    def bias(n, seed):
        return random(count, n, dtype=dtype, seed=seed) if draw(st.booleans()) else None

    x = restride(draw, (random(tokens, size) / 4).astype(dtype))
    ids, weights = routes(tokens, choices, count + 2)
    ids = restride(draw, (ids - 1).astype(draw(st.sampled_from([np.int32, np.int64]))))
    weights[(ids == -1) | (ids == count)] = np.nan
    arguments = (
        x,
        *map(in_some_form, experts(count, size, inner, dtype)),
        ids,
        restride(draw, weights),
    )
    options = {
        "activation": draw(st.sampled_from(list(ACTIVATIONS))),
        "gate_bias": bias(inner, 1),
        "up_bias": bias(inner, 2),
        "down_bias": bias(size, 3),
    }
    tile = draw(st.none() | st.tuples(st.integers(1, 9), st.sampled_from([32, 64])))
    out = poisoned(draw, x.shape, dtype)
    tw.moe(*arguments, **options, activations="float", workers=draw(WORKERS), tile=tile, out=out)
    assert_close(out, exact_moe(*arguments, **options))


def test_the_same_expert_twice_counts_twice():
    x, weights = random(1, 16), experts(3, 16, 20)
    once = tw.moe(x, *weights, [[1]], np.float32([[1]]))
    assert np.any(once != 0)
    assert_close(once, exact_moe(x, *weights, np.array([[1]]), [[1]]))
    twice = tw.moe(x, *weights, [[1, 1]], np.float32([[0.25, 0.5]]))
    assert_close(twice, exact_moe(x, *weights, np.array([[1]]), [[0.75]]))


def test_a_long_sum_of_experts_is_not_rounded_on_the_way():
    x, gate_up, down = (np.ones(shape, DTYPES[2]) for shape in ((1, 1), (1, 2, 1), (1, 1, 1)))
    ids, weights = np.zeros((1, 2048), int), np.ones((1, 2048), DTYPES[2])
    assert tw.moe(x, gate_up, down, ids, weights, activation="relu").item() == 2048


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh", "relu"])
def test_a_gate_does_not_overflow_here_or_in_an_ffn(activation):
    one = np.ones((1, 1), np.float32)
    for gate, wanted in [
        (2.0**100,) * 2,
        (-(2.0**100), 0),
        (np.inf,) * 2,
        (-np.inf, 0),
        (np.nan,) * 2,
    ]:
        row = np.array([gate], np.float32)
        # The gate's result comes as a bias, so that up's stays 1.
        ids, zero = [[0]], 0 * one
        dense = tw.ffn(one, one, one, gate=zero, gate_bias=row, activation=activation)
        sparse = tw.moe(
            one,
            zero[None],
            one[None],
            ids,
            one,
            up=one[None],
            gate_bias=row[None],
            activation=activation,
        )
        np.testing.assert_array_equal([dense.item(), sparse.item()], [wanted] * 2)


def test_512_experts_of_which_the_unused_are_never_read():
    x, (gate_up, down), (ids, weights) = random(20, 16), experts(512, 16, 8), routes(20, 8, 512)
    gate_up[np.setdiff1d(np.arange(512), ids)] = np.nan
    assert_close(tw.moe(x, gate_up, down, ids, weights), exact_moe(x, gate_up, down, ids, weights))


def test_skewed_routing_repeats_its_bits():
    x, weights, (ids, shares) = random(700, 64), experts(16, 64, 256), routes(700, 4, 16)
    ids[:, :2] = 3
    packed = [*map(tw.pack, weights)]
    first = tw.moe(x, *packed, ids, shares, workers=6)
    assert_close(first, exact_moe(x, *weights, ids, shares))
    for _ in range(10):
        assert np.array_equal(tw.moe(x, *packed, ids, shares, workers=6), first)


def test_in_batch_invariant_mode_a_token_has_the_same_bits_alone(batch_invariant):
    x, weights, (ids, shares) = random(90, 32), experts(5, 32, 1100), routes(90, 4, 5)
    whole = tw.moe(x, *weights, ids, shares)
    for rows, workers in [(slice(5, 6), 4), (slice(10, 40), 1), (slice(7, 9), 12)]:
        assert np.array_equal(
            tw.moe(x[rows], *weights, ids[rows], shares[rows], workers=workers), whole[rows]
        )


@pytest.mark.parametrize("name", FORMATS)
def test_every_format(name):
    gate_up = [FORMATS[name](512 + 16 * i, 256)[0][16 * i :] for i in range(2)]
    down = [FORMATS[name](48, 256)[0], FORMATS["Q6_K"](48, 256)[0]]
    arguments = (random(9, 256) / 64, gate_up, down, *routes(9, 2, 2))
    assert_close(tw.moe(*arguments, activations="float", workers=3), exact_moe(*arguments))


def test_experts_are_packed_whole_from_gguf():
    raw = gguf_bytes("Q8_0", 3 * 16, 64)
    packed = tw.pack_gguf(raw.reshape(3, 16, -1), "Q8_0", (3, 16, 64))
    assert (packed.shape, packed.dtype, len(packed[1:])) == ((3, 16, 64), "q8_0", 2)
    assert np.array_equal(
        packed.dequantize().reshape(48, 64), tw.pack_gguf(raw, "Q8_0", (48, 64)).dequantize()
    )


def test_separate_gates_a_norm_a_residual_and_a_batch():
    x, (gate_up, down), gain = random(2, 5, 16), experts(4, 16, 24), random(16)
    chosen = tw.route(random(2, 5, 4), 2)
    out = tw.moe(
        x, gate_up[:, :24], down, *chosen, up=gate_up[:, 24:], norm=tw.RMSNorm(gain), residual=x
    )
    flat = [array.reshape(10, -1) for array in (tw.rms_norm(x, gain), *chosen)]
    exact, tolerance = (
        part.reshape(x.shape) for part in exact_moe(flat[0], gate_up, down, *flat[1:])
    )
    assert_close(out, (exact + x, tolerance))


@pytest.mark.parametrize(
    ("message", "changes"),
    [
        (r"topk_ids\[1, 0\] is 5", {"topk_ids": [[0], [5]]}),
        (r"topk_ids\[0, 0\] is -2", {"topk_ids": [[-2], [0]]}),
        ("a row for each of the 2 tokens", {"topk_ids": [[0]]}),
        (r"topk_weights has shape \[2, 2\]", {"topk_weights": random(2, 2)}),
        ("down has 3 experts", {"down": random(3, 8, 6)}),
        ("it must have 12 rows", {"gate_up": random(4, 6, 8)}),
        (r"down\[1\] has shape \[8, 5\]", {"down": [random(8, 6), random(8, 5)] * 2}),
        (r"down_bias has shape \[8\]", {"down_bias": random(8)}),
    ],
)
def test_a_wrong_argument_is_named_and_nothing_is_written(message, changes):
    out, (gate_up, down) = np.full((2, 8), 7, np.float32), experts(4, 8, 6)
    usual = {"gate_up": gate_up, "down": down, "topk_ids": [[0], [1]], "topk_weights": random(2, 1)}
    with pytest.raises(ValueError, match=message):
        tw.moe(random(2, 8), **usual | changes, out=out)
    assert np.all(out == 7)


@settings(max_examples=200)
@given(st.data())
def test_any_router(data):
    draw = data.draw
    groups, size = draw(st.sampled_from([(1, 1), (1, 60), (4, 2), (8, 64)]))
    top_groups = draw(st.integers(1, groups))
    top_k = draw(st.integers(1, min(top_groups * size, 8)))
    scoring, renormalize = draw(st.sampled_from(["softmax", "sigmoid"])), draw(st.booleans())
    logits = restride(draw, 4 * random(draw(st.integers(0, 20)), groups * size))
    bias = random(groups * size) if draw(st.booleans()) else None

    scores = np.exp(wide(logits))
    scores /= 1 + scores if scoring == "sigmoid" else scores.sum(1, keepdims=True)
    merits = (scores + (0 if bias is None else bias)).reshape(-1, groups, size)
    best = -np.sort(-merits)[..., : 1 if bias is None else 2].sum(-1)
    merits[np.argsort(np.argsort(-best)) >= top_groups] = -np.inf
    ids = np.argsort(-merits.reshape(scores.shape))[:, :top_k]
    weights = np.take_along_axis(scores, ids, 1)
    weights *= 2.5 / (weights.sum(1, keepdims=True) if renormalize else 1)

    chosen = tw.route(
        logits,
        top_k,
        scoring=scoring,
        renormalize=renormalize,
        scale=2.5,
        bias=bias,
        groups=groups,
        top_groups=top_groups,
    )
    assert chosen.topk_ids.dtype == np.int32
    assert np.array_equal(chosen.topk_ids, ids)
    assert_close(chosen.topk_weights, (weights, 2.0**-19 * weights))


def test_ties_nan_and_extremes_in_a_router():
    logits = np.float32([[1, 1, 1, 1], [0, np.nan, 2, 1], [1e30, -np.inf, 1e30, 0]])
    ids, weights = tw.route(logits, 2)
    assert ids.tolist() == [[0, 1], [1, 2], [0, 2]]
    assert np.array_equal(weights, [[0.5, 0.5], [np.nan, np.nan], [0.5, 0.5]], equal_nan=True)
    for options, message in [
        ({"top_k": 5}, "top_k is 5"),
        ({"top_k": 3, "groups": 2, "top_groups": 1}, "top_k is 3"),
        ({"top_k": 1, "groups": 3}, "groups is 3"),
        ({"top_k": 1, "scoring": "relu"}, "scoring is 'relu'"),
    ]:
        with pytest.raises(ValueError, match=message):
            tw.route(logits, **options)
