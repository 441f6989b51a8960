import argparse
import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

import tilewright as tw
from tilewright._cli import arguments
from tilewright._cli.output import print_json, print_table, printable, sizes
from tilewright._tools import profiling
from tilewright._tools.bench.heat import Shape
from tilewright._tools.bench.problem import cold_bytes, random, right_operands
from tilewright._tools.bench.race import Contender, repeating
from tilewright._tools.roofline import Roofline
from tilewright._tools.sample_calls import sample_weights

JOB = "trace an operator, or read a trace, and say what bounds it"
EXAMPLE = "tilewright profile 512x4096x1024 --activation gelu"

_MOST_KINDS = 20
_ATTEMPTS = 3


def declare(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("subject", nargs="+", metavar="MxNxK|FILE", help="a shape, or what TILEWRIGHT_TRACE wrote")
    add(
        "-o",
        "--output",
        type=Path,
        help="default: a new file, which is trace.json unless that is taken",
    )
    add("--activation", help="such as gelu or silu")
    arguments.declare_operands(parser)
    arguments.declare_operator(parser)
    arguments.declare_choice(parser)


def _product(options: argparse.Namespace, shape: Shape) -> tuple[Contender, list[int]]:
    """Returns the product's call, the number of weight copies it cycles through, and their size."""
    m, n, k = shape
    operands, choice = arguments.operands(options), arguments.choice(options)
    tw.explain(m, n, k, **operands, **choice)  # Refuses what it can before memory is filled.
    layout, cold = operands["layout_b"], 4 * n * k > tw.info()["caches"]["l2"]
    weights: list[Any]
    if layout == "packed":
        weights = [sample_weights(n, k, operands["dtype_b"])]
        more = math.ceil(cold_bytes() / weights[0].nbytes) - 1 if cold else 0
        weights += [sample_weights(n, k, operands["dtype_b"]) for _ in range(more)]
    else:
        copies = right_operands(
            n, k, dtype=operands["dtype_b"], transposed=layout == "col", cold=cold
        )
        weights = [b.T for b in copies]
    x = random(m, k, dtype=operands["dtype"])
    choice["activation"] = options.activation
    out = tw.linear(x, weights[0], **choice)
    run = repeating(lambda copy: tw.linear(x, weights[copy], out=out, **choice))
    return Contender("", run, len(weights)), [len(weights), weights[0].nbytes]


def _record(options: argparse.Namespace) -> tuple[Path, list[int]]:
    shape = arguments.one_shape(options.subject)
    if sample := arguments.sample_call(options, shape):
        call, copies = sample.prepare(timed=True, **arguments.choice(options))
        contender, weights = Contender("", repeating(lambda _: call()), copies), list[int]()
    else:
        contender, weights = _product(options, shape)
    contender.sample()
    path = options.output or _new_trace_file()
    with tw.trace(path):
        contender.time(min(math.ceil(0.2 / contender.timing.seconds), 50))
    return path, weights


def _new_trace_file() -> Path:
    """Makes trace.json, or if that is taken trace-2.json, and so on."""
    path, number = Path("trace.json"), 1
    while True:
        try:
            path.touch(exist_ok=False)
        except FileExistsError:
            number += 1
            path = Path(f"trace-{number}.json")
        else:
            return path


def _judge(path: Path, *weights: int) -> list[tuple[profiling.Calls, profiling.Verdict]]:
    """Judges each kind of call in a trace.

    A shared machine can be slow for a while, so a peak rate that a call beats is measured again.
    """
    kinds, rooflines = profiling.read_trace(path), [Roofline() for _ in range(_ATTEMPTS)]

    def verdict(calls: profiling.Calls) -> profiling.Verdict:
        for roofline in rooflines:
            found = profiling.judge(calls, roofline.limit(calls.facts, *weights))
            if found.share_of_limit is not None:
                break
        return found

    return [(calls, verdict(calls)) for calls in kinds]


def _defaults(options: argparse.Namespace) -> argparse.Namespace:
    """Returns the options as they would be if only the first subject had been given."""
    parser = argparse.ArgumentParser()
    declare(parser)
    return argparse.Namespace(**vars(options) | vars(parser.parse_args(options.subject[:1])))


def run(options: argparse.Namespace) -> None:
    path = Path(options.subject[0])
    weights: list[int] = []
    if not path.is_file() and not path.suffix:
        path, weights = _record(options)
    elif vars(options) != vars(_defaults(options)):
        raise ValueError(f"{path} is read as a trace, which takes no other arguments but --json")
    kinds = _judge(path, *weights)
    if options.json:
        rows = [asdict(calls) | asdict(verdict) for calls, verdict in kinds]
        print_json({"trace": str(path), "calls": rows})
        return
    if not kinds:
        print(f"{printable(path)} records no calls.")
        return

    print_table(
        ["M×N×K", "plan", "workers", "calls", "µs", *profiling.PHASES, "bound by", "of limit"],
        (_cells(calls, verdict) for calls, verdict in kinds[:_MOST_KINDS]),
    )
    if len(kinds) > _MOST_KINDS:
        print(f"{len(kinds) - _MOST_KINDS} more kinds of call took less time; --json has them all.")
    calls, verdict = kinds[0]
    print(f"{printable(_name(calls))} is bound by {verdict.bound}: {verdict.reason}.")
    if verdict.share_of_limit is None:
        print(
            "It beats this machine's limit: it ran on a faster one, or its operands share memory."
        )
    else:
        workers = printable(calls.facts["workers"])
        print(f"It runs at {verdict.share_of_limit:.0%} of the limit for {workers} worker(s).")
    print(f"For each worker's timeline, open {printable(path)} in ui.perfetto.dev.")


def _name(calls: profiling.Calls) -> str:
    shape, matrices = sizes(calls.facts[size] for size in "mnk"), calls.facts["matrices"]
    if calls.operator == "grouped_gemm":
        return f"{matrices} groups up to {shape}"
    return shape if matrices == 1 else f"{matrices} of {shape}"


def _cells(calls: profiling.Calls, verdict: profiling.Verdict) -> list[str]:
    return [
        *(_name(calls), f"{calls.facts['pipeline']}, {calls.facts['schedule']}"),
        *(str(calls.facts["workers"]), str(calls.count), f"{calls.seconds * 1e6:,.1f}"),
        *(f"{share:.0%}" for share in calls.phases.values()),
        *(
            verdict.bound,
            "-" if verdict.share_of_limit is None else f"{verdict.share_of_limit:.0%}",
        ),
    ]
