import hashlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from launching import finish, launcher, mpirun, program, start

import tilewright as tw
from tilewright._cli import launch
from tilewright._tools.placement import deal, read_nodes


def python(code):
    return [sys.executable, "-c", f"import os, time; rank = int(os.environ['RANK']); {code}"]


def test_ranks_get_their_numbers_and_shares_of_the_cpus():
    say = "os.write(1, b'%a\\n' % [rank, int(os.environ['WORLD_SIZE']), *os.sched_getaffinity(0)])"
    code, output = finish(start(launcher(2) + python(say)))
    first, second = sorted(map(json.loads, output.splitlines()))
    assert (code, first[:2], second[:2]) == (0, [0, 2], [1, 2])
    cpus = sorted(os.sched_getaffinity(0))
    assert sorted(first[2:] + second[2:]) == (cpus if len(cpus) > 1 else 2 * cpus)


@pytest.mark.parametrize(
    ("ranks", "shares"),
    [
        (1, [[0, 4, 1, 5, 2, 6, 3, 7]]),
        (2, [[0, 4, 1, 5], [2, 6, 3, 7]]),
        (3, [[0, 4, 1, 5], [2, 6], [3, 7]]),
        (8, [[0], [4], [1], [5], [2], [6], [3], [7]]),
        (9, [[0], [4], [1], [5], [2], [2], [6], [3], [7]]),
    ],
)
def test_shares_follow_nodes_and_cores(tmp_path, ranks, shares):
    for cpu in range(8):
        (tmp_path / f"cpu{cpu}/node{cpu % 4 // 2}").mkdir(parents=True)
        (tmp_path / f"cpu{cpu}/topology").mkdir()
        (tmp_path / f"cpu{cpu}/topology/thread_siblings_list").write_text(
            f"{cpu % 4},{cpu % 4 + 4}"
        )
    assert deal(read_nodes(range(8), tmp_path), ranks) == shares


def test_a_failure_ends_even_a_rank_that_ignores_signals():
    stubborn = (
        "import signal; signal.signal(15, signal.SIG_IGN); exit(7) if rank else time.sleep(9999)"
    )
    assert finish(start(launcher(2) + python(stubborn))) == (
        7,
        "tilewright: rank 1 exited with 7\n",
    )


