import itertools
from functools import partial

import ml_dtypes
import numpy as np
from ffn_reference import exact_moe, values_of
from reference import ACTIVATIONS, DTYPES, assert_product, random, wide

import tilewright as tw
from ranks import on_team
from ranks.collectives import assert_same
from tilewright import dist

WAYS = [{}, {"cluster": (5, 64)}, {"comm_workers": 1}, {"cluster": (16, 128), "comm_workers": 2}]
SHAPES = [(1, 64, 96), (0, 8, 8), (5, 0, 8), (6, 9, 0), (37, 203, 131), (300, 520, 64)]
FLOATS = dict(zip(("f32", "f16", "bf16"), DTYPES, strict=True))
silu = ACTIVATIONS["silu"]


def share(team, array, axis=0):
    return np.array_split(array, team.size, axis)[team.rank]


def same_everywhere(team, array):
    for theirs in team.all_gather(array[None]):
        assert_same(theirs, array)


def check_reductions(team):
    for (m, n, k), dtype, way in itertools.product(SHAPES, DTYPES, WAYS):
        x, w = random(m, k, dtype=dtype), random(n, k, dtype=dtype, seed=1)
        own = share(team, x, 1), share(team, w, 1)
        total = dist.matmul_all_reduce(team, *own, **way)
        assert_product(total, x, w.T)
        same_everywhere(team, total)
        assert_product(dist.matmul_reduce_scatter(team, *own, **way), share(team, x), w.T)

    x, w = random(5, 9, 70)[:, ::2], random(150, 70, seed=1)
    own = share(team, x, 2), share(team, w, 1)
    for way in WAYS:
        assert_product(dist.matmul_all_reduce(team, *own, **way), x, w.T)
        assert_product(dist.matmul_reduce_scatter(team, *own, **way), share(team, x), w.T)
    assert_product(dist.matmul_all_reduce(team, own[0][0, 0], own[1]), x[0, 0], w.T)


def check_reductions_epilogues(team):
    x, w = random(67, 90), random(200, 90, seed=1)
    bias, residual, scale = random(200), random(67, 200, seed=2), random(67, 200, seed=3)
    own, norm = (share(team, x, 1), share(team, w, 1)), tw.RMSNorm(random(200, seed=4))
    for way, (operator, mine) in itertools.product(
        WAYS,
        [
            (dist.matmul_all_reduce, lambda a: a),
            (dist.matmul_reduce_scatter, lambda a: share(team, a)),
        ],
    ):
        terms, stream = np.zeros_like(scale), mine(residual).copy()
        options = {
            "before": lambda acc, terms=terms: tw.expr.store(acc, terms) * scale,
            "activation": "silu",
            "epilogue": lambda acc: acc * 0.5,
        }
        normed, total = operator(
            team, *own, bias, residual=stream, residual_out=stream, norm=norm, **options, **way
        )
        assert total is stream
        assert_product(terms, own[0], own[1].T)
        then = lambda sums, mine=mine: (silu(sums * mine(scale) + bias) + mine(residual)) / 2  # noqa: E731
        assert_product(total, mine(x), w.T, then, gain=2)
        assert_same(normed, tw.rms_norm(total, norm.weight))
        assert_same(
            operator(team, *own, norm=norm, **way),
            tw.rms_norm(operator(team, *own, **way), norm.weight),
        )
        both = operator(team, own[0], (own[1], 3 * own[1]), before=lambda a, b: b - a, **way)
        assert_product(both, mine(x), w.T, lambda sums: 2 * sums, gain=4)


def check_gathers(team):
    for (m, n, k), dtype, way in itertools.product(SHAPES, DTYPES, WAYS):
        x, w = random(m, k, dtype=dtype), share(team, random(n, k, dtype=dtype, seed=1))
        cuts = np.sort(np.random.default_rng(m).integers(0, m + 1, team.size - 1))
        result, gathered = dist.all_gather_matmul(
            team, np.split(x, cuts)[team.rank], w, return_gathered=True, **way
        )
        assert_product(result, x, w.T)
        assert_same(gathered, x)

    x, w = random(11, 3, 70), random(50, 70, seed=team.rank)
    bias, residual = random(50), random(11, 3, 50)
    for way in WAYS:
        result = dist.all_gather_matmul(
            team, share(team, x), w, bias, activation="silu", residual=residual, **way
        )
        assert_product(result, x, w.T, lambda sums: silu(sums + bias) + residual, gain=2)
        both = dist.all_gather_matmul(
            team, share(team, x), (w, 3 * w), epilogue=lambda a, b: b - a, **way
        )
        assert_product(both, x, w.T, lambda sums: 2 * sums, gain=4)


