import csv
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from generating import (
    MODELS,
    PROMPTS,
    arguments,
    assert_as_transformers,
    edit,
    on_ranks,
    save_gguf,
    tokens_of,
)
from reference import run_python

import tilewright as tw
from tilewright._cli import main
from tilewright._cli.generate import WEIGHTS
from tilewright._models import source
from tilewright._models.batching import Batcher, Sequence
from tilewright._models.model import Model
from tilewright._models.products import Modes
from tilewright._models.sampling import Sampler


@pytest.mark.parametrize("name", MODELS)
def test_greedy_tokens_are_those_of_transformers(name, saved, generate):
    folder, model = saved(name)
    assert_as_transformers(generate(folder, "--weights=f32", "--batch=3", "--chunk=7"), model)


@pytest.mark.parametrize(
    ("name", "ranks"), [("qwen3", 2), ("qwen3", 4), ("qwen3_moe", 2), ("llama with biases", 3)]
)
def test_ranks_need_not_divide_the_heads(name, ranks, saved):
    folder, model = saved(name)
    assert_as_transformers(on_ranks(ranks, folder, "--weights=f32", "--chunk=16"), model)


@pytest.mark.parametrize("name", ["llama", "qwen2", "qwen3", "qwen3_moe"])
def test_a_gguf_file_is_the_same_model(name, saved, generate, tmp_path):
    folder, _ = saved(name)
    file = save_gguf(folder, tmp_path / "model.gguf")
    assert (
        generate(file, "--weights=f32")["answers"] == generate(folder, "--weights=f32")["answers"]
    )


def test_a_gguf_file_of_mixed_types_loads_as_it_is(saved, generate, tmp_path):
    folder, _ = saved("qwen2")
    file = save_gguf(
        folder, tmp_path / "model.gguf", lambda name: "Q5_0" if "attn_v" in name else "Q8_0"
    )
    result, as_floats = generate(file), generate(file, "--weights=f32")
    assert result["weight_bytes"] < 0.3 * as_floats["weight_bytes"]
    assert [tokens[0] for tokens in tokens_of(result)] == [
        tokens[0] for tokens in tokens_of(as_floats)
    ]
    assert [tokens[0] for tokens in tokens_of(on_ranks(2, file))] == [
        tokens[0] for tokens in tokens_of(result)
    ]


def test_smollm2_answers_as_transformers_on_one_rank_and_on_two(smol, generate):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    prompts = ["Why is the sky blue?", "Count to 12."]
    result = generate(smol, "--weights=f32", "--system=Be brief.", prompts=prompts)
    tokenizer = transformers.AutoTokenizer.from_pretrained(smol)
    for prompt, answer in zip(prompts, result["answers"], strict=True):
        messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": prompt}]
        assert tokenizer.decode(answer["prompt_tokens"]) == tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=False
        )
    assert_as_transformers(
        result, transformers.AutoModelForCausalLM.from_pretrained(smol, dtype=torch.float32)
    )
    assert (
        on_ranks(2, smol, "--weights=f32", "--system=Be brief.", prompts=prompts)["answers"]
        == result["answers"]
    )


@pytest.mark.parametrize("weights", WEIGHTS)
def test_smollm2_knows_a_fact_in_every_format(weights, smol, generate):
    result = generate(smol, "--weights", weights, prompts=["What is the capital of France?"])
    assert "Paris" in result["answers"][0]["text"]


PEAK = """
import re, sys
from pathlib import Path
from tilewright._cli import main
from tilewright._models import conversation, source
def size(name):
    return 1024 * int(re.search(name + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1])
kept = source.open_checkpoint(Path(sys.argv[2].partition("=")[2]))
source.open_checkpoint = lambda path: kept
interpreter = size("VmRSS")
main(sys.argv[1:])
print(size("VmHWM") - interpreter, file=sys.stderr)
"""


@pytest.mark.parametrize("weights", ["f32", "bf16", "q4_0"])
def test_peak_memory_is_little_more_than_weights_and_cache(weights, smol):
    """The interpreter is counted with its libraries and the tokenizer."""
    run = run_python(
        "-c",
        PEAK,
        *arguments(smol, "--json", "--weights", weights, prompts=["word " * 600]),
        TILEWRIGHT_NUM_THREADS="2",
    )
    result = json.loads(run.stdout)
    assert (
        result["weight_bytes"]
        < int(run.stderr.split()[-1])
        <= 1.2 * result["weight_bytes"] + result["cache_bytes"]
    )


