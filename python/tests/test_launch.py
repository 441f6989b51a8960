import json
import os
import signal
import sys

import pytest
from launching import finish, launcher, program, start

from tilewright._placement import deal, read_nodes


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
