"""The suites that time whole models run, on tiny shapes and beside mock peers."""

import json
import sys

import pytest

import tilewright as tw
from tilewright._cli import main
from tilewright._tools.bench.model import random_gguf
from tilewright._tools.bench.model.cases import Case, file_cases, passes_for
from tilewright._tools.bench.model.engines import IkLlamaCpp, LlamaCpp, Setup
from tilewright._tools.bench.model.footprint import footprint_of
from tilewright._tools.bench.model.processes import ContenderError
from tilewright._tools.bench.model.report import ModelReport, Row
from tilewright._tools.bench.model.rounds import race
from tilewright._tools.bench.model.scaling import thread_counts

pytest.importorskip("gguf")
pytest.importorskip("tokenizers")

DENSE = random_gguf.ModelShape(2, 256, 4, 2, 256, head_dim=64, vocabulary=512)
MOE = random_gguf.ModelShape(2, 256, 4, 2, 256, experts=4, top_k=2, head_dim=64, vocabulary=512)

# A prompt runs at its length, and decoding at a tenth of that for each sequence.
BATCHED_BENCH = """
if "--version" in words:
    sys.exit(print("version: 1 (abc123)", file=sys.stderr))
gain = 2 if "-rtr" in words or "off" in words else 1
print("|    PP |     TG |    B |   N_KV |   T_PP s | S_PP t/s |   T_TG s | S_TG t/s | T s | S |")
for prompt in map(int, value("-npp").split(",")):
    batch = int(value("-npl"))
    cells = prompt, value("-ntg"), batch, 0, 0.1, gain * prompt, 0.1, gain * batch * prompt / 10
    print("|" + " | ".join(f"{cell:>6}" for cell in (*cells, 0.2, 1)) + " |", file=sys.stderr)
"""

LLAMA_BENCH = """
print("[\\n======= a message of the library")
for flag, test in zip(words, words[1:]):
    if flag in ("-p", "-gp") and test != "0":
        prompt, new = map(int, (test + ",0").split(",")[:2])
        fields = {"build_commit": "abc123", "n_prompt": prompt, "n_gen": new}
        print(json.dumps(fields | {"avg_ts": 7.5 + int(value("-rtr"))}, indent=2) + ",")
print("]")
"""


def mock(path, body):
    head = "import json, sys\nwords = sys.argv\nvalue = lambda flag: words[words.index(flag) + 1]"
    path.write_text(f"#!{sys.executable} -S\n{head}\n{body}")
    path.chmod(0o755)
    return path


@pytest.fixture
def programs(tmp_path):
    mock(tmp_path / "llama-batched-bench", BATCHED_BENCH)
    mock(tmp_path / "llama-bench", LLAMA_BENCH)
    return tmp_path


@pytest.fixture
def bench(monkeypatch, capsys):
    monkeypatch.setitem(random_gguf.SHAPES, "tiny", MOE)

    def run(*arguments):
        assert main(["bench", *map(str, arguments), "--rounds=1", "--tokens=20"]) == 0
        return capsys.readouterr().out

    return run


def test_the_model_suite_runs_beside_both_engines(bench, programs):
    peers = "--libraries", programs, "--ik-llama-bench", programs / "llama-bench"
    saved = json.loads(bench("model", "--only=tiny", "--only=q4_k_m", *peers, "--json"))
    report = ModelReport.from_json(saved)
    assert [row.label.removeprefix("tiny Q4_K_M ") for row in report.rows] == [
        *("prompt of 20", "decode after 20", "decode 8 sequences after 16")
    ]
    prompt, decode, batch = report.rows
    assert prompt.speedup == prompt.speed() / 40
    assert decode.speedup == decode.speed() / 8.5
    assert batch.best_modes == {"llama.cpp": "llama.cpp, no flash"}
    assert decode.share_of_bandwidth > 0
    assert report.peers["ik_llama.cpp"] == "abc123"
    [start] = report.starts
    assert start.peak_bytes > start.weight_bytes > 0
    assert len(saved["targets"]) == 6
    assert all(len(cells) == len(header) for header, rows in report.tables() for cells in rows)


