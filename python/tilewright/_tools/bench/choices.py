"""The suites that time the planner's choice beside forced ones. No peer takes part."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import tilewright as tw
from tilewright._tools.bench.heat import Entry, Heat, Shape, entry_of, name_of
from tilewright._tools.bench.problem import Problem, gemm_problem
from tilewright._tools.bench.race import Contender, repeating

_SCHEDULES = ("data_parallel", "split_k", "tail_split_k", "stream_k", "single_core_split_k")
_PIPELINES = (
    *("small", "few_rows", "resident_a", "preload"),
    *("pingpong", "preload_async", "shuffle_k", "padded"),
)
_LAYOUTS = {"row": "[K,N]", "col": "[N,K]", "packed": "packed"}


def _solver(problem: Problem) -> Callable[..., Entry]:
    """Returns a function that makes an entry for this problem from a label and a choice."""
    weights = [tw.pack(b.T) if problem.prepack else b.T for b in problem.copies]

    def solve(label: str, **choice: Any) -> Entry:
        out = problem.new_output()
        run = repeating(lambda copy: tw.linear(problem.a, weights[copy], out=out, **choice))
        return entry_of(label, problem, run, out)

    return solve


def _batch_invariant(contender: Contender) -> Contender:
    def run(copy: int, count: int) -> None:
        tw.set_batch_invariant(True)
        try:
            contender.run(copy, count)
        finally:
            tw.set_batch_invariant(False)

    return replace(contender, run=run, samples=[])


def _auto_beside(part: str, names: tuple[str, ...], shape: Shape, layout: str) -> Heat:
    """Pairs the planner's choice with forced ones. Choices with the same work share samples."""
    label = f"{name_of(shape)} {_LAYOUTS[layout]}"

    def work(choice: dict[str, Any]) -> object:
        plan = tw.explain(*shape, layout_b=layout, **choice)
        return plan.pipeline, plan.tile, plan.work

    def prepare() -> list[Entry]:
        problem = gemm_problem(shape, transposed=layout != "row")
        solve = _solver(replace(problem, prepack=layout == "packed"))
        auto = solve(label)
        seen = [(work({}), auto.contender)]
        for name in names:
            own, contender = work({part: name}), solve(name, **{part: name}).contender
            contender.twin = next((other for same, other in seen if same == own), None)
            seen.append((own, contender))
        variants = [contender for _, contender in seen[1:]]
        if part == "pipeline":
            variants.append(_batch_invariant(solve("batch-invariant").contender))
        return [replace(auto, variants=variants)]

    return Heat(label, prepare)


def _ragged_wave(full_waves: int, k: int) -> Heat:
    """Compares a half-empty last wave with a full one, which is perfectly balanced."""
    workers, tile = tw.get_num_threads(), (132, 256, 256)
    tiles, filled = full_waves * workers + (workers + 1) // 2, (full_waves + 1) * workers
    label = f"{tiles} tile(s) {k} deep"

    def prepare() -> list[Entry]:
        ragged, full = (
            _solver(gemm_problem((tile[0], tile[1] * count, k), transposed=True, prepack=True))
            for count in (tiles, filled)
        )
        choice = {"tile": tile, "pipeline": "preload"}
        return [
            ragged(f"{label}, data_parallel", schedule="data_parallel", **choice),
            ragged(f"{label}, stream_k", schedule="stream_k", **choice),
            full(
                f"{label}, filled to {filled}: perfect balance", schedule="data_parallel", **choice
            ),
        ]

    return Heat(label, prepare)


SCHEDULE_SHAPES: list[Shape] = [
    *((512, 2048, 1280), (300, 1100, 2048), (1100, 48, 4096)),
    *((64, 64, 65536), (16, 16, 262144), (200, 200, 16384), (1, 16, 131072), (6, 48, 8192)),
]


def schedule(shapes: list[Shape] | None) -> Iterator[Heat]:
    """f32 shapes with a ragged last wave, few tiles or a deep K."""
    for shape in shapes or SCHEDULE_SHAPES:
        for layout in ("row", "col"):
            yield _auto_beside("schedule", _SCHEDULES, shape, layout)
    for full_waves, k in () if shapes else ((0, 8192), (1, 4096), (3, 2048)):
        yield _ragged_wave(full_waves, k)


POLICY_SHAPES: list[Shape] = [
    *((32, 32, 32), (1, 4096, 4096), (8, 4096, 4096), (64, 4096, 4096)),
    *((1024, 1024, 1024), (4096, 256, 1024)),
]


def policy(shapes: list[Shape] | None) -> Iterator[Heat]:
    """Each pipeline policy, and batch-invariant mode, in f32."""
    for shape in shapes or POLICY_SHAPES:
        for layout in _LAYOUTS:
            yield _auto_beside("pipeline", _PIPELINES, shape, layout)
