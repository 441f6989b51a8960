"""The fused operators on the AI Core model, beside the CPU's."""

import json
import shlex
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import random

import tilewright as tw
from tilewright import aicore
from tilewright._cli import main

# The rounding of operands for the cube, relative to the largest result.
TOLERANCES = {"f32": 2e-5, "f16": 3e-3, "bf16": 2e-2}

dtypes = st.sampled_from(list(TOLERANCES))
chips = st.fixed_dictionaries(
    {
        "chip": st.sampled_from(aicore.CHIPS),
        "cores": st.integers(1, 5),
        "preload_stages": st.integers(0, 3),
        "shuffle_k": st.booleans(),
    }
)
seeded = settings(max_examples=40, deadline=None, derandomize=True)


def values(*shape, dtype="f32", seed=0, scale=1.0):
    kind = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}[dtype]
    return (np.random.default_rng([seed, *shape]).standard_normal(shape) * scale).astype(kind)


def assert_close(own, expected, tolerance):
    assert (own.shape, own.dtype) == (expected.shape, expected.dtype)
    own, expected = own.astype(np.float64), expected.astype(np.float64)
    finite = expected[np.isfinite(expected)]
    np.testing.assert_allclose(
        own, expected, rtol=0, atol=tolerance * np.abs(finite).max(initial=0)
    )


@seeded
@given(st.data(), dtypes, chips)
def test_attention_agrees_with_the_cpu(data, dtype, chip):
    size = lambda most: data.draw(st.integers(1, most))  # noqa: E731
    batch, kv_heads, group, queries, keys = size(2), size(2), size(3), size(150), size(600)
    heads, head = kv_heads * group, size(80)
    q = values(batch, queries, heads, head, dtype=dtype).swapaxes(1, 2)
    k = values(batch, kv_heads, keys, head, dtype=dtype, seed=1)
    v = values(batch, kv_heads, keys, size(80), dtype=dtype, seed=2)
    more = {
        "window": st.tuples(st.integers(-1, 99), st.integers(-1, 9)),
        "causal_align": st.just("bottom_right"),
        "softcap": st.just(2.0),
        "alibi_slopes": st.just(np.abs(values(heads, scale=0.05))),
        "sinks": st.just(values(heads)),
        "attn_mask": st.sampled_from([values(queries, keys) > 0, values(batch, 1, 1, keys)]),
    }
    options = data.draw(st.fixed_dictionaries({"is_causal": st.booleans()}, optional=more))
    options |= {"enable_gqa": True, "return_lse": True}
    chip |= {"schedule": data.draw(st.sampled_from(["auto", "data_parallel", "stream_k"]))}
    pairs = aicore.attention(q, k, v, **options, **chip), tw.attention(q, k, v, **options)
    for own, expected in zip(*pairs, strict=True):
        assert_close(own, expected, TOLERANCES[dtype])


