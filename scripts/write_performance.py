"""Writes a run of `tilewright bench SUITE --json` into docs/performance.md, and plots it."""

import json
import re
import sys
from pathlib import Path

from matplotlib.figure import Figure

from tilewright._bench.report import Report
from tilewright._machine import summary

DOCS = Path(__file__).parents[1] / "docs"


def section(report: Report) -> str:
    header, rows = report.table()
    table = [header, ["---", *["--:"] * (len(header) - 1)], *rows]
    peers = ", ".join(map(" ".join, report.peers.items())) or "none"
    lines = [
        f"{summary(report.machine)}. {report.ceilings()}. Peers: {peers}.",
        "",
        *(f"- {target}" for target in report.targets()),
        "",
        f"![The {report.suite} suite beside its fastest peers and the limit]({report.suite}.png)",
        "",
        *(f"| {' | '.join(cells)} |" for cells in table),
    ]
    return "\n".join(lines)


def plot(report: Report) -> None:
    figure = Figure(figsize=(8, 1.2 + 0.17 * len(report.rows)), layout="constrained")
    axes = figure.subplots()
    labels = [row.label for row in report.rows]
    ours = [100 * row.share_of_limit for row in report.rows]
    peers = [
        share / (row.speedup or float("nan")) for share, row in zip(ours, report.rows, strict=True)
    ]
    axes.barh(labels, ours, color="#7fb2dd", label="Tilewright")
    axes.scatter(peers, labels, color="black", marker="|", zorder=2, label="fastest peer")
    axes.set(xlabel="% of the limit", xlim=(0, max(100, *ours)), ylim=(len(labels) - 0.4, -0.6))
    axes.tick_params(labelsize=8)
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    figure.savefig(DOCS / f"{report.suite}.png", dpi=90)


def main() -> None:
    report = Report.from_json(json.loads(Path(sys.argv[1]).read_text()))
    page = DOCS / "performance.md"
    begin, end = f"<!-- begin {report.suite} -->", f"<!-- end {report.suite} -->"
    text, found = re.subn(
        f"{begin}.*{end}",
        lambda _: f"{begin}\n{section(report)}\n{end}",
        page.read_text(),
        flags=re.S,
    )
    if not found:
        sys.exit(f"{page} has no lines {begin} and {end}")
    plot(report)
    page.write_text(text)
    print(*report.targets(), sep="\n")


if __name__ == "__main__":
    main()
