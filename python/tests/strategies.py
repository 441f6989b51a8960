"""What the property tests of the transformer operators draw."""

import numpy as np
from hypothesis import strategies as st
from reference import random

WORKERS = st.none() | st.integers(1, 9)


def restride(draw, array):
    """The same values, with its axes in any order in memory, reversed or spread out."""
    if draw(st.booleans()):
        return array
    order = draw(st.permutations(range(array.ndim)))
    steps = [draw(st.sampled_from([1, 1, 1, -1, 2])) for _ in order]
    shape = [abs(step) * array.shape[axis] for axis, step in zip(order, steps, strict=True)]
    memory = np.zeros(shape, array.dtype)
    if array.dtype.kind not in "iub":
        memory[...] = np.nan
    view = memory[(*(slice(None, None, step) for step in steps), ...)].transpose(np.argsort(order))
    view[...] = array
    return view


def poisoned(draw, shape, dtype):
    return restride(draw, np.full(shape, np.nan, dtype))


def score_options(draw, sequences, heads):
    def sometimes(strategy):
        return draw(strategy) if draw(st.integers(0, 3)) == 3 else None

    side = st.sampled_from([-1, 0, 1, 5, 40, 1 << 62])
    slopes = np.abs(random(sequences, heads))
    return {
        "scale": sometimes(st.sampled_from([1.0, -0.5, 0.0, 3.0])),
        "window": sometimes(st.tuples(side, side)),
        "softcap": sometimes(st.sampled_from([0.5, 30.0])),
        "alibi_slopes": sometimes(st.sampled_from([slopes, np.abs(random(heads))])),
        "sinks": sometimes(st.just(3 * random(heads))),
    }


def attention_choice(draw):
    tile = st.tuples(st.integers(1, 70), st.sampled_from([16, 32, 80]))
    return {"workers": draw(WORKERS), "tile": draw(st.none() | tile)}