@seeded
@given(
    st.lists(st.integers(1, 1500), min_size=1, max_size=4),
    st.sampled_from([1, 16, 48]),
    dtypes,
    chips,
)
def test_paged_decoding_agrees_with_the_cpu(lengths, block_size, dtype, chip):
    blocks = -(-max(lengths) // block_size)
    table = np.random.default_rng(0).permutation(len(lengths) * blocks).reshape(len(lengths), -1)
    cache = [values(table.size, block_size, 2, 32, dtype=dtype, seed=seed) for seed in (1, 2)]
    starts = np.cumsum([0, *(min(length, 1 + length % 3) for length in lengths)])
    arguments = (
        values(starts[-1], 6, 32, dtype=dtype),
        tuple(cache),
        table,
        np.array(lengths),
        starts,
    )
    assert_close(
        aicore.paged_attention(*arguments, **chip),
        tw.paged_attention(*arguments),
        TOLERANCES[dtype],
    )


def test_decoding_is_split_along_the_keys_and_gains_by_it():
    shape = {"batch": 1, "heads": 8, "q_len": 1, "kv_len": 32768, "head_dim": 128}
    split, whole = (
        aicore.simulate_attention(**shape, kv_heads=2, block_size=128, schedule=schedule)
        for schedule in ("auto", "data_parallel")
    )
    assert split.options.schedule == "stream_k"
    assert split.microseconds < whole.microseconds / 3
    assert split.bytes_from_gm >= 2 * 2 * 32768 * 128 * 2


@pytest.mark.parametrize("chip", aicore.CHIPS)
def test_attention_overlaps_its_stages_and_skips_hidden_keys(chip):
    dense, causal, serial = (
        aicore.simulate_attention(1, 8, 4096, 4096, 128, chip=chip, **options)
        for options in ({}, {"causal": True}, {"pipeline": "small"})
    )
    assert causal.microseconds < 0.7 * dense.microseconds
    assert dense.microseconds < 0.7 * serial.microseconds
    names = {span.name for span in dense.spans}
    assert ("L0C→UB" in names, "UB→L1" in names) == (chip == "ascend-950",) * 2


def fp8(matrix):
    scales = np.abs(matrix).max(1, keepdims=True) / 448
    return tw.pack_fp8((matrix / scales).astype(ml_dtypes.float8_e4m3fn), scales)


def with_zero_points(matrix, bits, groups):
    rng, (n, k) = np.random.default_rng(0), matrix.shape
    codes = rng.integers(-(1 << bits - 1), 1 << bits - 1, (n, k), dtype=np.int8)
    zeros = rng.integers(-3, 3, (n, groups), dtype=np.int8)
    return tw.pack_compressed_tensors(
        codes,
        np.abs(values(n, groups, scale=0.1 / 2**bits)),
        None,
        zeros,
        bits=bits,
        group_size=k // groups,
    )


INTEGERS = {
    **{
        name: lambda w, name=name: tw.quantize(w, name) for name in ("int8", "int4", "q8_0", "q4_0")
    },
    "uint4": lambda w: with_zero_points(w, 4, 2),
}
SMALL_FLOATS = {
    **{name: lambda w, name=name: tw.quantize(w, name) for name in ("mxfp8", "mxfp4", "fp8_e5m2")},
    "fp8_e4m3": fp8,
}
FORMATS = (
    INTEGERS
    | SMALL_FLOATS
    | {"uint8": lambda w: with_zero_points(w, 8, 1), "packed": tw.pack, "plain": np.copy}
)
schedules = st.sampled_from(["data_parallel", "stream_k", "single_core_split_k"])
tiles = st.sampled_from([None, (32, 48, 96)])


@pytest.mark.parametrize("name", FORMATS)
@settings(seeded, max_examples=8)
@given(st.integers(1, 150), st.integers(1, 300), st.integers(1, 5), dtypes, chips, schedules, tiles)
def test_a_linear_layer_agrees_with_the_cpu(name, m, n, steps, dtype, chip, schedule, tile):
    k = 128 * steps
    chip |= {"chip": "ascend-950"} if name in SMALL_FLOATS else {}
    chip |= {"preload_stages": None, "schedule": schedule, "l1_tile": tile}
    pair = tuple(FORMATS[name](values(n, k, seed=seed, scale=k**-0.5)) for seed in (1, 2))
    x, options = values(m, k, dtype=dtype), {"activations": "float"}
    for w, more in (
        (pair[0], {"bias": values(n), "activation": "gelu", "residual": values(m, n, dtype=dtype)}),
        (pair, {"epilogue": lambda a, b: tw.expr.silu(a) * b, "norm": tw.RMSNorm(values(k))}),
    ):
        expected = tw.linear(x, w, **options, **more)
        assert_close(aicore.linear(x, w, **options, **more, **chip), expected, TOLERANCES[dtype])


@pytest.mark.parametrize("name", INTEGERS)
@settings(seeded, max_examples=6)
@given(st.integers(1, 150), st.integers(1, 300), chips, schedules, tiles)
def test_int8_activations_have_a_scale_for_each_token(name, m, n, chip, schedule, tile):
    chip |= {"preload_stages": None, "schedule": schedule, "l1_tile": tile}
    x, w = values(m, 1280), INTEGERS[name](values(n, 1280, seed=1))
    scales = np.abs(x).max(1, keepdims=True) / np.float32(127)
    codes = tw.QuantizedActivations(np.rint(x * (1 / scales)).astype(np.int8), scales)
    expected = tw.linear(codes, w)
    assert_close(aicore.linear(codes, w, **chip), expected, 2e-5)
    assert_close(aicore.linear(x, w, activations="int8", **chip), expected, 2e-5)


@pytest.mark.parametrize("name", SMALL_FLOATS)
def test_the_950_multiplies_fp8_and_mx(name):
    x, w = values(70, 1280), SMALL_FLOATS[name](values(300, 1280, seed=1))
    blocks = x.reshape(70, -1, 32 if name.startswith("mx") else 1280)
    scales = np.abs(blocks).max(2, keepdims=True) / np.float32(448)
    scales = 2 ** np.ceil(np.log2(scales)) if name.startswith("mx") else scales
    rounded = (blocks * (1 / scales)).astype(ml_dtypes.float8_e4m3fn).astype(np.float32) * scales
    own = aicore.linear(x, w, activations="fp8", chip="ascend-950")
    assert_close(own, tw.linear(rounded.reshape(x.shape), w, activations="float"), 2e-5)
    with pytest.raises(ValueError, match="atlas-a2 has neither FP8 nor the MX"):
        aicore.linear(x, w)


def test_narrower_types_take_less_time():
    def time(m, **options):
        return aicore.simulate(m, 4096, 4096, chip="ascend-950", **options).microseconds

    for options in (
        {"weights": "int8"},
        {"dtype": "mxfp8"},
        {"weights": "mxfp4", "activations": "fp8"},
    ):
        assert time(4096, **options) < 0.7 * time(4096)
    assert time(16, weights="int8", dtype="int8") < 0.8 * time(16, layout_b="col")


def network(experts, hidden, inner, dtype, seed=0):
    return {
        "gate_up": values(experts, 2 * inner, hidden, dtype=dtype, seed=seed, scale=hidden**-0.5),
        "down": values(experts, hidden, inner, dtype=dtype, seed=seed, scale=inner**-0.5),
        "up_bias": values(experts, inner, seed=seed),
        "down_bias": values(experts, hidden, seed=seed),
    }


def routes(tokens, experts, seed=0):
    ids = np.random.default_rng(seed).integers(-1, experts + 1, (tokens, 3))
    weights = np.where((ids < 0) | (ids == experts), np.nan, values(tokens, 3, seed=seed))
    return {"topk_ids": ids, "topk_weights": weights.astype(np.float32)}


@seeded
@given(st.integers(0, 200), st.integers(1, 1200), st.integers(1, 300), st.booleans(), dtypes, chips)
def test_the_ffn_and_the_moe_agree_with_the_cpu(tokens, hidden, inner, gated, dtype, chip):
    x, own = values(tokens, hidden, dtype=dtype), network(3, hidden, inner, dtype)
    options = {
        "residual": x,
        "norm": tw.LayerNorm(values(hidden), values(hidden)) if gated else None,
    }
    moe = own | routes(tokens, 3) | options
    assert_close(aicore.moe(x, **moe, **chip), tw.moe(x, **moe), TOLERANCES[dtype])
    gate, up = np.split(own["gate_up"][0], 2)
    options |= {"gate": gate if gated else None, "up_bias": own["up_bias"][0], "activation": "gelu"}
    arguments = x, up, own["down"][0]
    assert_close(
        aicore.ffn(*arguments, **options, **chip), tw.ffn(*arguments, **options), TOLERANCES[dtype]
    )


@pytest.mark.parametrize(("activations", "tolerance"), [("float", 2e-5), ("int8", 0.03)])
def test_experts_may_be_quantised(activations, tolerance):
    x, own = values(40, 256), network(3, 256, 128, "f32") | routes(40, 3)
    own |= {name: [tw.quantize(one, "int4") for one in own[name]] for name in ("gate_up", "down")}
    assert_close(
        aicore.moe(x, **own, activations=activations),
        tw.moe(x, **own, activations="float"),
        tolerance,
    )


def ranks_and_results(operator, sizes, n, k, dtype):
    """Returns each rank's arguments, and what the CPU's operators give for them."""
    team, rng = len(sizes), np.random.default_rng(0)
    terms = {"activation": "silu", "bias": values(n)}
    weights = lambda *shape, seed: values(*shape, dtype=dtype, seed=seed, scale=k**-0.5)  # noqa: E731
    xs = [values(rows, k, dtype=dtype, seed=rank) for rank, rows in enumerate(sizes)]
    if operator == "all_gather_matmul":
        ranks = [{"x": x, "w": weights(n, k, seed=rank)} | terms for rank, x in enumerate(xs)]
        return ranks, [tw.linear(np.concatenate(xs), one["w"], **terms) for one in ranks]
    if "reduce" in operator:
        xs = [values(sizes[0], k + rank, dtype=dtype) for rank in range(team)]
        ws = [weights(n, k + rank, seed=1) for rank in range(team)]
        whole = tw.linear(np.hstack(xs), np.hstack(ws), **terms)
        results = [whole] * team if operator == "matmul_all_reduce" else np.array_split(whole, team)
        return [{"x": x, "w": w} | terms for x, w in zip(xs, ws, strict=True)], results

    experts = team + 1
    shares = np.split(np.arange(experts), np.sort(rng.integers(0, experts + 1, team - 1)))
    if operator == "moe":
        every = network(experts, k, n, dtype)
        own = [{"x": x, "residual": x} | routes(len(x), experts, rank) for rank, x in enumerate(xs)]
        held = [{name: one[share] for name, one in every.items()} for share in shares]
        return [a | b for a, b in zip(own, held, strict=True)], [
            tw.moe(**one, **every) for one in own
        ]

    w, bias = weights(experts, n, k, seed=0), values(experts, n)
    counts = [rng.multinomial(rows, np.ones(experts) / experts) for rows in sizes]
    rows = [np.split(x, np.cumsum(own)[:-1]) for x, own in zip(xs, counts, strict=True)]
    products = [[tw.linear(part, w[e], bias[e]) for e, part in enumerate(own)] for own in rows]

    def at_sites(parts):
        return [
            np.concatenate([parts[0][0][:0], *(own[e] for e in share for own in parts)])
            for share in shares
        ]

    gathers = operator == "all_to_all_grouped_matmul"
    ranks = [
        {"x": x, "w": w[share], "bias": bias[share], "counts": own}
        for x, share, own in zip(xs if gathers else at_sites(rows), shares, counts, strict=True)
    ]
    return ranks, at_sites(products) if gathers else [*map(np.concatenate, products)]


@pytest.mark.parametrize("operator", aicore.OPERATORS)
@settings(seeded, max_examples=15)
@given(st.data(), st.lists(st.integers(0, 140), min_size=2, max_size=8), dtypes, chips)
def test_a_distributed_operator_agrees_with_the_cpu(operator, data, sizes, dtype, chip):
    n, k = (data.draw(st.sampled_from(own)) for own in ([1, 40, 530], [1, 33, 200]))
    more = {
        "interval": st.sampled_from([3, 16, 50]),
        "comm_cores": st.integers(1, 2 * chip["cores"]),
        "comm_swizzle": st.tuples(st.integers(1, 3), st.integers(0, 1)),
        "payload": st.just("exact"),
    }
    ranks, expected = ranks_and_results(operator, sizes, n, k, dtype)
    results = aicore.distributed(
        operator, ranks, **chip, **data.draw(st.fixed_dictionaries({}, optional=more))
    )
    assert [one.shape for one in results] == [one.shape for one in expected]
    assert_close(np.concatenate(results), np.concatenate(expected), TOLERANCES[dtype])


@pytest.mark.parametrize("operator", aicore.OPERATORS)
def test_transfers_are_hidden_behind_enough_work(operator):
    shapes = {"matmul_all_reduce": (4096, 2048, 8192), "matmul_reduce_scatter": (4096, 2048, 8192)}
    shape = shapes.get(
        operator, (1024, 4096, 2048) if operator == "all_gather_matmul" else (4096, 8192, 8192)
    )
    run = aicore.simulate_distributed(operator, *shape, ranks=4)
    assert run.hidden > 0.6
    slow = aicore.simulate_distributed(operator, *shape, ranks=4, link_gigabytes_a_second=1)
    assert slow.hidden < 0.3
    assert slow.microseconds > slow.bytes_on_links / slow.cards / 3 / 1e3


def test_cores_share_a_link_and_a_swizzle_spreads_them_over_all():
    def time(**options):
        return aicore.simulate_distributed(
            "all_gather_matmul", 2048, 128, 4096, ranks=8, hidden=False, **options
        ).microseconds

    assert time(comm_swizzle=(1, 1)) > 2 * time()
    assert time(comm_cores=1) > 3 * time()


def test_the_trace_shows_every_card(tmp_path):
    run = aicore.simulate_distributed("matmul_all_reduce", 512, 512, 512, ranks=3, cores=2)
    run.save_trace(tmp_path / "run.json")
    events = json.loads((tmp_path / "run.json").read_text())["traceEvents"]
    names = {one["args"]["name"] for one in events if one["name"] == "process_name"}
    assert len(names) == 3 * 2 * 3
    assert "cube core 1 of card 2 (model of atlas-a2)" in names
    assert run.bytes_on_links == 2 * 2 * 512 * 512 * 2


def test_tune_searches_the_communication_and_prints_its_command(capsys):
    words = "tune 512x256x512 --chip atlas-a2 --cores 4 --operator all_gather_matmul --ranks 4"
    assert main([*words.split(), "--seconds", "600", "--json"]) == 0
    (row,) = json.loads(capsys.readouterr().out)["rows"]
    assert row["microseconds"] < 0.97 * row["untuned_microseconds"]
    assert main(words.split()) == 0
    assert main([*shlex.split(capsys.readouterr().out.splitlines()[-1])[1:], "--json"]) == 0
    again = json.loads(capsys.readouterr().out)
    assert (again["microseconds"], again["hidden"]) == (row["microseconds"], row["hidden"])


@pytest.mark.parametrize(
    "flags",
    [
        "--operator attention --heads 4 --kv-heads 2 --causal",
        "--operator attention --block-size 16",
        "--operator ffn --weights int4",
        "--operator moe --experts 4",
        "--dtype mxfp4 --chip ascend-950",
        *(f"--operator {name} --ranks 2 --cores 2" for name in aicore.OPERATORS),
    ],
)
def test_the_simulate_command_draws_each_operator(flags, tmp_path, capsys):
    assert (
        main(["simulate", "64x256x128", *flags.split(), "--plot", str(tmp_path / "run.svg")]) == 0
    )
    text = capsys.readouterr().out
    assert "µs, modelled" in text
    assert set("░▒▓█") & set(text)
    assert "modelled" in (tmp_path / "run.svg").read_text()


@pytest.mark.parametrize(
    "simulate",
    [
        lambda **more: aicore.simulate(8192, 8192, 8192, **more),
        lambda **more: aicore.simulate_attention(1, 6, 8192, 8192, 128, causal=True, **more),
        lambda **more: aicore.simulate_ffn(3072, 4096, 8192, **more),
        lambda **more: aicore.simulate_distributed(
            "all_gather_matmul", 4096, 8192, 4096, ranks=2, hidden=False, **more
        ),
    ],
)
def test_a_sample_of_a_large_shape_gives_about_its_whole_time(simulate):
    sample, whole = simulate(), simulate(sample=False)
    assert sample.cards * sample.traced_microseconds < 0.9 * whole.cards * whole.traced_microseconds
    assert sample.microseconds == pytest.approx(whole.microseconds, rel=0.05)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: aicore.simulate_attention(1, 3, 8, 8, 8, kv_heads=2), "2 heads must divide"),
        (lambda: aicore.simulate_attention(1, 1, -1, 8, 8), "q_len is -1"),
        (
            lambda: aicore.simulate_attention(1, 1, 512, 512, 128, l1_tile=(256, 256, 64)),
            "overflow L0C",
        ),
        (lambda: aicore.simulate_ffn(512, 4096, 512, l1_tile=(128, 256, 2048)), "overflow L1"),
        (lambda: aicore.simulate_ffn(8, 8, 8, l0a_stages=1), "l0a_stages is for a product"),
        (lambda: aicore.simulate_ffn(8, 8, 8, interval=8), "for a distributed operator"),
        (lambda: aicore.simulate_moe(8, 8, 8, top_k=9), "top_k is 9"),
        (lambda: aicore.simulate(8, 8, 8, weights="q4_k"), "weights is 'q4_k'"),
        (lambda: aicore.simulate_distributed("gather", 8, 8, 8, ranks=2), "operator is 'gather'"),
        (lambda: aicore.simulate_distributed("moe", 8, 8, 8, ranks=9), "from 2 to 8"),
        (
            lambda: aicore.simulate_distributed("moe", 8, 8, 8, ranks=2, comm_cores=41),
            "comm_cores is 41",
        ),
        (
            lambda: aicore.linear(random(2, 64), tw.pack_gguf(bytes(8 * 40), "Q4_1", (8, 64))),
            "weights are q4_1",
        ),
        (lambda: aicore.ffn(random(2, 8), random(4, 8), random(8, 5)), "down has shape"),
        (
            lambda: aicore.distributed(
                "matmul_all_reduce", [{"x": random(m, 8), "w": random(4, 8)} for m in (2, 6)]
            ),
            "rank 0's x has 2 rows",
        ),
    ],
)
def test_a_wrong_call_is_named(call, words):
    with pytest.raises((TypeError, ValueError), match=words):
        call()


