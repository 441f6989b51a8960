import argparse
import contextlib
import os
import secrets
import signal
import subprocess
import sys
from collections.abc import Iterator

import tilewright as tw
from tilewright._cli.numbers import positive
from tilewright._tools import placement
from tilewright._tools.launch import module_command, supervisor, supervisor_command

JOB = "start the ranks of a team on this host"
EXAMPLE = "tilewright launch -n 2 -- python program.py"

_MOST_RANKS = 1024


def declare(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-n", "--ranks", type=positive, required=True, help="how many to start")
    add("--no-bind", action="store_true", help="let every rank run on all the CPUs")
    add("command", nargs=argparse.REMAINDER, metavar="-- COMMAND...", help="what each rank runs")


def own_command() -> list[str]:
    """Starts this installation's `tilewright`, without the current folder on sys.path."""
    return module_command("tilewright")


def _places(ranks: int, binds: bool) -> Iterator[supervisor.Place]:
    allowed, job = sorted(os.sched_getaffinity(0)), secrets.token_hex(16)
    for rank, share in enumerate(placement.deal(placement.read_nodes(allowed), ranks)):
        threads = b"%d" % max(1, len(share) * tw.get_num_threads() // len(allowed))
        defaults = {b"TILEWRIGHT_NUM_THREADS": threads, b"OMP_NUM_THREADS": threads}
        own = {b"TILEWRIGHT_JOB": job.encode()}
        for scope in (b"", b"LOCAL_"):
            own |= {scope + b"RANK": b"%d" % rank, scope + b"WORLD_SIZE": b"%d" % ranks}
        yield defaults | dict(os.environb) | own, share if binds else allowed


def _run_supervisor(job: supervisor.Job) -> int:
    """Runs the supervisor, and returns its exit code or minus the signal that ended it."""
    reader, writer = os.pipe()

    def send(data: bytes) -> None:
        rest = memoryview(data)
        with contextlib.suppress(BrokenPipeError):
            while rest:
                rest = rest[os.write(writer, rest) :]

    try:
        # In its own session, the supervisor survives a SIGKILL to the launcher's process group.
        process = subprocess.Popen(
            [*supervisor_command(), str(reader)], pass_fds=[reader], start_new_session=True
        )
    except BaseException:
        os.close(writer)
        raise
    finally:
        os.close(reader)
    try:
        # Signals are held until the job is written, so that none lands in the middle of it.
        held: list[int] = []
        with supervisor.catching_signals(held.append):
            send(supervisor.encode_job(job))
            with supervisor.catching_signals(lambda number: send(bytes([number]))):
                send(bytes(held))
                return process.wait()
    finally:
        os.close(writer)
        process.wait()


def run(options: argparse.Namespace) -> int:
    command = options.command[options.command[:1] == ["--"] :]
    if not command:
        raise ValueError(f"launch needs a command, as in: {EXAMPLE}")
    return start(command, options.ranks, binds=not options.no_bind)


def start(command: list[str], count: int, *, binds: bool = True, input: bytes | None = None) -> int:
    """Runs so many ranks to their end, and returns the job's exit code.

    Every rank reads all of `input` as its standard input. Without it, the first rank reads ours.
    No process that a rank starts outlives this call, or this process.
    """
    if count > _MOST_RANKS:
        raise ValueError(f"there are {count} ranks; there must be at most {_MOST_RANKS}")
    job = [os.fsencode(word) for word in command], list(_places(count, binds)), input
    # Ignoring SIGCHLD would discard the exit codes.
    if signal.getsignal(signal.SIGCHLD) == signal.SIG_IGN:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    earlier = supervisor.descendants()
    with supervisor.adopting_orphans():
        code = _run_supervisor(job)
        if code >= 0:
            return code
        supervisor.kill_descendants(spared=earlier)
    print(f"tilewright: the supervisor was ended: {signal.strsignal(-code)}", file=sys.stderr)
    return 128 - code
