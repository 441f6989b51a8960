import multiprocessing
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from reference import assert_product, random, run_python

import tilewright as tw

A, B = random(200, 300), random(300, 400)


def product(_=None):
    return tw.matmul(A, B)


def test_the_thread_count_can_be_set():
    before = tw.get_num_threads()
    try:
        tw.set_num_threads(9)
        assert tw.info()["threads"] == 9
        assert_product(product(), A, B)
        with pytest.raises(ValueError, match="from 1 to"):
            tw.set_num_threads(-1)
    finally:
        tw.set_num_threads(before)


def test_concurrent_callers():
    with ThreadPoolExecutor(6) as pool:
        for result in pool.map(product, range(24)):
            assert_product(result, A, B)


def test_the_gil_is_released():
    """With no forced switches, the other thread can run only while an operator has let go."""
    start, ran = threading.Event(), []
    other = threading.Thread(target=lambda: (start.wait(), ran.append(True)))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        other.start()
        start.set()
        assert any(product() is not None and ran for _ in range(5000))
    finally:
        sys.setswitchinterval(interval)
        other.join()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_fork_after_a_call():
    product()
    with multiprocessing.get_context("fork").Pool(2) as pool:
        for result in pool.map_async(product, range(4)).get(timeout=120):
            assert_product(result, A, B)


SHOW = "import tilewright as tw; print(tw.info()['isa'], tw.get_num_threads())"


def test_the_environment_caps_the_target_and_sets_the_threads():
    run = run_python("-c", SHOW, TILEWRIGHT_ISA="portable", TILEWRIGHT_NUM_THREADS="3")
    assert run.stdout == "portable 3\n"


def test_the_default_follows_affinity():
    pin = "import os; os.sched_setaffinity(0, {min(os.sched_getaffinity(0))});"
    assert run_python("-c", pin + SHOW, TILEWRIGHT_NUM_THREADS="").stdout.endswith(" 1\n")


def test_a_daemon_thread_in_an_operator_does_not_spoil_the_exit():
    code = """
import threading, time, numpy as np, tilewright as tw
x = np.ones((64, 64), np.float32)
def work():
    while True:
        tw.linear(x, x)
threading.Thread(target=work, daemon=True).start()
time.sleep(0.2)
"""
    run = run_python("-c", code)
    assert (run.returncode, run.stderr) == (0, "")
