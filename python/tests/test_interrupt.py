"""Signals during long calls.

Python also runs a handler once a call has returned. So that this proves nothing, the handler here
acts only on its third run, of which one call can have several only if it runs them itself.
"""

import contextlib
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from reference import assert_product, random

import tilewright as tw


@contextlib.contextmanager
def alarms(handler):
    """Calls `handler` with a count, as often as Python's handlers are run."""
    count = 0

    def on_alarm(*_):
        nonlocal count
        count += 1
        try:
            handler(count)
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0.03)

    before = signal.signal(signal.SIGALRM, on_alarm)
    signal.setitimer(signal.ITIMER_REAL, 0.03)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


def ctrl_c(count):
    if count == 3:
        raise KeyboardInterrupt


def ones(*shape):
    """Of any size, in the memory of one row."""
    return np.broadcast_to(np.ones(shape[-1], np.float32), shape)


def long_product(**options):
    return tw.matmul(ones(2048, 1 << 20), ones(1 << 20, 2048), **options)


def long_paged_attention():
    cache, length = tw.PagedKVCache(1, 1024, 1, 64), 1 << 24
    table = np.zeros((1, length // 1024), int)
    tw.paged_attention(ones(4096, 1, 64), cache, table, [length], [0, 4096])


def long_moe():
    ids = np.arange(2048 * 4).reshape(-1, 4) % 8
    tw.moe(ones(2048, 1024), ones(8, 1 << 19, 1024), ones(8, 1024, 1 << 18), ids, ones(2048, 4))


def long_collective():
    with tw.dist.Team.from_env() as team:
        tw.dist.matmul_all_reduce(team, ones(2048, 1 << 18), ones(4096, 1 << 18))


LONG_CALLS = {
    "matmul": long_product,
    "shared_panels": lambda: long_product(pipeline="preload_async", schedule="stream_k"),
    "linear": lambda: tw.linear(ones(2048, 1 << 18), ones(8192, 1 << 18)),
    "grouped": lambda: tw.grouped_matmul(ones(4096, 1 << 20), ones(2, 1 << 20, 1024), [9, 4096]),
    "attention": lambda: tw.attention(ones(1, 1, 4096, 64), *[ones(1, 1, 1 << 24, 64)] * 2),
    "paged_attention": long_paged_attention,
    "ffn": lambda: tw.ffn(ones(2048, 1024), ones(1 << 20, 1024), ones(1024, 1 << 20)),
    "moe": long_moe,
    "quantize": lambda: tw.quantize(ones(1 << 17, 1 << 14), "int4"),
    "simulate": lambda: tw.aicore.simulate(16384, 16384, 16384),
    "collective": long_collective,
}


@pytest.mark.parametrize("name", LONG_CALLS)
def test_a_long_call_stops_and_the_library_still_works(name):
    with pytest.raises(KeyboardInterrupt), alarms(ctrl_c):
        LONG_CALLS[name]()
    a = random(300, 300)
    assert_product(tw.matmul(a, a), a, a)


def test_tuning_stops_and_saves_nothing(tmp_path):
    with pytest.raises(KeyboardInterrupt), alarms(ctrl_c):
        tw.tune(2048, 2048, 2048, path=tmp_path / "tuning.csv", seconds=600)
    assert not list(tmp_path.iterdir())


def test_a_call_on_torchs_threads_stops():
    torch = pytest.importorskip("torch")
    pytest.importorskip("tilewright.torch")
    a, b = torch.ones(1 << 20).expand(2048, -1), torch.ones(2048).expand(1 << 20, -1)
    with pytest.raises(KeyboardInterrupt), alarms(ctrl_c):
        torch.ops.tilewright.matmul(a, b)
    assert torch.ops.tilewright.matmul(a[:300, :300], b[:300, :300]).eq(300).all()


def product_of_depth(depth):
    a, b = random(512, 1), random(1, 512)
    return tw.matmul(np.broadcast_to(a, (512, depth)), np.broadcast_to(b, (depth, 512)))


def test_a_handler_that_returns_spoils_nothing_even_if_it_calls_operators():
    a, inner, depth = random(300, 300), [], 1 << 13
    while len(inner) < 3:
        inner.clear()
        depth *= 2
        with alarms(lambda _: inner.append(tw.matmul(a, a))):
            result = product_of_depth(depth)
    assert np.array_equal(result, product_of_depth(depth))
    for product in inner:
        assert_product(product, a, a)


def test_another_threads_calls_go_on():
    expected, stop = product_of_depth(4096), threading.Event()

    def work():
        while not stop.is_set():
            assert np.array_equal(product_of_depth(4096), expected)

    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(work)
        try:
            with pytest.raises(KeyboardInterrupt), alarms(ctrl_c):
                long_product()
        finally:
            stop.set()
        other.result()
