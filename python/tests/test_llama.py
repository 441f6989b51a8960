"""llama.cpp gives the same results with the plug-in as without. scripts/test builds both."""

import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

gguf = pytest.importorskip("gguf")
from random_models import FAMILIES, VOCABULARY, write_adapter, write_model  # noqa: E402

from tilewright._models.source import open_checkpoint  # noqa: E402
from tilewright._tools.bench.model.to_gguf import write_gguf  # noqa: E402

ROOT = Path(__file__).parents[2]
RUN_MODEL = ROOT / "build/test/tests/ggml/run_model"
PLUGIN = RUN_MODEL.with_name("libggml-tilewright.so")
if not RUN_MODEL.exists() and not os.environ.get("CI"):
    pytest.skip("scripts/test has not built llama.cpp's library", allow_module_level=True)

TOKENS = np.random.default_rng(0).integers(VOCABULARY, size=144)
TYPES = gguf.GGMLQuantizationType
SPLIT_BY_ROWS, SPLIT_TENSORS = 2, 3


def call(model, out, plugin=None, tokens=(), **options):
    environment = {name: v for name, v in os.environ.items() if name != "GGML_BACKEND_PATH"}
    done = subprocess.run(
        [RUN_MODEL, model, out, *(f"{name}={value}" for name, value in options.items())],
        input=" ".join(map(str, tokens)),
        env=environment | ({"GGML_BACKEND_PATH": str(plugin)} if plugin else {}),
        capture_output=True,
        errors="replace",
        check=False,
    )
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stderr


def run(model, plugin=PLUGIN, tokens=TOKENS, prompt=40, **options):
    """Returns a row for each token, and llama.cpp's log."""
    out = model.with_suffix(".out")
    log = call(model, out, plugin, tokens, prompt=prompt, **options)
    return np.fromfile(out, np.float32).reshape(len(tokens), -1), log


def error(ours, exact):
    """The median over the tokens, as rounding may send a few of them to other experts."""
    return np.median(np.linalg.norm(ours - exact, axis=1) / np.linalg.norm(exact, axis=1))


def check(model, **options):
    """Checks every token of a model in f32, where only the cache rounds. Returns the log."""
    (ours, log), (stock, _) = run(model, **options), run(model, None, **options)
    np.testing.assert_allclose(ours, stock, atol=0.01 * stock.std())
    return log


def graphs(log):
    """The steps, the launches and the operators left to ggml, of each graph that was recorded."""
    found = re.findall(r"Tilewright: steps (\d+), launches (\d+), left to ggml: (.*)", log)
    assert found
    assert "Tilewright: refused" not in log
    return [(int(steps), int(launches), set(left.split())) for steps, launches, left in found]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("batch", [{}, {"sequences": 3}, {"sequences": 3, "unified": 1}], ids=str)
def test_logits_are_stocks(tmp_path, family, batch):
    log = check(write_model(tmp_path / "model.gguf", family), **batch)
    assert "set to disabled" not in log
    ours = {"FLASH_ATTN_EXT", "MUL_MAT", "GATED_DELTA_NET", "SSM_SCAN", "SSM_CONV", "CONCAT"}
    assert not any(ours & left for *_, left in graphs(log))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("weights", ["BF16", "Q8_0", "Q4_0", "MXFP4"])
def test_packed_weights_are_as_accurate_as_stocks(tmp_path, family, weights):
    model = write_model(tmp_path / "model.gguf", family, weights)
    call(model, exact := tmp_path / "exact.gguf", quantize=0)
    (ours, log), stock, exact = run(model), run(model, None)[0], run(exact, None)[0]
    assert "Tilewright_packed model buffer" in log
    assert error(ours, exact) < 1.1 * error(stock, exact)


