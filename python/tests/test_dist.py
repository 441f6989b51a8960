"""Teams on one host, as real processes."""

import os
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from launching import assert_all_pass, finish, launcher, program, start

import tilewright as tw
from tilewright._tools.profiling import read_trace


@pytest.mark.parametrize("ranks", [1, 2, 3, 4, 8])
@pytest.mark.parametrize(
    "function", ["collectives.agree_with_numpy", "operators.agree_with_float64"]
)
def test_results(function, ranks):
    assert_all_pass(launcher(ranks) + program(function), ranks)


@pytest.mark.parametrize(
    "function", ["collectives.agree_with_numpy", "operators.agree_with_float64"]
)
def test_results_through_the_smallest_stages(function):
    assert_all_pass(launcher(3) + program(function, None, 1), 3)


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_ten_thousand_calls_with_drift(ranks):
    assert_all_pass(launcher(ranks) + program("collectives.drift", None, 1), ranks)


def test_staging_is_bounded():
    assert_all_pass(launcher(2) + program("faults.staging_is_bounded", None, 1 << 18), 2)


def test_two_jobs_do_not_meet():
    jobs = [start(launcher(2) + program("faults.disagree")) for _ in range(2)]
    assert [finish(job)[0] for job in jobs] == [0, 0]


def test_under_torchrun():
    pytest.importorskip("torch")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--no-python"]
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    assert_all_pass(torchrun + meeting + program("collectives.take_tensors"), 2)


@pytest.mark.parametrize("ranks", [2, 4])
def test_a_team_outlasts_other_calls_and_refusals(ranks):
    assert_all_pass(launcher(ranks) + program("faults.disagree"), ranks)


def kill(ranks):
    for rank in ranks:
        rank.kill()
        finish(rank)


def by_hand(command, ranks=3):
    """With no launcher to end them."""
    job = dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(ranks))
    job["TILEWRIGHT_JOB"] = os.urandom(8).hex()
    return [start(command, RANK=str(rank), **job) for rank in range(ranks)]


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        (program("faults.dies", False), "<rank 2 died>\n" * 2),
        (program("faults.dies", True), "<rank 2 died>\n" * 2),
        (program("faults.leaves"), "<rank 2 left the team, and never made this call>\n"),
        (program("faults.never_arrives"), "<rank 2 did not join the team within 5 s>\n"),
        (program("faults.is_late"), "<rank 2 did not answer within 5 s>\n"),
    ],
    ids=["dies", "dies in a call", "leaves", "never arrives", "is late"],
)
def test_every_other_rank_names_the_one_that(command, reason):
    assert [finish(rank) for rank in by_hand(command)][:2] == [(0, reason)] * 2


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        ("faults.dies_while_another_is_behind", "rank 2 died"),
        ("faults.calls_twice_at_once", "rank 2 made two calls at once; a team takes one at a time"),
    ],
)
def test_a_fault_is_told_while_waiting_for_another_rank(function, reason):
    first, *others = by_hand(program(function))
    try:
        assert finish(first) == (0, f"<{reason}>\n")
    finally:
        kill(others)


@pytest.mark.parametrize("name", ["waits_for_ever", "computes_for_minutes"])
def test_ctrl_c_ends_a_call_and_is_told_to_the_others(name):
    ranks = by_hand(program(f"faults.{name}"))
    try:
        for rank in ranks:
            rank.stdout.readline()
        time.sleep(1)  # So that it is in the call.
        ranks[0].send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in finish(ranks[0])[1]
        assert "CommError: rank 0 " in finish(ranks[1])[1]
    finally:
        kill(ranks)


def test_the_segment_is_private_and_has_no_name_to_leave_behind():
    ranks = by_hand(program("faults.waits_for_ever"), 2)
    try:
        for rank in ranks:
            rank.stdout.readline()
        files = Path(f"/proc/{ranks[0].pid}/fd").iterdir()
        [segment] = [file.stat() for file in files if "memfd:tilewright" in str(file.readlink())]
        assert (segment.st_nlink, segment.st_mode & 0o777) == (0, 0o600)
        assert "/dev/shm" not in Path(f"/proc/{ranks[0].pid}/maps").read_text()
    finally:
        kill(ranks)


@pytest.mark.parametrize(
    ("variables", "error", "reason"),
    [
        ({"LOCAL_WORLD_SIZE": "1"}, tw.dist.CommError, "several hosts.*apt install openmpi-bin"),
        ({"RANK": "2"}, ValueError, "RANK is '2'; it must be a whole number from 0 to 1"),
        ({"WORLD_SIZE": "two"}, ValueError, "WORLD_SIZE is 'two'"),
        ({"WORLD_SIZE": "5000"}, ValueError, "5000 ranks"),
        ({"TILEWRIGHT_JOB": ""}, ValueError, "nothing names the job"),
    ],
)
def test_a_wrong_environment(monkeypatch, variables, error, reason):
    for name, value in (
        {"TILEWRIGHT_JOB": "a", "RANK": "0", "WORLD_SIZE": "2"} | variables
    ).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(error, match=reason):
        tw.dist.Team.from_env()


def test_the_tasks_of_srun_form_a_team():
    step = {"SLURM_JOB_ID": str(os.getpid()), "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2"}
    tasks = [start(program("collectives.add_up"), SLURM_PROCID=rank, **step) for rank in "01"]
    assert [finish(task) for task in tasks] == [(0, f"<rank {r} of 2 passed>\n") for r in "01"]


@pytest.mark.parametrize(
    ("variables", "error", "reason"),
    [
        ("RANK=0", ValueError, "RANK is '0', so this process may be one of several"),
        ("PMIX_RANK=1", ValueError, "PMIX_RANK is '1'"),
        ("PMI_PORT=localhost:0 PMI_ID=0 MPI_LOCALNRANKS=1", tw.dist.CommError, "PMI_PORT is"),
        ("PMI_FD=99999 PMI_RANK=0 PMI_SIZE=2", tw.dist.CommError, "PMI_FD is 99999"),
        (
            "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NUM_NODES=2",
            tw.dist.CommError,
            "several hosts.*srun --mpi=pmix",
        ),
    ],
)
def test_a_rank_that_cannot_reach_its_peers_raises(monkeypatch, variables, error, reason):
    for assignment in variables.split():
        monkeypatch.setenv(*assignment.split("="))
    with pytest.raises(error, match=reason):
        tw.dist.Team.from_env()


def test_alone_it_is_a_team_of_one_and_loads_no_mpi():
    with tw.dist.Team.from_env() as team:
        assert (team.rank, team.size, team.spans_hosts) == (0, 1, False)
        assert team.all_gather(np.arange(3)).tolist() == [0, 1, 2]
    assert "libmpi" not in Path("/proc/self/maps").read_text()
    with pytest.raises(ValueError, match="the team is closed"):
        team.barrier()
    for timeout in (0, -1, float("nan"), float("inf")):
        with pytest.raises(ValueError, match="timeout is"):
            tw.dist.Team.from_env(timeout)


def test_a_trace_shows_the_transfers(tmp_path):
    x = np.ones((64, 64), np.float32)
    with tw.dist.Team.from_env() as team, tw.trace(tmp_path / "trace.json"):
        tw.dist.all_gather_matmul(team, x, x)
    [calls] = read_trace(tmp_path / "trace.json")
    assert calls.operator == "all_gather_matmul"
    assert all(calls.phases[phase] > 0 for phase in ("send", "receive", "multiply"))
