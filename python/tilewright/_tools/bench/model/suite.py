"""The suites of whole models.

`model` times `generate` beside other engines, and `accelerate` beside transformers. `plugin` times
llama.cpp with the plug-in beside the same engines.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import metadata, util
from pathlib import Path

import tilewright as tw
from tilewright._tools.bench.model import files
from tilewright._tools.bench.model.cases import Case, Run, accelerate_cases, file_cases
from tilewright._tools.bench.model.contender import Job
from tilewright._tools.bench.model.engines import Engine, Plugin, Setup
from tilewright._tools.bench.model.footprint import footprint_of
from tilewright._tools.bench.model.processes import run_job, time_job
from tilewright._tools.bench.model.report import OURS, ModelReport, PluginRow, Row, Start
from tilewright._tools.bench.model.rounds import Samples, WithBandwidth, race
from tilewright._tools.bench.selection import Selection
from tilewright._tools.host import describe

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
"""The model with real weights that `accelerate` is timed on, unless the user names another."""

_DTYPES = ("f32", "bf16")


@dataclass(frozen=True)
class ModelSuite:
    only: Selection
    lengths: Sequence[int]
    """The prompts' lengths, or none for the usual ones."""

    rounds: int
    engines: Sequence[Engine]
    with_stock: bool
    """Whether `accelerate` is timed beside stock transformers."""

    announce: Callable[[str], object] = lambda progress: None
    plugin: Plugin | None = None
    """If it is given, it is timed in place of `generate` and `accelerate`."""

    report: ModelReport = field(default_factory=lambda: ModelReport(describe()))

    def run(self, model: str | None) -> ModelReport:
        """Times the user's GGUF file or folder, or else the real shapes and `MODEL`."""
        files.check_extra()
        name, path = files.find_model(model) if model else (Path(MODEL).name, None)
        for file in files.files_of(name, path) if path else files.real_shapes():
            self._time_file(file)
        if self.plugin is None and (path is None or path.is_dir()):
            self._time_accelerate(name, path)
        suite = "plugin" if self.plugin else "model"
        if not self.report.rows and not self.report.starts:
            if self.report.notes:
                raise ValueError(self.report.notes[0])
            raise self.only.no_row_error(suite)
        return replace(self.report, suite=suite)

    def _kept(self, model: str, cases: Sequence[Case]) -> list[Case]:
        return [case for case in cases if self.only.keeps(f"{model} {case.label}")]

    def _race(self, model: str, contenders: Mapping[str, Run], cases: Sequence[Case]) -> Samples:
        return race(
            contenders,
            cases,
            self.rounds,
            announce=lambda progress: self.announce(f"{model}, {progress}"),
            note=lambda note: self.report.notes.append(f"{model}: {note}"),
        )

    def _time_file(self, file: files.ModelFile) -> None:
        cases = self._kept(file.name, file_cases(self.lengths))
        with_start = self.plugin is None and self.only.keeps(Start.label_of(file.name))
        if not cases and not with_start:
            return
        with file.open() as path:
            footprint, threads = footprint_of(path), tw.get_num_threads()
            setup = Setup(path, threads, footprint.expert_bytes > 0)
            generate = partial(time_job, Job("generate", str(path), threads))
            ours = WithBandwidth(self.plugin.run(setup) if self.plugin else generate)
            contenders: dict[str, Run] = {OURS: ours}
            for engine in self.engines:
                contenders |= engine.modes(setup)
            for case, samples in self._race(file.name, contenders, cases).items():
                kind = PluginRow if self.plugin else Row
                row = kind(file.name, case, samples, footprint, ours.bandwidths[case])
                self.report.rows.append(row)
                timed = (engine for engine in self.engines if engine.name in row.best_modes)
                self.report.peers.update({engine.name: engine.version for engine in timed})
            if with_start:
                self._time_start(file.name, path)

    def _time_start(self, model: str, path: Path) -> None:
        self.announce(Start.label_of(model))
        runs = [run_job(Job("start", str(path), tw.get_num_threads())) for _ in range(self.rounds)]
        seconds, peak = [run["seconds"] for run in runs], max(run["peak_bytes"] for run in runs)
        start = Start(model, seconds, path.stat().st_size, runs[0]["weight_bytes"], peak)
        self.report.starts.append(start)

    def _time_accelerate(self, name: str, folder: Path | None) -> None:
        """Without a folder, this fetches `MODEL`, but only if one of its rows is wanted."""
        models = {dtype: f"{name} accelerate {dtype}" for dtype in _DTYPES}
        every = accelerate_cases(self.lengths)
        kept = {dtype: own for dtype in _DTYPES if (own := self._kept(models[dtype], every))}
        if not kept:
            return
        try:
            if not (util.find_spec("torch") and util.find_spec("transformers")):
                raise ValueError("they need torch and transformers")
            folder = folder or files.find_model(MODEL)[1]
        except ValueError as error:
            self.report.notes.append(f"the rows of accelerate are left out, because {error}")
            return

        def in_torch(kind: str, dtype: str) -> Run:
            return partial(time_job, Job(kind, str(folder), tw.get_num_threads(), dtype))

        contenders = {f"{OURS} {dtype}": in_torch("accelerate", dtype) for dtype in kept}
        if self.with_stock:
            contenders |= {f"transformers, {dtype}": in_torch("stock", dtype) for dtype in _DTYPES}
            versions = map(metadata.version, ("transformers", "torch"))
            self.report.peers["transformers"] = " with torch ".join(versions)
        cases = [case for case in every if any(case in own for own in kept.values())]
        samples = self._race(f"{name} accelerate", contenders, cases)
        for dtype, own in kept.items():
            for case in own:
                stock = {who: one for who, one in samples[case].items() if not who.startswith(OURS)}
                ours = {OURS: samples[case][f"{OURS} {dtype}"]}
                self.report.rows.append(Row(models[dtype], case, ours | stock))
