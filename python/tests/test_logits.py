"""The reductions of logits, and `linear` with a low-rank update."""

import json

import ml_dtypes
import numpy as np
import pytest
from reference import random, run_python, wide

import tilewright as tw

FORMATS = ["plain", "packed", "bf16", "q4_0", "fp8"]


def weights_in(format, w):
    """The operand, and its exact values."""
    if format == "plain":
        return w, wide(w)
    if format in ("packed", "bf16"):
        w = w.astype(ml_dtypes.bfloat16) if format == "bf16" else w
        return tw.pack(w), wide(w)
    packed = tw.quantize(w, format)
    return packed, wide(packed.dequantize())


def log_sum_exp(logits):
    return np.logaddexp.reduce(logits, axis=-1)


@pytest.fixture(params=[False, True], ids=["fastest", "invariant"])
def mode(request):
    tw.set_batch_invariant(request.param)
    yield
    tw.set_batch_invariant(False)


@pytest.mark.usefixtures("mode")
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("rows", "n"), [((), 40001), ((2, 3), 1), ((600,), 2500)])
def test_the_three_agree_with_the_stored_logits(format, rows, n):
    x, bias = 3 * random(*rows, 64), random(n)
    w, exact = weights_in(format, random(n, 64))
    logits = 9 * np.tanh((wide(x) @ exact.T + bias) / 9)
    options = {"bias": bias, "softcap": 9, "activations": "float"}
    targets = np.random.default_rng(0).integers(0, n, rows)
    picked = np.take_along_axis(logits, targets[..., None], -1)[..., 0]

    total = tw.linear_logsumexp(x, w, **options)
    assert (total.shape, total.dtype) == (rows, np.float32)
    np.testing.assert_allclose(total, log_sum_exp(logits), atol=3e-5)
    loss = tw.linear_cross_entropy(x, w, targets, **options)
    np.testing.assert_allclose(loss, log_sum_exp(logits) - picked, atol=3e-5)

    k = min(n, 37)
    values, indices = tw.linear_topk(x, w, k, **options)
    assert indices.dtype == np.int64
    np.testing.assert_allclose(values, -np.sort(-logits)[..., :k], atol=3e-5)
    np.testing.assert_allclose(values, np.take_along_axis(logits, indices, -1), atol=3e-5)
    assert (np.diff(np.sort(indices)) > 0).all()


def test_the_norm_applies_to_x():
    x, w, gain = random(3, 32), random(70, 32), random(32)
    expected = tw.linear_logsumexp(tw.rms_norm(x, gain), w)
    assert np.array_equal(tw.linear_logsumexp(x, w, norm=tw.RMSNorm(gain)), expected)


def test_logits_that_are_not_finite():
    x, w = np.ones((1, 1), np.float32), np.zeros((40000, 1), np.float32)

    def with_bias(operator, base, *arguments, **at):
        bias = np.full(len(w), base, np.float32)
        for place, value in at.items():
            bias[{"early": 5, "late": 39000}[place]] = value
        return operator(x, w, *arguments, bias=bias)

    total = tw.linear_logsumexp
    assert with_bias(total, -np.inf) == -np.inf
    assert with_bias(total, -np.inf, late=3) == 3
    assert with_bias(total, 0, early=np.inf) == np.inf
    assert with_bias(total, 1e30, late=-1e30) == np.float32(1e30)
    assert np.isnan(with_bias(total, 0, early=np.nan, late=np.inf))
    assert with_bias(tw.linear_cross_entropy, 0, [5], early=-np.inf) == np.inf
    assert with_bias(tw.linear_cross_entropy, 1e6 - 200, [5], early=1e6) == 0
    _, indices = with_bias(tw.linear_topk, -np.inf, 4, early=1, late=np.nan)
    assert indices.tolist() == [[39000, 5, 0, 1]]
    assert tw.linear_logsumexp(x, w[:0]) == -np.inf


def test_all_of_the_logits_come_sorted_with_ties_in_order():
    w = np.random.default_rng(0).integers(0, 9, (20000, 1)).astype(np.float32)
    _, indices = tw.linear_topk(np.ones(1, np.float32), w, len(w))
    assert np.array_equal(indices, np.argsort(-w[:, 0], kind="stable"))


def test_an_ignored_target_has_no_loss():
    x, w = random(3, 8), random(5, 8)
    losses = tw.linear_cross_entropy(x, w, [1, 2, 1])
    assert tw.linear_cross_entropy(x, w, [1, -100, 1]).tolist() == [losses[0], 0, losses[2]]
    assert tw.linear_cross_entropy(x, w, [1, 2, 1], ignore_index=1).tolist() == [0, losses[1], 0]


