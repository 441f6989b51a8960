"""The `scaling` suite: how a whole model's speed follows the number of threads."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import median
from typing import Any

import tilewright as tw
from tilewright._tools.bench.model import files
from tilewright._tools.bench.model.cases import (
    NEW_TOKENS,
    SHORT_PROMPT,
    USUAL_PROMPT,
    Case,
    Run,
    Speeds,
)
from tilewright._tools.bench.model.contender import Job
from tilewright._tools.bench.model.footprint import footprint_of
from tilewright._tools.bench.model.processes import time_job
from tilewright._tools.bench.model.report import OURS, Row, Table
from tilewright._tools.bench.model.rounds import WithBandwidth, race
from tilewright._tools.bench.selection import Selection
from tilewright._tools.host import describe

_USUAL_FILE = Selection(["Qwen3-8B Q4_K_M"])


@dataclass(frozen=True)
class Point:
    """A model's figures with one number of threads."""

    threads: int
    prompt: Row
    decode: Row


@dataclass(frozen=True)
class ScalingReport:
    machine: dict[str, Any]
    curves: dict[str, list[Point]]
    """Each model's points, starting with one thread."""

    def tables(self) -> Iterator[Table]:
        for model, points in self.curves.items():
            first = points[0]
            phases = (first.prompt.case.label, "speed-up", first.decode.case.label, "speed-up")
            cells = [
                [
                    f"{point.threads} thread{'s' * (point.threads > 1)}",
                    point.prompt.cell(),
                    f"{point.prompt.speed() / first.prompt.speed():.2f}",
                    point.decode.cell(),
                    f"{point.decode.speed() / first.decode.speed():.2f}",
                    f"{median(point.decode.bandwidths) / 1e9:.0f}",
                    f"{point.decode.share_of_bandwidth:.0%}",
                ]
                for point in points
            ]
            yield [model, *phases, "reads, GB/s", "of reads"], cells

    def as_json(self) -> dict[str, Any]:
        rows = [
            {
                "label": row.label,
                "threads": point.threads,
                "samples": row.samples[OURS],
                "speedup": row.speed() / alone.speed(),
                "bandwidths": row.bandwidths,
                "share_of_bandwidth": row.share_of_bandwidth,
            }
            for points in self.curves.values()
            for point in points
            for row, alone in ((point.prompt, points[0].prompt), (point.decode, points[0].decode))
        ]
        return {"suite": "scaling", "machine": self.machine, "rows": rows}


def thread_counts(most: int) -> list[int]:
    """Returns the powers of two below `most`, and then `most`."""
    return [*(1 << power for power in range((most - 1).bit_length())), most]


def _with_threads(threads: int, run: Run, cases: Sequence[Case]) -> Speeds:
    """The bandwidth is measured in this process, and must be that of the contender's threads."""
    before = tw.get_num_threads()
    tw.set_num_threads(threads)
    try:
        return run(cases)
    finally:
        tw.set_num_threads(before)


def _curve(
    file: files.ModelFile, cases: list[Case], rounds: int, announce: Callable[[str], object]
) -> list[Point]:
    with file.open() as path:
        footprint = footprint_of(path)
        runs = {
            threads: WithBandwidth(partial(time_job, Job("generate", str(path), threads)))
            for threads in thread_counts(tw.get_num_threads())
        }
        names = {threads: f"{OURS} on {threads}" for threads in runs}
        contenders = {names[n]: partial(_with_threads, n, run) for n, run in runs.items()}
        samples = race(contenders, cases, rounds, announce=announce, note=announce)

    def row(threads: int, case: Case) -> Row:
        own = {OURS: samples[case][names[threads]]}
        return Row(file.name, case, own, footprint, runs[threads].bandwidths[case])

    return [Point(threads, *(row(threads, case) for case in cases)) for threads in runs]


def run_scaling(
    model: str | None,
    *,
    only: Selection,
    length: int | None,
    rounds: int,
    announce: Callable[[str], object] = lambda progress: None,
) -> ScalingReport:
    """`only` chooses among the files of the `model` suite, and `length` is the prompt's."""
    files.check_extra()
    if model is None and not only.texts:
        only = _USUAL_FILE
    every = files.files_of(*files.find_model(model)) if model else files.real_shapes()
    if not (chosen := [file for file in every if only.keeps(file.name)]):
        raise only.no_row_error("scaling")
    cases = [Case(length or USUAL_PROMPT), Case(length or SHORT_PROMPT, NEW_TOKENS)]
    curves = {file.name: _curve(file, cases, rounds, announce) for file in chosen}
    return ScalingReport(describe(), curves)
