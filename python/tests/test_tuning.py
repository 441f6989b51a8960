import json
import subprocess
import sys
from pathlib import Path

import pytest
from reference import assert_product, random, run_python

import tilewright as tw
from tilewright._models.config_shapes import layer_shapes

VERSION_1 = (
    (Path(__file__).parent / "data" / "tuning_v1.csv")
    .read_text()
    .replace("THIS CPU,portable", f"{tw.info()['cpu']},{tw.info()['isa']}")
)


@pytest.fixture
def path(tmp_path):
    threads = tw.get_num_threads()
    tw.set_num_threads(2)
    (tmp_path / "tuning.csv").write_text(VERSION_1)
    yield tmp_path / "tuning.csv"
    tw.load_tuning(None)
    tw.set_num_threads(threads)


def edit_rows(change):
    return "".join(",".join(change(line.split(","))) + "\n" for line in VERSION_1.splitlines())


SAVED_AGAIN = {
    "as written": VERSION_1.encode(),
    "Windows": VERSION_1.replace("\n", "\r\n").encode("utf-8-sig"),
    "joined": (VERSION_1 + VERSION_1.splitlines()[0]).encode(),
    "old Mac": VERSION_1.replace("\n", "\r").rstrip().encode(),
    "Unicode text": VERSION_1.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "semicolons": ("sep=;\n" + VERSION_1.replace(",", ";").replace("4096", "4.096")).encode(),
    "no-break spaces": VERSION_1.replace(" ", "\N{NO-BREAK SPACE}").encode(),
    "quoted": edit_rows(lambda cells: [f'"{cell}"' for cell in cells]).encode(),
    "reordered": edit_rows(lambda cells: ["note", *reversed(cells)]).encode(),
    "title and gaps": ("Réglages,,\n\n" + VERSION_1.replace("\n", ",\n,,\n")).encode("cp1252"),
    "number formats": VERSION_1.replace("4096", '"4,096"')
    .replace("1280", "1.28E+03")
    .replace("256", "256.00")
    .encode(),
}


@pytest.mark.parametrize("form", SAVED_AGAIN)
def test_version_1_loads_however_it_was_saved(path, form):
    path.write_bytes(SAVED_AGAIN[form])
    assert tw.load_tuning(path) == 2
    plan = tw.explain(60, 4096, 1280)
    assert (plan.pipeline, plan.stages, plan.schedule) == ("preload_async", 3, "stream_k")
    assert (plan.tile, plan.swizzle) == ((30, 1024, 256), (2, 1))
    assert str(path) in plan.reason
    assert tw.explain(8, 512, 512, dtype_b="bf16", layout_b="packed").tile == (8, 48, 512)


def test_a_row_serves_its_bin_and_its_thread_count_alone(path, tmp_path):
    tw.load_tuning(path)
    a, b = random(64, 1280), random(1280, 4096)
    with tw.trace(tmp_path / "trace.json"):
        for rows in (57, 64, 56):
            assert_product(tw.matmul(a[:rows], b), a[:rows], b)
        tw.matmul(a, b, schedule="data_parallel")
        tw.set_num_threads(3)
        tw.matmul(a, b)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    used = [
        event["args"]["pipeline"] == "preload_async" for event in events if event["name"] == "gemm"
    ]
    assert used == [True, True, False, False, False]
    assert "No tuned row fits" in tw.explain(60, 4096, 1280).reason


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("1280", "12x0", "line 2: k is '12x0'"),
        ("1280", "12.5", "line 2: k is '12.5'"),
        ("1280", "2.000", "line 2: k is '2.000'"),
        ("1280", '"2,000"', "line 2: k is '2,000'"),
        ("1280", "-4", "line 2: k is '-4'"),
        ("stream_k", "stream", "line 2: schedule is 'stream'"),
        ("async,3", "async,1", "line 2: stages is 1"),
        (",8,48,", ",8,40,", "line 3: the block is 8x40x512"),
        ("\n1,Arm", "\n3,Arm", "line 4: version is 3"),
        ("\n1,Arm", "\n2,Arm", "line 4: batch_invariant is missing"),
        (",bf16,packed", ",q4_0,packed", "line 3: dtype_b is 'q4_0'"),
        (",1,rows,200000,250000\n", "", "line 4: swizzle_height is missing"),
        ("90000\n", "90000,", "line 3: it has 42 cells"),
        ("packed", '"packed', "line 3: a quotation mark"),
        ("tile_k", "depth", "line 1: there is no column 'tile_k'"),
        ("pipeline", "\0\xff", "line 1: there is no header"),
    ],
)
def test_damage_is_an_error_with_its_line_and_changes_nothing(path, old, new, words):
    tw.load_tuning(path)
    damaged = VERSION_1.replace(old, new).encode("latin-1")
    path.write_bytes(damaged)
    with pytest.raises(ValueError, match=words):
        tw.load_tuning(path)
    with pytest.raises(ValueError, match=words):
        tw.tune(8, 8, 8, path)
    assert path.read_bytes() == damaged
    assert tw.explain(60, 4096, 1280).pipeline == "preload_async"


