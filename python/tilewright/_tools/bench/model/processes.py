"""Runs contenders as child processes."""

import json
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tilewright._tools.bench.model.cases import Case, Pass, Speeds, passes_for, speeds_of
from tilewright._tools.bench.model.contender import Job
from tilewright._tools.launch import module_command


class ContenderError(ValueError):
    """A contender's program failed, or printed no figure for a case."""


def run_program(
    name: str,
    command: Sequence[object],
    folder: Path | None = None,
    environment: Mapping[str, str] | None = None,
) -> subprocess.CompletedProcess[str]:
    """Runs a command in `folder`. If it fails, the error gives `name` and its last message."""
    run = subprocess.run(
        [*map(str, command)],
        cwd=folder,
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="replace",
        check=False,
    )
    if run.returncode != 0:
        ending = f"status {run.returncode}" if run.returncode > 0 else f"signal {-run.returncode}"
        message = (run.stderr.strip().splitlines() or ["it gave no message"])[-1]
        raise ContenderError(f"{name} ended with {ending}: {message}")
    return run


def run_job(job: Job, passes: Sequence[Pass] = ()) -> Any:
    command = module_command("tilewright._tools.bench.model.contender")
    run = run_program(f"the timing of {job.kind}", [*command, json.dumps([asdict(job), passes])])
    return json.loads(run.stdout.splitlines()[-1])


def time_job(job: Job, cases: Sequence[Case]) -> Speeds:
    passes = passes_for(cases)
    results = zip(passes, run_job(job, passes), strict=True)
    return speeds_of(cases, {(one.sequences, one.prompt): paces for one, paces in results})
