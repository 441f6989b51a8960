import time
from functools import reduce

import numpy as np
from reference import DTYPES, random

import tilewright as tw
from ranks import on_team, say


def ordered_sum(terms):
    return reduce(np.add, (term.astype(np.float32) for term in terms)).astype(terms[0].dtype)


def assert_same(result, expected):
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    assert result.tobytes() == expected.tobytes()


def check_sums(team):
    shapes = [(1,), (5,), (1031,), (0, 4), (4, 0), (7, 33), (1, 40000), (3, 5, 70), (301, 1100)]
    for dtype in DTYPES:
        for shape in [*shapes, (400_001,)]:
            terms = [random(*shape, dtype=dtype, seed=rank) for rank in range(team.size)]
            x, total = terms[team.rank], ordered_sum(terms)
            assert_same(team.all_reduce(x), total)
            assert_same(team.reduce_scatter(x), np.array_split(total, team.size)[team.rank])
            assert_same(team.all_reduce(x[::-1].T), total[::-1].T)
            assert team.all_reduce(x, out=x) is x
            assert_same(x, total)
    assert_same(team.all_reduce(np.array(2, np.float32)), np.array(2 * team.size, np.float32))


def check_gathers(team):
    ranks = range(team.size)
    for dtype in [*DTYPES, np.int8, np.int32, np.int64, np.float64, bool]:
        for unit, rest in [
            (1, ()),
            (3, (17,)),
            (2, (3, 5)),
            (1, (0,)),
            (70, (700,)),
            (1, (90001,)),
        ]:
            if unit * np.prod(rest) > 1000 and dtype not in DTYPES[::2]:
                continue
            counts = np.random.default_rng(unit).integers(0, 4, (team.size, team.size)) * unit
            counts[1:2] = 0
            xs = [(99 * random(counts[r].sum(), *rest, seed=r)).astype(dtype) for r in ranks]
            assert_same(team.all_gather(xs[team.rank]), np.concatenate(xs))
            result, came = team.all_to_all_v(xs[team.rank], counts[team.rank], return_counts=True)
            parts = [np.split(xs[r], counts[r].cumsum())[team.rank] for r in ranks]
            assert_same(result, np.concatenate(parts))
            assert came.tolist() == counts[:, team.rank].tolist()
    out = np.zeros((3, 2 * team.size), np.int64).T[::2]
    assert team.all_gather(np.full((1, 3), team.rank), out=out) is out
    assert out.tolist() == [[rank] * 3 for rank in ranks]


@on_team
def agree_with_numpy(team):
    team.barrier()
    check_sums(team)
    check_gathers(team)


@on_team
def drift(team):
    """Each call has other values, so that a stage that is read late or early shows."""
    common, own = np.random.default_rng(0), np.random.default_rng([1, team.rank])
    ones, w = sum(range(1, team.size + 1)), np.eye(64, dtype=np.float32)
    for call in range(10_000):
        rows = int(common.integers(1, 1500 if call % 50 == 0 else 12))
        base = (np.arange(rows * 64, dtype=np.float32) % 251 + call).reshape(rows, 64)
        x, everyone = base * (team.rank + 1), [base * (r + 1) for r in range(team.size)]
        if own.random() < 0.01:
            time.sleep(own.random() * 0.004)
        match common.integers(7):
            case 0:
                assert_same(team.all_reduce(x), base * ones)
            case 1:
                assert_same(
                    team.reduce_scatter(x), np.array_split(base * ones, team.size)[team.rank]
                )
            case 2:
                assert_same(team.all_gather(x), np.concatenate(everyone))
            case 3:
                counts = [len(part) for part in np.array_split(x, team.size)]
                parts = [np.array_split(theirs, team.size)[team.rank] for theirs in everyone]
                assert_same(team.all_to_all_v(x, counts), np.concatenate(parts))
            case 4:
                assert_same(tw.dist.matmul_all_reduce(team, x, w, cluster=(40, 64)), base * ones)
            case 5:
                result = tw.dist.all_gather_matmul(team, x, w, comm_workers=int(own.random() < 0.1))
                assert_same(result, np.concatenate(everyone))
            case 6:  # Expert e multiplies by e + 1.
                ids = own.integers(team.size, size=(rows, 1))
                result = tw.dist.moe(
                    team,
                    x,
                    [w],
                    [w * (team.rank + 1)],
                    ids,
                    np.ones((rows, 1), "f"),
                    up=[w],
                    activation=lambda _, up: up,
                )
                assert_same(result, x * (ids + 1).astype("f"))


@on_team
def take_tensors(team):
    import torch

    x = torch.full((2, 3), team.rank + 1, dtype=torch.bfloat16)
    assert torch.equal(team.all_reduce(x), torch.full_like(x, sum(range(team.size + 1))))
    assert torch.equal(team.all_gather(torch.tensor([team.rank])), torch.arange(team.size))
    assert tw.dist.all_gather_matmul(team, x, x).shape == (2 * team.size, 2)


def on_halves_of_a_communicator(family):
    import mpi4py

    mpi4py.rc.thread_level = "funneled"
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    assert MPI.get_vendor()[0].lower().replace(" ", "") == family
    for host in (None, str(world.rank)):
        with tw.dist.Team.from_mpi(world.Split(world.rank % 2), host=host) as team:
            assert (team.rank, team.size, team.spans_hosts) == (world.rank // 2, 2, bool(host))
            assert team.all_gather(np.array([world.rank])).tolist() == [
                world.rank % 2,
                world.rank % 2 + 2,
            ]
            assert world.allreduce(1) == 4
    left_open = tw.dist.Team.from_mpi(world, host=str(world.rank))
    left_open.barrier()
    say(f"<rank {world.rank} of {world.size} passed>")


@on_team
def add_up(team):
    assert team.all_reduce(np.ones(1, np.float32)).tolist() == [team.size]


@on_team
def span_hosts(team):
    assert team.spans_hosts
    check_sums(team)
    check_gathers(team)
