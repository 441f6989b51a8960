"""The suite of the recurrent operators."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

import tilewright as tw
from tilewright._tools.bench.heat import Entry, Heat, Shape, name_of
from tilewright._tools.bench.problem import aligned_copy, cold_bytes, poisoned, random
from tilewright._tools.bench.race import Contender, repeating
from tilewright._tools.bench.recurrent_problems import ConvolutionProblem, ScanProblem

_KEY_HEADS, _STATE_SIZE, _TAPS = 16, 128, 4


def _scan(label: str, shape: Shape, corrects: bool) -> list[Entry]:
    tokens, heads, size = shape
    keys = (math.gcd(heads, _KEY_HEADS), size) if corrects else (1, _STATE_SIZE)
    q, k = random(2, tokens, *keys, scale=(3 / keys[1]) ** 0.5)
    g, beta = aligned_copy(np.abs(random(2, tokens, heads)) * [[[-0.2]], [[1]]], np.float32)
    v, state, out = random(*shape), random(heads, keys[1], size), poisoned(shape, np.float32)
    copies = math.ceil(cold_bytes() / state.nbytes) if tokens < 16 else 1
    problem = ScanProblem(q, k, v, g, state, copies, beta if corrects else None)
    if corrects:
        call = partial(tw.gated_delta_rule, q, k, v, g, beta, out=out)
    else:
        a = np.full(heads, problem.rate, np.float32)
        call = partial(tw.ssd_scan, v, g / a, a, k, q, out=out)
    states = [aligned_copy((state if corrects else state.mT)[None]) for _ in range(copies)]
    run = repeating(lambda copy: call(state=states[copy], state_out=states[copy]))
    return [Entry(problem, Contender(label, run, copies, lambda: out))]


def _convolution(label: str, shape: Shape) -> list[Entry]:
    tokens, channels = shape[0], 3 * shape[1] * shape[2]
    x, weight = random(tokens, channels), random(channels, _TAPS)
    problem = ConvolutionProblem(x, weight, random(channels, _TAPS - 1))
    out, state = poisoned(x.shape, np.float32), aligned_copy(problem.state[None])
    call = partial(tw.causal_conv1d, x, weight, activation="silu", out=out)
    run = repeating(lambda _: call(state=state, state_out=state))
    return [Entry(problem, Contender(label, run, 1, lambda: out))]


def recurrent(shapes: list[Shape] | None) -> Iterator[Heat]:
    """One sequence in f32. A shape is tokens × heads × size, as in Qwen3.5 and Mamba-2.

    The delta rule has up to 16 key heads. Mamba-2's scan has one group, and a state size of 128.
    The convolution has 4 taps, and three channels for each element of a head.
    """
    operators: dict[str, tuple[Callable[[str, Shape], list[Entry]], list[tuple[int, int]]]] = {
        "gated_delta_rule": (partial(_scan, corrects=True), [(16, 128), (32, 128)]),
        "ssd_scan": (partial(_scan, corrects=False), [(32, 64), (80, 64)]),
        "causal_conv1d": (_convolution, [(16, 128)]),
    }
    for name, (prepare, sizes) in operators.items():
        for shape in shapes or [(tokens, *own) for own in sizes for tokens in (1, 64, 512)]:
            label = f"{name_of(shape)} {name}"
            yield Heat(label, partial(prepare, label, shape))