def test_the_plugin_suite_sets_the_variable_for_one_contender_only(bench, programs, monkeypatch):
    with_plugin = "gain = 6 if 'GGML_BACKEND_PATH' in __import__('os').environ else gain\n"
    mock(
        programs / "llama-batched-bench",
        BATCHED_BENCH.replace('print("|    PP', with_plugin + 'print("|    PP'),
    )
    (programs / "libggml-tilewright.so").touch()
    monkeypatch.setenv("GGML_BACKEND_PATH", "the user's own")
    saved = json.loads(bench("plugin", "--only=tiny q4_0", "--libraries", programs, "--json"))
    assert [row.speedup for row in ModelReport.from_json(saved).rows] == pytest.approx([3, 3, 3])
    assert "Prompts: worst beside llama.cpp: 3.00× (target 2.20×, met)" in saved["targets"]


def test_a_users_file_is_timed_and_a_failing_peer_is_named(bench, tmp_path):
    random_gguf.write_random_gguf(DENSE, "BF16", tmp_path / "own.gguf")
    mock(tmp_path / "llama-batched-bench", "sys.exit('no memory')")
    output = bench(
        "model", "--model", tmp_path / "own.gguf", "--only=prompt", "--libraries", tmp_path
    )
    assert "own.gguf prompt of 20" in output
    assert "decode" not in output
    assert "llama.cpp, flash is left out" in output
    assert "no memory" in output


def test_the_scaling_suite_runs(bench):
    threads = tw.get_num_threads()
    try:
        output = bench("scaling", "--only=tiny q8_0", "--threads=2")
    finally:
        tw.set_num_threads(threads)
    assert all(words in output for words in ("1 thread", "2 threads", "of reads"))
    assert [*map(thread_counts, (1, 4, 6))] == [[1], [1, 2, 4], [1, 2, 4, 6]]


def test_a_step_reads_only_the_experts_that_it_uses(tmp_path):
    random_gguf.write_random_gguf(MOE, "Q4_0", tmp_path / "model.gguf")
    footprint = footprint_of(tmp_path / "model.gguf")
    expert = 3 * 256 * 256 * 18 // 32
    floats = 4 * (256 + 2 * (2 * 256 + 2 * 64 + 4 * 256))
    shared = (512 + 2 * (256 + 128 + 128 + 256)) * 256 * 18 // 32 + floats
    token = 2 * 2 * 128 * 2
    assert footprint.step_bytes(Case(10, 1)) == shared + 2 * 2 * expert + 11 * token
    assert footprint.step_bytes(Case(10, 1, 2)) == shared + 2 * 3 * expert + 22 * token


def test_one_pass_times_a_long_prompt_and_the_decoding_after_it(programs):
    cases = file_cases()
    assert passes_for(cases) == [(1, 16, 64), (1, 512, 1), (1, 4096, 64), (8, 16, 64)]
    modes = IkLlamaCpp(programs / "llama-bench").modes(Setup(programs, 1, has_experts=False))
    speeds = modes["ik_llama.cpp, repacked"](cases)
    assert [speeds[case] for case in cases] == [8.5, 8192, 8.5, 819.2, 25.6]


def test_a_program_that_prints_no_figure_is_an_error(tmp_path):
    engine = LlamaCpp(mock(tmp_path / "llama-batched-bench", ""))
    with pytest.raises(ContenderError, match="printed no figure for 'prompt of 5'"):
        engine.modes(Setup(tmp_path, 1, has_experts=False))["llama.cpp, flash"]([Case(5)])


def test_slower_modes_and_long_prompts_take_fewer_rounds():
    def contender(reading, decoding):
        return lambda cases: {case: decoding if case.decodes else reading for case in cases}

    contenders = {
        "Tilewright": contender(1, 1),
        "peer, reads well": contender(10, 5),
        "peer, decodes well": contender(5, 10),
    }
    prompt, long, decode = cases = [Case(512), Case(4096), Case(16, 32)]
    samples = race(contenders, cases, 3, announce=print, note=pytest.fail)
    rounds = {case: [len(samples[case][name]) for name in contenders] for case in cases}
    assert rounds == {prompt: [3, 3, 1], long: [1, 1, 1], decode: [3, 1, 3]}
    assert Row("", decode, samples[decode]).speedup == 0.1
