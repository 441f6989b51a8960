"""A modelled run's spans, as the pictures show them."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tilewright.aicore._run import Run

LANES = {
    "MTE2": "GM→L1",
    "MTE1": "L1→L0",
    "M": "cube",
    "FIX": "out of L0C",
    "V": "vector arithmetic",
    "UB": "into and out of UB",
}

Stretch = tuple[float, float]


def busy_stretches(run: "Run", resolution: float) -> dict[tuple[int, str], list[Stretch]]:
    """Returns the busy intervals of each cube core and lane.

    Gaps shorter than `resolution`, as a share of the whole time, are closed.
    """
    lanes: dict[tuple[int, str], list[Stretch]] = {}
    gap = resolution * run.traced_microseconds
    for core, member, pipe, _, begin, end in sorted(run.spans, key=lambda span: span.begin):
        if pipe == "S":
            continue
        lane = lanes.setdefault((core, "UB" if member and pipe != "V" else pipe), [])
        if lane and begin - lane[-1][1] <= gap:
            lane[-1] = lane[-1][0], max(end, lane[-1][1])
        else:
            lane.append((begin, end))
    return lanes
