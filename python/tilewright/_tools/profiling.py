"""Reads a trace, and says what bounds each kind of call in it."""

import json
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilewright._tools.roofline import Limit

PHASES = ("pack", "multiply", "epilogue", "reduce", "send", "receive", "wait")
_COPIES = ("pack", "send", "receive")
_FACTS = (*"mnkab", "matrices", "pipeline", "schedule", "workers", "operations", "bytes")
_OPTIONAL_FACTS = ("isa", "multiplied")


@dataclass(frozen=True)
class Calls:
    """All the calls with the same operands and plan."""

    operator: str
    facts: dict[str, Any]
    count: int
    seconds: float
    """The mean time of one call."""

    phases: dict[str, float]
    """The share of the workers' time that each phase takes."""


@dataclass(frozen=True)
class Verdict:
    bound: str
    """What bounds the calls: "compute", "memory", "epilogue" or "imbalance"."""

    reason: str
    share_of_limit: float | None
    """The limit as a share of the measured time, or None if the calls beat the limit."""


def read_trace(path: Path) -> list[Calls]:
    """Returns each kind of call in a trace, starting with those that took the most time."""
    try:
        return _gather(json.loads(path.read_bytes())["traceEvents"])
    except (ValueError, LookupError, TypeError, ZeroDivisionError) as error:
        raise ValueError(f"{path} is not a trace that Tilewright wrote: {error}") from None


def _gather(events: list[dict[str, Any]]) -> list[Calls]:
    """Groups the events by kind of call. In the file, a call's phases follow the call."""
    durations: dict[str, list[float]] = defaultdict(list)
    phases: dict[str, Counter[str]] = {}
    key = ""
    for event in (event for event in events if event["ph"] == "X" and event["name"] != "transfer"):
        if event["name"] in PHASES:
            phases[key][event["name"]] += event["dur"]
        else:
            key = json.dumps([event["name"], event["args"]])
            durations[key].append(event["dur"] / 1e6)
            phases.setdefault(key, Counter())

    def calls(key: str, times: list[float]) -> Calls:
        operator, facts = json.loads(key)
        shares = {phase: phases[key][phase] / phases[key].total() for phase in PHASES}
        return Calls(
            operator,
            {name: facts[name] for name in _FACTS}
            | {name: facts.get(name) for name in _OPTIONAL_FACTS},
            len(times),
            sum(times) / len(times),
            shares,
        )

    return [calls(*item) for item in sorted(durations.items(), key=lambda item: -sum(item[1]))]


def judge(calls: Calls, limit: Limit) -> Verdict:
    losses = {
        "imbalance": (calls.phases["wait"] + calls.phases["reduce"], "waiting or adding pieces up"),
        "epilogue": (calls.phases["epilogue"], "in the epilogue"),
        "memory": (sum(map(calls.phases.__getitem__, _COPIES)), "copying operands"),
    }
    if calls.facts["schedule"] == "clusters":
        losses["imbalance"] = (losses["imbalance"][0], "waiting for ranks or adding their terms up")
    # A single worker waits for nobody, so that time is launch overhead.
    elif calls.facts["workers"] == 1:
        losses["compute"] = (losses.pop("imbalance")[0], "starting and ending so short a call")
    bound, (share, doing) = max(losses.items(), key=lambda loss: loss[1])
    if share > 0.2:
        reason = f"the workers spend {share:.0%} of their time {doing}"
    elif limit.moving > limit.computing:
        bound, reason = "memory", f"moving the operands from {limit.source} outlasts multiplying"
    else:
        bound, reason = (
            "compute",
            f"the workers multiply {calls.phases['multiply']:.0%} of the time",
        )
    least = max(limit.computing, limit.moving)
    return Verdict(bound, reason, least / calls.seconds if least <= calls.seconds else None)
