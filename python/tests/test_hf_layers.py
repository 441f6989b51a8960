"""Whole layers of each family, beside stock transformers."""

import copy
import gc
import weakref

import pytest
from test_hf import (
    CACHE,
    QWEN_EXPERTS,
    accelerated,
    assert_same,
    assert_same_generation,
    batch,
    distance,
    logits,
    small,
)
from test_hf_recurrent import DELTA_NET
from test_hf_recurrent import FAMILIES as HYBRIDS

from tilewright._ops.layer import Step, transformer_layer

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers", minversion="5.27")

LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 24,
    "q_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "head_dim": 8,
    "v_head_dim": 12,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 32,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 1.5,
}
SHARED = QWEN_EXPERTS | {"shared_expert_intermediate_size": 32}
WINDOWS = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
MODELS = {
    **{
        name: (name, {})
        for name in ("mistral", "mixtral", "qwen2_moe", "gemma", "gemma2", "gpt_oss")
    },
    "gemma3": ("gemma3_text", WINDOWS),
    "gpt2": ("gpt2", {}),
    "phi": ("phi", {"qk_layernorm": True}),
    "phi3": ("phi3", {"partial_rotary_factor": 0.5, "sliding_window": 7}),
    "deepseek_v2": (
        "deepseek_v2",
        LATENT | {"q_lora_rank": None, "topk_method": "group_limited_greedy"},
    ),
    "deepseek_v3": ("deepseek_v3", LATENT),
    "deepseek_v3 with halves": ("deepseek_v3", LATENT | {"rope_interleave": False}),
    "qwen3_5": ("qwen3_5_text", DELTA_NET),
    "qwen3_5_moe": ("qwen3_5_moe_text", DELTA_NET | SHARED),
    "qwen3_next": ("qwen3_next", HYBRIDS["qwen3_next"]),
    "mamba2": ("mamba2", HYBRIDS["mamba2"] | {"time_step_limit": (0.0, float("inf"))}),
}


def model_of(name):
    family, options = MODELS[name]
    return small(family, **options)


@pytest.mark.parametrize("name", MODELS)
def test_a_family_runs_whole_layers_and_gives_stock_logits(name, layer_calls):
    stock = model_of(name)
    model = accelerated(stock)
    assert_same_generation(model, stock, batch(padded=False), max_new_tokens=8)
    # Each of two layers has a prompt and a first token, and then records its graph.
    assert len(layer_calls) == 2 * 3
    assert all(layer.ffn is not None for layer in layer_calls) or name == "mamba2"
    layer_calls.clear()
    assert_same(logits(model, batch()), logits(stock, batch()))
    assert len(layer_calls) == 2  # A padded batch runs whole layers too.
    assert_same_generation(model, stock, batch(), max_new_tokens=5)
    assert_same_generation(model, stock, batch(), max_new_tokens=3, num_beams=2)


@pytest.mark.parametrize("name", ["gemma3", "gpt_oss", "deepseek_v3", "qwen3_5", "mamba2"])
@torch.no_grad()
def test_a_cache_passes_between_whole_layers_and_stock(name):
    stock, ids = model_of(name), batch()["input_ids"]
    model, expected = accelerated(stock), stock(ids).logits
    cache = transformers.DynamicCache(config=stock.config)
    turns = [
        (model, 2),
        (stock, 3),
        (model, 6),
        *((model, end) for end in (7, 8, 9)),
        (stock, 10),
        (model, 12),
    ]
    for (each, end), begin in zip(turns, [0, *(end for _, end in turns)], strict=False):
        own = each(ids[:, begin:end], use_cache=True, **{CACHE: cache}).logits
        assert_same(own, expected[:, begin:end])


def test_a_sliding_window_moves_through_its_room_and_stays_small():
    stock = model_of("mistral")
    model, inputs = accelerated(stock), {key: one[1:] for key, one in batch().items()}
    assert_same_generation(model, stock, inputs, max_new_tokens=80)
    cache, ids = (
        transformers.DynamicCache(config=stock.config),
        torch.ones(1, 500, dtype=torch.long),
    )
    for part in (ids, ids[:, :1]):
        model(part, **{CACHE: cache})
    assert cache.layers[0].keys.untyped_storage().nbytes() < 100 * 2 * 16 * 4


@pytest.mark.parametrize("name", ["gemma3", "deepseek_v3", "mamba2"])
def test_bfloat16_layers_are_about_as_close_to_float32_as_stock(name, layer_calls):
    stock, inputs = model_of(name).bfloat16(), batch(padded=False, triples=30)
    exact = logits(copy.deepcopy(stock).float(), inputs)
    ours = distance(logits(accelerated(stock), inputs), exact)
    assert len(layer_calls) == 2
    assert ours <= 1.1 * distance(logits(stock, inputs), exact)


