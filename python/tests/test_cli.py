import ctypes
import json
import os
import subprocess

import numpy as np
import pytest
from reference import run_python

import tilewright as tw
from tilewright._cli import main
from tilewright._tools.bench.layer_problems import AttentionProblem, ExpertsProblem
from tilewright._tools.bench.measure import Row
from tilewright._tools.bench.peers.blas import _guide_blis
from tilewright._tools.bench.problem import Problem, random
from tilewright._tools.bench.race import Timing
from tilewright._tools.bench.targets import targets_of


def command(*arguments, **environment):
    return run_python("-m", "tilewright", *arguments, **environment)


@pytest.mark.parametrize(
    "name",
    ["info", "demo", "bench", "explain", "tune", "profile", "simulate", "launch", "generate"],
)
def test_help_has_an_example(name, capsys):
    with pytest.raises(SystemExit):
        main([name, "--help"])
    assert f"example: tilewright {name}" in capsys.readouterr().out


def test_info():
    assert tw.info().items() <= json.loads(command("info", "--json").stdout).items()
    assert tw.info()["isa"] in command("info").stdout


def test_the_demo_is_right():
    rows = json.loads(command("demo", "--json").stdout)["rows"]
    assert len(rows) >= 3
    assert all(0 < row["error"] < 1e-5 for row in rows)


@pytest.mark.parametrize(
    ("suite", "rows"), [("gemm", 2), ("linear", 3), ("epilogue", 5), ("schedule", 2), ("policy", 3)]
)
def test_each_suite_runs(suite, rows):
    run = command("bench", suite, "--shape", "3x512x1024", "--rounds", 2, "--json")
    assert run.returncode == 0, run.stderr
    report = json.loads(run.stdout)
    assert len(report["rows"]) == rows
    assert all(row["share_of_limit"] > 0 for row in report["rows"])


