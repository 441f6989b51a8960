"""The fused FFN."""

import numpy as np
import pytest
from attention_reference import assert_close
from checkpoints import FORMATS, INTEGER_FORMATS
from ffn_reference import exact_ffn
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import ACTIVATIONS, DTYPES, SCHEDULES, random, run_python, wide
from strategies import WORKERS, poisoned, restride

import tilewright as tw


def layers(size, inner, dtype=np.float32):
    shapes = {"up": (inner, size), "down": (size, inner), "gate": (inner, size)}
    return {
        name: (random(*shape, seed=i) / shape[1] ** 0.5).astype(dtype)
        for i, (name, shape) in enumerate(shapes.items())
    }


@settings(max_examples=400)
@given(st.data())
def test_any_shape_stride_and_option(data):
    draw = data.draw
    size, inner, output = (draw(st.sampled_from([0, 1, 17, 64, 96, 130, 333])) for _ in range(3))
    tokens = draw(st.lists(st.integers(0, 12), max_size=2) | st.just([70]))
    dtype, gated = draw(st.sampled_from(DTYPES)), draw(st.booleans())

    def weights(n, k, seed):
        values = random(n, k, dtype=draw(st.sampled_from([dtype, dtype, *DTYPES])), seed=seed)
        form = draw(st.sampled_from(["plain", "packed", "int8", "fp8"]))
        if form == "plain" or n * k == 0:
            return restride(draw, values)
        return tw.pack(values) if form == "packed" else tw.quantize(values, form)

    def bias(n, seed):
        return restride(draw, random(n, dtype=dtype, seed=seed)) if draw(st.booleans()) else None

    x = restride(draw, (random(*tokens, size) / 4).astype(dtype))
    options = {
        "up": weights(inner, size, 1),
        "down": weights(output, inner, 2),
        "gate": weights(inner, size, 3) if gated else None,
        "activation": draw(st.sampled_from(list(ACTIVATIONS))),
        "gate_bias": bias(inner, 4) if gated else None,
        "up_bias": bias(inner, 5),
        "down_bias": bias(output, 6),
    }
    exact, tolerance = exact_ffn(x, **options)
    out, residual = poisoned(draw, exact.shape, dtype), None
    if draw(st.booleans()):
        out[...] = random(*exact.shape)
        exact, residual = exact + wide(out), out
        tolerance = tolerance + 2.0**-23 * np.abs(exact)
    choice = {
        "schedule": draw(st.sampled_from(SCHEDULES)),
        "workers": draw(WORKERS),
        "tile": draw(st.none() | st.tuples(st.integers(1, 40), st.sampled_from([32, 96]))),
    }
    tw.ffn(x, **options, **choice, residual=residual, activations="float", out=out)
    assert_close(out, (exact, tolerance))


@pytest.mark.parametrize("tokens", [1, 40, 1200])
def test_the_planners_own_tiles(tokens):
    x, weights = random(tokens, 96), layers(96, 2500)
    packed = {name: tw.pack(values) for name, values in weights.items()}
    for given_weights in (weights, packed):
        assert_close(tw.ffn(x, **given_weights), exact_ffn(x, **weights))


@pytest.mark.parametrize("tokens", [1, 9, 300])
@pytest.mark.parametrize("name", FORMATS)
def test_every_format(name, tokens):
    up, down = FORMATS[name](768, 256)[0], FORMATS[name](40, 768)[0]
    gate = FORMATS["Q4_K"](768, 256)[0]
    x = random(tokens, 256) / 64
    for workers in (None, 5):
        out = tw.ffn(x, up, down, gate=gate, activations="float", workers=workers)
        assert_close(out, exact_ffn(x, up, down, gate=gate))


@pytest.mark.parametrize("tokens", [1, 9])
@pytest.mark.parametrize("name", INTEGER_FORMATS)
def test_quantised_activations_are_those_of_the_separate_products(name, tokens, batch_invariant):
    gate, up = FORMATS[name](1536, 256)[0], FORMATS[name](1552, 256)[0][16:]
    down, x, int8 = FORMATS[name](40, 1536)[0], random(tokens, 256) / 64, {"activations": "int8"}
    hidden = tw.linear(x, gate, activation="relu", **int8) * tw.linear(x, up, **int8)
    out = tw.ffn(x, up, down, gate=gate, activation="relu", **int8)
    tolerance = 2.0**-20 * (np.abs(hidden) @ np.abs(down.dequantize()).T)
    assert_close(out, (wide(tw.linear(hidden, down, **int8)), tolerance))