def layer_of(model):
    return model.model.layers[1]


@pytest.mark.parametrize(
    "change",
    [
        lambda model: layer_of(model).input_layernorm.weight.mul_(3),
        lambda model: setattr(layer_of(model).input_layernorm.weight, "data", torch.ones(64)),
        lambda model: layer_of(model).mlp.down_proj.weight.mul_(-2),
        lambda model: setattr(layer_of(model).self_attn, "scaling", 2.0),
        lambda model: layer_of(model).self_attn.v_proj.register_forward_hook(lambda *x: -x[2]),
    ],
)
@torch.no_grad()
def test_a_change_between_two_replays_takes_effect(change):
    stock, ids, results = model_of("gemma3"), batch()["input_ids"], []
    unchanged = stock(ids[:, :6]).logits[:, -1:]
    for each in (accelerated(stock), stock):
        cache = transformers.DynamicCache(config=stock.config)
        for token in range(6):
            if token == 5:
                change(each)
            last = each(ids[:, token : token + 1], **{CACHE: cache}).logits
        results.append(last)
    assert distance(results[1], unchanged) > 1e-3
    assert_same(*results)


@torch.no_grad()
def test_a_parametrized_convolution_is_read_in_each_call():
    stock, inputs = model_of("qwen3_5"), batch(padded=False)
    for each in (model := accelerated(stock), stock):
        convolution = torch.nn.utils.parametrizations.weight_norm(
            each.model.layers[0].linear_attn.conv1d
        )
        logits(each, inputs)
        convolution.parametrizations.weight.original0.mul_(-3)
    assert_same(logits(model, inputs), logits(stock, inputs))


def test_a_projection_of_the_wrong_shape_leaves_the_states_alone(layer_calls):
    logits(accelerated(model_of("qwen3_5")), batch(padded=False))
    layer, states = layer_calls[0], (torch.zeros(1, 96, 4), torch.zeros(1, 4, 16, 8))
    down = layer.ffn.down
    for wrong in (layer.output, down._replace(lora=(torch.ones(2, 5), torch.ones(64, 2), 1.0))):
        own, x = layer._replace(ffn=layer.ffn._replace(down=wrong)), torch.ones(2, 64)
        with pytest.raises(ValueError, match="has shape"):
            transformer_layer(x, own, states, Step({}), x)
        assert not any(one.any() for one in states)


@pytest.mark.parametrize("family", ["gemma", "gemma2"])
def test_a_bidirectional_gemma_gives_stock_logits(family):
    stock = small(family, use_bidirectional_attention=True, sliding_window=64)
    for inputs in (batch(padded=False), batch()):
        assert_same(logits(accelerated(stock), inputs), logits(stock, inputs))


def test_graphs_keep_neither_a_cache_nor_a_model_alive():
    model = accelerated(model_of("gemma3"))
    gc.disable()
    try:
        out = model.generate(**batch(), max_new_tokens=5, return_dict_in_generate=True)
        keys = weakref.ref(out[CACHE].layers[1].keys.untyped_storage())
        weight = weakref.ref(layer_of(model).mlp.up_proj.weight.stored)
        del out
        assert keys() is None
        del model
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("name", "is_paged"),
    [
        ("gemma3", True),
        ("gpt2", True),
        ("gpt_oss", True),
        ("qwen2_moe", True),
        ("deepseek_v3", False),
    ],
)
def test_continuous_batching_gives_stock_tokens(name, is_paged, layer_calls):
    stock = model_of(name)
    model, random = accelerated(stock), torch.Generator().manual_seed(0)
    prompts = [torch.randint(1, 96, (n,), generator=random).tolist() for n in (3, 37, 18, 9, 1)]
    options = {"max_new_tokens": 7, "do_sample": False}
    expected = [
        stock.generate(torch.tensor([one]), **options)[0, len(one) :].tolist() for one in prompts
    ]
    results = model.generate_batch(
        prompts,
        transformers.GenerationConfig(**options, eos_token_id=-1),
        continuous_batching_config=transformers.ContinuousBatchingConfig(
            page_size=8, num_blocks=64, max_batch_tokens=24
        ),
        progress_bar=False,
    )
    assert [one.generated_tokens for one in results.values()] == expected
    assert bool(layer_calls) == is_paged
    assert model.config._attn_implementation == "tilewright"
