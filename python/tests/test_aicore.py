import csv
import itertools
import json
import shlex
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import DTYPES, SCHEDULES, assert_product, random

import tilewright as tw
from tilewright._cli import main
from tilewright.aicore import CHIPS, matmul, simulate

PIPELINES = ["small", "pingpong", "preload", "preload_async", "resident_a", "auto"]
LAYOUTS = [None, "row", "col", "zN", "nZ"]

sizes = st.integers(0, 150)
tile_sizes = st.sampled_from([32, 64, 96])
kernels = st.fixed_dictionaries(
    {
        "chip": st.sampled_from(CHIPS),
        "cores": st.integers(1, 7),
        "layout_a": st.sampled_from(LAYOUTS),
        "layout_b": st.sampled_from(LAYOUTS),
        "l1_tile": st.tuples(tile_sizes, tile_sizes, tile_sizes),
        "l0_tile": st.sampled_from([None, (16, 16, 32), (32, 16, 32)]),
        "swizzle": st.none() | st.tuples(st.integers(1, 4), st.integers(0, 1)),
        "pipeline": st.sampled_from(PIPELINES),
        "schedule": st.sampled_from(SCHEDULES),
        "shuffle_k": st.booleans(),
        "unit_flag": st.booleans(),
        "padding": st.booleans(),
        "stages": st.none() | st.integers(1, 4),
        "l0c_stages": st.integers(1, 2),
    }
)


def integers(*shape):
    return np.random.default_rng(shape).integers(-128, 128, shape).astype(np.int8)


@settings(max_examples=150, deadline=None)
@given(sizes, sizes, sizes, st.sampled_from(DTYPES), kernels)
def test_any_kernel_gives_the_product(m, n, k, dtype, kernel):
    a, b = random(2, m, k, dtype=dtype), random(n, k, dtype=dtype, seed=1).T
    out = np.full((2, m, n), np.nan, dtype)
    assert matmul(a, b, out=out, **kernel) is out
    assert_product(out, a, b)


@settings(max_examples=100, deadline=None)
@given(sizes, sizes, sizes, kernels)
def test_int8_is_exact_and_takes_an_epilogue(m, n, k, kernel):
    a, b, scales = integers(m, k), integers(k, n), random(m, 1)
    exact = a.astype(np.int32) @ b.astype(np.int32)
    np.testing.assert_array_equal(matmul(a, b, **kernel), exact, strict=True)
    scaled = matmul(a, b, epilogue=lambda acc: acc * scales, **kernel)
    np.testing.assert_array_equal(scaled, exact.astype(np.float32) * scales, strict=True)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_int8_sums_past_what_float32_holds(schedule):
    a = np.full((1, 40001), -127, np.int8)
    assert matmul(a, a.T, schedule=schedule).item() == 40001 * 127**2


def test_vectors_and_the_run():
    a, b = random(300), random(300, 20)
    result, run = matmul(a, b, return_run=True)
    assert_product(result, a, b)
    assert run.microseconds == simulate(1, 20, 300, dtype="f32").microseconds
    assert run.shape == (1, 20, 300)
    assert_product(matmul(b.T, a), b.T, a)


def test_hf32_is_coarser_and_faster():
    a = random(64, 512)
    error = np.abs(matmul(a, a.T, hf32=True) - a.astype(float) @ a.T).max()
    assert 1e-4 < error < 2e-2
    runs = [simulate(2048, 2048, 2048, dtype="f32", hf32=on) for on in (False, True)]
    assert runs[1].microseconds < runs[0].microseconds


def test_batch_invariant_mode_keeps_a_rows_bits():
    a, b = random(70, 600), random(600, 40)
    tw.set_batch_invariant(True)
    try:
        alone = matmul(a[:1], b, pipeline="auto", schedule="auto")
        np.testing.assert_array_equal(matmul(a, b, l1_tile=(32, 32, 48))[:1], alone)
        with pytest.raises(ValueError, match="batch-invariant"):
            matmul(a, b, schedule="stream_k")
    finally:
        tw.set_batch_invariant(False)


@pytest.fixture(scope="module")
def published():
    """The shape, the device's time and the model's, for each row."""

    def modelled(row):
        options = {
            name: row[name] for name in ("dtype", "layout_a", "layout_b", "pipeline", "schedule")
        }
        for name in ("l1_tile", "l0_tile", "swizzle"):
            options[name] = tuple(map(int, row[name].split("x"))) if row[name] else None
        shape = tuple(int(row[name]) for name in "mnk")
        run = simulate(
            *shape, cores=int(row["cores"]), shuffle_k=row["shuffle_k"] == "1", **options
        )
        return shape, float(row["microseconds"]), run.microseconds

    with (Path(__file__).parents[2] / "docs" / "aicore_timings.csv").open() as file:
        return [modelled(row) for row in csv.DictReader(file)]