def test_a_float_up_does_not_spoil_the_gates_quantised_activations():
    x, weights = random(9, 64), layers(64, 128, np.float16)
    gate = tw.quantize(weights["gate"], "q8_0")
    up = weights["up"].repeat(2, 1)[:, ::2]  # With no contiguous axis, it needs scratch memory.
    hidden = tw.linear(x, gate, activation="relu") * tw.linear(x, up)
    out = tw.ffn(x, up, weights["down"], gate=gate, activation="relu", tile=(9, 32), workers=1)
    assert_close(out, (hidden @ wide(weights["down"]).T, 1e-6))


def test_a_users_own_gate_gets_both_results_with_their_biases():
    x, weights, (first, second, scale) = random(7, 32), layers(32, 200), random(3, 200)

    def gate(g, u):
        return tw.expr.relu(g) * u * tw.expr.per_column(scale)

    biases = {"gate_bias": first, "up_bias": second}
    out = tw.ffn(x, **weights, **biases, activation=gate, tile=(4, 32), workers=3)
    scaled = weights | {"down": wide(weights["down"]) * scale}
    assert_close(out, exact_ffn(x, **scaled, **biases, activation="relu"))

    out = tw.ffn(x, weights["up"], weights["down"], activation=lambda u: tw.expr.relu(u) * u)
    assert_close(out, exact_ffn(x, **weights | {"gate": weights["up"]}, activation="relu"))


def test_a_norm_first_and_the_input_as_the_residual():
    x, weights, gain = random(30, 64), layers(64, 200), random(64)
    out = tw.ffn(x, **weights, norm=tw.RMSNorm(gain), residual=x)
    assert np.array_equal(out, tw.ffn(tw.rms_norm(x, gain), **weights, residual=x))


def test_nan_stays_in_its_token_and_runs_repeat_their_bits():
    x, weights = random(9, 64), layers(64, 3000)
    clean = tw.ffn(x, **weights, workers=5)
    x[4, 0] = clean[4] = np.nan
    for _ in range(20):
        assert np.array_equal(tw.ffn(x, **weights, workers=5), clean, equal_nan=True)


@pytest.mark.parametrize("form", ["plain", "q8_0"])
def test_in_batch_invariant_mode_a_token_has_the_same_bits_alone(form, batch_invariant):
    x, weights = random(600, 64), layers(64, 2560)
    if form != "plain":
        weights = {name: tw.quantize(values, form) for name, values in weights.items()}
    whole = tw.ffn(x, **weights)
    for rows, workers in [
        (slice(5, 6), 4),
        (slice(100, 140), 1),
        (slice(0, 600), 7),
        (slice(7, 9), 3),
        (slice(0, 500), 2),
    ]:
        assert np.array_equal(tw.ffn(x[rows], **weights, workers=workers), whole[rows])


def test_many_tokens_take_no_memory_for_their_intermediate():
    script = """
import resource, numpy as np, tilewright as tw
x, out = np.ones((2, 65536, 8), np.float32)
up = np.ones((4096, 8), np.float32)
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
tw.ffn(x, up, up.T, activation="relu", out=out)
assert np.all(out == 32768)
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
"""
    run = run_python("-c", script, TILEWRIGHT_NUM_THREADS="2")
    assert run.returncode == 0, run.stderr
    assert int(run.stdout) < 32 << 10  # KiB. The intermediate would take 1 GiB.


X, LAYERS = random(3, 8), layers(8, 12)


@pytest.mark.parametrize(
    ("message", "changes"),
    [
        (r"up has shape \[12, 7\]", {"up": random(12, 7)}),
        (r"gate has shape \[11, 8\]", {"gate": random(11, 8)}),
        (r"down has shape \[8, 11\]", {"down": random(8, 11)}),
        (r"up has shape \[1, 12, 8\]", {"up": random(1, 12, 8)}),
        (r"up_bias has shape \[8\]", {"up_bias": random(8)}),
        (r"down_bias has shape \[12\]", {"down_bias": random(12)}),
        ("there is no gate", {"gate": None, "gate_bias": random(12)}),
        ("residual has shape", {"residual": random(2, 8)}),
        ("activation is 'swish'", {"activation": "swish"}),
        ("must only be read, and broadcast", {"activation": lambda g, u: g * u * random(3, 12)}),
        ("activations is 'int8'", {"activations": "int8"}),
        ("schedule is 'fast'", {"schedule": "fast"}),
        ("out overlaps x", {"out": X}),
    ],
)
def test_a_wrong_argument_is_named_and_nothing_is_written(message, changes):
    out = np.full(X.shape, 7, np.float32)
    with pytest.raises(ValueError, match=message):
        tw.ffn(X, **LAYERS | {"out": out} | changes)
    assert np.all(out == 7)
