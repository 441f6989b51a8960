"""Traces a fused product on the slow link, and draws one rank's timeline into docs/."""

import json
import sys
import tempfile
from pathlib import Path

from matplotlib.figure import Figure
from write_performance import DOCS

from tilewright._tools.bench.comm.jobs import run_comm
from tilewright._tools.bench.selection import Selection

TRACKS = {
    "compute": ("#7fb2dd", ("pack", "multiply", "epilogue")),
    "send, add up": ("#e08a3c", ("send", "receive", "reduce")),
    "wait": ("#999999", ("wait",)),
    "unfinished in MPI": ("#5a9e6f", ("transfer",)),
}


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder) / "trace.json"
        only = Selection(["matmul_all_reduce 1024 f32 tcp"])
        report = run_comm(rounds=3, peers=False, only=only, trace=str(trace))
        if report.notes:
            print(*report.notes, file=sys.stderr)
            return
        spans = [
            event for event in json.loads(trace.read_text())["traceEvents"] if event["ph"] == "X"
        ]
    start = max(span["ts"] for span in spans if "args" in span)
    figure = Figure(figsize=(9, 2), layout="constrained")
    axes = figure.subplots()
    for number, (colour, phases) in enumerate(TRACKS.values()):
        own = (span for span in spans if span["name"] in phases and span["ts"] >= start)
        bars = [((span["ts"] - start) / 1e3, span["dur"] / 1e3) for span in own]
        axes.broken_barh(bars, (-number - 0.4, 0.8), facecolor=colour, antialiased=False)
    axes.set(yticks=range(0, -len(TRACKS), -1), yticklabels=list(TRACKS), xlabel="ms")
    figure.savefig(DOCS / "overlap.png", dpi=90)


if __name__ == "__main__":
    main()