@pytest.mark.parametrize(
    ("family", "steps", "left"),
    [("llama", 28, {"none"}), ("mixtral", 42, {"SOFT_MAX", "ARGSORT", "GET_ROWS", "SUM_ROWS"})],
)
def test_a_step_is_one_fused_graph_that_is_replayed(tmp_path, family, steps, left):
    """A dense layer takes 11 steps: 6 of products, 2 of RoPE, 2 writes and attention."""
    _, log = run(write_model(tmp_path / "model.gguf", family, "F16"))
    _prompt, step = graphs(log)
    assert step == (steps, 1, left)
    assert "splits = 1," in log


@pytest.mark.parametrize(
    "options",
    [
        {"flash": 0},
        {"embeddings": 1},
        {"chunk": 16},
        {"shift": 7},
        {"threads": 1},
        {"threads": 5},
        {"layers": 0},
        {"layers": 2},
        {"split": SPLIT_BY_ROWS},
        {"restore": 1, "sequences": 2, "unified": 1},
        {"key_type": TYPES.F32.value, "value_type": TYPES.F32.value},
    ],
    ids=str,
)
def test_llamas_options_go_on_working(tmp_path, options):
    log = check(write_model(tmp_path / "model.gguf", "llama"), **options)
    assert graphs(log)
    assert "set to disabled" not in log


def test_tensors_may_be_split_although_stock_has_no_device_for_that(tmp_path):
    model = write_model(tmp_path / "model.gguf", "llama")
    (ours, _), (stock, _) = run(model, split=SPLIT_TENSORS), run(model, None)
    np.testing.assert_allclose(ours, stock, atol=0.01 * stock.std())


@pytest.mark.parametrize("unified", [0, 1])
@pytest.mark.parametrize("types", ["BF16 BF16", "Q8_0 Q8_0", "Q4_0 Q4_0", "Q8_0 F16"])
def test_caches_of_other_types_are_as_accurate_as_stocks(tmp_path, types, unified):
    model, batch = (
        write_model(tmp_path / "model.gguf", "llama"),
        {"sequences": 2, "unified": unified},
    )
    key_type, value_type = (TYPES[name].value for name in types.split())
    exact, _ = run(model, None, **batch)
    ours, log = run(model, key_type=key_type, value_type=value_type, **batch)
    stock, _ = run(model, None, key_type=key_type, value_type=value_type, **batch)
    assert error(ours, exact) < 1.1 * error(stock, exact)
    assert all("FLASH_ATTN_EXT" not in left for *_, left in graphs(log))


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_an_adapter_changes_the_logits_as_in_stock(tmp_path, family):
    model = write_model(tmp_path / "model.gguf", family)
    adapter = write_adapter(tmp_path / "adapter.gguf", family)
    assert graphs(check(model, lora=adapter))
    assert error(run(model, lora=adapter)[0], run(model)[0]) > 0.1


def test_a_bad_setting_leaves_llama_to_itself(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_ISA", "abacus")
    log = check(write_model(tmp_path / "model.gguf", "llama"))
    assert "Tilewright: TILEWRIGHT_ISA is 'abacus'" in log
    assert "Tilewright: steps" not in log


@pytest.mark.parametrize("file_type", ["Q8_0", "Q4_K_M"])
def test_real_weights_diverge_no_more_than_in_stock(tmp_path, smol, file_type):
    """Perplexity would need thousands of tokens to tell as much, as its rounding errors cancel."""
    text = (ROOT / "scripts/divergence_text.txt").read_text()
    tokens = open_checkpoint(smol).text.encode(text, raw=True, system=None)[:256]
    write_gguf(smol, whole := tmp_path / "whole.gguf", "f16")
    kind = gguf.LlamaFileType[f"MOSTLY_{file_type}"]
    call(whole, model := tmp_path / "model.gguf", quantize=kind.value)

    def logs(path, plugin):
        logits = run(path, plugin, tokens, prompt=len(tokens) - 8)[0].astype(np.float64)
        return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))

    exact = logs(whole, None)
    ours, stock = ((np.exp(exact) * (exact - logs(model, one))).sum() for one in (PLUGIN, None))
    assert ours < 1.1 * stock