@pytest.mark.parametrize("shape", [["512x2048x1280"], ["512", "2048", "1280"]])
def test_explain(shape, capsys):
    arguments = ["explain", *shape, "--workers", "20", "--tile", "128x256x256"]
    assert main([*arguments, "--schedule", "data_parallel"]) == 0
    assert "Balance    80.0%" in capsys.readouterr().out
    assert main([*arguments, "--schedule", "stream_k", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["balance"] == 1


def test_profile_gives_a_trace_and_a_verdict(tmp_path):
    run = command("profile", "64x256x256", "--layout-b", "packed", "-o", tmp_path / "trace.json")
    assert "64×256×256 is bound by" in run.stdout
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"]


def test_no_command_overwrites_a_file_that_was_not_named(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    mine = [tmp_path / name for name in ("trace.json", "trace-2.json", "plan.png", "run.png")]
    for file in mine:
        file.write_text("mine")
    assert main(["profile", "8x8x8", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["trace"] == "trace-3.json"
    assert main(["explain", "8x8x8", "--plot", "plan"]) == 0
    assert main(["simulate", "16x16x16", "--cores", "1", "--plot", "run"]) == 0
    assert [file.read_text() for file in mine] == ["mine"] * 4
    assert all((tmp_path / name).read_bytes().startswith(b"\x89PNG") for name in ("plan", "run"))


@pytest.mark.parametrize(
    ("suite", "rows"), [("attention", 2), ("decode", 7), ("ffn", 4), ("moe", 4)]
)
def test_each_suite_of_layers_runs(suite, rows):
    run = command("bench", suite, "--shape", "20x48x32", "--rounds", 1, "--json")
    assert run.returncode == 0, run.stderr
    assert len(json.loads(run.stdout)["rows"]) == rows


def test_the_encoder_suite_runs():
    pytest.importorskip("torch")
    pytest.importorskip("transformers", minversion="5")
    options = "--shape", "2x3x5", "--only", "minilm", "--rounds", 1, "--no-peers", "--json"
    rows = json.loads(command("bench", "encoder", *options).stdout)["rows"]
    assert [row["label"].split()[-1] for row in rows] == ["f32", "bf16", "int8"]


def test_the_quant_suite_runs_with_one_scale_for_a_row():
    only = ["--only", "w8a8", "--only", "PER_TOKEN"]
    run = command("bench", "quant", "--shape", "128x512x512", *only, "--rounds", 1, "--json")
    assert run.returncode == 0, run.stderr
    report = json.loads(run.stdout)
    assert [row["label"] for row in report["rows"]] == ["128×512×512 w8a8_per_token"]
    assert "one scale a row" in report["targets"][0]


@pytest.mark.parametrize(("isa", "shares"), [("avx2", [1, 0.5]), ("avx512_vnni", [0.5, 0.5])])
def test_the_byte_peak_follows_the_instructions_and_the_codes(isa, shares):
    rows = [
        Row(f"128×8×8 {name}", (128, 8, 8), 2, 1, Timing(1, 0), {}, 1, 1)
        for name in ("w8a8_per_token", "q4_0", "fp8")
    ]
    assert [target.measured for target in targets_of("quant", isa, rows)] == shares


def test_the_decode_suite_holds_other_caches_to_our_own_in_bf16():
    times = {", the caller's arrays": 8, ", int8": 2, ", fp8": 4, " in order": 1, " shuffled": 4}
    rows = [
        Row(f"bf16{way}", (1, 32768, 128), 1, 1, Timing(seconds, 0), {}, 1, 1)
        for way, seconds in times.items()
    ]
    assert [target.measured for target in targets_of("decode", "avx2", rows)] == [2, 1, 0.5]


@pytest.mark.parametrize("only", ["3 bf16 shm", "moe 3 f32 tcp"])
def test_the_comm_suite_runs(only):
    run = command("bench", "comm", "--tokens", 3, "--only", only, "--rounds", 1, "--json")
    assert run.returncode == 0, run.stderr
    report = json.loads(run.stdout)
    if report["notes"]:
        pytest.skip(report["notes"][0])
    assert len(report["rows"]) == (6 if "shm" in only else 2)
    assert report["targets"]


def test_the_layers_judges_refuse_wrong_results():
    q, k, v = random(3, 2, 9, 8)
    right = tw.attention(q, k, v, is_causal=True).swapaxes(0, 1)
    assert AttentionProblem([q], [k], [v]).is_solved_by(right)
    assert not AttentionProblem([q], [k], [v]).is_solved_by(tw.attention(q, k, v).swapaxes(0, 1))
    arguments = random(5, 8), random(3, 12, 8), random(3, 8, 6), *tw.route(random(5, 3), 2)
    assert ExpertsProblem(*arguments).is_solved_by(tw.moe(*arguments))
    assert not ExpertsProblem(*arguments).is_solved_by(tw.moe(*arguments, activation="gelu"))


def test_the_benchmarks_judge_refuses_wrong_results():
    problem = Problem(random(40, 30), [random(30, 50)])
    right = problem.a @ problem.copies[0]
    assert problem.is_solved_by(right)
    for wrong in (np.nan, right[-1, -1] + 1e-3):
        right[-1, -1] = wrong
        assert not problem.is_solved_by(right)


BLIS_WITHOUT_AVX512 = """
#include <stdlib.h>
void bli_init(void) {}
int bli_arch_query_id(void) {
  const char* told = getenv("BLIS_ARCH_TYPE");
  if (told && atoi(told) != 3) _Exit(1);
  return told ? 3 : DETECTED;
}
const char* bli_arch_string(int id) { return id == 3 ? "haswell" : id == 6 ? "zen3" : "generic"; }
"""


@pytest.mark.skipif("avx2" not in tw.info()["available_isas"], reason="needs AVX2")
@pytest.mark.parametrize(("detected", "told"), [(32, "3"), (6, None)], ids=["generic", "zen3"])
def test_blis_is_told_of_kernels_only_on_a_cpu_that_it_does_not_know(
    tmp_path, monkeypatch, detected, told
):
    library = tmp_path / "libblis.so"
    build = ["cc", "-shared", "-fPIC", f"-DDETECTED={detected}", "-o", library, "-xc", "-"]
    subprocess.run(build, input=BLIS_WITHOUT_AVX512, text=True, check=True)
    monkeypatch.setattr(os, "environ", {"PATH": os.defpath})
    _guide_blis(ctypes.CDLL(str(library)))
    assert os.environ.get("BLIS_ARCH_TYPE") == told


@pytest.mark.parametrize(
    ("arguments", "environment", "words"),
    [
        (["bench", "sorting"], {}, "invalid choice"),
        (["bench", "gemm", "--shape", "4x4"], {}, "must be MxNxK"),
        (["bench", "gemm", "--no-peers", "--only", "zebra"], {}, "no row"),
        (["bench", "model", "--only", "0.6b", "--only", "8b"], {}, "has '0.6b' and '8b' in"),
        (["bench", "model", "--ik-llama-bench", "."], {}, "is no program"),
        (["bench", "model", "--model", __file__], {}, "is no little-endian GGUF file"),
        (["explain", "4x4x4", "--schedule", "fast"], {}, "schedule is 'fast'"),
        (["tune"], {}, "nothing to tune"),
        (["tune", "4x4x4", "-o", "/no/such/folder.csv"], {}, "cannot be written"),
        (["tune", "--model", __file__], {}, "is not a model's config"),
        (["profile", __file__], {}, "is not a trace"),
        (["info"], {"TILEWRIGHT_ISA": "sse9"}, "TILEWRIGHT_ISA is 'sse9'"),
        (["demo"], {"TILEWRIGHT_NUM_THREADS": "two"}, "TILEWRIGHT_NUM_THREADS is 'two'"),
    ],
)
def test_an_error_is_one_line(arguments, environment, words):
    run = command(*arguments, **environment)
    assert run.returncode != 0
    [line] = run.stderr.splitlines()
    assert words in line