def check_all_to_alls(team):
    for (experts, most), dtype, way in itertools.product(
        [(1, 9), (3, 40), (19, 4)], DTYPES[::2], WAYS
    ):
        counts = np.random.default_rng(experts).integers(0, most, (team.size, experts))
        counts[1:2] = counts[:, 1:2] = 0
        xs = [random(counts[r].sum(), 72, dtype=dtype, seed=r) for r in range(team.size)]
        up, down = random(experts, 136, 72, dtype=dtype), random(experts, 72, 136, dtype=dtype)
        bias, mine = random(experts, 136), share(team, np.arange(experts))
        pieces = [np.split(x, own.cumsum()) for x, own in zip(xs, counts, strict=True)]

        hidden, gathered, came = dist.all_to_all_grouped_matmul(
            team,
            xs[team.rank],
            up[mine],
            counts[team.rank],
            bias=bias[mine],
            return_gathered=True,
            return_counts=True,
            **way,
        )
        assert came.tolist() == counts[:, mine].T.tolist()
        assert_same(gathered, np.concatenate([xs[0][:0], *(p[e] for e in mine for p in pieces)]))
        for e, rows in zip(
            mine, np.split(np.arange(len(hidden)), came.sum(1).cumsum()), strict=False
        ):
            assert_product(
                hidden[rows], gathered[rows], up[e].T, lambda s, b=bias[e]: s + b, gain=1
            )

        widened = np.tile(gathered, 2)[:, :136]
        x, ends = xs[team.rank], counts[team.rank].cumsum()
        back = dist.grouped_matmul_all_to_all(
            team,
            widened,
            down[mine],
            counts[team.rank],
            bias=bias[mine, :72],
            residual=x,
            after=lambda s: -s,
            **way,
        )
        assert back.shape == x.shape
        for e, (result, sent) in enumerate(
            zip(np.split(back, ends[:-1]), pieces[team.rank], strict=False)
        ):
            added = bias[e, :72] + wide(sent)
            assert_product(
                result, np.tile(sent, 2)[:, :136], down[e].T, lambda s, a=added: -s - a, gain=2
            )


def check_moe(team):
    usual = itertools.product([(1, 3), (5, 70), (24, 9)], DTYPES[::2], WAYS)
    for (experts, tokens), dtype, way in [*usual, ((512, 40), DTYPES[2], WAYS[0])]:
        gate_up, down = (random(experts, *shape, dtype=dtype) for shape in ((192, 64), (64, 96)))
        biases = {"gate_bias": random(experts, 96), "down_bias": random(experts, 64)}
        x = random(0 if team.rank == 1 else tokens + team.rank, 64, dtype=dtype, seed=team.rank)
        ids = np.random.default_rng(team.rank).integers(-1, experts + 1, (len(x), 3))
        weights, mine = random(len(x), 3), share(team, np.arange(experts))
        own = {name: bias[mine] for name, bias in biases.items()}
        result = dist.moe(
            team,
            x,
            gate_up[mine],
            down[mine],
            ids,
            weights,
            residual=x,
            out_dtype="f32",
            **own,
            **way,
        )
        exact, tolerance = exact_moe(x, gate_up, down, ids, weights, **biases)
        assert np.all(np.abs(result - exact - wide(x)) <= tolerance + 2.0**-22)


def assert_close(result, expected, share):
    np.testing.assert_allclose(result, expected, atol=share * np.abs(expected).max())


def in_format(name, w):
    return tw.pack(w.astype(FLOATS[name])) if name in FLOATS else tw.quantize(w, name)


