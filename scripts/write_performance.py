"""Writes a run of `tilewright bench SUITE --json` into docs/performance.md, and plots it."""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

from tilewright._bench.report import Report
from tilewright._machine import summary

DOCS = Path(__file__).parents[1] / "docs"


def markdown_table(header: list[str], rows: list[list[str]]) -> str:
    table = [header, ["---", *["--:"] * (len(header) - 1)], *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in table)


def replace_section(name: str, text: str) -> None:
    page = DOCS / "performance.md"
    begin, end = f"<!-- begin {name} -->", f"<!-- end {name} -->"
    before, _, rest = page.read_text().partition(begin)
    _, found, after = rest.partition(end)
    if not found:
        sys.exit(f"{page} has no lines {begin} and {end}")
    page.write_text(f"{before}{begin}\n{text}\n{end}{after}")


def section(report: Report) -> str:
    setting = f"{summary(report.machine)}. {report.ceilings()}."
    parts = [setting, "\n".join(f"- {target}" for target in report.targets())]
    if report.peers:
        parts[0] += f" Peers: {', '.join(map(' '.join, report.peers.items()))}."
        parts += [f"![The suite beside its fastest peers and the limit]({report.suite}.png)"]
    return "\n\n".join([*parts, markdown_table(*report.table())])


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
    replace_section(report.suite, section(report))
    if report.peers:
        plot(report)
    print(*report.targets(), sep="\n")


if __name__ == "__main__":
    main()
