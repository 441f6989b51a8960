"""Writes a run of `tilewright bench SUITE --json` into its target's page. A second argument names
a section in place of the suite's, which has only the table."""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

from tilewright._tools.bench.comm.report import CommReport
from tilewright._tools.bench.model.report import OURS, ModelReport
from tilewright._tools.bench.report import Report
from tilewright._tools.host import summary

DOCS = Path(__file__).parents[1] / "docs"
FIGURES = DOCS / "figures"


def markdown_table(header: list[str], rows: list[list[str]]) -> str:
    table = [header, ["---", *["--:"] * (len(header) - 1)], *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in table)


def replace_section(page: Path, name: str, text: str) -> None:
    begin, end = f"<!-- begin {name} -->", f"<!-- end {name} -->"
    before, _, rest = page.read_text().partition(begin)
    _, found, after = rest.partition(end)
    if not found:
        sys.exit(f"{page} has no lines {begin} and {end}")
    page.write_text(f"{before}{begin}\n{text}\n{end}{after}")


def page_with(isa: str, suite: str) -> Path:
    """That target's page, which then has a section for the suite."""
    main_page = DOCS / "performance.md"
    is_main = f"<!-- figures for {isa} -->" in main_page.read_text()
    page = main_page if is_main else FIGURES / f"{isa}.md"
    title = f"# Figures for `{isa}`\n\n[Performance](../performance.md) says how to read them.\n"
    text = page.read_text() if page.exists() else title
    if f"<!-- begin {suite} -->" not in text:
        text += f"\n## `{suite}`\n\n<!-- begin {suite} -->\n<!-- end {suite} -->\n"
    page.write_text(text)
    return page


def page_for(report: Report | CommReport | ModelReport) -> Path:
    return page_with(report.machine["isa"], report.suite)


def link(page: Path, picture: str) -> Path:
    return (FIGURES / picture).relative_to(page.parent)


def plot_name(report: Report) -> str | None:
    """`quant` has too many rows for one."""
    plotted = report.peers and report.suite != "quant"
    return f"{report.machine['isa']}_{report.suite}.png" if plotted else None


def section(report: Report, page: Path) -> str:
    setting = f"{summary(report.machine)}. {report.ceilings()}."
    parts = [setting, "\n".join(f"- {target}" for target in report.targets())]
    if report.peers:
        parts[0] += f" Peers: {', '.join(map(' '.join, report.peers.items()))}."
    if name := plot_name(report):
        parts += [f"![The suite beside its fastest peers and the limit]({link(page, name)})"]
    return "\n\n".join([*parts, markdown_table(*report.table())])


def comm_section(report: CommReport) -> str:
    peers = ", ".join(map(" ".join, report.peers.items())) or "none"
    setting = f"2 ranks, each on {summary(report.machine)}. Peers: {peers}."
    targets = "\n".join(f"- {target}" for target in report.targets())
    tables = (markdown_table(*table) for table in report.tables())
    return "\n\n".join([setting, targets, *tables, *report.notes])


def plot(report: Report, path: Path) -> None:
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
    figure.savefig(path, dpi=90)


def plot_model(report: ModelReport, path: Path) -> None:
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    figure.suptitle(f"{report.model.rpartition('/')[2]}, on {summary(report.machine)}", size=10)
    for axes, phase in zip(figure.subplots(1, 2, sharey=True), ("prefill", "decode"), strict=True):
        rows = [row for row in report.rows if row.phase == phase]
        for shift, colour, name in (
            (-0.2, "#2f6fab", "Tilewright"),
            (0.2, "#b9b9b9", "llama.cpp, or stock transformers"),
        ):
            speeds = [row.speed(row.best_peer if shift > 0 else OURS) for row in rows]
            bars = axes.barh(
                [i + shift for i in range(len(rows))], speeds, 0.4, color=colour, label=name
            )
            axes.bar_label(bars, fmt="%.0f", size=7, padding=2)
        axes.set_yticks(range(len(rows)), [row.label for row in rows], size=8)
        axes.set(xlabel=f"{phase}, tokens a second", ylim=(len(rows) - 0.4, -0.6))
        axes.margins(x=0.1)
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False
    )
    figure.savefig(path, dpi=100)


def main() -> None:
    saved = json.loads(Path(sys.argv[1]).read_text())
    if saved["suite"] == "comm":
        comm = CommReport.from_json(saved)
        replace_section(page_for(comm), "comm", comm_section(comm))
        print(*comm.targets(), sep="\n")
        return
    if saved["suite"] == "model":
        model = ModelReport.from_json(saved)
        picture = f"{model.machine['isa']}_model.png"
        targets = "\n".join(f"- {target}" for target in model.targets())
        parts = f"Tokens a second of {model.setting()}.", targets, markdown_table(*model.table())
        page = page_for(model)
        replace_section(page, "model", "\n\n".join([*parts, f"![The same]({link(page, picture)})"]))
        plot_model(model, FIGURES / picture)
        print(targets)
        return
    report = Report.from_json(saved)
    if sys.argv[2:]:
        page = page_with(report.machine["isa"], sys.argv[2])
        replace_section(page, sys.argv[2], markdown_table(*report.table()))
        return
    page = page_for(report)
    replace_section(page, report.suite, section(report, page))
    if name := plot_name(report):
        plot(report, FIGURES / name)
    print(*report.targets(), sep="\n")


if __name__ == "__main__":
    main()
