"""Writes the AI Core model's figures into docs/aicore_figures.md."""

from typing import Any

import numpy as np
from fit_aicore import read_rows, simulate
from write_performance import DOCS, markdown_table, replace_section

import tilewright as tw
from tilewright._tools.chip_picture import draw

PAGE = DOCS / "aicore_figures.md"

POLICIES: dict[str, dict[str, Any]] = {
    "small": {"pipeline": "small"},
    "pingpong, without the unit flag": {"unit_flag": False},
    "pingpong": {},
    "preload": {"pipeline": "preload"},
    "preload, with ShuffleK": {"pipeline": "preload", "shuffle_k": True},
    "preload_async, 4 stages of half the depth": {"pipeline": "preload_async", "stages": 4},
    "resident_a": {"pipeline": "resident_a"},
    "preload, with Stream-K": {"pipeline": "preload", "schedule": "stream_k"},
}


def accuracy() -> str:
    table, errors = [], []
    for row in read_rows():
        modelled = simulate(row).microseconds
        errors.append(modelled / float(row["microseconds"]) - 1)
        product = f"{row['m']}×{row['n']}×{row['k']}, {row['dtype']}, B {row['layout_b']}"
        kernel = [row["l1_tile"].replace("x", "×"), row["pipeline"], row["schedule"]]
        table.append(
            [product, *kernel, row["microseconds"], f"{modelled:.1f}", f"{errors[-1]:+.0%}"]
        )
    header = ["product", "L1 tile", "pipeline", "schedule", "device µs", "model µs", "error"]
    sizes = np.abs(errors)
    summary = f"The median error is {np.median(sizes):.1%}, and the worst {sizes.max():.0%}."
    return f"{markdown_table(header, table)}\n\n{summary}"


def policies() -> str:
    def cells(chip: str, options: dict[str, Any]) -> list[str]:
        run = tw.aicore.simulate(1024, 1024, 1024, chip=chip, **options)
        return [f"{run.microseconds:.1f}", f"{run.pipe_busy['M']:.0%}"]

    header = ["policy", "A2, 20 cores: µs", "cube busy", "950, 32 cores: µs", "cube busy"]
    table = [
        [name, *(cell for chip in tw.aicore.CHIPS for cell in cells(chip, options))]
        for name, options in POLICIES.items()
    ]
    return markdown_table(header, table)


def main() -> None:
    replace_section(PAGE, "accuracy", accuracy())
    replace_section(PAGE, "policies", policies())
    runs = [
        tw.aicore.simulate(512, 2048, 1280, cores=20, pipeline="preload", schedule=schedule)
        for schedule in ("data_parallel", "stream_k")
    ]
    draw(runs).savefig(DOCS / "aicore_stream_k.png", dpi=110)


if __name__ == "__main__":
    main()
