"""The parent of a job's ranks, which leaves no process of the job behind: supervisor.py PIPE

A launcher that is killed cannot clean up, so this process does it. It is a subreaper, so whatever a
rank starts remains its descendant, even in the background or in a new session.

The launcher writes a pickled Job to the pipe, and then one byte for each signal that it catches.
The pipe closes when the launcher dies. The exit code is the job's.
"""

import contextlib
import ctypes
import os
import pickle
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

Place = tuple[dict[bytes, bytes], list[int]]
"""A rank's environment and CPUs."""

Job = tuple[list[bytes], list[Place], bytes | None]
"""The command, each rank's place, and what every rank reads as its standard input."""

_GRACE_SECONDS = 2.5  # A rank that is in a call learns within 2 s that another has died.
_POLL_SECONDS = 0.01
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36

_libc = ctypes.CDLL(None, use_errno=True)


@contextlib.contextmanager
def catching_signals(handle: Callable[[int], object]) -> Iterator[None]:
    """Passes to `handle` the signals that ask a job to end."""
    numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGQUIT]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # It is ignored under nohup.
        numbers.append(signal.SIGHUP)
    before = [signal.signal(number, lambda caught, _: handle(caught)) for number in numbers]
    try:
        yield
    finally:
        for number, handler in zip(numbers, before, strict=True):
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


@contextlib.contextmanager
def adopting_orphans() -> Iterator[None]:
    """A descendant whose parent ends becomes this process's child, and not init's."""
    _libc.prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
    try:
        yield
    finally:
        _libc.prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(0))


def descendants(spared: Collection[int] = ()) -> list[int]:
    """Lists the running descendants, parents first, except the `spared` and their descendants."""
    children: dict[int, list[int]] = {}
    ended = set()
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            fields = (folder / "stat").read_bytes().rpartition(b")")[2].split()
            state, parent, threads = fields[0], int(fields[1]), int(fields[17])
            children.setdefault(parent, []).append(int(folder.name))
            if state == b"Z" and threads <= 1:  # The state is only the main thread's.
                ended.add(int(folder.name))
    found = [os.getpid()]
    for process in found:
        found.extend(child for child in children.pop(process, ()) if child not in spared)
    return [process for process in found[1:] if process not in ended]


def _send(number: int, processes: list[int]) -> bool:
    """Signals the processes, and returns whether this user was allowed to signal any."""
    forbidden = 0
    for process in processes:
        try:
            os.kill(process, number)
        except PermissionError:
            forbidden += 1
        except ProcessLookupError:
            pass
    return forbidden < len(processes)


def kill_descendants(spared: Collection[int] = ()) -> None:
    """Kills descendants until none is left, since one may fork between listing and signalling."""
    while _send(signal.SIGKILL, descendants(spared)):
        time.sleep(_POLL_SECONDS)


def _is_in_a_team(process: int) -> bool:
    try:
        return b"/memfd:tilewright" in Path(f"/proc/{process}/maps").read_bytes()
    except OSError:
        return False


def _file_in_memory() -> int:
    """Makes a file in memory. Some builds of Python, such as conda's, lack os.memfd_create."""
    if (descriptor := int(_libc.memfd_create(b"input", 0))) < 0:
        raise OSError(ctypes.get_errno(), "could not make a file for the ranks' input")
    return descriptor


def _report(message: object) -> None:
    with contextlib.suppress(OSError):
        os.write(2, f"tilewright: {message}\n".encode(errors="replace"))


