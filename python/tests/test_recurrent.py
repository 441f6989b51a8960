"""The recurrent operators beside their recurrences in float64."""

import itertools

import ml_dtypes
import numpy as np
import pytest

import tilewright as tw


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def unit(x):
    return x / np.sqrt((x * x).sum(-1, keepdims=True) + 1e-6)


class DeltaRule:
    run = staticmethod(tw.gated_delta_rule)

    @staticmethod
    def draw(rng, tokens, heads=4, key=24, value=40):
        q, k = unit(normal(rng, 2, tokens, heads // 2, key))
        g, beta = rng.random((2, tokens, heads), np.float32)
        own = {"q": q, "k": k, "v": normal(rng, tokens, heads, value), "g": -g / 4, "beta": beta}
        return own, {}, (heads, key, value)

    @staticmethod
    def step(state, q, k, v, g, beta, scale=None, qk_l2norm=False):
        q, k = (np.repeat(unit(x) if qk_l2norm else x, len(v) // len(k), 0) for x in (q, k))
        state = state * np.exp(g)[:, None, None]
        state = state + k[:, :, None] * (beta[:, None, None] * (v[:, None] - k[:, None] @ state))
        return (q[:, None] @ state)[:, 0] * (scale or k.shape[1] ** -0.5), state


class Ssd:
    run = staticmethod(tw.ssd_scan)

    @staticmethod
    def draw(rng, tokens, heads=4, key=24, value=40):
        b, c = unit(normal(rng, 2, tokens, heads // 2, key))
        dt = rng.random((tokens, heads), np.float32)
        own = {"x": normal(rng, tokens, heads, value), "dt": dt, "b": b, "c": c}
        return (
            own,
            {"a": -rng.random(heads, np.float32), "d": normal(rng, heads)},
            (heads, value, key),
        )

    @staticmethod
    def step(state, x, dt, a, b, c, d=None):
        b, c = (np.repeat(one, len(x) // len(b), 0) for one in (b, c))
        state = state * np.exp(dt * a)[:, None, None] + (dt[:, None] * x)[..., None] * b[:, None]
        return (state @ c[..., None])[..., 0] + (
            0 if d is None else d.reshape(len(x), -1) * x
        ), state


class Convolution:
    run = staticmethod(tw.causal_conv1d)

    @staticmethod
    def draw(rng, tokens, heads=4, key=24, value=40):
        shared = {"weight": normal(rng, 300, 4), "bias": normal(rng, 300), "activation": "silu"}
        return {"x": normal(rng, tokens, 300)}, shared, (300, 3)

    @staticmethod
    def step(state, x, weight, bias, activation):
        window = np.concatenate([state, x[:, None]], 1)
        sums = (window[:, -4:] * weight.reshape(-1, 4)).sum(1) + bias
        return sums / (1 + np.exp(-sums)), window[:, 1:]


each_operator = pytest.mark.parametrize("operator", [DeltaRule, Ssd, Convolution])
each_scan = pytest.mark.parametrize("operator", [DeltaRule, Ssd])


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def cut(own, tokens):
    return {name: array[tokens] for name, array in own.items()}


def exact(operator, own, shared, state):
    own = {name: array.astype(np.float64) for name, array in own.items()}
    out, state = [], state.astype(np.float64)
    for token in range(len(next(iter(own.values())))):
        result, state = operator.step(state, **cut(own, token), **shared)
        out.append(result)
    return np.array(out), state


def assert_close(result, expected, share=4e-6):
    if expected.size:
        atol = share * np.abs(expected).max()
        np.testing.assert_allclose(result.astype(np.float64), expected, rtol=0, atol=atol)


def check(operator, own, shared, state, share=4e-6):
    out, last = operator.run(**own, **shared, state=state[None])
    expected, expected_last = exact(operator, own, shared, state)
    assert_close(out, expected, share)
    assert_close(last[0], expected_last, share)


@each_operator
@pytest.mark.parametrize("tokens", [0, 1, 3, 5, 32, 33, 150])
def test_outputs_and_states(operator, tokens, rng):
    own, shared, shape = operator.draw(rng, tokens)
    state = normal(rng, *shape)
    before = state.copy()
    check(operator, own, shared, state)
    check(operator, own, shared, np.ascontiguousarray(state.swapaxes(-1, -2)).swapaxes(-1, -2))
    assert np.array_equal(state, before)


@each_scan
@pytest.mark.parametrize("tokens", [1, 70])
def test_real_head_sizes(operator, tokens, rng):
    own, shared, shape = operator.draw(rng, tokens, 6, 128, 128)
    check(operator, own, shared, normal(rng, *shape))


@pytest.mark.parametrize("tokens", [2, 40])
def test_options(tokens, rng):
    own, _, shape = DeltaRule.draw(rng, tokens)
    own["k"] = own["k"] * 7
    check(DeltaRule, own, {"qk_l2norm": True, "scale": 3.0}, normal(rng, *shape))
    own, shared, shape = Ssd.draw(rng, tokens)
    for d in (None, normal(rng, 4, 40)):
        check(Ssd, own, shared | {"d": d}, normal(rng, *shape))
    own, shared, _ = Convolution.draw(rng, tokens)
    check(Convolution, own, shared | {"weight": shared["weight"][:, None]}, normal(rng, 300, 6))


@each_scan
def test_32k_tokens_with_gates_near_0_and_1(operator, rng):
    """The heads never forget, nearly never, at once, and now and then."""
    own, shared, shape = operator.draw(rng, 32768, 4, 16, 16)
    rare = np.where(rng.random(32768) < 0.02, -1e6, -1e-3)
    g = np.stack(np.broadcast_arrays(0, -1e-6, -200, rare), 1, dtype=np.float32)
    if operator is DeltaRule:
        own["g"], own["beta"] = g, np.round(own["beta"]).clip(1e-6, 1 - 1e-6)
    else:
        shared["a"], own["dt"] = np.float32([0, -1e-6, -200, -1e6]), np.ones_like(g)
        own["dt"][:, 3] = rare / -1e6
    check(operator, own, shared, normal(rng, *shape), 2e-5)


@pytest.mark.parametrize("tokens", [3, 40])
def test_a_gate_of_minus_infinity_clears_the_state(tokens, rng):
    own, shared, shape = DeltaRule.draw(rng, tokens)
    own["g"][1] = -np.inf
    check(DeltaRule, own, shared, normal(rng, *shape))


def test_positive_gates_grow_the_state_until_it_overflows(rng):
    own, shared, shape = DeltaRule.draw(rng, 32)
    own["g"][:] = 0.01
    check(DeltaRule, own, shared, normal(rng, *shape))
    own["g"][:] = 3
    _, last = DeltaRule.run(**own, **shared, state=normal(rng, 1, *shape) * 1e-3)
    assert not np.isfinite(last).any()


@each_operator
def test_a_batch_and_packed_sequences_give_each_its_own_bits(operator, rng):
    ends = [0, 1, 1, 70, 73, 120]
    own, shared, shape = operator.draw(rng, 120)
    states = normal(rng, 5, *shape)
    next(iter(own.values()))[72] = np.nan  # It must stay in its own sequence.
    out, last = operator.run(**cut(own, None), **shared, state=states, cu_seqlens=ends)
    for i, (begin, end) in enumerate(itertools.pairwise(ends)):
        alone = operator.run(**cut(own, slice(begin, end)), **shared, state=states[i : i + 1])
        np.testing.assert_array_equal(out[0, begin:end], alone[0])
        np.testing.assert_array_equal(last[i : i + 1], alone[1])

    batch = {name: array.reshape(3, 40, *array.shape[1:]) for name, array in own.items()}
    packed = operator.run(**own, **shared, cu_seqlens=np.arange(4) * 40)
    for result, expected in zip(operator.run(**batch, **shared), packed, strict=True):
        np.testing.assert_array_equal(result.reshape(expected.shape), expected)


@each_operator
def test_a_state_is_carried_in_place(operator, rng):
    own, shared, shape = operator.draw(rng, 90)
    expected, expected_state = exact(operator, own, shared, np.zeros(shape))
    out, state = operator.run(**cut(own, slice(50)), **shared)
    assert_close(out, expected[:50])
    for part in itertools.starmap(slice, itertools.pairwise([50, 51, 52, 55, 90])):
        out, same = operator.run(**cut(own, part), **shared, state=state, state_out=state)
        assert same is state
        assert_close(out, expected[part])
    assert_close(state[0], expected_state)


@each_operator
def test_bfloat16_inputs_are_summed_in_float32(operator, rng):
    own, shared, shape = operator.draw(rng, 50)
    own = {name: array.astype(ml_dtypes.bfloat16) for name, array in own.items()}
    out, state = operator.run(**own, **shared)
    assert out.dtype == ml_dtypes.bfloat16
    assert state.dtype == (out.dtype if operator is Convolution else np.float32)
    wide, _ = operator.run(**own, **shared, out_dtype=np.float32)
    assert_close(wide, exact(operator, own, shared, np.zeros(shape))[0])
    assert np.array_equal(out, wide.astype(out.dtype))


@each_operator
def test_a_graph_reads_the_lengths_at_each_replay(operator, rng):
    own, shared, shape = operator.draw(rng, 60)
    ends, state = np.array([0, 1, 2, 60]), normal(rng, 3, *shape)
    with tw.Graph() as graph:
        results = operator.run(**own, **shared, state=state, cu_seqlens=ends)
    for ends[1:3] in ([1, 2], [57, 57], [20, 59]):
        graph.replay()
        direct = operator.run(**own, **shared, state=state, cu_seqlens=ends)
        assert all(map(np.array_equal, results, direct))
    ends[1] = 61
    with pytest.raises(ValueError, match=r"cu_seqlens\[1\] is 61"):
        graph.replay()


@pytest.mark.parametrize(
    ("operator", "change", "words"),
    [
        (DeltaRule, lambda a: {"k": a["k"][:5]}, "same batch and tokens"),
        (DeltaRule, lambda a: {"v": a["v"][:, :3]}, "k's heads must divide v's"),
        (DeltaRule, lambda a: {"q": a["q"][..., :5]}, r"q has shape \[6, 2, 5\]"),
        (DeltaRule, lambda a: {"g": a["g"].T}, r"g has shape \[4, 6\]; it must be \[6, 4\]"),
        (DeltaRule, lambda a: {"scale": np.nan}, "scale is nan"),
        (DeltaRule, lambda a: {"state": a["state"].mT}, r"it must be \[1, 4, 24, 40\]"),
        (Ssd, lambda a: {"a": a["a"][:3]}, r"a has shape \[3\]"),
        (Ssd, lambda a: {"d": a["dt"]}, r"d has shape \[6, 4\]"),
        (Ssd, lambda a: {"cu_seqlens": [0, 5]}, "end with the 6 tokens"),
        (Ssd, lambda a: {"cu_seqlens": [0, 3, 6]}, r"state has shape \[1, "),
        (Ssd, lambda a: {"state_out": a["state"][:, ::-1]}, "state_out overlaps state"),
        (Convolution, lambda a: {"x": a["x"].T}, r"x is \[batch, tokens, channels\]"),
        (Convolution, lambda a: {"state": a["state"][..., :2]}, r"must be \[1, 300, 3\]"),
        (Convolution, lambda a: {"activation": "swiss"}, "swiss"),
    ],
)
def test_wrong_arguments_write_nothing(operator, change, words, rng):
    own, shared, shape = operator.draw(rng, 6)
    state = np.ones((1, *shape), np.float32)
    arguments = own | shared | {"state": state, "state_out": state}
    with pytest.raises(ValueError, match=words):
        operator.run(**arguments | change(arguments))
    assert (state == 1).all()
