import argparse
from collections.abc import Callable
from pathlib import Path

from rich.console import Console

import tilewright as tw
from tilewright._cli.arguments import shape
from tilewright._cli.numbers import positive
from tilewright._cli.output import print_json, print_table, printable
from tilewright._tools import host
from tilewright._tools.bench import peers
from tilewright._tools.bench.comm.jobs import run_comm
from tilewright._tools.bench.model.engines import Plugin, find_engines
from tilewright._tools.bench.model.scaling import run_scaling
from tilewright._tools.bench.model.suite import ModelSuite
from tilewright._tools.bench.run import run_suite
from tilewright._tools.bench.selection import Selection
from tilewright._tools.bench.suites import SUITES, SUITES_WITH_PEERS

JOB = "time a suite beside the installed peers"
EXAMPLE = "tilewright bench linear --shape 8x4096x4096 --only bf16"
_MODEL_SUITES = ("model", "plugin", "scaling")


def _folder(text: str) -> Path:
    if not Path(text).is_dir():
        raise argparse.ArgumentTypeError(f"'{text}' is not a folder")
    return Path(text)


def declare(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("suite", choices=[*SUITES, "comm", *_MODEL_SUITES])
    add("--shape", type=shape, action="append", metavar="MxNxK", help="in place of the suite's")
    add(
        "--tokens",
        type=positive,
        action="append",
        default=[],
        help="likewise, for comm; for the suites of models, of the prompt",
    )
    add(
        "--only",
        action="append",
        default=[],
        metavar="TEXT",
        help="only the rows whose label contains this; if given several times, all of them",
    )
    add(
        "--model",
        help="for model, plugin and scaling: a GGUF file, a folder or a name on the hub "
        "(default: Qwen3's shapes with random weights)",
    )
    add(
        "--rounds",
        type=positive,
        help="samples of each contender (default: 9, or 3 for the suites of models)",
    )
    add("--threads", type=positive, help="for every contender (default: the CPUs allowed)")
    add("--no-peers", action="store_true", help="time only Tilewright and the limits")
    add(
        "--libraries",
        type=_folder,
        action="append",
        default=[],
        metavar="FOLDER",
        help="look here first for OpenBLAS, BLIS, MKL and oneDNN, and only here for llama.cpp",
    )
    add(
        "--ik-llama-bench",
        type=Path,
        metavar="PROGRAM",
        help="for model and plugin: the llama-bench of ik_llama.cpp, which is then a peer",
    )


def _progress() -> Callable[[str], object]:
    console = Console(stderr=True, markup=False, highlight=False)
    return (lambda text: console.print(printable(text))) if console.is_terminal else lambda _: None


def _print_peers(versions: dict[str, str]) -> None:
    print("Peers:", ", ".join(map(" ".join, versions.items())) or "none")


def _run_comm(options: argparse.Namespace, only: Selection) -> None:
    report = run_comm(
        rounds=options.rounds or 9, peers=not options.no_peers, tokens=options.tokens, only=only
    )
    if options.json:
        print_json(report.as_json())
        return
    print(f"comm: 2 ranks, each on {host.summary(report.machine)}")
    for table in report.tables():
        print_table(*table)
    _print_peers(report.peers)
    for line in (*report.targets(), *report.notes):
        print(line)


def _run_model(options: argparse.Namespace, only: Selection) -> None:
    with_peers = not options.no_peers
    engines = find_engines(options.libraries, options.ik_llama_bench) if with_peers else []
    plugin = Plugin(options.libraries) if options.suite == "plugin" else None
    suite = ModelSuite(
        only, options.tokens, options.rounds or 3, engines, with_peers, _progress(), plugin
    )
    report = suite.run(options.model)
    if options.json:
        print_json(report.as_json())
        return
    print(f"{report.suite}: on {host.summary(report.machine)}")
    for table in report.tables():
        print_table(*table)
    _print_peers(report.peers)
    for line in (*report.targets(), *report.notes):
        print(printable(line))


def _run_scaling(options: argparse.Namespace, only: Selection) -> None:
    if len(options.tokens) > 1:
        raise ValueError("the scaling suite takes one --tokens")
    report = run_scaling(
        options.model,
        only=only,
        length=options.tokens[0] if options.tokens else None,
        rounds=options.rounds or 3,
        announce=_progress(),
    )
    if options.json:
        print_json(report.as_json())
        return
    print(f"scaling: tokens a second on {host.summary(report.machine)}")
    for header, rows in report.tables():
        print_table([*map(printable, header)], rows)


def _run_operators(options: argparse.Namespace, only: Selection) -> None:
    alone = options.no_peers or options.suite not in SUITES_WITH_PEERS
    rivals = (
        [] if alone else peers.installed(options.suite, tw.get_num_threads(), options.libraries)
    )
    report = run_suite(
        options.suite,
        rivals,
        rounds=options.rounds or 9,
        shapes=options.shape,
        only=only,
        announce=_progress(),
    )
    if options.json:
        print_json(report.as_json())
        return
    print(f"{report.suite}: GFLOP/s on {host.summary(report.machine)}")
    print_table(*report.table())
    print(report.ceilings())
    _print_peers(report.peers)
    for target in report.targets():
        print(target)


def _check(options: argparse.Namespace) -> None:
    suite = options.suite
    if options.model and suite not in _MODEL_SUITES:
        raise ValueError(f"the {suite} suite takes no --model")
    if options.ik_llama_bench and suite not in ("model", "plugin"):
        raise ValueError(f"the {suite} suite takes no --ik-llama-bench")
    if options.tokens and suite in SUITES:
        raise ValueError(f"the {suite} suite takes --shape, and no --tokens")
    if options.shape and suite not in SUITES:
        raise ValueError(f"the {suite} suite takes --tokens, and no --shape")


def run(options: argparse.Namespace) -> None:
    _check(options)
    if options.threads is not None:
        tw.set_num_threads(options.threads)
    runners = {
        "comm": _run_comm,
        "model": _run_model,
        "plugin": _run_model,
        "scaling": _run_scaling,
    }
    runners.get(options.suite, _run_operators)(options, Selection(options.only))