@pytest.mark.parametrize(
    ("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)]
)
def test_a_signal_to_the_launcher_ends_every_rank(number, code):
    job = start(launcher(3) + program("faults.waits_for_ever"))
    assert all(int(job.stdout.readline()) for _ in range(3))
    job.send_signal(number)
    assert finish(job)[0] == code  # It waits until no process has the output open.


WRAPPERS = {
    "as a child": '"$@"; true',
    "in the background": '"$@" & wait',
    "in a new session": 'setsid "$@" & wait',
    "as a daemon": '(setsid "$@" &); sleep 9999',
}
SLEEPER = python("os.write(1, b'%d\\n' % os.getpid()); time.sleep(9999)")


def wrapped(script, command):
    return ["sh", "-c", script, "sh", *command]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_no_rank_behind_a_wrapper_outlives_the_launcher(wrapper, number):
    job = start(launcher(2) + wrapped(WRAPPERS[wrapper], SLEEPER))
    assert all(int(job.stdout.readline()) for _ in range(2))
    job.send_signal(number)
    assert finish(job)[1] == ""  # It waits until no process has the output open.


def test_no_rank_outlives_the_launchers_process_group():
    job = start(["setsid", *launcher(2), *wrapped(WRAPPERS["as a child"], SLEEPER)])
    assert all(int(job.stdout.readline()) for _ in range(2))
    os.killpg(job.pid, signal.SIGKILL)
    assert finish(job) == (-9, "")


def test_ranks_fail_once_another_launcher_is_killed(tmp_path):
    def wait_for(pattern):
        for _ in range(6000):
            if len(files := list(tmp_path.glob(pattern))) == 2:
                return files
            time.sleep(0.05)
        raise AssertionError(f"the ranks have not written {pattern}")

    rank = program("faults.calls_until_it_fails", str(tmp_path))
    job = start(mpirun("openmpi", 2) + wrapped(WRAPPERS["as a child"], rank))
    wait_for("joined-*")
    job.kill()
    assert all("the launcher has ended" in file.read_text() for file in wait_for("failed-*"))
    finish(job)


def test_no_rank_outlives_the_supervisor():
    job = start(launcher(1) + wrapped('echo $PPID; setsid "$@" & wait', SLEEPER))
    supervisor, _ = (int(job.stdout.readline()) for _ in range(2))
    os.kill(supervisor, signal.SIGKILL)
    assert finish(job) == (137, "tilewright: the supervisor was ended: Killed\n")


@pytest.mark.parametrize(
    ("command", "code"),
    [(SLEEPER, 0), (program("faults.waits_for_ever"), 1)],
    ids=["helper", "rank"],
)
def test_what_a_wrapper_leaves_in_the_background_is_ended(command, code):
    job = start(launcher(1) + wrapped('("$@" &) | head -n 1', command))
    process = int(job.stdout.readline())
    status, output = finish(job)
    assert status == code
    assert "left in the background" in output
    assert not Path(f"/proc/{process}").exists()


def test_a_rank_behind_a_wrapper_gets_the_signal_to_handle():
    handle = "import signal; signal.signal(15, lambda *_: exit(print('saved')))"
    rank = python(f"{handle}; print(flush=True); time.sleep(9999)")
    job = start(launcher(1) + wrapped(WRAPPERS["in a new session"], rank))
    job.stdout.readline()
    job.terminate()
    assert finish(job) == (143, "saved\n")


@pytest.mark.parametrize("size", [0, 5 << 20])
def test_every_rank_reads_the_whole_input(size, capfd):
    data = os.urandom(size)
    digest = "hashlib.sha256(sys.stdin.buffer.read()).hexdigest().encode()"
    assert launch.start(python(f"import hashlib, sys; os.write(1, {digest})"), 3, input=data) == 0
    assert capfd.readouterr().out == 3 * hashlib.sha256(data).hexdigest()


def test_ranks_need_not_read_their_input():
    assert launch.start(python("exit(3 * rank)"), 2, input=bytes(5 << 20)) == 3


def test_without_input_only_the_first_rank_reads_the_launchers():
    command = launcher(2) + wrapped('echo "$RANK:$(cat)"', [])
    done = subprocess.run(command, input=b"text", capture_output=True, check=True)
    assert sorted(done.stdout.split()) == [b"0:text", b"1:"]


def test_scripts_in_the_current_folder_are_not_imported(tmp_path):
    for name in ("tilewright", "numpy", "argparse", "ctypes", "linecache", "runpy", "signal"):
        (tmp_path / f"{name}.py").write_text(f"raise SystemExit('{name}.py was imported')")
    command = [*launcher(1), *launch.own_command(), "--version"]
    assert finish(start(command, tmp_path)) == (0, f"{tw.__version__}\n")


def test_python_m_imports_no_script_from_the_current_folder(tmp_path):
    for name in ("numpy", "argparse", "ctypes", "secrets"):
        (tmp_path / f"{name}.py").write_text(f"raise SystemExit('{name}.py was imported')")
    command = [sys.executable, "-m", "tilewright", "launch", "-n", "1", "--", "true"]
    assert finish(start(command, tmp_path)) == (0, "")


def test_the_own_command_honours_pythonpath_but_keeps_its_installation(tmp_path):
    (tmp_path / "tilewright.py").write_text("raise SystemExit('another installation')")
    (tmp_path / "sitecustomize.py").write_text("print('honoured')")
    result = finish(start([*launch.own_command(), "--version"], PYTHONPATH=str(tmp_path)))
    assert result == (0, f"honoured\n{tw.__version__}\n")


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        (launcher(2), "needs a command"),
        ([*launcher(2), "no-such-program"], "no-such-program"),
        ([*launcher(0), "true"], "a whole number from 1"),
        ([*launcher(9999), "true"], "at most 1024"),
    ],
)
def test_a_wrong_command_gives_one_line(command, reason):
    code, output = finish(start(command))
    assert code != 0
    assert reason in output
    assert output.count("\n") == 1
