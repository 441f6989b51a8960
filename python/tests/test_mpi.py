"""Teams that mpirun starts, on loopback and on hosts that are network namespaces."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from launching import MPIS, assert_all_pass, finish, mpirun, program, start


@pytest.mark.parametrize("family", MPIS)
@pytest.mark.parametrize(
    ("function", "ranks", "per_host"),
    [
        ("faults.disagree", 2, None),
        ("faults.disagree", 3, 1),
        ("collectives.agree_with_numpy", 4, 2),
        ("operators.agree_with_float64", 2, 1),
        ("operators.agree_with_float64", 3, 2),
        ("collectives.drift", 2, 1),
    ],
)
def test_results(family, function, ranks, per_host):
    assert_all_pass(mpirun(family, ranks) + program(function, per_host), ranks)


@pytest.mark.parametrize("family", MPIS)
def test_a_communicator_of_mpi4py(family, tmp_path):
    pytest.importorskip("mpi4py")
    library = {"openmpi": "libmpi.so.40", "mpich": "libmpi.so.12"}[family]
    for found in Path("/usr/lib").glob("*/libmpich.so.12"):  # mpi4py knows it by the other name.
        (tmp_path / "libmpi.so.12").symlink_to(found)
    command = mpirun(family, 4) + program("collectives.on_halves_of_a_communicator", family)
    assert_all_pass(command, 4, MPI4PY_LIBMPI=library, LD_LIBRARY_PATH=str(tmp_path))


@pytest.mark.parametrize("family", MPIS)
def test_mpirun_ends_the_job_when_a_rank_dies(family):
    code, output = finish(start(mpirun(family, 2) + program("faults.dies_under_mpi")))
    assert code != 0
    assert "signal 9" in output


def test_a_late_rank_on_another_host_is_named():
    _, output = finish(start(mpirun("openmpi", 2) + program("faults.is_late", True)))
    assert output.count("<rank 1 did not answer within 5 s>") == 2, output


@pytest.fixture
def two_hosts():
    """Namespaces that reach each other, and nothing else."""
    names = [f"tilewright-{os.getpid()}-{number}" for number in (1, 2)]

    def ip(words):
        return subprocess.run(["ip", *words.split()], capture_output=True, check=False).returncode

    if shutil.which("ip") is None or ip(f"netns add {names[0]}") != 0:
        pytest.skip("making a network namespace needs iproute2 and root's rights")
    try:
        assert ip(f"netns add {names[1]}") == 0
        if ip(f"-n {names[0]} link add wire type veth peer name wire netns {names[1]}") != 0:
            pytest.skip("this kernel has no veth")
        for number, name in enumerate(names, 1):
            for words in (
                f"address add 10.0.0.{number}/24 dev wire",
                "link set wire up",
                "link set lo up",
            ):
                assert ip(f"-n {name} {words}") == 0
        yield names
    finally:
        for name in names:
            ip(f"netns delete {name}")


def test_two_hosts_are_found_without_being_named(two_hosts, tmp_path):
    first, second = two_hosts
    agent = tmp_path / "agent"  # In ssh's place.
    agent.write_text(
        f'#!/bin/sh\nshift\nexec ip netns exec {second} unshare --uts sh -c "hostname second; $*"\n'
    )
    agent.chmod(0o755)
    hosts = ["--mca", "plm_rsh_agent", str(agent), "--host", "10.0.0.1:2,10.0.0.2:1"]
    command = mpirun("openmpi", 3, "10.0.0.0/24") + hosts + program("collectives.span_hosts")
    assert_all_pass(["ip", "netns", "exec", first, *command], 3)
