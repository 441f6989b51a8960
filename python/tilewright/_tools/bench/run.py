"""Runs a whole suite."""

from collections.abc import Callable, Sequence

from tilewright._tools.bench.heat import Shape
from tilewright._tools.bench.measure import measure
from tilewright._tools.bench.peers import Peer
from tilewright._tools.bench.report import Report
from tilewright._tools.bench.selection import EVERY_ROW, Selection
from tilewright._tools.bench.suites import SUITES
from tilewright._tools.host import describe


def run_suite(
    suite: str,
    peers: Sequence[Peer],
    *,
    rounds: int,
    shapes: list[Shape] | None = None,
    only: Selection = EVERY_ROW,
    announce: Callable[[str], object] = lambda label: None,
) -> Report:
    """`shapes` replace the suite's own."""
    heats = [heat for heat in SUITES[suite](shapes) if only.keeps(heat.label)]
    if not heats:
        raise only.no_row_error(suite)
    rows = []
    for number, heat in enumerate(heats, 1):
        announce(f"{suite} {number}/{len(heats)}: {heat.label}")
        rows += measure(heat, peers, rounds)
    return Report(suite, describe(), {peer.name: peer.version for peer in peers}, rows)
