import argparse
import os
import shlex
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from rich.console import Console
from rich.progress import Progress

import tilewright as tw
from tilewright._cli import arguments, chip_arguments, generate, simulate
from tilewright._cli.numbers import positive
from tilewright._cli.output import print_json, print_table, printable, sizes
from tilewright._cli.tune_model import Product, products_of_model
from tilewright._tools.planning import chip_operands
from tilewright._tools.sample_calls import OPERATORS

JOB = "measure the fastest way to run some shapes, or a model's, and save it; or search a chip's"
EXAMPLE = "tilewright tune --model HuggingFaceTB/SmolLM2-135M-Instruct --weights q8_0"


_Found = TypeVar("_Found")
_Progress = Callable[[float], None]


def _counts(text: str) -> tuple[int, ...]:
    return tuple(positive(part) for part in text.split(","))


def declare(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("shapes", nargs="*", metavar="MxNxK")
    add("--model", help="a folder, a GGUF file, a config.json or a name on the hub")
    add("--tokens", type=_counts, help="the model's M (default: 1,8,512)")
    add("--weights", choices=generate.WEIGHTS, help="as generate will be given")
    add("--no-fast-math", action="store_true", help="likewise")
    add(
        "-o",
        "--output",
        type=Path,
        metavar="FILE",
        help="default: TILEWRIGHT_TUNING, or tuning.csv",
    )
    add("--seconds", type=float, default=5, help="to search for each shape (default: 5)")
    add("--threads", type=positive, help="to tune for (default: the CPUs allowed)")
    add("--cores", type=positive, help="with --chip: the cube cores to tune for")
    arguments.declare_operands(parser, chips=True)
    add("--ranks", type=positive, help="with --chip: the cards of a distributed --operator")
    arguments.declare_operator(parser, tw.aicore.OPERATORS)


def run(options: argparse.Namespace) -> None:
    if options.chip is None and options.cores is not None:
        raise ValueError("--cores is for a --chip; for this CPU, give --threads")
    if options.chip is not None and options.threads is not None:
        raise ValueError("--threads is for this CPU; for a --chip, give --cores")
    if options.chip is not None and options.output is not None:
        raise ValueError(
            "a tuning file holds only a CPU's measured times; for a --chip, use --json"
        )
    team = {name: getattr(options, name) for name in ("operator", "ranks", "experts", "top_k")}
    if options.ranks is None and options.operator in (None, *OPERATORS):
        (partial(_tune_chip, team={}) if options.chip else _tune_cpu)(options, _products(options))
        return
    if not (options.chip and options.ranks and options.operator in tw.aicore.OPERATORS):
        raise ValueError("a distributed --operator, --ranks and --chip must be given together")
    vars(options).update(dict.fromkeys(team))
    _tune_chip(options, _products(options), {name: one for name, one in team.items() if one})


def _products(options: argparse.Namespace) -> list[Product]:
    operands = arguments.operands(options)
    products = [
        Product(shape, operands, call=arguments.sample_call(options, shape))
        for shape in arguments.shapes(options.shapes)
    ]
    if options.operator and not products:
        raise ValueError("--operator is for shapes; a --model gives its own operators")
    if options.model:
        products += products_of_model(options)
    elif options.weights or options.no_fast_math:
        raise ValueError("--weights and --no-fast-math are for a --model")
    if not products:
        raise ValueError("there is nothing to tune; give shapes, such as 8x4096x4096, or --model")

    return products


def _search(products: list[Product], tune: Callable[[Product, _Progress], _Found]) -> list[_Found]:
    results: list[_Found] = []
    errors = Console(stderr=True)
    with Progress(console=errors, transient=True, disable=not errors.is_terminal) as bar:
        task = bar.add_task("", total=len(products))

        def advance(done: float) -> None:
            bar.update(task, completed=len(results) + done)

        for product in products:
            bar.update(task, description=sizes(product.shape))
            with product.modes():
                results.append(tune(product, advance))
    return results


def _simulate_command(run: tw.aicore.Run, dtype: str, team: dict[str, Any]) -> str:
    words = ["tilewright", "simulate", "x".join(map(str, run.shape)), "--dtype", dtype]
    for name, value in (team | chip_arguments.that_are_set(run.options)).items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            implied = value == (name == "unit_flag") and run.options.pipeline not in (
                "shuffle_k",
                "padded",
            )
            words += [] if implied else [f"--{flag}" if value else f"--no-{flag}"]
        elif isinstance(value, tuple):
            words += [f"--{flag}", ("," if name.endswith("swizzle") else "x").join(map(str, value))]
        else:
            words += [f"--{flag}", str(value)]
    return shlex.join(words)


def _tune_chip(options: argparse.Namespace, products: list[Product], team: dict[str, Any]) -> None:
    products = [Product(one.shape, chip_operands(**one.operands)) for one in products]
    given = {"chip": options.chip, "cores": options.cores, "seconds": options.seconds} | team

    def tune(product: Product, progress: Callable[[float], object] | None) -> tw.aicore.Tuned:
        m, n, k = product.shape
        return tw.aicore.tune(m, n, k, **product.operands, **given, progress=progress)

    results = _search(products, tune)
    if options.json:
        rows = [
            simulate.facts(one.best)
            | {"untuned_microseconds": one.untuned_microseconds, "finished": one.finished}
            for one in results
        ]
        print_json({"rows": rows})
        return
    print_table(
        ["M×N×K", "pipeline", "schedule", "L1 tile", "bound", "modelled µs", "over untuned"],
        (
            [
                *(sizes(run.shape), run.options.pipeline, run.options.schedule),
                *(sizes(run.options.l1_tile or ()) or "-", run.bound, f"{run.microseconds:,.1f}"),
                f"{untuned / run.microseconds:.2f}×",
            ]
            for run, untuned in ((one.best, one.untuned_microseconds) for one in results)
        ),
    )
    if not all(one.finished for one in results):
        print("The time ran out; more --seconds may find a faster kernel.")
    print(f"These are estimates, from a model of {options.chip}. To see one:")
    for product, one in zip(products, results, strict=True):
        print(" ", _simulate_command(one.best, product.operands["dtype"], team))


def _cells(product: Product, tuned: tw.Tuned) -> list[str]:
    return [
        sizes(product.shape),
        product.operands["dtype_b"],
        tuned.pipeline if product.call is None else tuned.operator,
        tuned.schedule,
        sizes(size or "auto" for size in tuned.tile) if any(tuned.tile) else "auto",
        str(tuned.workers or "auto"),
        f"{tuned.seconds * 1e6:,.1f}",
        f"{tuned.untuned_seconds / tuned.seconds:.2f}×",
    ]


def _tune_cpu(options: argparse.Namespace, products: list[Product]) -> None:
    if options.threads is not None:
        tw.set_num_threads(options.threads)
    path = options.output or Path(os.environ.get("TILEWRIGHT_TUNING") or "tuning.csv")

    def tune(product: Product, progress: _Progress) -> tw.Tuned:
        search: dict[str, Any] = {"path": path, "seconds": options.seconds, "progress": progress}
        if product.call is None:
            m, n, k = product.shape
            return tw.tune(m, n, k, **product.operands, **search)
        return tw.tune_call(product.call.prepare(timed=True)[0], **search)[0]

    rows = list(zip(products, _search(products, tune), strict=True))
    if options.json:
        found = [{"shape": one.shape, **one.operands, **asdict(tuned)} for one, tuned in rows]
        print_json({"file": str(path), "rows": found})
        return
    print_table(
        ["M×N×K", "B", "pipeline", "schedule", "tile", "workers", "µs", "over untuned"],
        (_cells(*row) for row in rows),
    )
    print(
        f"Saved. To use it: export TILEWRIGHT_TUNING={printable(shlex.quote(str(path.resolve())))}"
    )