def test_tuning_keeps_other_rows_and_notes_and_replaces_its_own(path):
    before = "My title\n" + edit_rows(lambda cells: [*cells, '"a, note"'])
    path.write_text(before)
    done = []
    for _ in range(2):
        tuned = tw.tune(40, 100, 300, path, seconds=0.2, progress=done.append)
    assert done[-1] == 1
    assert 0 < tuned.seconds <= tuned.untuned_seconds
    assert path.read_text().startswith(before)
    assert tw.load_tuning(path) == 3
    plan = tw.explain(40, 100, 300)
    assert (plan.pipeline, plan.schedule, plan.tile) == (tuned.pipeline, tuned.schedule, tuned.tile)
    assert list(path.parent.iterdir()) == [path]


def test_a_row_serves_only_its_format_and_its_modes(path, batch_invariant):
    def tuned(dtype_b):
        plan = tw.explain(8, 512, 512, dtype_b=dtype_b, layout_b="packed")
        return plan.reason.startswith("It was tuned")

    for dtype_b in ("Q4_K", "fp8"):
        tw.tune(8, 512, 512, path, dtype_b=dtype_b, layout_b="packed", seconds=0.01)
    assert tw.load_tuning(path) == 4
    formats = ("q4_k", "fp8_e4m3", "q4_0", "bf16")
    assert list(map(tuned, formats)) == [True, True, False, False]
    tw.set_batch_invariant(False)
    assert list(map(tuned, formats)) == [False, False, False, True]
    for old, new in zip(VERSION_1.splitlines(), path.read_text().splitlines(), strict=False):
        assert new.startswith(old + ",")


def test_a_file_of_version_2_loads(path, batch_invariant):
    text = (Path(__file__).parent / "data" / "tuning_v2.csv").read_text()
    path.write_text(text.replace("THIS CPU,portable", f"{tw.info()['cpu']},{tw.info()['isa']}"))
    assert tw.load_tuning(path) == 2
    assert tw.explain(8, 512, 512, dtype_b="q6_k", layout_b="packed").tile == (8, 48, 256)


def test_processes_that_save_at_once_lose_nothing(path):
    code = (
        "import sys, tilewright as tw\n"
        "for n in range(1, 16): tw.tune({}, n, 4, sys.argv[1], seconds=1e-6)"
    )
    savers = [subprocess.Popen([sys.executable, "-c", code.format(m), path]) for m in (1, 2, 3)]
    assert [saver.wait() for saver in savers] == [0, 0, 0]
    assert tw.load_tuning(path) == 2 + 3 * 15


def test_a_write_that_fails_leaves_the_file_whole(path):
    code = (
        "import resource, sys, tilewright as tw\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))\n"
        "tw.tune(4, 4, 4, sys.argv[1], seconds=0.01)"
    )
    assert "cannot be written: File too large" in run_python("-B", "-c", code, path).stderr
    assert path.read_text() == VERSION_1
    assert list(path.parent.iterdir()) == [path]


def test_the_environment_names_a_file(path):
    def explain():
        variables = {"TILEWRIGHT_TUNING": str(path), "TILEWRIGHT_NUM_THREADS": "2"}
        return run_python("-m", "tilewright", "explain", "60x4096x1280", **variables)

    assert f"{path}, line 2" in explain().stdout
    path.unlink()
    assert f"TILEWRIGHT_TUNING: '{path}' cannot be read" in explain().stderr


def test_a_models_config_gives_its_layers(tmp_path):
    config = {"hidden_size": 48, "num_attention_heads": 6, "num_key_value_heads": 2}
    config |= {"intermediate_size": 80, "vocab_size": 200, "torch_dtype": "bfloat16"}
    assert layer_shapes(config) == [(48, 48), (16, 48), (80, 48), (48, 80), (200, 48)]
    (tmp_path / "config.json").write_text(json.dumps(config))
    options = ["--tokens", "1,9", "--seconds", "0.01", "-o", tmp_path / "new.csv", "--json"]
    run = run_python("-m", "tilewright", "tune", "--model", tmp_path, *options)
    rows = json.loads(run.stdout)["rows"]
    assert [(row["dtype_b"], row["layout_b"]) for row in rows] == [("bf16", "packed")] * 10
    assert len((tmp_path / "new.csv").read_text().splitlines()) == 11


def test_a_tuned_row_does_not_depend_on_earlier_calls(path):
    path.unlink()
    tw.tune(20, 512, 512, path, layout_b="col", seconds=0.01)
    header, row = (line.split(",") for line in path.read_text().splitlines())
    row[header.index("schedule")] = "tail_split_k"
    path.write_text(f"{','.join(header)}\n{','.join(row)}\n")
    for order in ((20, 22), (22, 20)):
        tw.load_tuning(path)
        with tw.trace(path.with_suffix(".json")):
            for m in order:
                tw.linear(random(m, 512), random(512, 512))
        events = json.loads(path.with_suffix(".json").read_text())["traceEvents"]
        used = {e["args"]["m"]: e["args"]["schedule"] for e in events if e["name"] == "gemm"}
        assert used[20] == "tail_split_k" != used[22]
