"""Starts the suite's ranks: on this host, and on two that share a slow link."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import tilewright as tw
from tilewright._tools.bench.comm.operators import OPERATORS
from tilewright._tools.bench.comm.report import CommReport, Row, label_of
from tilewright._tools.bench.selection import EVERY_ROW, Selection
from tilewright._tools.host import describe
from tilewright._tools.launch import module_command

Case = tuple[str, int, str]
"""An operator, its tokens or KiB, and a type."""


@dataclass(frozen=True)
class Job:
    folder: str
    cases: list[Case]
    rounds: int
    threads: int
    """The number of threads in each rank."""

    peers: bool
    under_mpirun: bool
    over_tcp: bool
    trace: str
    """Where the first rank's last fused call on the slow link is recorded, if anywhere."""

    @property
    def results(self) -> Path:
        return Path(self.folder) / "results.json"


def _mpirun(transport: str) -> list[str] | None:
    """Returns Open MPI's mpirun command, restricted to loopback, or None if it is missing."""
    if (path := shutil.which("mpirun.openmpi")) is None:
        return None
    settings = {
        "pml": "ob1",
        "btl": transport,
        "btl_tcp_if_include": "lo",
        "oob_tcp_if_include": "lo",
    }
    flags = [word for setting in settings.items() for word in ("--mca", *setting)]
    return [path, "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", *flags, "-n", "2"]


def _own_network() -> list[str] | None:
    """Returns a command prefix for a new network namespace, if one can be made and rate-limited."""
    set_up = "ip link set lo up && tc qdisc add dev lo root tbf rate 1gbit burst 1mb limit 1mb"
    rights = [] if os.geteuid() == 0 else ["--map-root-user"]
    command = ["unshare", "--net", *rights, "sh", "-c", f'{set_up} && exec "$@"', "sh"]
    if shutil.which("unshare") is None:
        return None
    return (
        None
        if subprocess.run([*command, "true"], capture_output=True, check=False).returncode
        else command
    )


def _run(starter: list[str], job: Job, report: CommReport) -> None:
    program = [*module_command("tilewright._tools.bench.comm.ranks"), json.dumps(asdict(job))]
    variables = os.environ | {
        "MPI4PY_MPIABI": "openmpi",
        "GLOO_SOCKET_IFNAME": "lo",
        "OPENBLAS_NUM_THREADS": "1",
    }
    if subprocess.run(starter + program, stdout=sys.stderr, env=variables, check=False).returncode:
        raise ValueError("the ranks of the comm suite failed")
    results = json.loads(job.results.read_text())
    report.rows.extend(Row(**row) for row in results["rows"])
    report.peers.update(results["peers"])


def run_comm(
    *,
    rounds: int,
    peers: bool,
    tokens: Sequence[int] = (),
    only: Selection = EVERY_ROW,
    trace: str = "",
) -> CommReport:
    def cases(dtype: str) -> list[Case]:
        return [(name, size, dtype) for name in OPERATORS for size in tokens or (1, 16, 128, 1024)]

    plain = [("all_reduce", size, "f32") for size in (4, 256, 16384)]
    every = plain + cases("f32") + cases("bf16")
    near = [case for case in every if only.keeps(label_of(*case, False))]
    far = [case for case in cases("f32") if only.keeps(label_of(*case, True))]
    if not near + far:
        raise only.no_row_error("comm")

    threads = max(tw.get_num_threads() // 2, 1)
    report = CommReport(describe() | {"threads": threads}, {}, [], [])
    launch = [*module_command("tilewright"), "launch", "-n", "2", "--no-bind", "--"]
    with tempfile.TemporaryDirectory() as folder:
        if near:
            mpirun = _mpirun("vader,self")
            _run(
                mpirun or launch,
                Job(folder, near, rounds, threads, peers, bool(mpirun), False, ""),
                report,
            )
        if far and (mpirun := _mpirun("tcp,self")) and (network := _own_network()):
            _run(
                network + mpirun,
                Job(folder, far, rounds, threads, False, True, True, trace),
                report,
            )
        elif far:
            report.notes.append(
                "The link is left out: it needs Open MPI, iproute2 and a network namespace."
            )
    return report
