import json

import numpy as np
import pytest
from reference import run_python

import tilewright as tw
from tilewright._bench.problem import Problem, random
from tilewright._cli import main


def command(*arguments, **environment):
    return run_python("-m", "tilewright", *arguments, **environment)


@pytest.mark.parametrize("name", ["info", "demo", "bench"])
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


@pytest.mark.parametrize(("suite", "rows"), [("gemm", 2), ("linear", 3), ("epilogue", 4)])
def test_each_suite_runs(suite, rows):
    run = command("bench", suite, "--shape", "3x512x1024", "--rounds", 2, "--json")
    assert run.returncode == 0, run.stderr
    report = json.loads(run.stdout)
    assert len(report["rows"]) == rows
    assert all(row["share_of_limit"] > 0 for row in report["rows"])
    assert report["targets"]


def test_the_benchmarks_judge_refuses_wrong_results():
    problem = Problem(random(40, 30), [random(30, 50)])
    right = problem.a @ problem.copies[0]
    assert problem.is_solved_by(right)
    for wrong in (np.nan, right[-1, -1] + 1e-3):
        right[-1, -1] = wrong
        assert not problem.is_solved_by(right)


@pytest.mark.parametrize(
    ("arguments", "environment", "words"),
    [
        (["bench", "sorting"], {}, "invalid choice"),
        (["bench", "gemm", "--shape", "4x4"], {}, "must be MxNxK"),
        (["bench", "gemm", "--no-peers", "--only", "zebra"], {}, "no row"),
        (["info"], {"TILEWRIGHT_ISA": "sse9"}, "TILEWRIGHT_ISA is 'sse9'"),
        (["demo"], {"TILEWRIGHT_NUM_THREADS": "two"}, "TILEWRIGHT_NUM_THREADS is 'two'"),
    ],
)
def test_an_error_is_one_line(arguments, environment, words):
    run = command(*arguments, **environment)
    assert run.returncode != 0
    [line] = run.stderr.splitlines()
    assert words in line
