"""The `tilewright` command."""

import argparse
import json
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NoReturn

from rich import box
from rich.console import Console
from rich.table import Table

import tilewright as tw
from tilewright import _demo, _machine
from tilewright._bench import peers
from tilewright._bench.run import run_suite
from tilewright._bench.suites import SUITES, Shape


def _print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, padding=(0, 0, 0, 1))
    for number, title in enumerate(header):
        table.add_column(title, justify="right" if number else "left")
    for row in rows:
        table.add_row(*row)
    Console(markup=False, highlight=False, width=200).print(table)  # Never cut a figure short.


def _print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def _info(options: argparse.Namespace) -> None:
    machine = _machine.describe()
    if options.json:
        _print_json(machine)
        return
    caches = (f"{level.upper()} {size >> 10} KiB" for level, size in machine["caches"].items())
    print(f"Tilewright {machine['version']}")
    print(f"CPU      {machine['cpu']}")
    print(f"Target   {machine['isa']} (this CPU runs {', '.join(machine['available_isas'])})")
    print(f"Threads  {machine['threads']}")
    print(f"Caches   {', '.join(caches)}")


def _run_demo(options: argparse.Namespace) -> None:
    machine = _machine.describe()
    results = list(_demo.comparisons())
    if options.json:
        _print_json({"machine": machine, "rows": list(map(asdict, results))})
        return
    print(f"Fused operators beside NumPy's unfused ones, on {_machine.summary(machine)}")
    _print_table(
        ["operator", "M×N×K", "ms", "NumPy ms", "speed-up", "error", "NumPy error"],
        (
            [
                *(row.operator, row.shape),
                *(f"{row.seconds * 1e3:.2f}", f"{row.numpy_seconds * 1e3:.2f}"),
                *(f"{row.speedup:.2f}×", f"{row.error:.1e}", f"{row.numpy_error:.1e}"),
            ]
            for row in results
        ),
    )
    print("An error is the largest difference from float64, over the largest element.")


def _bench(options: argparse.Namespace) -> None:
    if options.threads is not None:
        tw.set_num_threads(options.threads)
    rivals = [] if options.no_peers else peers.installed(tw.get_num_threads(), options.libraries)
    progress = Console(stderr=True, markup=False, highlight=False)
    report = run_suite(
        options.suite,
        rivals,
        rounds=options.rounds,
        shapes=options.shape,
        only=options.only,
        announce=progress.print if progress.is_terminal else lambda _: None,
    )
    if options.json:
        _print_json(report.as_json())
        return
    print(f"{report.suite}: GFLOP/s on {_machine.summary(report.machine)}")
    _print_table(*report.table())
    print(report.ceilings())
    print("Peers:", ", ".join(map(" ".join, report.peers.items())) or "none")
    for target in report.targets():
        print(target)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"'{text}' must be a whole number from 1")
    return int(text)


def _shape(text: str) -> Shape:
    sizes = re.split("[x×]", text)
    if len(sizes) != 3:
        raise argparse.ArgumentTypeError(f"'{text}' must be MxNxK, such as 512x4096x1024")
    m, n, k = map(_positive, sizes)
    return m, n, k


def _folder(text: str) -> Path:
    if not Path(text).is_dir():
        raise argparse.ArgumentTypeError(f"'{text}' is not a folder")
    return Path(text)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see --help)\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="tilewright", description=tw.__doc__, epilog="example: tilewright demo")
    parser.add_argument("--version", action="version", version=tw.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(
        name: str, run: Callable[[argparse.Namespace], None], job: str, example: str
    ) -> Callable[..., object]:
        sub = commands.add_parser(name, help=job, description=job, epilog=f"example: {example}")
        sub.add_argument("--json", action="store_true", help="print the figures as JSON")
        sub.set_defaults(run=run)
        return sub.add_argument

    command("info", _info, "show the target, threads and caches", "tilewright info --json")
    command("demo", _run_demo, "run fused operators beside NumPy", "tilewright demo")
    add = command(
        "bench",
        _bench,
        "time a suite beside the installed peers",
        "tilewright bench linear --shape 8x4096x4096 --only bf16",
    )
    add("suite", choices=SUITES)
    add("--shape", type=_shape, action="append", metavar="MxNxK", help="in place of the suite's")
    add("--only", default="", metavar="TEXT", help="only the rows whose label contains this")
    add("--rounds", type=_positive, default=9, help="samples of each contender (default: 9)")
    add("--threads", type=_positive, help="for every contender (default: the CPUs allowed)")
    add("--no-peers", action="store_true", help="time only Tilewright and the limits")
    add(
        "--libraries",
        type=_folder,
        action="append",
        default=[],
        metavar="FOLDER",
        help="look here first for OpenBLAS, BLIS, MKL and oneDNN",
    )
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        options.run(options)
    except (ValueError, MemoryError) as error:
        print(f"tilewright: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
