"""Measures how time and memory follow the sizes and the threads, and writes that into this CPU's
sizes.csv. With words as arguments, it only prints the sweeps that have them."""

import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice, pairwise
from pathlib import Path

import numpy as np
from figure_files import Record, merge_records, percent, ratio, setting

import tilewright as tw
from tilewright._tools.bench.problem import aligned, random
from tilewright._tools.host import describe

Call = Callable[[], object]
Sized = Callable[[int], Call]
"""From a size to a call, on operands that were made for the largest."""

WIDTH = 2048


def product(largest: int, *, weights: str, activations: str = "auto") -> Sized:
    dtype = "bf16" if weights == "bf16" else "f32"
    w = random(WIDTH, WIDTH, dtype=dtype)
    x = random(largest, WIDTH, dtype=dtype)
    out = aligned(x.shape, x.dtype)
    if weights.startswith("["):
        b = w if weights == "[K,N]" else w.T
        return lambda m: partial(tw.matmul, x[:m], b, out=out[:m])
    packed = tw.pack(w) if weights == dtype else tw.quantize(w, weights)
    return lambda m: partial(tw.linear, x[:m], packed, activations=activations, out=out[:m])


def ffn(largest: int) -> Sized:
    gate, up = tw.pack(random(2, 1536, 576, dtype="bf16"))
    down = tw.pack(random(576, 1536, dtype="bf16"))
    x, out = random(2, largest, 576, dtype="bf16")
    return lambda m: partial(tw.ffn, x[:m], up, down, gate=gate, out=out[:m])


def moe(largest: int) -> Sized:
    gate_up, down = (tw.pack(random(16, n, 512, dtype="bf16")) for n in (1024, 512))
    ids, shares = tw.route(random(largest, 16), 4)
    x, out = random(2, largest, 512, dtype="bf16")
    return lambda m: partial(tw.moe, x[:m], gate_up, down, ids[:m], shares[:m], out=out[:m])


def prefill(largest: int) -> Sized:
    query, out = random(2, 8, largest, 128)
    key, value = random(2, 2, largest, 128)
    attend = partial(tw.attention, is_causal=True, enable_gqa=True)
    return lambda n: partial(attend, query[:, :n], key[:, :n], value[:, :n], out=out[:, :n])


