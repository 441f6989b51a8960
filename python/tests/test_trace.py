import json
from collections import defaultdict

import ml_dtypes
import numpy as np
import pytest
from reference import random, run_python

import tilewright as tw
from tilewright._tools.profiling import PHASES, Calls, judge, read_trace
from tilewright._tools.roofline import Level, Limit, limit_of


def test_a_trace_accounts_for_all_of_each_workers_time(tmp_path):
    a, b, path = random(60, 500), random(500, 64), tmp_path / "trace.json"
    choice = {"pipeline": "preload", "schedule": "stream_k", "tile": (60, 64, 50), "workers": 3}
    with tw.trace(path):
        tw.matmul(a, b, activation="gelu", **choice)
    tw.matmul(a, b)

    call, *spans = (e for e in json.loads(path.read_text())["traceEvents"] if e["ph"] == "X")
    assert {span["name"] for span in spans} == set(PHASES) - {"send", "receive"}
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
    verdict = judge(
        Calls(
            "gemm",
            {"schedule": "", "workers": 2, "operations": 50, "bytes": bytes_read},
            1,
            1,
            phases,
        ),
        Limit(0.5, bytes_read / 10, "memory"),
    )
    assert (verdict.bound, verdict.share_of_limit) == (bound, share)


def test_one_worker_is_never_out_of_balance():
    facts, phases = (
        {"schedule": "", "workers": 1, "operations": 1, "bytes": 1},
        dict.fromkeys(PHASES, 0),
    )
    assert (
        "short" in judge(Calls("gemm", facts, 1, 1, phases | {"wait": 1}), Limit(1, 1, "L2")).reason
    )


def test_bytes_come_from_the_nearest_level_that_can_hold_them():
    levels = [Level("L2", 10, lambda: 100), Level("memory", 1000, lambda: 1)]

    def limit(size, footprint):
        return limit_of({"operations": 8, "bytes": size}, 4, levels, footprint)

    assert limit(10, 10) == Limit(2, 0, "L1")
    assert limit(20, 20) == Limit(2, 0.1, "L2")
    assert limit(4000, 4000) == Limit(2, 3000, "memory")
    assert limit(20, 4000) == Limit(2, 15, "memory")


def test_a_call_that_beats_the_ceilings_has_no_share():
    calls = Calls("gemm", {"schedule": "", "workers": 2}, 1, 1, dict.fromkeys(PHASES, 0))
    assert judge(calls, Limit(2, 0, "L1")).share_of_limit is None


def facts_of(path, function, *arguments, **options):
    with tw.trace(path):
        function(*arguments, **options)
    [calls] = read_trace(path)
    return calls.facts


def test_a_trace_names_the_unit_that_multiplies(tmp_path):
    x, w, path = random(4, 64), random(64, 64), tmp_path / "trace.json"
    narrow, codes = w.astype(ml_dtypes.bfloat16), tw.quantize(w, "q4_0")
    for unit, *call in [
        ("f32", tw.linear, x, narrow),
        ("bf16", tw.linear, narrow, narrow),
        ("i8", tw.linear, x, codes),
        ("i8", tw.matmul, w.astype(np.int8), w.astype(np.uint8)),
        ("i8", tw.ffn, x, w, codes),
        ("bf16", tw.attention, *[narrow[None, None]] * 3),
    ]:
        facts = facts_of(path, *call)
        assert (facts["multiplied"], facts["isa"]) == (unit, tw.info()["isa"])
    assert facts_of(path, tw.linear, x, codes, activations="float")["multiplied"] == "f32"


def test_attention_counts_neither_hidden_keys_nor_shared_ones_twice(tmp_path):
    (q, k, v), path = random(3, 4, 1, 512, 16), tmp_path / "trace.json"
    whole = facts_of(path, tw.attention, q, k, v)
    assert whole["operations"] == 4 * 4 * 512 * 512 * 16
    masked = facts_of(path, tw.attention, q, k, v, np.arange(512) < 128)
    assert masked["operations"] == whole["operations"] / 4
    assert facts_of(path, tw.attention, q, k[:1], v[:1])["bytes"] == 2.5 * q.nbytes


def test_a_second_recording_overwrites_nothing_beside_the_trace(tmp_path):
    path = tmp_path / "trace.json"
    code = (
        "import os, sys, pathlib, tilewright as tw\n"
        "taken = pathlib.Path(f'{sys.argv[1]}.{os.getpid()}'); taken.write_text('mine')\n"
        "with tw.trace(sys.argv[1]): print(taken.read_text())"
    )
    with tw.trace(path):
        assert run_python("-c", code, path).stdout == "mine\n"
    assert len(list(tmp_path.iterdir())) == 3


def test_another_process_records_beside_the_trace(tmp_path):
    path, a = tmp_path / "trace.json", random(4, 4)
    code = "import numpy as np, tilewright as tw; tw.matmul(*np.ones((2, 9, 9), np.float32))"
    with tw.trace(path):
        tw.matmul(a, a)
        run_python("-c", code, TILEWRIGHT_TRACE=str(path))
        tw.matmul(a, a)
    counts = [[calls.count for calls in read_trace(file)] for file in sorted(tmp_path.iterdir())]
    assert counts == [[2], [1]]


def test_tuning_leaves_the_environments_trace_alone(tmp_path):
    arguments = ["tune", "4x4x4", "--seconds", "0.01", "-o", tmp_path / "tuning.csv"]
    run_python("-m", "tilewright", *arguments, TILEWRIGHT_TRACE=str(tmp_path / "trace.json"))
    assert [file.name for file in tmp_path.iterdir()] == ["tuning.csv"]
