"""Hybrids and Mamba-2 models beside stock transformers."""

import copy
import sys

import pytest
from test_hf import (
    QWEN_EXPERTS,
    accelerated,
    assert_same,
    assert_same_generation,
    batch,
    distance,
    logits,
    small,
)

import tilewright as tw

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers", minversion="5.27")

DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
}
FAMILIES = {
    "qwen3_5_text": DELTA_NET,
    "qwen3_next": DELTA_NET | QWEN_EXPERTS | {"shared_expert_intermediate_size": 32},
    "mamba2": {
        "num_heads": 8,
        "n_groups": 2,
        "state_size": 16,
        "time_step_limit": (0.0, 0.7),
        "chunk_size": 8,
    },
    "bamba": {
        "mamba_n_heads": 8,
        "mamba_d_state": 16,
        "attn_layer_indices": [1],
        "mamba_chunk_size": 8,
    },
}


def hybrid(family="qwen3_5_text"):
    return small(family, **FAMILIES[family])


def stock_operators(model):
    with torch.profiler.profile() as profile:
        model.generate(**batch(), max_new_tokens=2)
    return {event.name for event in profile.events()} & {
        "aten::conv1d",
        "aten::einsum",
        "aten::linalg_solve_triangular",
    }


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_gives_stock_logits_and_tokens(family):
    stock = hybrid(family)
    model = copy.deepcopy(stock)
    assert {"recurrent mixer", "gated RMS norm"} <= {*tw.hf.accelerate(model).replaced.values()}
    assert not any(type(module) is torch.nn.Linear for module in model.modules())
    assert not stock_operators(model)
    for inputs in (batch(padded=False), batch(), {"input_ids": batch()["input_ids"][:, :2]}):
        assert_same_generation(model, stock, inputs, max_new_tokens=6)
    assert_same(logits(model, batch()), logits(stock, batch()))
    assert_same_generation(model, stock, batch(), max_new_tokens=4, num_beams=3)


@pytest.mark.parametrize("family", ["qwen3_5_text", "mamba2"])
@torch.no_grad()
def test_a_cache_passes_between_our_code_and_stock(family):
    stock, ids = hybrid(family), batch()["input_ids"]
    model = accelerated(stock)
    ours, theirs = (transformers.DynamicCache(config=stock.config) for _ in range(2))
    for turn, part in zip(
        (model, model, stock, model, model), ids.split([3, 5, 1, 1, 2], 1), strict=True
    ):
        assert_same(turn(part, cache=ours).logits, stock(part, cache=theirs).logits)
    assert ours.get_seq_length() == theirs.get_seq_length()


def test_drafted_tokens_are_rolled_back():
    stock, inputs = hybrid(), {"input_ids": torch.tensor([[5, 6, 7, 8] * 4])}
    assert_same_generation(
        accelerated(stock), stock, inputs, max_new_tokens=8, prompt_lookup_num_tokens=3
    )


@pytest.mark.parametrize("family", ["qwen3_5_text", "mamba2"])
def test_bfloat16_is_no_further_from_float32_than_stock_is(family):
    stock, inputs = hybrid(family).bfloat16(), batch(triples=100)
    exact = logits(copy.deepcopy(stock).float(), inputs)
    assert distance(logits(accelerated(stock), inputs), exact) <= distance(
        logits(stock, inputs), exact
    )


@pytest.mark.parametrize("family", ["qwen3_5_text", "mamba2"])
def test_a_model_compiles_into_one_graph(family):
    stock = hybrid(family)
    model = accelerated(stock)
    model.forward = torch.compile(model.forward, fullgraph=True, backend="eager")
    assert_same_generation(model, stock, batch(padded=False), max_new_tokens=2)


def test_a_mixer_stays_if_its_convolution_is_skipped():
    model = hybrid("mamba2")
    tw.hf.accelerate(model, skip="conv1d")
    assert "aten::conv1d" in stock_operators(model)


def test_a_patched_function_is_called(monkeypatch):
    stock = hybrid()
    model, before = accelerated(stock), logits(stock, batch())
    monkeypatch.setattr(sys.modules[type(stock).__module__], "l2norm", lambda x, **_: x / 9)
    assert distance(logits(stock, batch()), before) > 1e-3
    for each in (model, accelerated(stock)):
        assert_same(logits(each, batch()), logits(stock, batch()))
