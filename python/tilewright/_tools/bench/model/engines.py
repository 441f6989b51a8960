"""llama.cpp, with and without the plug-in, and ik_llama.cpp, through their own benchmarks."""

import os
import re
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Protocol

from tilewright._tools.bench.model.cases import Case, Paces, Run, Speeds, passes_for, speeds_of
from tilewright._tools.bench.model.processes import ContenderError, run_program

_BATCHED_BENCH = "llama-batched-bench"
_PLUGIN, _PLUGIN_VARIABLE = "libggml-tilewright.so", "GGML_BACKEND_PATH"
_UNKNOWN_VERSION = "of an unknown version"


@dataclass(frozen=True)
class Setup:
    path: Path
    threads: int
    has_experts: bool


class Engine(Protocol):
    name: str
    version: str

    def modes(self, setup: Setup) -> dict[str, Run]:
        """Returns each way to run the file. Its name is the engine's, a comma and the mode's."""


def _output_of(program: Path, *arguments: object, plugin: Path | None = None) -> str:
    """Returns both streams. The program runs in a scratch folder, as it may write a log there."""
    environment = {name: value for name, value in os.environ.items() if name != _PLUGIN_VARIABLE}
    if plugin is not None:
        environment[_PLUGIN_VARIABLE] = str(plugin)
    with tempfile.TemporaryDirectory() as folder:
        run = run_program(program.name, [program, *arguments], Path(folder), environment)
    return f"{run.stdout}\n{run.stderr}"


def _batched_bench(
    program: Path,
    setup: Setup,
    flags: Sequence[str],
    cases: Sequence[Case],
    plugin: Path | None = None,
) -> Speeds:
    """The program times every combination of its lists, so each batch size gets its own run."""
    paces: Paces = {}
    for sequences in sorted({case.sequences for case in cases}):
        passes = [one for one in passes_for(cases) if one.sequences == sequences]
        prompts, new = [one.prompt for one in passes], max(one.new for one in passes)
        output = _output_of(
            program,
            *("-m", setup.path, "-t", setup.threads, "-tb", setup.threads, *flags),
            *("-c", sequences * (max(prompts) + new + 256), "-npl", sequences),
            *("-npp", ",".join(map(str, prompts)), "-ntg", new),
            plugin=plugin,
        )
        for line in re.findall(r"^\|((?: *[\d.]+ *\|){10})", output, re.MULTILINE):
            prompt, _, batch, _, _, reading, _, decoding, *_ = line.split("|")
            paces[int(batch), int(prompt)] = float(reading), float(decoding)
    if missing := [case for case in cases if case.prompts not in paces]:
        raise ContenderError(f"{program.name} printed no figure for '{missing[0].label}'")
    return speeds_of(cases, paces)


class LlamaCpp:
    name = "llama.cpp"

    def __init__(self, program: Path) -> None:
        self._program = program.absolute()
        library = min(program.parent.glob("libggml.so.*.*"), default=None)
        ggml = library.name.partition(".so.")[2] if library else _UNKNOWN_VERSION
        self.version = f"with ggml {ggml}"

    def modes(self, setup: Setup) -> dict[str, Run]:
        return {
            f"{self.name}, {mode}": partial(_batched_bench, self._program, setup, ["-fa", flash])
            for mode, flash in (("flash", "on"), ("no flash", "off"))
        }


class Plugin:
    """llama.cpp with the plug-in that lies beside it, and with its default flags."""

    def __init__(self, folders: Sequence[Path]) -> None:
        for folder in map(Path.absolute, folders):
            self._program, self._plugin = folder / _BATCHED_BENCH, folder / _PLUGIN
            if self._program.exists() and self._plugin.exists():
                break
        else:
            raise ValueError(
                f"--libraries must name a folder with {_BATCHED_BENCH} and {_PLUGIN}, "
                "such as the one that scripts/llama builds"
            )

    def run(self, setup: Setup) -> Run:
        """The device is named, so that llama.cpp fails if it has not loaded the plug-in."""
        flags = ["--device", "Tilewright"]
        return partial(_batched_bench, self._program, setup, flags, plugin=self._plugin)


class IkLlamaCpp:
    name = "ik_llama.cpp"

    def __init__(self, program: Path) -> None:
        if not program.is_file() or not os.access(program, os.X_OK):
            raise ValueError(f"{program} is no program; give the path of {self.name}'s llama-bench")
        self._program = program.absolute()
        self._batched = self._program.with_name(_BATCHED_BENCH)
        self.version = _UNKNOWN_VERSION
        if self._batched.exists():
            found = re.search(
                r"version: \d+ \(([0-9a-f]+)\)", _output_of(self._batched, "--version")
            )
            self.version = found[1] if found else _UNKNOWN_VERSION

    def modes(self, setup: Setup) -> dict[str, Run]:
        return {
            f"{self.name}, {mode}": partial(self._time, setup, repack)
            for mode, repack in (("as stored", False), ("repacked", True))
        }

    def _time(self, setup: Setup, repack: bool, cases: Sequence[Case]) -> Speeds:
        """Only llama-batched-bench runs a batch, or times a prompt and its decoding in one pass.

        It repeats a single token, however, and so would read the same few experts at every step.
        A model with experts therefore gets llama-bench alone, and no figure for a batch.
        """
        batched = []
        if self._batched.exists() and not setup.has_experts:
            prompts = [case.prompts for case in cases]
            batched = [c for c in cases if c.sequences > 1 or prompts.count(c.prompts) > 1]
        single = [case for case in cases if case.sequences == 1 and case not in batched]
        flags = ["-fa", "on", *(["-rtr"] if repack else [])]
        speeds = self._llama_bench(setup, repack, single) if single else {}
        return speeds | _batched_bench(self._batched, setup, flags, batched)

    def _llama_bench(self, setup: Setup, repack: bool, cases: Sequence[Case]) -> Speeds:
        tests: list[object] = ["-p", 0, "-n", 0]  # These replace the default tests.
        for case in sorted(cases):
            tests += ["-gp", f"{case.prompt},{case.new}"] if case.decodes else ["-p", case.prompt]
        output = _output_of(
            self._program,
            *("-m", setup.path, "-t", setup.threads, "-fa", 1, "-rtr", int(repack)),
            *("-r", 1, "-o", "json", *tests),
        )
        # The library prints messages among the JSON, so the fields are picked out one by one.
        fields = r'"n_prompt": (\d+),.*?"n_gen": (\d+),.*?"avg_ts": ([\d.]+)'
        found = re.findall(fields, output, re.DOTALL)
        speeds = {Case(int(prompt), int(new)): float(speed) for prompt, new, speed in found}
        if missing := [case for case in cases if case not in speeds]:
            raise ContenderError(f"{self._program.name} printed no figure for '{missing[0].label}'")
        if commit := re.search(r'"build_commit": "([0-9a-f]+)"', output):
            self.version = commit[1]
        return {case: speeds[case] for case in cases}


def find_engines(folders: Sequence[Path], ik_llama_bench: Path | None) -> list[Engine]:
    """Looks for llama.cpp only in `folders`, as a distribution's build may not suit this CPU."""
    engines: list[Engine] = []
    programs = (folder / _BATCHED_BENCH for folder in folders)
    if program := next(filter(Path.exists, programs), None):
        engines.append(LlamaCpp(program))
    if ik_llama_bench is not None:
        engines.append(IkLlamaCpp(ik_llama_bench))
    return engines