def test_streamed_text_is_the_whole_text(smol, generate, capfd):
    prompts = ["Hi", "Translate to Chinese: 你好"]
    answers = generate(smol, "--weights=f32", prompts=prompts)["answers"]
    assert main(arguments(smol, "--weights=f32", prompts=prompts)) == 0
    out, err = capfd.readouterr()
    assert out == "".join(f"[{i}] {one['text']}\n" for i, one in enumerate(answers, 1))
    assert answers[0]["ending"] == "stop"
    assert "a second" in err


def test_a_seed_repeats_whatever_the_batch_and_the_ranks(saved, generate):
    folder, _ = saved("qwen2")
    sampled = ["--weights=f32", "--temperature=1", "--top-p=0.9"]
    first = generate(folder, *sampled)
    assert tokens_of(generate(folder, *sampled, "--seed", first["seed"] + 1)) != tokens_of(first)
    again = on_ranks(2, folder, *sampled, "--seed", first["seed"], "--batch=1")
    assert tokens_of(again) == tokens_of(first)
    twice = generate(folder, *sampled, "--seed", first["seed"], prompts=[PROMPTS[2]] * 2)
    assert tokens_of(twice)[0] == tokens_of(first)[2] != tokens_of(twice)[1]


def logits_of_each(model, prompts, **options):
    seen = [[] for _ in prompts]

    def chooser(own):
        return lambda logits: (own.append(logits.copy()), int(logits.argmax()))[1]

    sequences = [
        Sequence(prompt, len(prompt) + 4, chooser(own))
        for prompt, own in zip(prompts, seen, strict=True)
    ]
    list(Batcher(model, **options).run(sequences))
    return np.array(seen)


@pytest.mark.parametrize(
    ("name", "weights", "cache", "modes"),
    [
        ("llama", "f32", "f32", None),
        ("qwen3", "bf16", "f16", None),
        ("qwen3", "bf16", "bf16", Modes(prompt=True, generated=False)),
        ("qwen2", "q4_0", "int8", None),
        ("llama with biases", "fp8", "fp8", None),
        ("qwen3_moe", "q8_0", "f16", None),
    ],
)
def test_logits_have_the_same_bits_in_any_batch_and_chunk(name, weights, cache, modes, copied):
    edit((folder := copied(name)) / "config.json", max_position_embeddings=2048)
    model = Model(source.open_checkpoint(folder), tw.dist.Team.from_env(), weights)
    model.modes = modes or model.modes
    random = np.random.default_rng(0)
    prompts = [
        random.integers(300, size=size).tolist() for size in (1300, 1, 510, *range(2, 50, 5))
    ]
    alone = logits_of_each(model, prompts, batch=1, cache=cache)
    for batch, chunk in ((8, 256), (13, 2048), (3, 7)):
        np.testing.assert_array_equal(
            logits_of_each(model, prompts, batch=batch, chunk=chunk, cache=cache), alone
        )
    assert not tw.is_batch_invariant()


def test_smollm2_answers_the_same_beside_other_prompts(smol, generate):
    prompts = ["Why is the sky blue?", "Write a poem about the sea.", "How do planes fly?"]
    together, alone = (
        generate(smol, "--max-tokens=40", *more, prompts=prompts)["answers"]
        for more in ([], ["--batch=1", "--chunk=5"])
    )
    assert together == alone


