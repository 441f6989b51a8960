"""The last rank is the faulty one."""

import ctypes
import os
import signal
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from reference import random

import tilewright as tw
from ranks import on_team, say
from tilewright import dist

X, W = random(6, 64), random(8, 64)


def report(call):
    """Says why it failed, for the test to judge."""
    with pytest.raises(dist.CommError) as caught:
        call()
    say(f"<{caught.value}>")


def is_last():
    return int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1


def dies(midway):
    """The time-out is a day, so only the death can end the wait."""
    team = dist.Team.from_env(86400)
    x = random(3000, 64)
    if is_last():
        threading.Timer(0.2 * midway, os.kill, (os.getpid(), signal.SIGKILL)).start()
        time.sleep(0 if midway else 600)

    def calls():
        while True:
            dist.matmul_all_reduce(team, x, W, cluster=(8, 64))

    report(calls)
    report(team.barrier)


def dies_while_another_is_behind():
    team = dist.Team.from_env(86400)
    if team.rank == 1:
        time.sleep(9999)
    elif is_last():
        threading.Timer(1, os.kill, (os.getpid(), signal.SIGKILL)).start()
    report(team.barrier)


def calls_twice_at_once():
    team = dist.Team.from_env(86400)
    if is_last():
        first = threading.Thread(target=report, args=(team.barrier,))
        first.start()
        report(team.barrier)
        first.join()
    elif team.rank == 0:
        report(team.barrier)
    else:
        time.sleep(9999)


def never_arrives():
    if not is_last():
        report(lambda: dist.Team.from_env(5))


def leaves():
    team = dist.Team.from_env(86400)
    if not is_last():
        report(team.barrier)


def is_late(over_mpi=False):
    host = os.environ["OMPI_COMM_WORLD_RANK"] if over_mpi else None
    team = dist.Team.from_env(5, host=host)
    if team.rank == team.size - 1:
        time.sleep(7)
        report(lambda: (team.all_reduce(X), team.barrier()))
    else:
        report(lambda: team.all_reduce(X))


def waits_for_ever():
    team = dist.Team.from_env(86400)
    say(os.getpid())
    time.sleep(600) if is_last() else team.barrier()


def calls_until_it_fails(folder):
    """It tells the test through files, as its output may go through the launcher."""
    team = dist.Team.from_env(86400)
    team.barrier()
    Path(folder, f"joined-{team.rank}").touch()
    try:
        for _ in range(30000):
            team.barrier()
            time.sleep(0.01)
    except dist.CommError as error:
        Path(folder, "draft-" + str(team.rank)).write_text(str(error))
        Path(folder, "draft-" + str(team.rank)).rename(Path(folder, f"failed-{team.rank}"))


def joins_through(library, scope=os.RTLD_LOCAL, communicator=None):
    """Loads that MPI library first. `communicator` is a number, as mpi4py's py2f gives it."""
    ctypes.CDLL(library, scope)
    comm = SimpleNamespace(py2f=lambda: communicator, Is_inter=lambda: False)
    try:
        team = dist.Team.from_mpi(comm) if communicator else dist.Team.from_env()
        say(f"<team of {team.size}>")
    except dist.CommError as error:
        say(f"<{error}>")


def computes_for_minutes():
    team = dist.Team.from_env(86400)
    x = np.broadcast_to(np.ones(1 << 18, np.float32), (1 << 13, 1 << 18))
    say(os.getpid())
    dist.matmul_all_reduce(team, x[:2048], x)


def dies_under_mpi():
    rank = os.environ.get("OMPI_COMM_WORLD_RANK", os.environ.get("PMI_RANK"))
    team = dist.Team.from_env(86400, host=rank)
    os.kill(os.getpid(), signal.SIGKILL) if team.rank else team.barrier()