@pytest.mark.parametrize("format", ["packed", "q4_0"])
def test_in_batch_invariant_mode_a_row_has_the_same_bits_alone(format):
    x, (w, _) = random(300, 64), weights_in(format, random(50000, 64))
    lora = random(8, 64), random(50000, 8), 0.5
    threads = tw.get_num_threads()
    tw.set_batch_invariant(True)
    try:
        together = tw.linear_logsumexp(x, w)[7], tw.linear(x[:140], w, lora=lora)[7]
        tw.set_num_threads(5)
        assert tw.linear_logsumexp(x[7], w) == together[0]
        assert np.array_equal(tw.linear(x[7], w, lora=lora), together[1])
    finally:
        tw.set_batch_invariant(False)
        tw.set_num_threads(threads)


def test_memory_does_not_grow_with_the_vocabulary():
    """These logits would take 2 GB."""
    code = """
import resource, numpy as np, tilewright as tw
x, w = np.ones((256, 1), np.float32), np.ones((2_000_000, 1), np.float32)
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
tw.linear_logsumexp(x, w), tw.linear_cross_entropy(x, w, [0] * 256)
tw.linear_topk(x, -w.cumsum(0), 4)
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
"""
    run = run_python("-c", code, TILEWRIGHT_NUM_THREADS="2")
    assert int(run.stdout) < 64 << 10, run.stderr


X, W = random(3, 8), random(5, 8)
A, B = random(2, 8), random(5, 2)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda out: tw.linear_logsumexp(X, W.T, out=out), "last sizes, 8 and 5"),
        (
            lambda out: tw.linear_logsumexp(X[:2], W, out=out),
            r"out has shape \[3\]; it must be \[2",
        ),
        (lambda out: tw.linear_logsumexp(X, W, bias=out[:1].copy(), out=out), "bias has shape"),
        (lambda out: tw.linear_logsumexp(X, W, softcap=-1, out=out), "softcap is -1"),
        (lambda out: tw.linear_logsumexp(X, W, activations="int8", out=out), "activations is"),
        (lambda out: tw.linear_cross_entropy(X, W, [0, 1, 5], out=out), r"targets\[2\] is 5"),
        (lambda out: tw.linear_cross_entropy(X, W, [0, -1, 0], out=out), r"targets\[1\] is -1"),
        (lambda out: tw.linear_cross_entropy(X, W, [[0, 1, 2]], out=out), "targets has shape"),
        (lambda _: tw.linear_topk(X, W, 6), "k is 6; it must be from 0 to w's 5 rows"),
        (lambda _: tw.linear_topk(X, W, -1), "k is -1"),
        (lambda _: tw.linear(X, W, lora=(B, A, 1)), r"must be \[rank, 8\] and \[5, rank\]"),
        (lambda _: tw.linear(X, W, lora=(A, B)), r"has 2 items; it must be \(a, b, scale\)"),
        (lambda _: tw.linear_cross_entropy(X[0], W, np.uint64(2**64 - 100)), "targets.0. is 9"),
        (lambda _: tw.linear(X, W, lora=(A, B, 1), pipeline="small"), "only schedule and workers"),
        (lambda _: tw.linear(X, (W, W), lora=(A, B, 1), epilogue=lambda g, u: g * u), "one matrix"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(call, words):
    out = np.full(3, 7, np.float32)
    with pytest.raises((ValueError, TypeError), match=words):
        call(out)
    assert (out == 7).all()


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("rows", "n", "rank"), [((), 3000, 8), ((2, 70), 1100, 17), ((3,), 5, 0)])
def test_a_low_rank_update_comes_before_the_rest_of_the_layer(format, rows, n, rank):
    x, bias, residual = random(*rows, 64), random(n), random(*rows, n)
    w, exact = weights_in(format, random(n, 64))
    a, b = random(rank, 64), random(n, rank, dtype=np.float16)
    expected = np.maximum(wide(x) @ (exact + 0.25 * wide(b) @ wide(a)).T + bias, 0) + residual
    options = {"activation": "relu", "residual": residual, "activations": "float"}
    for lora in ((a, b, 0.25), (tw.pack(a), tw.pack(b), 0.25)):
        np.testing.assert_allclose(tw.linear(x, w, bias, lora=lora, **options), expected, atol=2e-5)


def test_the_update_sees_x_before_it_is_quantised():
    x, w = random(4, 64), tw.quantize(random(48, 64), "q4_0")
    a, b = random(4, 64), random(48, 4)
    expected = wide(tw.linear(x, w)) + 2 * wide(x) @ wide(a).T @ wide(b).T
    np.testing.assert_allclose(tw.linear(x, w, lora=(a, b, 2)), expected, atol=2e-5)


def test_a_trace_has_one_launch_for_each(tmp_path):
    x, w = random(8, 64), tw.pack(random(4096, 64))
    with tw.trace(tmp_path / "trace.json"):
        tw.linear(x, w, lora=(random(4, 64), random(4096, 4), 1))
        tw.linear_topk(x, w, 3)
    events = json.loads((tmp_path / "trace.json").read_text())
    events = events["traceEvents"] if isinstance(events, dict) else events
    calls = [
        (one["name"], one["args"]["operations"]) for one in events if "m" in one.get("args", ())
    ]
    assert [name for name, _ in calls] == ["lora_linear", "linear_topk"]
    assert calls[1][1] == 2 * 8 * 64 * 4096