@pytest.mark.parametrize("kind", ["folder", "config", "q4_0", "gguf"])
def test_tune_measures_the_products_that_generate_runs(kind, copied, generate, tmp_path):
    model = folder = copied("qwen3_moe")
    more = ["--weights=q4_0"] if kind == "q4_0" else ["--weights=bf16"] * (kind == "config")
    if kind == "gguf":
        model = save_gguf(
            folder, tmp_path / "model.gguf", lambda name: "Q5_0" if "attn_v" in name else "Q8_0"
        )
    prompts = ["#" * 20]  # A MoE of fewer tokens has nothing to tune.
    tokens = len(generate(model, "--raw", prompts=prompts)["answers"][0]["prompt_tokens"])
    more += [f"--tokens=1,{tokens}"]
    tuned, file = folder / "config.json" if kind == "config" else model, tmp_path / "tuning.csv"
    assert main(["tune", f"--model={tuned}", "--seconds=0.01", f"-o{file}", *more]) == 0

    # No planner would choose this pipeline, so it shows each call that a row was applied to.
    rows = list(csv.DictReader(file.read_text().splitlines()))
    with file.open("w") as marked:
        writer = csv.DictWriter(marked, rows[0])
        writer.writeheader()
        writer.writerows(row | {"pipeline": "pingpong", "stages": ""} for row in rows)
    tw.load_tuning(file)
    try:
        with tw.trace(trace := tmp_path / "trace.json"):
            plans = tw.explain_call(lambda: generate(model, "--raw", *more[:-1], prompts=prompts))
    finally:
        tw.load_tuning(None)
    assert {plan.operator for plan in plans if "was tuned" in plan.reason} >= {"moe"}
    untuned = {plan.operator for plan in plans if "was tuned" not in plan.reason}
    assert untuned == {"attention", "moe", "moe_down"}
    calls = [
        event["args"]
        for event in json.loads(trace.read_text())["traceEvents"]
        if event["name"] == "gemm"
    ]
    assert {call["pipeline"] for call in calls} == {"pingpong"}
    assert {(call["n"], call["k"]) for call in calls} == {
        (int(row["n"]), int(row["k"])) for row in rows if not row["operator"]
    }


@pytest.mark.parametrize(
    ("sampler", "weights"),
    [
        (Sampler(1), [2, 4, 1, 3]),
        (Sampler(0.5), [4, 16, 1, 9]),
        (Sampler(1, top_k=3), [2, 4, 0, 3]),
        (Sampler(1, top_p=0.5), [0, 4, 0, 3]),
        (Sampler(1, min_p=0.6), [0, 4, 0, 3]),
        (Sampler(0.5, top_p=0.8), [0, 16, 0, 9]),
        (Sampler(0.5, top_p=0.8, temperature_last=True), [4, 16, 0, 9]),
        (Sampler(), [0, 1, 0, 0]),
    ],
)
def test_sampling_has_the_right_distribution(sampler, weights):
    logits, random = np.log([2, 4, 1, 3], dtype=np.float32) + 200, np.random.default_rng(0)
    counts = np.bincount([sampler.choose(logits, random) for _ in range(4000)], minlength=4)
    assert counts / 4000 == pytest.approx(np.divide(weights, sum(weights)), abs=0.025)
    assert list(counts == 0) == [weight == 0 for weight in weights]


def test_logits_that_are_not_finite_are_an_error():
    for sampler in (Sampler(), Sampler(1)):
        with pytest.raises(ValueError, match="not finite"):
            sampler.choose(np.array([1, np.nan, 2], np.float32), np.random.default_rng(0))


def test_generation_ends_with_the_context(saved, generate):
    (answer,) = generate(saved("llama")[0], "--raw", prompts=["#" * 125])["answers"]
    assert (len(answer["tokens"]), answer["ending"]) == (3, "length")


def cut(path, share):
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    return path


def configure(folder, **values):
    edit(folder / "config.json", **values)


