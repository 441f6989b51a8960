"""Starts real ranks, each of which calls a function of a program in ranks/."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tilewright._cli.launch import own_command

TESTS = Path(__file__).parent
MPIS = ["openmpi", "mpich"]


def program(function, *arguments):
    """`function` is such as "faults.dies"."""
    module, name = function.split(".")
    code = f"import sys; sys.path.insert(0, {str(TESTS)!r}); from ranks import {module}; "
    return [sys.executable, "-W", "error", "-c", code + f"{module}.{name}(*{arguments!r})"]


def launcher(ranks):
    return [*own_command(), "launch", "-n", str(ranks), "--"]


def mpirun(family, ranks, network="127.0.0.0/8"):
    """Its ranks talk only over that network, or through memory."""
    if (path := shutil.which(f"mpirun.{family}")) is None:
        pytest.skip(f"{family} is not installed")
    if family == "mpich":
        return [path, "-iface", "lo", "-genv", "UCX_TLS", "sm,self", "-n", str(ranks)]
    settings = {"pml": "ob1", "btl": "tcp,self", "mpi_yield_when_idle": "1"}
    settings |= {"btl_tcp_if_include": network, "oob_tcp_if_include": network}
    flags = [word for setting in settings.items() for word in ("--mca", *setting)]
    return [
        path,
        "--allow-run-as-root",
        "--oversubscribe",
        "--bind-to",
        "none",
        *flags,
        "-n",
        str(ranks),
    ]


def start(command, cwd=None, **environment):
    return subprocess.Popen(
        command,
        cwd=cwd,
        env=os.environ | environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # Jobs inherit it ignored.
    )


def finish(process):
    """Its exit code and output."""
    try:
        output, _ = process.communicate(timeout=600)
    finally:
        process.send_signal(signal.SIGTERM)
    return process.returncode, output


def assert_all_pass(command, ranks, **environment):
    """A rank says so itself, as a launcher may hide that it never ran."""
    code, output = finish(start(command, **environment))
    assert code == 0, output
    assert all(f"<rank {rank} of {ranks} passed>" in output for rank in range(ranks)), output