def check_formats(team):
    x, w = random(21, 256, seed=team.rank), random(2 * team.size, 80, 256, seed=1)
    everyone = team.all_gather(x)
    for name, way in itertools.product(
        ["bf16", "f16", "q4_0", "q8_0", "int8", "int4", "fp8", "mxfp4"], WAYS[:2]
    ):
        pack = partial(in_format, name)
        packed = pack(w)
        own, options = packed[team.rank], way | {"activations": "float"}
        assert_product(dist.all_gather_matmul(team, x, own, **options), everyone, values_of(own).T)
        whole = (
            np.hstack(np.split(everyone, team.size)),
            np.hstack(values_of(packed)[: team.size]).T,
        )
        assert_product(dist.matmul_all_reduce(team, x, own, **options), *whole)

        # Where K is cut, activations that are quantised get a scale for each part.
        close = partial(assert_close, share=2e-5 if not way or name in FLOATS else 0.02)
        close(dist.all_gather_matmul(team, x, own, **way), tw.linear(everyone, own))
        close(dist.matmul_all_reduce(team, x, own, **way), team.all_reduce(tw.linear(x, own)))
        counts, mine = np.arange(2 * team.size) == 1, packed[2 * team.rank : 2 * team.rank + 2]
        there, came = dist.all_to_all_grouped_matmul(
            team, x, mine, 21 * counts, return_gathered=True, **way
        )
        close(
            dist.grouped_matmul_all_to_all(team, came, mine, 21 * counts, **way),
            tw.linear(x, packed[1]),
        )
        if team.rank == 0:
            close(there, tw.linear(everyone, packed[1]))

        experts = pack(random(team.size, 256, 256)), pack(random(team.size, 256, 128))
        routes, norm = tw.route(x[:, : team.size], 1), tw.RMSNorm(random(256, seed=team.rank))
        held = (layer[team.rank : team.rank + 1] for layer in experts)
        result = dist.moe(team, x, *held, *routes, norm=norm, **options)
        all_on_the_first = (layer[: 0 if team.rank else None] for layer in experts)
        assert_close(
            dist.moe(team, x, *all_on_the_first, *routes, norm=norm, **options), result, 2e-5
        )
        assert_close(result, tw.moe(x, *experts, *routes, norm=norm, activations="float"), 2e-5)


def check_payloads(team):
    """A narrowed value is within `step` of the largest in its row."""
    x, w = random(70, 200, seed=team.rank), random(330, 200, seed=team.rank + 9)
    terms, everyone = team.all_gather(tw.linear(x, w)[None]), team.all_gather(x)
    gate_up, down = random(1, 64, 200, seed=team.rank), random(1, 200, 32, seed=team.rank)
    ids, shares = np.arange(70)[:, None] % team.size, random(70, 1)
    exact_moe_result = dist.moe(team, x, gate_up, down, ids, shares)
    for (payload, step), way in itertools.product(
        {"bf16": 2.0**-8, "int8": 0.51 / 127}.items(), WAYS
    ):
        total = dist.matmul_all_reduce(team, x, w, payload=payload, **way)
        same_everywhere(team, total)
        errors = np.abs(total - terms.sum(0))
        assert errors.max() > 1e-4 and np.all(
            errors <= 2 * step * np.abs(terms).max(2, keepdims=True).sum(0)
        )

        result, gathered = dist.all_gather_matmul(
            team, x, w, payload=payload, return_gathered=True, **way
        )
        assert 1e-4 < np.abs(gathered - everyone).max() <= step
        assert_product(result, gathered, w.T)
        if payload == "bf16":
            assert_same(gathered, everyone.astype(ml_dtypes.bfloat16).astype(np.float32))

        errors = (
            dist.moe(team, x, gate_up, down, ids, shares, payload=payload, **way) - exact_moe_result
        )
        assert 1e-5 < np.linalg.norm(errors) / np.linalg.norm(exact_moe_result) < 4 * step


def check_batch_invariance(team):
    tw.set_batch_invariant(True)
    x, w = random(150, 300, seed=team.rank), random(200, 300, seed=team.rank + 9)
    assert_same(dist.matmul_all_reduce(team, x[:1], w), dist.matmul_all_reduce(team, x, w)[:1])
    many = dist.all_gather_matmul(team, x, w, cluster=(50, 64))
    assert_same(dist.all_gather_matmul(team, x[:1], w)[:1], many[:1])
    experts = random(3, 64, 300, seed=team.rank), random(3, 300, 32, seed=team.rank)
    routes = tw.route(random(150, 3 * team.size), 3)
    alone = dist.moe(team, x[:1], *experts, *(part[:1] for part in routes))
    assert_same(alone, dist.moe(team, x, *experts, *routes, cluster=(8, 64))[:1])
    tw.set_batch_invariant(False)


@on_team
def agree_with_float64(team):
    tw.set_num_threads(1 + team.rank % 3)
    check_reductions(team)
    check_reductions_epilogues(team)
    check_gathers(team)
    check_all_to_alls(team)
    check_moe(team)
    check_formats(team)
    check_payloads(team)
    check_batch_invariance(team)