@pytest.mark.parametrize(
    ("spoil", "more", "words"),
    [
        (lambda folder: configure(folder, model_type="mamba"), [], "architecture is 'mamba'"),
        (
            lambda folder: configure(folder, model_type="mamba"),
            ["--ranks=2"],
            "architecture is 'mamba'",
        ),
        (lambda folder: configure(folder, quantization_config={"bits": 4}), [], "is quantised"),
        (lambda folder: configure(folder, num_hidden_layers=3), [], "num_hidden_layers"),
        (
            lambda folder: configure(folder, num_hidden_layers=3, layer_types=None),
            [],
            "no tensor model.layers.2",
        ),
        (
            lambda folder: configure(folder, num_hidden_layers=1, layer_types=None),
            [],
            "more layers than the 1",
        ),
        (lambda folder: configure(folder, rms_norm_eps=None), [], "rms_norm_eps"),
        (lambda folder: None, ["--prompt=caf\udce9"], "not valid UTF-8"),
        (lambda folder: configure(folder, head_dim=16), [], "it must be [96, 64]"),
        (
            lambda folder: configure(folder, rope_parameters={"rope_type": "proportional"}),
            [],
            "RoPE is 'proportional'",
        ),
        (
            lambda folder: configure(folder, rope_parameters={"rope_type": "llama3"}),
            [],
            "low_freq_factor",
        ),
        (
            lambda folder: configure(folder, partial_rotary_factor=0.5),
            [],
            "partial_rotary_factor 0.5",
        ),
        (lambda folder: cut(min(folder.glob("*.safetensors")), 0.9), [], "cut off"),
        (lambda folder: min(folder.glob("*.safetensors")).unlink(), [], "has no model-0"),
        (lambda folder: cut(folder / "config.json", 0.5), [], "cut off"),
        (lambda folder: cut(folder / "tokenizer.json", 0.5), [], "tokenizer.json is cut off"),
        (lambda folder: cut(save_gguf(folder, folder / "x.gguf"), 0.99), [], "is cut off: it has"),
        (
            lambda folder: cut(save_gguf(folder, folder / "x.gguf"), 0.005),
            [],
            "cut off in its header",
        ),
        (
            lambda folder: save_gguf(folder, folder / "x.gguf", pre="falcon"),
            [],
            "pre-tokenizer is 'falcon'",
        ),
        (lambda folder: folder / "missing.gguf", [], "there is no file"),
        (
            lambda folder: None,
            ["--prompt", "#" * 200],
            "prompt 5 has 202 tokens; it must have from 1 to 127",
        ),
        (lambda folder: None, ["--prompt=", "--raw"], "has 0 tokens"),
        (lambda folder: None, ["--top-k=3"], "give a --temperature"),
        (lambda folder: None, ["--temperature=nan"], "must be 0 or more"),
        (lambda folder: None, ["--raw", "--system=x"], "needs the chat template"),
    ],
)
def test_a_fault_gives_one_line(spoil, more, words, copied, refusal):
    made = spoil(folder := copied("qwen2"))
    assert words in refusal(
        made if isinstance(made, Path) and made.suffix == ".gguf" else folder, *more
    )


def test_it_needs_no_torch(saved):
    program = "import sys; sys.modules['torch'] = None; import tilewright.__main__"
    run = run_python("-c", program, *arguments(saved("llama")[0]))
    assert run.returncode == 0, run.stderr
    assert "decode: " in run.stderr


def test_the_model_suite_runs(saved, capsys):
    suite = [
        "bench",
        "model",
        "--model",
        str(saved("llama")[0]),
        "--tokens=16",
        "--rounds=1",
        "--json",
    ]
    capsys.readouterr()
    assert (
        main([*suite, "--only=q4_0"]) == main([*suite, "--only=accelerate f32", "--no-peers"]) == 0
    )
    reports = json.loads("[" + capsys.readouterr().out.replace("}\n{", "},{") + "]")
    speeds = [row["samples"]["Tilewright"][0] for report in reports for row in report["rows"]]
    assert len(speeds) == 7
    assert min(speeds) > 0


@pytest.mark.parametrize("status", [404, 503])
def test_only_a_file_that_the_hub_lacks_is_done_without(status, saved, tmp_path, monkeypatch):
    hub, folder = pytest.importorskip("huggingface_hub"), saved("llama")[0]

    def download(model, name):
        if name == "chat_template.jinja" or not (folder / name).exists():
            error = OSError()
            error.response = SimpleNamespace(status_code=status)
            raise error
        return shutil.copy(folder / name, tmp_path)

    monkeypatch.setattr(hub, "hf_hub_download", download)
    if status == 404:
        assert source.open_checkpoint(source.locate("owner/name")).shapes
    else:
        for weights in folder.glob("*.safetensors"):  # Having these excuses no error of the hub.
            shutil.copy(weights, tmp_path)
        with pytest.raises(ValueError, match=r"could not be fetched \(OSError for "):
            source.locate("owner/name")