class _Supervisor:
    def __init__(self, pipe: int) -> None:
        self._pipe = pipe
        self._ranks: list[subprocess.Popen[bytes]] = []
        self._has_children = True
        self._forwarded: list[int] = []
        self.caught: list[int] = []
        """Signals sent to this process itself. The launcher may forward the same ones too."""

    def start(self, command: list[bytes], places: list[Place], text: bytes | None) -> None:
        # The input is a file in memory. Unlike a pipe, it needs no writer to wait for the ranks.
        with os.fdopen(_file_in_memory(), "wb") as source:
            source.write(text or b"")
            source.flush()
            path = Path(os.devnull if text is None else f"/proc/self/fd/{source.fileno()}")
            for rank, place in enumerate(places):
                with path.open("rb") as own:  # Each opening has its own position.
                    inherits = text is None and rank == 0
                    self._start_rank(command, *place, None if inherits else own.fileno())

    def _start_rank(
        self,
        command: list[bytes],
        variables: dict[bytes, bytes],
        cpus: list[int],
        stdin: int | None,
    ) -> None:
        supervisor = os.getpid()

        def prepare() -> None:
            os.sched_setaffinity(0, cpus)
            _libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
            if os.getppid() != supervisor:
                os._exit(1)

        words = [os.fsdecode(word) for word in command]
        self._ranks.append(
            subprocess.Popen(
                words, env=variables, stdin=stdin, start_new_session=True, preexec_fn=prepare
            )
        )

    def reap(self) -> None:
        """Collects the ranks and the adopted orphans that have ended."""
        try:
            while (end := os.waitpid(-1, os.WNOHANG))[0]:
                for rank in self._ranks:
                    if rank.pid == end[0] and rank.returncode is None:
                        rank.returncode = os.waitstatus_to_exitcode(end[1])
        except ChildProcessError:
            self._has_children = False

    def _signal(self) -> int | None:
        """The first signal that asked the job to end."""
        return next(iter(self._forwarded + self.caught), None)

    def _wait(self, until: Callable[[], object], seconds: float = float("inf")) -> None:
        """Also returns when no process is left. Raises EOFError if the launcher dies."""
        deadline = time.monotonic() + seconds
        launcher = select.poll()
        launcher.register(self._pipe, select.POLLIN)
        while self._has_children and not until() and time.monotonic() < deadline:
            if launcher.poll(_POLL_SECONDS * 1000):
                if not (numbers := os.read(self._pipe, 64)):
                    raise EOFError
                self._forwarded.extend(numbers)
            self.reap()

    def _ask_to_end(self, number: int) -> None:
        _send(number, descendants())
        self._wait(lambda: self._forwarded[1:], _GRACE_SECONDS)

    def supervise(self) -> int:
        """Returns the job's exit code, having asked whatever still runs to end."""

        def is_decided() -> bool:
            codes = [rank.returncode for rank in self._ranks]
            return bool(self._signal()) or any(codes) or None not in codes

        self._wait(is_decided)
        code = 0 if self._signal() else self._report_failure()
        self._wait(self._signal, _GRACE_SECONDS)
        if number := self._signal():
            self._ask_to_end(number)
            return 128 + number
        if code == 0 and (left := descendants()):
            _report("ending what the command left in the background; a wrapper must `wait` for it")
            code = int(any(map(_is_in_a_team, left)))  # A rank that is cut short has not succeeded.
        self._ask_to_end(signal.SIGTERM)
        return code

    def _report_failure(self) -> int:
        """Reports a failed rank, and returns its exit code, or 0 if no rank failed.

        A rank that was ended by a signal is preferred, because it is the likeliest cause.
        """
        failures = [(rank.returncode, i) for i, rank in enumerate(self._ranks) if rank.returncode]
        status, number = min(failures, default=(0, 0))
        if status < 0:
            _report(f"rank {number} was ended: {signal.strsignal(-status)}")
            return 128 - status
        if status not in (0, 128 + signal.SIGPIPE):  # A closed output pipe is not worth reporting.
            _report(f"rank {number} exited with {status}")
        return status


def _read_job(pipe: int) -> Job:
    """Reads the job's size and then the job, so as not to consume the signals that follow."""

    def read(size: int) -> bytearray:
        data = bytearray()
        while len(data) < size:
            if not (part := os.read(pipe, min(size - len(data), 1 << 20))):
                raise EOFError
            data += part
        return data

    job: Job = pickle.loads(read(int.from_bytes(read(8), "little")))
    return job


def encode_job(job: Job) -> bytes:
    data = pickle.dumps(job)
    return len(data).to_bytes(8, "little") + data


def _main(pipe: int) -> int:
    os.set_inheritable(pipe, False)
    supervisor = _Supervisor(pipe)
    with catching_signals(supervisor.caught.append), adopting_orphans():
        try:
            supervisor.start(*_read_job(pipe))
            return supervisor.supervise()
        except EOFError:
            return 1
        except (OSError, ValueError, subprocess.SubprocessError) as error:
            _report(error)
            return 1
        finally:
            kill_descendants()
            supervisor.reap()


if __name__ == "__main__":
    sys.exit(_main(int(sys.argv[1])))
