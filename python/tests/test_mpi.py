"""Teams that mpirun starts, on loopback and on hosts that are network namespaces."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from launching import MPIS, TESTS, assert_all_pass, finish, launcher, mpirun, program, start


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


@pytest.mark.parametrize("ranks", [1, 3])
def test_hydra_over_a_port(ranks):
    command = [*mpirun("mpich", ranks), *program("collectives.add_up")]
    assert_all_pass([command[0], "-pmi-port", *command[1:]], ranks)


def test_hydra_behind_a_wrapper_that_closes_its_socket():
    wrapper = [sys.executable, "-c", "import subprocess, sys; exit(subprocess.call(sys.argv[1:]))"]
    assert_all_pass(mpirun("mpich", 2) + wrapper + program("collectives.add_up"), 2)


@pytest.mark.parametrize("family", MPIS)
def test_the_inner_of_two_launchers_counts(family):
    add_up = program("collectives.add_up")
    assert_all_pass(launcher(1) + mpirun(family, 2) + add_up, 2)
    assert_all_pass(mpirun(family, 2) + launcher(1) + add_up, 1)


def test_the_library_of_another_mpi_makes_no_team_of_one():
    command = [*mpirun("mpich", 2), *program("faults.joins_through", "libmpi.so.40")]
    mpirun("openmpi", 2)  # Skips the test if that library is missing.
    alone = {"OMPI_MCA_ess_singleton_isolated": "1", "OMPI_MCA_btl": "self", "OMPI_MCA_pml": "ob1"}
    _, output = finish(start([command[0], "-pmi-port", *command[1:]], **alone))
    assert output.count("must be of the same MPI") == 2, output


def join_through_stub(folder, file, product, version, scope):
    """What a process says that passes MPI_COMM_WORLD of such a library to from_mpi."""
    flags = [f'-DPRODUCT="{product}"'] + ([f"-DABI_VERSION={version}"] if version else [])
    source = TESTS / "ranks/mpi_stub.cpp"
    subprocess.run(["c++", "-shared", "-fPIC", *flags, source, "-o", folder / file], check=True)
    code, output = finish(start(program("faults.joins_through", str(folder / file), scope, 0x101)))
    assert code == 0, output
    return output


@pytest.mark.parametrize("scope", [os.RTLD_LOCAL, os.RTLD_GLOBAL], ids=["local", "global"])
def test_the_standard_abi(tmp_path, scope):
    assert join_through_stub(tmp_path, "libmpi_abi.so.1", "MPICH 5", 1, scope) == "<team of 1>\n"


@pytest.mark.parametrize(
    ("file", "product", "version"),
    [
        ("libmpi_abi.so.2", "MPICH 9", 2),
        ("libmpi_abi.so.0", "MPICH 4.3", None),
        ("libmpi.so.12", "Another MPI", None),
        ("libmpi.so.12", "Another MPI", -1),
        ("libtrampoline.so", "MPICH 4", None),
    ],
)
def test_an_unknown_abi_is_refused_by_name(tmp_path, file, product, version):
    output = join_through_stub(tmp_path, file, product, version, os.RTLD_GLOBAL)
    assert f"{file} ({product}) has an ABI that is not known" in output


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
