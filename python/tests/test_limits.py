"""Absurd sizes, under a memory cap. Broadcast and empty arrays have them at no cost."""

import resource
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw

HUGE = 2**40
GIGA = 2**30
HEADER, ROW = (Path(__file__).parent / "data/tuning_v1.csv").read_text().splitlines(True)[:2]


def broadcast(*shape, dtype=np.float32):
    return np.broadcast_to(np.zeros((), dtype), shape)


def words(*shape):
    return broadcast(*shape, dtype=np.int32)


def load(text):
    Path("tuning.csv").write_text(text)
    tw.load_tuning("tuning.csv")


def moe(experts=2, tokens=1, choices=1, outputs=4):
    layers = broadcast(experts, 8, 4), broadcast(experts, outputs, 4)
    tw.moe(broadcast(tokens, 4), *layers, words(tokens, choices), broadcast(tokens, choices))


def attention(batch=1, heads=1, queries=1, size=4, value_size=4):
    key, value = broadcast(1, heads, 4, size), broadcast(1, heads, 4, value_size)
    tw.attention(broadcast(batch, heads, queries, size), key, value)


# A call, and words of its error. Those that have nothing to compute succeed.
CALLS = [
    (lambda: tw.matmul(broadcast(HUGE, 4), broadcast(4, 4)), "MemoryError"),
    (lambda: tw.matmul(broadcast(0, HUGE), broadcast(HUGE, 4)), "succeeds"),
    (lambda: tw.matmul(broadcast(2**53, 0), broadcast(0, 0)), "within 2^52"),
    (lambda: tw.linear(broadcast(HUGE, 4), broadcast(0, 4), norm=tw.RMSNorm()), "succeeds"),
    (lambda: tw.grouped_matmul(broadcast(HUGE, 0), broadcast(1, 0, 0), [HUGE]), "succeeds"),
    (lambda: tw.pack(broadcast(2**16, 2**16)), "bytes for packed weights"),
    (lambda: tw.pack(broadcast(HUGE, 1, 1)), "at most 65536"),
    (lambda: tw.pack(broadcast(HUGE, 0)).dequantize(), "succeeds"),
    (lambda: tw.rope_table(HUGE, 0), "succeeds"),
    (lambda: tw.quantize(broadcast(HUGE, 32), "q8_0"), "N must be from 0 to 2147483648"),
    (lambda: tw.quantize(broadcast(1, 2**22), "int4"), "K from 0 to 2097152"),
    (lambda: tw.quantize(broadcast(GIGA, 2**21), "int8"), "product at most 2^36"),
    (lambda: tw.pack_int8(broadcast(GIGA, 2**21, dtype=np.int8), 1.0), "product at most 2^36"),
    (lambda: tw.pack_gguf(b"", "Q4_0", (HUGE, 0, 32)), "at most 65536"),
    (
        lambda: tw.pack_gptq(words(4, 8), words(GIGA, 1), broadcast(GIGA, 8), words(32)),
        "1073741824 groups",
    ),
    (lambda: attention(size=9000), "at most 8192"),
    (lambda: attention(queries=HUGE), "MemoryError"),
    (lambda: attention(batch=GIGA, queries=0), "succeeds"),
    (lambda: attention(heads=HUGE, queries=0), "succeeds"),
    (lambda: attention(queries=HUGE, value_size=0), "succeeds"),
    (lambda: tw.PagedKVCache(GIGA, 16, 8, 128), "from 1 to 536870912"),
    (lambda: tw.PagedKVCache(2**20, 16, 8, 128), "bytes for the KV cache"),
    (lambda: tw.BlockAllocator(tw.PagedKVCache(2**25, 1, 1, 1)).add(0, 5), "succeeds"),
    (lambda: tw.rms_norm(broadcast(HUGE, 0)), "succeeds"),
    (lambda: tw.rope(broadcast(1, HUGE, 0), [0], broadcast(1, 0)), "succeeds"),
    (lambda: tw.route(broadcast(1, GIGA), 2), "at most 65536"),
    (lambda: tw.ffn(broadcast(0, 4), broadcast(HUGE, 4), broadcast(4, HUGE)), "succeeds"),
    (lambda: moe(experts=GIGA), "at most 65536"),
    (lambda: moe(choices=2**17), "at most 65536"),
    (lambda: moe(tokens=HUGE, choices=0, outputs=0), "succeeds"),
    (lambda: tw.explain(2**20, 2**20, 2**20), "within 2^52"),
    (lambda: load("x" * (2**23 + 1)), "at most 8388608 bytes"),
    (lambda: load("," * 2**23), "no header"),
    (lambda: load(HEADER + "1," * 2**21), "at most 256 columns"),
    (lambda: load(HEADER + "1\n" * 2**21), "at most 50000 rows"),
    (lambda: load(HEADER + ROW.replace(",60,", ',"1' + ",000" * 2**20 + '1",')), "at most 256"),
    (lambda: load(HEADER + ROW * 50000), "succeeds"),
]


def print_outcomes():
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + 2**28,) * 2)
    for call, _ in CALLS:
        try:
            call()
            print("succeeds", flush=True)
        except (MemoryError, ValueError) as error:
            print("MemoryError" if isinstance(error, MemoryError) else "", error, flush=True)
    print(tw.matmul(np.ones((300, 300), "f"), np.ones((300, 300), "f")).min())


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("limits")
    done = subprocess.run(
        [sys.executable, __file__], cwd=folder, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


@pytest.mark.parametrize("number", range(len(CALLS)))
def test_a_call_is_refused_clearly_or_has_nothing_to_do(outcomes, number):
    assert CALLS[number][1] in outcomes[number]
    assert len(outcomes[number]) < 500


def test_the_library_still_works_after_them(outcomes):
    assert outcomes[len(CALLS) :] == ["300.0"]


if __name__ == "__main__":
    tw.set_num_threads(2)
    print_outcomes()
