import argparse
import contextlib
import ctypes
import os
import secrets
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator

import tilewright as tw
from tilewright import _placement
from tilewright._cli.arguments import positive

JOB = "start the ranks of a team on this host"
EXAMPLE = "tilewright launch -n 2 -- python program.py"

_MOST_RANKS = 1024
_GRACE_SECONDS = 2.5  # A rank that is in a call learns within 2 s that another has died.
_PR_SET_PDEATHSIG = 1


def declare(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-n", "--ranks", type=positive, required=True, help="how many to start")
    add("--no-bind", action="store_true", help="let every rank run on all the CPUs")
    add("command", nargs=argparse.REMAINDER, metavar="-- COMMAND...", help="what each rank runs")


class _Rank:
    """A process group. Its leader stays unreaped until `reap`, so that the id stays its own."""

    def __init__(self, command: list[str], variables: dict[str, str], cpus: list[int]) -> None:
        prctl, launcher = ctypes.CDLL(None).prctl, os.getpid()

        def prepare() -> None:
            os.sched_setaffinity(0, cpus)
            prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            if os.getppid() != launcher:
                os._exit(1)

        self._process = subprocess.Popen(
            command,
            env=variables,
            stdin=None if variables["RANK"] == "0" else subprocess.DEVNULL,
            start_new_session=True,
            preexec_fn=prepare,
        )

    def status(self) -> int | None:
        """Its exit code, or minus the signal that ended it; None while it runs."""
        end = os.waitid(os.P_PID, self._process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        return end and (end.si_status if end.si_code == os.CLD_EXITED else -end.si_status)

    def send(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, number)

    def reap(self) -> None:
        self._process.wait()


def _places(ranks: int, binds: bool) -> Iterator[tuple[dict[str, str], list[int]]]:
    """Each rank's environment and CPUs."""
    allowed, job = sorted(os.sched_getaffinity(0)), secrets.token_hex(16)
    for rank, share in enumerate(_placement.deal(_placement.read_nodes(allowed), ranks)):
        threads = str(max(1, len(share) * tw.get_num_threads() // len(allowed)))
        defaults = {"TILEWRIGHT_NUM_THREADS": threads, "OMP_NUM_THREADS": threads}
        own = {"TILEWRIGHT_JOB": job}
        for scope in ("", "LOCAL_"):
            own |= {f"{scope}RANK": str(rank), f"{scope}WORLD_SIZE": str(ranks)}
        yield defaults | dict(os.environ) | own, share if binds else allowed


def _wait(until: Callable[[], object], seconds: float = float("inf")) -> None:
    deadline = time.monotonic() + seconds
    while not until() and time.monotonic() < deadline:
        time.sleep(0.01)


def _supervise(ranks: list[_Rank], signals: list[int]) -> int:
    """Returns the job's exit code, having asked the ranks to end if it has failed."""

    def ended() -> bool:
        return all(rank.status() is not None for rank in ranks)

    _wait(lambda: signals or ended() or any(rank.status() for rank in ranks))
    status, number = min((rank.status() or 256, i) for i, rank in enumerate(ranks))
    if not signals:
        if status == 256:
            return 0
        if status == 128 + signal.SIGPIPE:  # Its reader has gone, which is no fault to report.
            _wait(lambda: signals or ended(), _GRACE_SECONDS)
            return status
        how = f"exited with {status}" if status > 0 else f"was ended: {signal.strsignal(-status)}"
        print(f"tilewright: rank {number} {how}", file=sys.stderr)
        _wait(lambda: signals or ended(), _GRACE_SECONDS)
    for rank in ranks:
        rank.send(signals[0] if signals else signal.SIGTERM)
    _wait(lambda: signals[1:] or ended(), _GRACE_SECONDS)
    return 128 + signals[0] if signals else status if status > 0 else 128 - status


def run(options: argparse.Namespace) -> int:
    command = options.command[options.command[:1] == ["--"] :]
    if not command:
        raise ValueError(f"launch needs a command, as in: {EXAMPLE}")
    return start(command, options.ranks, binds=not options.no_bind)


def start(command: list[str], count: int, *, binds: bool = True) -> int:
    """Runs so many ranks to their end, and returns the job's exit code."""
    if count > _MOST_RANKS:
        raise ValueError(f"there are {count} ranks; there must be at most {_MOST_RANKS}")
    signals: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # As by nohup.
            signal.signal(number, lambda caught, _: signals.append(caught))
    ranks: list[_Rank] = []
    code = 1
    try:
        for variables, cpus in _places(count, binds):
            ranks.append(_Rank(command, variables, cpus))
        code = _supervise(ranks, signals)
    finally:
        for rank in ranks:
            if code != 0:
                rank.send(signal.SIGKILL)
            rank.reap()
    return code