@on_team
def disagree(team):
    last, odd = team.size - 1, team.rank == team.size - 1
    out, ids, experts = np.full((6, 8), 7, np.float32), np.zeros((6, 1), int), random(1, 64, 64)

    def moe(ids):
        return dist.moe(team, X, experts, experts[..., :32], ids, X[:, :1])

    def second_expert_of_floats():
        layers = ([tw.quantize(w, "q8_0"), w] for w in (experts[0], experts[0, :, :32]))
        return dist.moe(team, X, *layers, ids, X[:, :1], activations="int8")

    def product(w=W, **options):
        return dist.matmul_all_reduce(team, X, w, out=out, **options)

    for usual, other in [
        (lambda: team.all_reduce(X), lambda: team.all_reduce(X[1:])),
        (lambda: team.all_reduce(X), lambda: team.all_reduce(X.astype(np.float16))),
        (lambda: team.all_reduce(X), lambda: team.all_reduce(X.T)),
        (lambda: team.all_gather(X), lambda: team.all_gather(X[:, 1:])),
        (lambda: team.all_gather(X), team.barrier),
        (lambda: team.all_gather(X), lambda: moe(ids)),
        (lambda: team.all_gather(ids), lambda: team.all_gather(ids.astype(float))),
        (product, lambda: product(bias=W[:, 0])),
        (product, lambda: team.reduce_scatter(X)),
        (product, lambda: product(payload="bf16")),
        (product, lambda: product(cluster=(1, 64))),
    ]:
        named = "made another call than rank" if odd else f"rank {last} made another call"
        with pytest.raises(dist.CommError, match=named):
            (other if odd else usual)()
        assert np.all(out == 7)
        assert team.all_gather(np.array([team.rank])).tolist() == list(range(team.size))

    counts = [6] + [0] * last
    for usual, wrong, error, why in [
        (product, lambda: product(W[:, 1:]), ValueError, "shape"),
        (product, lambda: product(payload="f8"), ValueError, "payload is 'f8'"),
        (product, lambda: product(colour=1), TypeError, "colour"),
        (
            product,
            lambda: product(residual=out, residual_out=out, norm=tw.RMSNorm()),
            ValueError,
            "residual_out overlaps out",
        ),
        (product, lambda: product(bias=X), ValueError, "bias has shape"),
        (product, lambda: product(cluster=(1, 3)), ValueError, "the cluster is 1x3"),
        (product, lambda: product(comm_workers=-1), ValueError, "comm_workers is -1"),
        (team.barrier, lambda: team.all_reduce("x"), TypeError, "x "),
        (lambda: team.all_gather(X), lambda: team.all_gather(X, out=out), ValueError, "out has"),
        (lambda: team.all_gather(X), lambda: team.all_gather(X, out=1), TypeError, "out "),
        (
            lambda: team.all_to_all_v(X, counts),
            lambda: team.all_to_all_v(X, [5]),
            ValueError,
            "add up to 5",
        ),
        (
            lambda: team.all_to_all_v(X, counts),
            lambda: team.all_to_all_v(X, [6]),
            ValueError,
            "counts has 1",
        ),
        (lambda: team.all_gather(ids), lambda: team.all_to_all_v(ids, "x"), TypeError, "counts"),
        (lambda: moe(ids), second_expert_of_floats, ValueError, "in expert 1, activations"),
        (lambda: moe(ids), lambda: moe(ids + 99), ValueError, r"topk_ids\[0, 0\] is 99"),
    ]:
        named = why if odd else f"rank {last} refused.*{why}"
        with pytest.raises(error if odd else dist.CommError, match=named):
            (wrong if odd else usual)()
        assert np.all(out == 7)
        assert team.all_gather(np.array([team.rank])).tolist() == list(range(team.size))


@on_team
def staging_is_bounded(team):
    def shared_kib():
        with open("/proc/self/status") as status:  # noqa: PTH123
            return next(int(line.split()[1]) for line in status if line.startswith("RssShmem"))

    x = np.ones((4096, 16), np.float32)
    assert np.all(dist.matmul_all_reduce(team, x, x) == 16 * team.size)
    assert np.all(team.all_gather(tw.linear(x, x)) == 16)
    assert 0 < shared_kib() < 8 << 10