def test_the_median_error_on_the_published_times(published):
    assert len(published) == 15
    assert np.median([abs(model / device - 1) for _, device, model in published]) <= 0.15
    assert len(tw.aicore.CALIBRATION) <= 11


def test_kernels_for_one_shape_rank_as_on_the_device(published):
    pairs = [
        (x, y)
        for x, y in itertools.permutations(published, 2)
        if x[0] == y[0] and y[1] > 1.1 * x[1]
    ]
    assert len(pairs) == 5
    assert all(faster[2] < slower[2] for faster, slower in pairs)


@pytest.mark.parametrize(
    ("shape", "slower", "faster"),
    [
        ((2048, 2048, 1024), {"pipeline": "small"}, {"pipeline": "pingpong"}),
        ((2048, 2048, 1024), {"pipeline": "pingpong"}, {"pipeline": "preload"}),
        ((2048, 2048, 1024), {"pipeline": "preload", "unit_flag": False}, {"pipeline": "preload"}),
        ((128, 5120, 8192), {}, {"shuffle_k": True}),
        ((4096, 4095, 4095), {}, {"padding": True}),
        ((128, 256, 16384), {}, {"schedule": "split_k"}),
        ((768, 1024, 8192), {}, {"schedule": "stream_k"}),
        ((2048, 2048, 2048), {"cores": 10}, {"cores": 24}),
    ],
)
def test_each_technique_gains_where_it_should(shape, slower, faster):
    assert simulate(*shape, **faster).microseconds < simulate(*shape, **slower).microseconds


def test_each_verdict():
    def costly(acc):
        for _ in range(30):
            acc = tw.expr.tanh(acc)
        return acc

    assert simulate(4096, 4096, 4096, dtype="f32", pipeline="preload").bound == "cube"
    assert simulate(16, 8192, 8192).bound == "transfer"
    assert simulate(2048, 2048, 64, epilogue=costly).bound == "vector"
    assert simulate(512, 512, 512, l0_tile=(16, 16, 16)).bound == "scalar"


def test_no_run_beats_the_cube_or_gm():
    run = simulate(4096, 4096, 8192, pipeline="preload", cores=24)
    cube_microseconds = 4096 * 4096 * 8192 / 4096 / 24 / 1800
    assert cube_microseconds < run.pipe_busy["M"] * run.microseconds < 1.1 * cube_microseconds
    assert all(0 <= share < 1 for share in run.pipe_busy.values())
    assert run.bytes_read == 512 * 8192 * (128 + 256) * 2
    assert run.bytes_from_gm == pytest.approx(2 * 4096 * 8192 * 2)
    assert simulate(16, 40960, 8192).microseconds > 40960 * 8192 * 2 / 1.8e6


def test_a_cube_that_waits_under_the_unit_flag_is_not_busy():
    runs = [simulate(4096, 4096, 16, out_dtype="f32", unit_flag=on) for on in (False, True)]
    without, with_flag = (run.pipe_busy["M"] * run.microseconds for run in runs)
    assert with_flag == pytest.approx(without)


def test_explain_weighs_every_policy_and_schedule_beside_its_choice():
    plan = tw.explain(512, 2048, 1280, chip="atlas-a2")
    others = [other for other, _ in plan.alternatives]
    assert len({other.pipeline for other in others if other.schedule == plan.schedule}) == 7
    assert len({other.schedule for other in others if other.pipeline == plan.pipeline}) == 5


def test_a_runs_options_make_it_again():
    run = simulate(300, 900, 2000, pipeline="auto", schedule="auto", swizzle=None)
    assert simulate(*run.shape, **vars(run.options)).microseconds == run.microseconds
    assert "modelled" in repr(run)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"l1_tile": (128, 256, 512)}, "overflow L1 .* need 786432 bytes, and atlas-a2 has 524288"),
        ({"l0_tile": (128, 256, 128)}, "overflow L0B .* need 131072 bytes"),
        ({"l1_tile": (256, 256, 128)}, "overflow L0C .* need 262144 bytes"),
        ({"l1_tile": (100, 256, 256)}, "whole fractals"),
        ({"l1_tile": (0, 256, 256)}, "from 16 to"),
        ({"l0_tile": (256, 16, 16)}, "must fit in the L1 tile"),
        ({"preload_stages": 2}, "fewer than L1's stages"),
        ({"stages": 5}, "L1 has 5 stages; it must have from 1 to 4"),
        ({"l0a_stages": 0}, "L0A has 0 stages"),
        ({"cores": 25}, "from 1 to 24"),
        ({"chip": "tpu"}, "atlas-a2, ascend-950"),
        ({"pipeline": "few_rows"}, "pipeline is 'few_rows'"),
        ({"layout_b": "zZ"}, "layout_b is 'zZ'"),
        ({"swizzle": (0, 0)}, "height is 0"),
        ({"hf32": True}, "must be f32"),
        ({"batches": -1}, "batches is -1"),
        ({"batches": 2**20}, "64 GiB"),
        ({"batches": 1000, "l1_tile": (16, 16, 16)}, "the model's limit"),
        ({"calibration": {"gm_core_rate": 0}}, "above 0"),
        ({"calibration": {"luck": 1}}, "'luck'"),
        ({"epilogue": lambda acc: acc + random(3)}, "shape"),
    ],
)
def test_a_wrong_value_is_named(options, words):
    with pytest.raises(ValueError, match=words):
        simulate(512, 512, 512, **options)


