import argparse
import math
from dataclasses import asdict
from functools import cache
from pathlib import Path

import tilewright as tw
from tilewright import _profile
from tilewright._bench import limits
from tilewright._bench.problem import random, right_operands
from tilewright._bench.race import Contender, race, repeating
from tilewright._cli import arguments
from tilewright._cli.output import print_json, print_table, sizes

JOB = "trace a product, or read a trace, and say what bounds it"
EXAMPLE = "tilewright profile 512x4096x1024 --activation gelu"

_MOST_KINDS = 20


def declare(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("subject", nargs="+", metavar="MxNxK|FILE", help="a shape, or what TILEWRIGHT_TRACE wrote")
    add(
        "-o",
        "--output",
        type=Path,
        default="trace.json",
        help="default: trace.json",
    )
    add("--activation", help="such as gelu or silu")
    arguments.declare_operands(parser)
    arguments.declare_choice(parser)


def _record(options: argparse.Namespace) -> None:
    m, n, k = arguments.one_shape(options.subject)
    operands, choice = arguments.operands(options), arguments.choice(options)
    tw.explain(m, n, k, **operands, **choice)  # Refuses what it can before memory is filled.
    layout, cold = operands["layout_b"], 4 * n * k > tw.info()["caches"]["l2"]
    copies = right_operands(n, k, dtype=operands["dtype_b"], transposed=layout != "row", cold=cold)
    weights = [tw.pack(b.T) if layout == "packed" else b.T for b in copies]
    x = random(m, k, dtype=operands["dtype"])
    choice["activation"] = options.activation
    out = tw.linear(x, weights[0], **choice)

    run = repeating(lambda copy: tw.linear(x, weights[copy], out=out, **choice))
    product = Contender("", run, len(weights))
    product.sample()
    with tw.trace(options.output):
        product.time(min(math.ceil(0.2 / product.timing.seconds), 50))


@cache
def _ceilings(dtype: str) -> tuple[float, float]:
    peak, bandwidth = limits.peak(dtype), limits.bandwidth()
    race([peak.contender, bandwidth.contender], [], rounds=5)
    return peak.rate, bandwidth.rate


def _judge(calls: _profile.Calls) -> _profile.Verdict:
    a, b = calls.facts["a"], calls.facts["b"]
    return _profile.judge(calls, *_ceilings(a if a == b else "f32"))


def _defaults(options: argparse.Namespace) -> argparse.Namespace:
    """The options, had the first subject been all that was given."""
    parser = argparse.ArgumentParser()
    declare(parser)
    return argparse.Namespace(**vars(options) | vars(parser.parse_args(options.subject[:1])))


def run(options: argparse.Namespace) -> None:
    path = Path(options.subject[0])
    if not path.is_file() and not path.suffix:
        _record(options)
        path = options.output
    elif vars(options) != vars(_defaults(options)):
        raise ValueError(f"{path} is read as a trace, which takes no other arguments but --json")
    kinds = [(calls, _judge(calls)) for calls in _profile.read_trace(path)]
    if options.json:
        rows = [asdict(calls) | asdict(verdict) for calls, verdict in kinds]
        print_json({"trace": str(path), "calls": rows})
        return
    if not kinds:
        print(f"{path} records no calls.")
        return

    print_table(
        ["M×N×K", "plan", "workers", "calls", "µs", *_profile.PHASES, "bound by", "of limit"],
        (_cells(calls, verdict) for calls, verdict in kinds[:_MOST_KINDS]),
    )
    if len(kinds) > _MOST_KINDS:
        print(f"{len(kinds) - _MOST_KINDS} more kinds of call took less time; --json has them all.")
    calls, verdict = kinds[0]
    print(f"{_name(calls)} is bound by {verdict.bound}: {verdict.reason}.")
    print(f"It runs at {verdict.share_of_limit:.0%} of this machine's limit.")
    print(f"For each worker's timeline, open {path} in ui.perfetto.dev.")


def _name(calls: _profile.Calls) -> str:
    shape, matrices = sizes(calls.facts[size] for size in "mnk"), calls.facts["matrices"]
    if calls.operator == "grouped_gemm":
        return f"{matrices} groups up to {shape}"
    return shape if matrices == 1 else f"{matrices} of {shape}"


def _cells(calls: _profile.Calls, verdict: _profile.Verdict) -> list[str]:
    return [
        *(_name(calls), f"{calls.facts['pipeline']}, {calls.facts['schedule']}"),
        *(str(calls.facts["workers"]), str(calls.count), f"{calls.seconds * 1e6:,.1f}"),
        *(f"{share:.0%}" for share in calls.phases.values()),
        *(verdict.bound, f"{verdict.share_of_limit:.0%}"),
    ]
