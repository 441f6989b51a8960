import json
from collections import defaultdict

import pytest
from reference import random, run_python

import tilewright as tw
from tilewright._profile import PHASES, Calls, judge, read_trace


def test_a_trace_accounts_for_all_of_each_workers_time(tmp_path):
    a, b, path = random(60, 500), random(500, 64), tmp_path / "trace.json"
    choice = {"pipeline": "preload", "schedule": "stream_k", "tile": (60, 64, 50), "workers": 3}
    with tw.trace(path):
        tw.matmul(a, b, activation="gelu", **choice)
    tw.matmul(a, b)

    call, *spans = (e for e in json.loads(path.read_text())["traceEvents"] if e["ph"] == "X")
    assert {span["name"] for span in spans} == set(PHASES)
    by_worker = defaultdict(float)
    for span in spans:
        by_worker[span["tid"]] += span["dur"]
    assert list(by_worker.values()) == [pytest.approx(call["dur"])] * 3
    [calls] = read_trace(path)
    assert (calls.count, calls.facts["operations"]) == (1, 2 * 60 * 64 * 500)


def test_the_environments_trace_outlasts_a_kill_and_can_be_judged(tmp_path):
    path = tmp_path / "trace.json"
    code = (
        "import os, numpy as np, tilewright as tw\n"
        "a = np.ones((9, 9), np.float32); tw.matmul(a, a); tw.grouped_matmul([a, a], [a, a])\n"
        "os.kill(os.getpid(), 9)"
    )
    run_python("-c", code, TILEWRIGHT_TRACE=str(path))
    report = json.loads(run_python("-m", "tilewright", "profile", path, "--json").stdout)
    assert {calls["operator"] for calls in report["calls"]} == {"gemm", "grouped_gemm"}
    refused = run_python("-c", code, TILEWRIGHT_TRACE=str(tmp_path / "none" / "trace.json"))
    assert "TILEWRIGHT_TRACE is" in refused.stderr


@pytest.mark.parametrize(
    ("phase", "bytes_read", "bound", "share"),
    [
        ("multiply", 1, "compute", 0.5),
        ("multiply", 8, "memory", 0.8),
        ("pack", 1, "memory", 0.5),
        ("epilogue", 1, "epilogue", 0.5),
        ("wait", 1, "imbalance", 0.5),
    ],
)
def test_the_verdict(phase, bytes_read, bound, share):
    phases = dict.fromkeys(PHASES, 0.05) | {phase: 0.8}
    verdict = judge(Calls("gemm", {"operations": 50, "bytes": bytes_read}, 1, 1, phases), 100, 10)
    assert (verdict.bound, verdict.share_of_limit) == (bound, share)