def test_a_refused_product_writes_nothing():
    a, out = random(8, 8), np.zeros((8, 8), np.float32)
    with pytest.raises(ValueError, match="overflow L1"):
        matmul(a, a, out=out, l1_tile=(128, 256, 256))
    with pytest.raises(ValueError, match="overlaps"):
        matmul(out, a, out=out)
    with pytest.raises(TypeError, match="one type"):
        matmul(a, a.astype(np.float16), out=out)
    with pytest.raises(TypeError, match="f16, bf16, f32 or i8"):
        simulate(8, 8, 8, dtype=np.uint8)
    with pytest.raises(TypeError, match="out is i32"):
        matmul(integers(2, 2), integers(2, 2), epilogue=tw.expr.relu, out_dtype="i32")
    with pytest.raises(TypeError, match="no option 'core'"):
        matmul(a, a, out=out, core=2)
    assert not out.any()


def test_the_950_holds_a_larger_tile():
    assert simulate(512, 512, 512, chip="ascend-950", l1_tile=(256, 256, 128)).options.cores == 32


def test_the_trace_has_every_span_and_none_overlap(tmp_path):
    run = simulate(512, 2048, 1280, schedule="stream_k")
    run.save_trace(tmp_path / "run.json")
    events = json.loads((tmp_path / "run.json").read_text())["traceEvents"]
    spans = sorted((e["tid"], e["ts"], e["dur"]) for e in events if e["ph"] == "X")
    assert len(spans) == len(run.spans)
    assert max(begin + length for _, begin, length in spans) == pytest.approx(
        run.microseconds, abs=1e-3
    )
    for (track, begin, length), (other, following, _) in itertools.pairwise(spans):
        assert track != other or begin + length <= following + 1e-9
    assert {e["args"]["name"] for e in events if e["name"] == "thread_name"} == set(run.pipe_busy)


def test_explain_has_the_cpus_schedule():
    given = {"workers": 20, "tile": (128, 256, 256), "schedule": "stream_k", "swizzle": (3, 0)}
    plan = tw.explain(512, 2048, 1280, chip="atlas-a2", **given)
    assert plan.work == tw.explain(512, 2048, 1280, pipeline="preload", **given).work
    run = simulate(512, 2048, 1280, schedule="stream_k", pipeline=plan.pipeline)
    assert plan.cycles == pytest.approx(1800 * run.microseconds)
    assert all(0 < begin < end <= plan.cycles for spans in plan.timeline for begin, end in spans)
    assert "model of atlas-a2" in plan.reason


def test_tune_keeps_what_is_given_and_gains():
    tuned = tw.aicore.tune(20, 6144, 2048, schedule="data_parallel", seconds=600)
    best = tuned.best
    assert tuned.finished
    assert not tw.aicore.tune(20, 6144, 2048, seconds=1e-9).finished
    assert best.microseconds < 0.95 * tuned.untuned_microseconds
    assert best.options.schedule == "data_parallel"
    assert simulate(*best.shape, **vars(best.options)).microseconds == best.microseconds


def test_the_simulate_command(tmp_path, capsys):
    files = {"--plot": tmp_path / "run.png", "--trace": tmp_path / "run.json"}
    assert main(["simulate", "512x2048x1280", *map(str, itertools.chain(*files.items()))]) == 0
    text = capsys.readouterr().out
    assert f"{simulate(512, 2048, 1280).microseconds:.2f} µs, modelled" in text
    assert "█" in text
    assert all(path.stat().st_size > 1000 for path in files.values())
    assert main(["simulate", "64x64x64", "--l1-tile", "512x512x512"]) == 1
    assert "overflow L1" in capsys.readouterr().err


def test_tune_prints_a_command_that_gives_its_time(capsys):
    arguments = [
        "tune",
        "200x300x900",
        "--chip",
        "ascend-950",
        "--dtype",
        "int8",
        "--seconds",
        "600",
    ]
    assert main([*arguments, "--json"]) == 0
    (row,) = json.loads(capsys.readouterr().out)["rows"]
    assert main(arguments) == 0
    command = shlex.split(capsys.readouterr().out.splitlines()[-1])
    assert main([*command[1:], "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["microseconds"] == row["microseconds"]
    assert main(["explain", "200x300x900", "--chip", "ascend-950", "--layout-b", "zN"]) == 0
    assert "model of ascend-950" in capsys.readouterr().out
