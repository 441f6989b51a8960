import argparse
import os
from dataclasses import asdict
from pathlib import Path

from rich.console import Console
from rich.progress import Progress

import tilewright as tw
from tilewright import _model_shapes
from tilewright._cli import arguments
from tilewright._cli.output import print_json, print_table, sizes

JOB = "measure the fastest way to run some shapes, or a model's, and save it"
EXAMPLE = "tilewright tune --model HuggingFaceTB/SmolLM2-135M-Instruct --tokens 1,512"


def _counts(text: str) -> list[int]:
    return [arguments.positive(part) for part in text.split(",")]


def declare(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("shapes", nargs="*", metavar="MxNxK")
    add("--model", help="a config.json, its folder or a name on the hub; B is packed, in its type")
    add("--tokens", type=_counts, default=[1, 8, 512], help="the model's M (default: 1,8,512)")
    add(
        "-o",
        "--output",
        type=Path,
        metavar="FILE",
        help="default: TILEWRIGHT_TUNING, or tuning.csv",
    )
    add("--seconds", type=float, default=5, help="to search for each shape (default: 5)")
    add("--threads", type=arguments.positive, help="to tune for (default: the CPUs allowed)")
    arguments.declare_operands(parser)


def run(options: argparse.Namespace) -> None:
    if options.threads is not None:
        tw.set_num_threads(options.threads)
    path = options.output or Path(os.environ.get("TILEWRIGHT_TUNING") or "tuning.csv")
    products = [(shape, arguments.operands(options)) for shape in arguments.shapes(options.shapes)]
    if options.model:
        config = _model_shapes.read_config(options.model)
        operands = arguments.operands(options, _model_shapes.weight_type(config), "packed")
        layers = _model_shapes.layer_shapes(config)
        products += [((m, n, k), operands) for m in options.tokens for n, k in layers]
    if not products:
        raise ValueError("there is nothing to tune; give shapes, such as 8x4096x4096, or --model")

    results: list[tw.Tuned] = []
    errors = Console(stderr=True)
    with Progress(console=errors, transient=True, disable=not errors.is_terminal) as bar:
        task = bar.add_task("", total=len(products))

        def advance(done: float) -> None:
            bar.update(task, completed=len(results) + done)

        for shape, operands in products:
            bar.update(task, description=sizes(shape))
            tuned = tw.tune(*shape, path, **operands, seconds=options.seconds, progress=advance)
            results.append(tuned)

    rows = list(zip(products, results, strict=True))
    if options.json:
        found = [{"shape": shape, **operands, **asdict(tuned)} for (shape, operands), tuned in rows]
        print_json({"file": str(path), "rows": found})
        return
    print_table(
        ["M×N×K", "pipeline", "schedule", "tile", "workers", "µs", "over untuned"],
        (
            [
                *(sizes(shape), tuned.pipeline, tuned.schedule, sizes(tuned.tile)),
                *(str(tuned.workers), f"{tuned.seconds * 1e6:,.1f}"),
                f"{tuned.untuned_seconds / tuned.seconds:.2f}×",
            ]
            for (shape, _), tuned in rows
        ),
    )
    print(f"Saved. To use it: export TILEWRIGHT_TUNING={path.resolve()}")
