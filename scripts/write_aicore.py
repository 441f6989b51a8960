"""Writes the AI Core model's figures into docs/aicore_figures.md."""

from typing import Any

import numpy as np
from aicore_timings import errors, other_rows, tuned_products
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
    rows = tuned_products()
    misses, table = np.expm1(errors(rows)), []
    for row, miss in zip(rows, misses, strict=True):
        own = row.options
        shape, tile = ("×".join(map(str, sizes)) for sizes in (row.shape, own["l1_tile"]))
        times = [f"{row.microseconds:g}", f"{row.microseconds * (1 + miss):.1f}", f"{miss:+.0%}"]
        product = f"{shape}, {own['dtype']}, B {own['layout_b']}"
        table.append([product, tile, own["pipeline"], own["schedule"], *times])
    header = ["product", "L1 tile", "pipeline", "schedule", "device µs", "model µs", "error"]
    sizes = np.abs(misses)
    summary = f"The median error is {np.median(sizes):.1%}, and the worst {sizes.max():.0%}."
    return f"{markdown_table(header, table)}\n\n{summary}"


def kinds() -> str:
    rows = other_rows()
    misses, table = np.expm1(errors(rows)), []
    groups = [(row.kind, row.options["chip"], row.doubt.partition(":")[0]) for row in rows]
    for group in sorted(set(groups), key=lambda one: (one[0], one[2], one[1])):
        own = misses[[one == group for one in groups]]
        spread = [f"{np.median(np.abs(own)):.1%}", f"{own.min():+.0%}", f"{own.max():+.0%}"]
        table.append([*group, str(len(own)), *spread])
    header = ["kind", "chip", "doubt", "rows", "median error", "lowest", "highest"]
    return markdown_table(header, table)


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
    replace_section(PAGE, "kinds", kinds())
    replace_section(PAGE, "policies", policies())
    runs = [
        tw.aicore.simulate(512, 2048, 1280, cores=20, pipeline="preload", schedule=schedule)
        for schedule in ("data_parallel", "stream_k")
    ]
    draw(runs).savefig(DOCS / "aicore_stream_k.png", dpi=110)


if __name__ == "__main__":
    main()
