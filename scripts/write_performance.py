"""Merges a run of `tilewright bench SUITE --json` into docs/figures/ISA/SUITE.csv, and rewrites the
tables of docs/performance.md from those files."""

import argparse
import json
import sys
from pathlib import Path

from figure_files import DOCS, FIGURES, Record, merge_records
from figure_records import records_of
from figure_tables import (
    COLUMNS,
    Machine,
    by_machine,
    model_table,
    plugin_table,
    real_shape_records,
    suite_table,
)
from matplotlib.figure import Figure

from tilewright._tools.bench.model.random_gguf import SHAPES

__all__ = ["DOCS", "markdown_table", "replace_section"]

PAGE = DOCS / "performance.md"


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


def real_shapes_by_machine(suite: str = "model") -> dict[Machine, dict[str, Record]]:
    """The machine with the most rows comes first."""
    every = ((machine, real_shape_records(own)) for machine, own in by_machine(suite).items())
    return dict(sorted((one for one in every if one[1]), key=lambda one: -len(one[1])))


def plot_model(machine: Machine, records: dict[str, Record]) -> None:
    contenders = {
        "Tilewright": ("tokens_a_second", "#2f6fab"),
        "ik_llama.cpp": ("ik_llama.cpp", "#808080"),
        "llama.cpp": ("llama.cpp", "#c4c4c4"),
    }
    figure = Figure(figsize=(9, 2.8), layout="constrained")
    figure.suptitle(f"Q4_K_M on {machine.threads} threads of {machine.name}", size=10)
    phases = ("prompt of 512", "decode after 16")
    for axes, phase in zip(figure.subplots(1, 2, sharey=True), phases, strict=True):
        rows = [records.get(f"{shape} Q4_K_M {phase}", {}) for shape in SHAPES]
        for number, (name, (column, colour)) in enumerate(contenders.items()):
            places = [place + 0.27 * (number - 1) for place in range(len(rows))]
            speeds = [float(row.get(column, "nan")) for row in rows]
            bars = axes.barh(places, speeds, 0.27, color=colour, label=name)
            axes.bar_label(bars, [row.get(column, "") for row in rows], size=8, padding=2)
        axes.set_yticks(range(len(rows)), list(SHAPES), size=9)
        axes.set(xlabel=f"{phase}, tokens a second", ylim=(len(rows) - 0.5, -0.5))
        axes.margins(x=0.12)
    handles, labels = axes.get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(FIGURES / "model.png", dpi=100)


def write_page() -> None:
    parts = []
    for machine, records in real_shapes_by_machine().items():
        parts.append(markdown_table(*model_table(machine, records)))
        parts += dict.fromkeys(record["note"] for record in records.values() if "note" in record)
    replace_section(PAGE, "real shapes", "\n\n".join(parts))
    plugin = (plugin_table(*one) for one in real_shapes_by_machine("plugin").items())
    replace_section(PAGE, "plugin", "\n\n".join(markdown_table(*table) for table in plugin))
    for suite in COLUMNS:
        replace_section(PAGE, suite, markdown_table(*suite_table(suite)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", nargs="?", type=Path, help="without one, only the page is rewritten")
    parser.add_argument("name", nargs="?", help="of the CSV file, in place of the suite's")
    options, name = parser.parse_args(), "model"
    if options.run is not None:
        try:
            saved = json.loads(options.run.read_text())
            isa, records = saved["machine"]["isa"], list(records_of(saved))
        except (OSError, ValueError, LookupError, TypeError) as error:
            sys.exit(f"{options.run} is no output of `tilewright bench --json`: {error!r}")
        name = options.name or saved["suite"]
        print(f"Wrote {len(records)} rows to {merge_records(isa, name, records)}")
        for line in (*saved.get("targets", ()), *saved.get("notes", ())):
            print(line)
    write_page()
    if name == "model" and (machines := real_shapes_by_machine()):
        plot_model(*next(iter(machines.items())))


if __name__ == "__main__":
    main()