@pytest.mark.parametrize("kind", [tw.RMSNorm, tw.LayerNorm])
def test_a_norm_survives_squares_that_overflow(kind):
    x, w = values(3, 40), values(5, 40, seed=1)
    x[1] *= 1e25
    norm = kind(np.ones(40, np.float32))
    assert_close(aicore.linear(x, w, norm=norm), tw.linear(x, w, norm=norm), 2e-5)


def test_partial_sums_travel_as_f32():
    x, w = np.full((4, 16), 100, np.float16), np.full((8, 16), 100, np.float16)
    less = -w
    less[:, 0] += 1
    results = aicore.distributed("matmul_all_reduce", [{"x": x, "w": w}, {"x": x, "w": less}])
    assert np.array_equal(results, np.full((2, 4, 8), 100))


def test_dtype_is_checked_against_the_input():
    q = values(1, 1, 4, 16, dtype="f16")
    assert np.array_equal(aicore.attention(q, q, q, dtype="f16"), aicore.attention(q, q, q))
    with pytest.raises(TypeError, match=r"query is .*16; it must be .*f32.* as dtype says"):
        aicore.attention(q, q, q, dtype="f32")


@pytest.mark.parametrize("kind", ["A2 products", "950 products"])
def test_the_median_error_on_more_published_products(kind, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts")
    from aicore_timings import errors, other_rows

    rows = [row for row in other_rows() if row.kind == kind]
    assert len(rows) > 20
    assert np.median(np.abs(np.expm1(errors(rows)))) <= 0.12


@pytest.mark.parametrize("chip", aicore.CHIPS)
@pytest.mark.parametrize("dtype", ["f32", "f16"])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_hidden_value_has_no_effect(chip, dtype, bad):
    q, k, v = (values(1, 2, 40, 16, dtype=dtype, seed=seed) for seed in range(3))
    v[0, 0, 30, :3] = bad
    for options in ({"is_causal": True}, {"attn_mask": np.arange(40)[None] != 30}):
        own, expected = (
            aicore.attention(q, k, v, chip=chip, **options),
            tw.attention(q, k, v, **options),
        )
        assert np.isfinite(own[0, 0, :30]).all()
        np.testing.assert_allclose(own, expected, atol=TOLERANCES[dtype] * 3)
