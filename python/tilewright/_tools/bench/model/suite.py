"""Runs the contenders in turn."""

import json
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from functools import partial
from importlib import metadata, util
from pathlib import Path
from statistics import median

import tilewright as tw
from tilewright._tools.bench.model.contender import Job, Speeds
from tilewright._tools.bench.model.report import OURS, ModelReport, Row
from tilewright._tools.host import describe
from tilewright._tools.launch import module_command

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCHES = [1, 1, 1, 8]
"""The batch sizes of a round. The short run is repeated, because noise affects it more."""

Run = Callable[[], list[Speeds]]
Heat = tuple[str, dict[str, Run], dict[str, Run]]
"""The front end's name, our runs by weight format, and the peers that all those runs share."""


def _output_of(command: Sequence[object]) -> list[str]:
    run = subprocess.run([*map(str, command)], capture_output=True, text=True, check=False)
    if run.returncode != 0:
        raise ValueError(f"{command[0]} failed: {(run.stderr.strip().splitlines() or [''])[-1]}")
    return run.stdout.splitlines()


def _own_process(job: Job) -> list[Speeds]:
    command = module_command("tilewright._tools.bench.model.contender")
    return list(json.loads(_output_of([*command, json.dumps(asdict(job))])[-1]))


def _llama_cpp(program: Path, job: Job, flash: str) -> list[Speeds]:
    lines = _output_of(
        [
            *(program, "-m", job.path, "-t", job.threads, "-tb", job.threads, "-fa", flash),
            *(
                "-c",
                max(job.batches) * (job.prompt + job.new + 256),
                "-npp",
                job.prompt,
                "-ntg",
                job.new,
            ),
            *("-npl", ",".join(map(str, job.batches)), "--output-format", "jsonl"),
        ]
    )
    rows = [json.loads(line) for line in lines if line.startswith("{")]
    return [{"prefill": row["speed_pp"], "decode": row["speed_tg"]} for row in rows]


def _heats(job: Job, only: str, llama: Path | None, stock: bool, scratch: Path) -> Iterator[Heat]:
    from tilewright._tools.bench.model.to_gguf import write_gguf

    for weights in ("bf16", "q8_0", "q4_0"):
        if only in f"generate {weights}":
            write_gguf(Path(job.path), scratch / "model.gguf", weights)
            own = replace(job, path=str(scratch / "model.gguf"))
            ways = {"llama.cpp": "off", "llama.cpp, flash": "on"}
            peers: dict[str, Run] = {
                name: partial(_llama_cpp, llama, own, flash)
                for name, flash in ways.items()
                if llama
            }
            yield "generate", {weights: partial(_own_process, own)}, peers

    def in_torch(kind: str, dtype: str) -> Run:
        return partial(_own_process, replace(job, kind=kind, dtype=dtype))

    dtypes = ("f32", "bf16") if util.find_spec("torch") and util.find_spec("transformers") else ()
    ours = {
        dtype: in_torch("accelerate", dtype) for dtype in dtypes if only in f"accelerate {dtype}"
    }
    if ours:
        yield (
            "accelerate",
            ours,
            {f"stock {dtype}": in_torch("stock", dtype) for dtype in dtypes if stock},
        )


def _race(heat: Heat, rounds: int) -> list[Row]:
    """Runs the rounds. A peer is dropped if all its first round is under 70% of the best peer's."""
    front, ours, peers = heat
    cells = [(batch, phase) for batch in sorted(set(BATCHES)) for phase in ("prefill", "decode")]
    runs: dict[str, list[tuple[int, Speeds]]] = {name: [] for name in ours | peers}

    def samples(name: str, batch: int, phase: str) -> list[float]:
        return [speeds[phase] for size, speeds in runs[name] if size == batch]

    def is_close(name: str) -> bool:
        return any(
            median(samples(name, *cell)) >= 0.7 * max(median(samples(one, *cell)) for one in peers)
            for cell in cells
        )

    racing = list((ours | peers).items())
    for number in range(rounds):
        for name, run in racing:
            runs[name] += zip(BATCHES, run(), strict=True)
        if number == 0:
            racing = [(name, run) for name, run in racing if name in ours or is_close(name)]
        racing.append(racing.pop(0))
    return [
        Row(
            front,
            weights,
            *cell,
            {
                (OURS if name == weights else name): samples(name, *cell)
                for name in (weights, *peers)
            },
        )
        for weights in ours
        for cell in cells
    ]


def run_model(
    model: str, *, prompt: int, rounds: int, only: str, llama_folders: list[Path] | None
) -> ModelReport:
    """Runs the suite, generating `prompt` / 4 tokens. Without `llama_folders` it has no peers."""
    try:
        from tilewright._models.source import locate
    except ModuleNotFoundError as error:
        raise ValueError(f"this suite needs {error.name}; install the extra [generate]") from None

    job = Job(
        "generate",
        str(locate(model)),
        "",
        tw.get_num_threads(),
        BATCHES,
        prompt,
        max(prompt // 4, 8),
    )
    programs = (folder / "llama-batched-bench" for folder in llama_folders or ())
    llama = next((program for program in programs if program.exists()), None)
    with tempfile.TemporaryDirectory() as scratch:
        heats = _heats(job, only, llama, llama_folders is not None, Path(scratch))
        rows = [row for heat in heats for row in _race(heat, rounds)]
    if not rows:
        raise ValueError(f"no row of the model suite has '{only}' in its label")

    peers = {}
    if llama is not None:
        libraries = sorted(llama.parent.glob("libggml.so.*.*"))
        peers["llama.cpp"] = "with ggml " + (
            libraries[0].name.partition(".so.")[2] if libraries else "of an unknown version"
        )
    if any(name.startswith("stock") for row in rows for name in row.samples):
        peers |= {name: metadata.version(name) for name in ("transformers", "torch")}
    return ModelReport(describe(), model, job.prompt, job.new, peers, rows)