def paged(sequences: int, queries: int, keys: int) -> Callable[[int, int], Call]:
    blocks = -(-keys // 16)
    cache = tw.PagedKVCache(sequences * blocks, 16, 2, 128)
    tokens = random(16 * blocks * sequences, 2, 128, dtype="bf16")
    cache.write(tokens, tokens, np.arange(len(tokens)))
    table = np.arange(sequences * blocks).reshape(sequences, blocks)
    query, out = random(2, sequences * queries, 8, 128, dtype="bf16")

    def call(length: int, new: int) -> Call:
        step = table, np.full(sequences, length), np.arange(sequences + 1) * new
        rows = slice(sequences * new)
        return partial(tw.paged_attention, query[rows], cache, *step, out=out[rows], causal=False)

    return call


def decode(largest: int) -> Sized:
    call = paged(32, 1, largest)
    return lambda length: call(length, 1)


@dataclass(frozen=True)
class Series:
    make: Callable[[int], Sized]
    power: int = 1
    """Of the size, that the work goes as."""


SERIES = {
    "matmul, B as [K,N]": Series(partial(product, weights="[K,N]")),
    "matmul, B as [N,K]": Series(partial(product, weights="[N,K]")),
    "linear, f32": Series(partial(product, weights="f32")),
    "linear, bf16": Series(partial(product, weights="bf16")),
    "linear, q4_0": Series(partial(product, weights="q4_0")),
    "linear, int8": Series(partial(product, weights="int8")),
    "linear, w4a16": Series(partial(product, weights="int4", activations="float")),
    "linear, fp8": Series(partial(product, weights="fp8")),
    "ffn": Series(ffn),
    "moe": Series(moe),
    "attention, by length": Series(prefill, 2),
    "paged, by new tokens": Series(lambda most: partial(paged(1, most, 1024), 1024)),
    "decode, by length": Series(decode),
}


def seconds_of(call: Call) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def best_seconds(call: Call) -> float:
    return min(seconds_of(call) for _ in range(3 if seconds_of(call) < 1e-3 else 1))


def relative_times(calls: list[Call], rounds: int) -> list[float]:
    """Each call's time beside the one before: the median, over rounds in which they take turns.

    The rounds go up and down, so that the smallest call never finds the largest's data in cache.
    """
    samples = [[*map(best_seconds, calls[::way])][::way] for way in islice(cycle((1, -1)), rounds)]
    steps = ([later / sooner for sooner, later in pairwise(times)] for times in samples)
    return [statistics.median(ratios) for ratios in zip(*steps, strict=True)]


def sweep(series: Series) -> list[tuple[int, int, float, float]]:
    """Neighbouring sizes up to 600, with the ratio of their times, and that beyond their work's."""
    sizes = sorted({*range(1, 65), *(round(600 / 1.04**step) for step in range(58))})
    ratios = relative_times([*map(series.make(600), sizes)], rounds=8)
    return [
        (low, high, step, step / (high / low) ** series.power)
        for (low, high), step in zip(pairwise(sizes), ratios, strict=True)
    ]


def peak_mebibytes() -> float:
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def memory_of(name: str, size: int) -> float:
    """What a first call adds to the process's memory."""
    call = SERIES[name].make(size)(size)
    Path("/proc/self/clear_refs").write_text("5")
    before = peak_mebibytes()
    call()
    return peak_mebibytes() - before


def record_of(name: str) -> Record:
    series = SERIES[name]
    steps = sweep(series)
    low, high, _, rise = max(steps, key=lambda step: step[3])
    before, after, fall, _ = min(steps, key=lambda step: step[2])
    sized = series.make(5120)
    [growth] = relative_times([sized(512), sized(5120)], rounds=6)
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        memory = [pool.apply(memory_of, (name, size)) for size in (512, 5120)]
    together, apart = speedups_on_two(sized(1024), series.make(1024)(1024))
    return {
        "row": name,
        "rise_pct": percent(rise - 1),
        "rise_at": f"{low} to {high}",
        "fall_pct": percent(fall - 1),
        "fall_at": f"{before} to {after}",
        "time_at_10x": ratio(growth / 10**series.power),
        "mib_at_512": f"{memory[0]:.1f}",
        "mib_at_5120": f"{memory[1]:.1f}",
        "two_threads": ratio(together),
        "two_calls": ratio(apart),
    }


def steady_seconds(call: Call) -> float:
    """The mean of many calls, after one that starts the threads and fills their caches."""
    call()
    times = [seconds_of(call)]
    while sum(times) < 0.08:
        times.append(seconds_of(call))
    return statistics.fmean(times)


def speedups_on_two(call: Call, twin: Call) -> tuple[float, float]:
    """Beside one thread: two threads in one call, and two calls of one thread that share nothing.

    The second is what the machine gives, as two busy cores may be slower than one.
    """
    together, apart = [], []
    with ThreadPoolExecutor(1) as other:
        for _ in range(15):
            tw.set_num_threads(1)
            beside = other.submit(steady_seconds, twin)
            rate = 1 / steady_seconds(call) + 1 / beside.result()
            alone = steady_seconds(call)
            tw.set_num_threads(2)
            together.append(alone / steady_seconds(call))
            apart.append(alone * rate)
    return statistics.median(together), statistics.median(apart)


def main() -> None:
    tw.set_num_threads(2)
    for name in (name for name in SERIES if any(word in name for word in sys.argv[1:])):
        steps = sweep(SERIES[name])
        odd = (step for step in steps if step[3] > 1.08 or step[2] < 0.95)
        print(f"{name}:", *(f"{low}→{high} ×{step:.2f}" for low, high, step, _ in odd), sep="  ")
    if sys.argv[1:]:
        return
    machine = describe()
    records = [record_of(name) | setting(machine) for name in SERIES]
    print("Wrote", merge_records(machine["isa"], "sizes", records))


if __name__ == "__main__":
    main()
