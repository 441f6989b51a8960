"""`explain_call` and `tune_call`, and the commands' `--operator`."""

import csv
import json

import numpy as np
import pytest
from reference import random

import tilewright as tw
from tilewright._cli import main

X, UP, DOWN = random(40, 64), random(256, 64), random(64, 256)
Q, K = random(1, 4, 100, 32), random(1, 2, 300, 32)
GATE_UP, EXPERTS_DOWN = random(4, 128, 64), random(4, 64, 64)
ROUTES = tw.route(random(40, 4), 2)
CALLS = {
    "ffn": lambda **choice: tw.ffn(X, UP, DOWN, **choice),
    "attention": lambda **choice: tw.attention(Q, K, K, enable_gqa=True, **choice),
    "moe": lambda **choice: tw.moe(X, GATE_UP, EXPERTS_DOWN, *ROUTES, **choice),
}


@pytest.fixture
def path(tmp_path):
    yield tmp_path / "tuning.csv"
    tw.load_tuning(None)


def rewrite(path, **cells):
    with path.open(newline="") as file:
        rows = list(csv.DictReader(file))
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(row | cells for row in rows)


@pytest.mark.parametrize("name", CALLS)
def test_a_plan_lists_all_the_work(name, tmp_path):
    (plan,) = tw.explain_call(lambda: CALLS[name](workers=3, tile=(16, 32)))
    assert (plan.operator, plan.workers, plan.tile[::2]) == (name, 3, (16, 32))
    assert 0.6 < plan.balance <= 1
    steps = {}
    for row, column, begin, end in (item for items in plan.work for item in items):
        steps.setdefault((row, column), []).extend(range(begin, end))
    assert all(sorted(own) == list(range(plan.grid[2])) for own in steps.values())
    routed = sum(-(-count // 16) for count in np.bincount(ROUTES[0].ravel()))
    assert len(steps) == {"ffn": 3, "attention": 2 * 13, "moe": routed}[name]
    plan.plot(tmp_path / "plan.png")


def test_explaining_runs_unless_told_not_to():
    out = np.full((40, 64), np.nan, np.float32)
    tw.explain_call(lambda: CALLS["ffn"](out=out), run=False)
    assert np.isnan(out).all()
    plans = tw.explain_call(lambda: (CALLS["ffn"](out=out), CALLS["attention"]()))
    assert [plan.operator for plan in plans] == ["ffn", "attention"]
    np.testing.assert_array_equal(out, CALLS["ffn"]())


def test_a_function_that_fails_leaves_nothing_in_force():
    with pytest.raises(ZeroDivisionError):
        tw.explain_call(lambda: 1 / 0, run=False)
    assert np.isfinite(CALLS["ffn"](out=np.full((40, 64), np.nan, np.float32))).all()


def test_what_cannot_be_tuned_is_refused(path):
    with pytest.raises(ValueError, match="launches no tile program"):
        tw.tune_call(lambda: tw.linear(X, UP), path)
    with pytest.raises(ValueError, match="nothing to tune"):
        tw.tune_call(lambda: CALLS["ffn"](workers=1), path)
    with pytest.raises(TypeError, match="must be callable"):
        tw.explain_call(3)
    assert not path.exists()


@pytest.mark.parametrize("name", CALLS)
def test_a_tuned_row_decides_until_the_caller_does(name, path):
    untuned = CALLS[name]()
    (tuned,) = tw.tune_call(CALLS[name], path, seconds=0.1)
    assert tuned.operator == name
    assert 0 < tuned.seconds <= tuned.untuned_seconds
    rewrite(path, tile_m=12, tile_k=32, schedule="data_parallel", workers=1)
    assert tw.load_tuning(path) == 1
    (plan,) = tw.explain_call(CALLS[name])
    assert (plan.tile[::2], plan.workers) == ((12, 32), 1)
    assert str(path) in plan.reason
    np.testing.assert_allclose(CALLS[name](), untuned, atol=1e-5 * np.abs(untuned).max())
    assert tw.explain_call(lambda: CALLS[name](workers=2))[0].tile[0] != 12


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.usefixtures("batch_invariant")
def test_tuning_changes_no_bit_in_batch_invariant_mode(name, path):
    untuned = CALLS[name]()
    tw.tune_call(CALLS[name], path, seconds=0.05)
    rewrite(path, tile_m=7, tile_k=32, workers=3)
    tw.load_tuning(path)
    assert tw.explain_call(CALLS[name])[0].tile[0] == 7
    np.testing.assert_array_equal(CALLS[name](), untuned)


def test_one_file_holds_products_and_programs(path):
    tw.tune(8, 64, 64, path, seconds=0.05)
    for _ in range(2):
        tw.tune_call(lambda: (CALLS["ffn"](), CALLS["moe"](), CALLS["ffn"]()), path, seconds=0.05)
    assert tw.load_tuning(path) == 3
    assert "tuned" in tw.explain(8, 64, 64).reason
    rewrite(path, operator="a b")
    with pytest.raises(ValueError, match="line 3: a launch's name is 'a b'"):
        tw.load_tuning(path)


@pytest.mark.parametrize(
    "words",
    [
        "50x200x32 --operator attention --heads 4 --kv-heads 2 --causal --dtype bf16",
        "1x200x32 --operator attention --sequences 3 --heads 4 --dtype-b int8",
        "9x256x256 --operator ffn --dtype-b q4_k",
        "20x64x64 --operator moe --experts 5 --top-k 3",
    ],
)
def test_the_commands_take_an_operator(words, path, capsys):
    words, name = words.split(), words.split()[2]

    def run(command, *more):
        main([command, *words, *more])
        assert name in capsys.readouterr().out
        main([command, *words, *more, "--json"])
        return json.loads(capsys.readouterr().out)

    assert run("explain", "--workers", "5", "--tile", "1x32")["workers"] == 5
    assert run("tune", "--seconds", "0.05", "-o", str(path))["rows"][0]["operator"] == name
    trace = str(path.with_suffix(".json"))
    assert run("profile", "-o", trace)["calls"][0]["operator"] == name
