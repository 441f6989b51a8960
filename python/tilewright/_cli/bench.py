import argparse
from pathlib import Path

from rich.console import Console

import tilewright as tw
from tilewright._cli.arguments import positive, shape
from tilewright._cli.output import print_json, print_table, printable
from tilewright._tools import host
from tilewright._tools.bench import peers
from tilewright._tools.bench.comm.jobs import run_comm
from tilewright._tools.bench.model.suite import MODEL, run_model
from tilewright._tools.bench.run import run_suite
from tilewright._tools.bench.suites import SUITES, SUITES_WITH_PEERS

JOB = "time a suite beside the installed peers"
EXAMPLE = "tilewright bench linear --shape 8x4096x4096 --only bf16"


def _folder(text: str) -> Path:
    if not Path(text).is_dir():
        raise argparse.ArgumentTypeError(f"'{text}' is not a folder")
    return Path(text)


def declare(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("suite", choices=[*SUITES, "comm", "model"])
    add("--shape", type=shape, action="append", metavar="MxNxK", help="in place of the suite's")
    add(
        "--tokens",
        type=positive,
        action="append",
        default=[],
        help="likewise, for comm; for model, of the prompt",
    )
    add("--only", default="", metavar="TEXT", help="only the rows whose label contains this")
    add("--model", help=f"for model: a name on the hub, or a folder (default: {MODEL})")
    add("--rounds", type=positive, default=9, help="samples of each contender (default: 9)")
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


def _run_comm(options: argparse.Namespace) -> None:
    if options.shape:
        raise ValueError("the comm suite takes --tokens, and no --shape")
    report = run_comm(
        rounds=options.rounds, peers=not options.no_peers, tokens=options.tokens, only=options.only
    )
    if options.json:
        print_json(report.as_json())
        return
    print(f"comm: 2 ranks, each on {host.summary(report.machine)}")
    for table in report.tables():
        print_table(*table)
    print("Peers:", ", ".join(map(" ".join, report.peers.items())) or "none")
    for line in (*report.targets(), *report.notes):
        print(line)


def _run_model(options: argparse.Namespace) -> None:
    if options.shape or len(options.tokens) > 1:
        raise ValueError("the model suite takes one --tokens, and no --shape")
    report = run_model(
        options.model or MODEL,
        prompt=options.tokens[0] if options.tokens else 512,
        rounds=options.rounds,
        only=options.only,
        llama_folders=None if options.no_peers else options.libraries,
    )
    if options.json:
        print_json(report.as_json())
        return
    print(f"model: tokens a second of {printable(report.setting())}")
    print_table(*report.table())
    print(*report.targets(), sep="\n")


def run(options: argparse.Namespace) -> None:
    if options.threads is not None:
        tw.set_num_threads(options.threads)
    if options.model and options.suite != "model":
        raise ValueError(f"the {options.suite} suite takes no --model")
    if options.suite in ("comm", "model"):
        (_run_comm if options.suite == "comm" else _run_model)(options)
        return
    if options.tokens:
        raise ValueError(f"the {options.suite} suite takes --shape, and no --tokens")
    alone = options.no_peers or options.suite not in SUITES_WITH_PEERS
    rivals = (
        [] if alone else peers.installed(options.suite, tw.get_num_threads(), options.libraries)
    )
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
        print_json(report.as_json())
        return
    print(f"{report.suite}: GFLOP/s on {host.summary(report.machine)}")
    print_table(*report.table())
    print(report.ceilings())
    print("Peers:", ", ".join(map(" ".join, report.peers.items())) or "none")
    for target in report.targets():
        print(target)
