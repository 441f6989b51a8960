"""What the tests of `tilewright generate` share. conftest.py loads its fixtures."""

import importlib
import json
import shutil

import pytest
from reference import run_python

from tilewright._cli import main
from tilewright._models import source

PASSAGE = "The 12 quick brown foxes don't jump over 345 lazy dogs; naïve façades.\n" * 3
PROMPTS = ["The quick brown fox", "é", PASSAGE[:90], "-12 dogs"]
SCALED = {"rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 32}
MODELS = {
    "llama": (
        "llama",
        {"tie_word_embeddings": True, "num_attention_heads": 4, "num_key_value_heads": 2},
    ),
    "llama with biases": (
        "llama",
        {
            "attention_bias": True,
            "mlp_bias": True,
            "num_attention_heads": 2,
            "num_key_value_heads": 1,
        },
    ),
    "llama 3": (
        "llama",
        {
            "num_attention_heads": 4,
            "num_key_value_heads": 4,
            "rope_parameters": SCALED
            | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0},
        },
    ),
    "qwen2": ("qwen2", {}),
    "qwen2 with yarn": ("qwen2", {"rope_parameters": SCALED | {"rope_type": "yarn"}}),
    "qwen3": ("qwen3", {"num_attention_heads": 9}),
    "qwen3_moe": (
        "qwen3_moe",
        {
            "num_experts": 5,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 96,
            "norm_topk_prob": True,
        },
    ),
    "qwen3_moe with a dense layer": (
        "qwen3_moe",
        {
            "num_experts": 3,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 32,
            "mlp_only_layers": [0],
        },
    ),
}


def tiny_models():
    """The tests that come here are skipped without torch."""
    pytest.importorskip("torch")
    return importlib.import_module("tiny_models")


def save_gguf(*arguments, **options):
    return tiny_models().save_gguf(*arguments, **options)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Gives the folder and the model of a name."""
    made = {}

    def get(name):
        if name not in made:
            folder = tmp_path_factory.mktemp("model")
            made[name] = (
                folder,
                tiny_models().save_folder(folder, PASSAGE, MODELS[name][0], **MODELS[name][1]),
            )
        return made[name]

    return get


@pytest.fixture(scope="module")
def smol():
    try:
        return source.locate("HuggingFaceTB/SmolLM2-135M-Instruct")
    except ValueError as error:
        pytest.skip(str(error))


def arguments(model, *more, prompts=PROMPTS, max_tokens=12):
    return [
        "generate",
        f"--model={model}",
        *(f"--prompt={one}" for one in prompts),
        *([f"--max-tokens={max_tokens}"] if max_tokens else []),
        *map(str, more),
    ]


@pytest.fixture
def generate(capfd):
    def run(model, *more, **options):
        capfd.readouterr()
        assert main(arguments(model, "--json", *more, **options)) == 0
        return json.loads(capfd.readouterr().out)

    return run


def on_ranks(ranks, model, *more, **options):
    run = run_python(
        "-m", "tilewright", *arguments(model, "--json", "--ranks", ranks, *more, **options)
    )
    assert run.returncode == 0, run.stderr
    return json.loads(run.stdout)


def tokens_of(result):
    return [answer["tokens"] for answer in result["answers"]]


def assert_as_transformers(result, model):
    assert tokens_of(result) == [
        tiny_models().greedy(model, answer["prompt_tokens"], 12) for answer in result["answers"]
    ]


@pytest.fixture
def copied(saved, tmp_path):
    """Gives a folder that a test may change."""
    return lambda name: shutil.copytree(saved(name)[0], tmp_path / name)


@pytest.fixture
def refusal(capfd):
    """Gives the one line that a run fails with."""

    def run(model, *more, **options):
        capfd.readouterr()
        assert main(arguments(model, *more, **options)) == 1
        out, err = capfd.readouterr()
        assert (out, len(err.splitlines())) == ("", 1)
        return err

    return run


def edit(file, drop=(), **values):
    old = json.loads(file.read_text()) if file.exists() else {}
    file.write_text(json.dumps({key: old[key] for key in old if key not in drop} | values))
