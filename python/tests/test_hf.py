import copy
import gc
import inspect
import weakref

import pytest

import tilewright as tw

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers", minversion="5")

# It was renamed during transformers 5.
FORWARD = inspect.signature(transformers.LlamaModel.forward)
CACHE = "cache" if "cache" in FORWARD.parameters else "past_key_values"

SIZES = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
EXPERTS = {"num_experts_per_tok": 2, "num_local_experts": 4}
QWEN_EXPERTS = {"num_experts_per_tok": 2, "num_experts": 4, "moe_intermediate_size": 32}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
LAYER, FFN, MOE = "fused layer", "fused FFN", "fused MoE"

# Each family's options, and what it must have beside attention and packed linears. Windows and caps
# are small enough to matter.
FAMILIES = {
    "llama": (
        {"tie_word_embeddings": True, "mlp_bias": True, "rope_parameters": YARN},
        {LAYER, FFN},
    ),
    "qwen2": ({}, {LAYER, FFN}),
    "qwen3": ({}, {LAYER, FFN}),
    "qwen2_moe": (QWEN_EXPERTS | {"shared_expert_intermediate_size": 32}, {LAYER, FFN, MOE}),
    "qwen3_moe": (QWEN_EXPERTS | {"norm_topk_prob": True}, {LAYER, MOE}),
    "mistral": ({"sliding_window": 5}, {LAYER, FFN}),
    "mixtral": (EXPERTS, {LAYER, MOE}),
    "gemma2": (
        {"sliding_window": 5, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 9},
        {FFN, "RMS norm", "rows of the packed output layer"},
    ),
    "gpt_oss": (EXPERTS | {"sliding_window": 5, "swiglu_limit": 1.0}, {MOE, "RMS norm"}),
    "gpt2": ({"scale_attn_by_inverse_layer_idx": True}, {FFN, "layer norm"}),
}


def randomized(model):
    """Stock initialisation leaves biases at 0 and norms at 1, where a lost one would not show."""
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator) * 0.15
        parameter.data = noise + ("norm" in name or "ln_" in name)
    return model.eval()


def small(family, **options):
    options = SIZES | FAMILIES.get(family, ({},))[0] | options
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(options))
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    return randomized(model)


def accelerated(stock, weights=None):
    model = copy.deepcopy(stock)
    tw.hf.accelerate(model, weights)
    return model


def batch(padded=True, triples=1):
    ids = torch.randint(1, 96, (3 * triples, 12), generator=torch.Generator().manual_seed(1))
    padding = torch.tensor([[0], [4], [9]] * triples) * padded
    return {"input_ids": ids, "attention_mask": (torch.arange(12) >= padding).long()}


@torch.no_grad()
def logits(model, inputs):
    return model(**inputs).logits[inputs["attention_mask"].bool()].float()


def assert_same(result, expected):
    """To the rounding of float32 sums, beside the largest value."""
    torch.testing.assert_close(result, expected, rtol=0, atol=2e-5 * expected.abs().max().item())


def assert_same_generation(model, stock, inputs, **options):
    options |= {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    ours, theirs = (each.generate(**inputs, **options) for each in (model, stock))
    assert torch.equal(ours.sequences, theirs.sequences)
    assert_same(torch.stack(ours.logits), torch.stack(theirs.logits))


def distance(result, expected):
    return ((result - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_gives_stock_logits_and_tokens(family):
    stock = small(family)
    model = copy.deepcopy(stock)
    report = tw.hf.accelerate(model)
    kinds = {what.partition(",")[0] for what in report.replaced.values()}
    assert kinds >= FAMILIES[family][1] | {"attention", "packed linear"}
    assert not any(type(module) is torch.nn.Linear for module in model.modules())

    for inputs in (batch(padded=False), batch()):
        assert_same(logits(model, inputs), logits(stock, inputs))
        assert_same_generation(model, stock, inputs, max_new_tokens=4)
    assert_same_generation(model, stock, batch(), max_new_tokens=4, num_beams=3)


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2"])
def test_bfloat16_is_no_further_from_float32_than_stock_is(family):
    stock = small(family).bfloat16()
    inputs = batch(triples=100)  # Over one, the errors vary by more than they differ.
    exact = logits(copy.deepcopy(stock).float(), inputs)
    model = accelerated(stock)
    assert model(**batch()).logits.dtype == model.dtype == torch.bfloat16
    assert distance(logits(model, inputs), exact) <= distance(logits(stock, inputs), exact)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "gpt_oss", "gpt2"])
def test_quantised_weights_give_the_logits_of_their_values(family):
    """fp8 leaves the activations alone, so a stock model can hold the very same numbers."""
    stock = small(family)
    model = copy.deepcopy(stock)
    report = tw.hf.accelerate(model, "fp8")
    assert distance(logits(model, batch()), logits(stock, batch())) > 0.01
    for name, parameter in stock.named_parameters(remove_duplicate=False):
        owner = name.rpartition(".")[0]
        if "fp8" in report.replaced.get(owner, "") and "bias" not in name:
            transposed = ".c_" in name or (family == "gpt_oss" and "experts" in name)
            matrix = parameter.data.mT if transposed else parameter.data
            matrix.copy_(torch.from_numpy(tw.quantize(matrix, "fp8").dequantize()))
    assert_same(logits(model, batch()), logits(stock, batch()))


def test_a_weight_that_the_format_cannot_hold_is_packed_as_it_is():
    model = torch.nn.Sequential(torch.nn.Linear(40, 32), torch.nn.Linear(32, 8))
    report = tw.hf.accelerate(model, "q4_0")
    assert report.replaced["0"].startswith("packed linear, f32 (not q4_0: K is 40")
    assert report.replaced["1"] == "packed linear, q4_0"


def test_patterns_choose_formats_and_the_first_that_matches_counts():
    formats = {
        "layers.0.*.down_proj": None,
        "self_attn": "q8_0",
        "shared_expert_gate": "bf16",
        "*": "q4_0",
    }
    replaced = tw.hf.accelerate(small("qwen2_moe"), formats).replaced
    expected = {
        "model.layers.0.mlp.shared_expert.down_proj": "f32",
        "model.layers.1.mlp.shared_expert.down_proj": "q4_0",
        "model.layers.1.mlp.experts": "q4_0",
        "model.layers.1.mlp.shared_expert_gate": "bf16",
        "model.layers.1.self_attn.k_proj": "q8_0",
        "lm_head": "q8_0",
    }
    assert {name: replaced[name].partition(", ")[2] for name in expected} == expected
    replaced = tw.hf.accelerate(small("llama"), {"lm_head": "q4_0"}).replaced
    assert replaced["lm_head"] == "packed linear, q4_0"
    assert replaced["model.layers.0.mlp.up_proj"] == "packed linear, f32"


@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
def test_skipped_modules_run_the_stock_code(family):
    stock = small(family)
    model = copy.deepcopy(stock)
    report = tw.hf.accelerate(model, skip=["layers.0", "embed_tokens", "layers.1.*.k_proj"])
    assert not any("layers.0" in name or "k_proj" in name for name in report.replaced)
    assert report.left["model.layers.0.self_attn"] == "it is skipped"
    assert ("lm_head" in report.left) == stock.config.tie_word_embeddings
    assert [*map(type, model.model.layers[0].modules())] == [
        *map(type, stock.model.layers[0].modules())
    ]
    with torch.profiler.profile() as profile:
        logits(model, batch())
    assert {"aten::scaled_dot_product_attention", "aten::bmm"} & {
        event.name for event in profile.events()
    }
    assert_same_generation(model, stock, batch(), max_new_tokens=4)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"skip": "q_prj"}, ValueError, "skip has 'q_prj', which matches no module"),
        ({"weights": {"mlp": "q4_0", "layers.2": "q8_0"}}, ValueError, "weights has 'layers.2'"),
        ({"weights": {"mlp": "q4_0", "*": "q9"}}, ValueError, "q9"),
        ({"weights": {"*": "q4_0", "down_proj": "q8_0"}}, ValueError, "first match of no weight"),
        ({"weights": {"norm": "q8_0"}}, ValueError, "first match of no weight"),
        ({"skip": [""]}, ValueError, "matches no module"),
        ({"skip": [torch.nn.Linear]}, TypeError, "a pattern must be a string"),
    ],
)
def test_a_wrong_pattern_changes_nothing(options, error, words):
    model = small("llama")
    with pytest.raises(error, match=words):
        tw.hf.accelerate(model, **options)
    assert {type(parameter) for parameter in model.parameters()} == {torch.nn.Parameter}


def test_attention_keeps_its_setting_if_all_of_it_is_skipped():
    model = small("llama")
    tw.hf.accelerate(model, skip="self_attn")
    assert model.config._attn_implementation == "eager"


def test_routers_are_not_quantised():
    report = tw.hf.accelerate(small("qwen2_moe"), "q4_0")
    assert report.replaced["model.layers.0.mlp.shared_expert_gate"] == "packed linear, f32"
    assert report.replaced["model.layers.0.mlp.experts"] == "fused MoE, q4_0"
    assert report.replaced["lm_head"] == "packed linear, q8_0"
    assert "model.layers.0.mlp.gate" in report.left


@pytest.mark.parametrize("family", ["llama", "gemma2", "qwen3_moe", "gpt_oss", "gpt2"])
def test_no_second_copy_is_kept(family):
    model = small(family)
    kept = ("router", "mlp.gate.", "wpe", "bias")
    if not model.config.tie_word_embeddings:
        kept += ("embed_tokens",)
    storages = [
        weakref.ref(parameter.untyped_storage())
        for name, parameter in model.named_parameters()
        if parameter.ndim > 1 and not any(word in name for word in kept)
    ]
    assert all(storage() is not None for storage in storages)
    tw.hf.accelerate(model)
    gc.collect()
    assert all(storage() is None for storage in storages)
    if model.config.tie_word_embeddings:
        assert model.get_input_embeddings().weight is model.lm_head.weight


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "gpt_oss", "gpt2"])
def test_a_model_compiles_into_one_graph(family):
    stock = small(family)
    compiled = torch.compile(accelerated(stock), fullgraph=True, backend="eager")
    assert_same(logits(compiled, batch()), logits(stock, batch()))


@pytest.mark.parametrize(
    "options",
    [
        {"max_new_tokens": 80},  # Past the cache's first room.
        {"max_new_tokens": 4, "use_cache": False},
        {"max_new_tokens": 4, "cache_implementation": "static", "disable_compile": True},
    ],
)
def test_kinds_of_cache(options):
    stock = small("llama")
    assert_same_generation(accelerated(stock), stock, batch(), **options)


def test_a_decode_neither_copies_the_cache_nor_leaves_our_operators():
    model, ids = accelerated(small("llama")), batch()["input_ids"]
    cache = transformers.DynamicCache()
    model(ids, **{CACHE: cache})
    model(ids[:, :1], **{CACHE: cache})
    address = cache.layers[1].keys.data_ptr()
    with torch.profiler.profile() as profile:
        model(ids[:, :1], **{CACHE: cache})
    assert cache.layers[1].keys.data_ptr() == address
    called = {event.name for event in profile.events()}
    assert "aten::cos" in called
    assert not called & {"aten::linear", "aten::matmul", "aten::neg", "tilewright::linear"}


def test_a_cache_can_be_cropped_and_continued_without_changing_what_was_read_from_it():
    stock, ids = small("llama"), batch()["input_ids"]
    model, cache = accelerated(stock), transformers.DynamicCache()
    with torch.inference_mode():
        model(ids[:, :4], **{CACHE: cache})
        model(ids[:, 4:6], **{CACHE: cache})
    model(ids[:, :3], **{CACHE: cache})
    held = cache.layers[0].keys
    before = held.clone()
    cache.crop(-3)
    assert_same(model(ids[:, 6:], **{CACHE: cache}).logits, stock(ids).logits[:, 6:].detach())
    assert torch.equal(held, before)


@pytest.mark.parametrize("change", [lambda held: held[:, :, :3], lambda held: held * 3])
def test_a_cache_whose_data_is_replaced_is_read_as_it_now_is(change):
    stock, ids, results = small("llama"), batch()["input_ids"], []
    for model in (accelerated(stock), stock):
        cache = transformers.DynamicCache()
        with torch.no_grad():
            model(ids[:, :5], **{CACHE: cache})
            for layer in cache.layers:
                layer.keys.data, layer.values.data = change(layer.keys), change(layer.values)
            results.append(model(ids[:, 5:6], **{CACHE: cache}).logits)
    assert_same(*results)


def test_a_graph_refuses_a_model():
    model, ids = accelerated(small("llama")), batch()["input_ids"]
    with pytest.raises(ValueError, match="a graph is recording"), tw.Graph():
        model(ids)


@pytest.mark.parametrize(
    "part", ["input_layernorm", "self_attn.k_proj", "mlp", "mlp.act_fn", "mlp.up_proj"]
)
def test_a_hook_inside_a_fused_layer_still_takes_effect(part):
    stock = small("llama")
    model = accelerated(stock)
    for each in (model, stock):
        each.model.layers[0].get_submodule(part).register_forward_hook(lambda _, x, y: -y)
    assert_same(logits(model, batch()), logits(stock, batch()))


def test_hidden_states_and_attentions():
    stock, inputs = small("llama"), batch(padded=False)
    model = accelerated(stock)
    with pytest.raises(ValueError, match="set_attn_implementation"):
        model(**inputs, output_attentions=True)
    with torch.no_grad():
        expected = stock(**inputs, output_hidden_states=True, output_attentions=True)
    states = model(**inputs, output_hidden_states=True).hidden_states
    assert_same(torch.stack(states), torch.stack(expected.hidden_states))
    model.set_attn_implementation("eager")
    scores = model(**inputs, output_attentions=True).attentions
    assert_same(torch.stack(scores), torch.stack(expected.attentions))


def test_a_lookalike_is_not_fused():
    class Clamped(transformers.models.llama.modeling_llama.LlamaMLP):
        def forward(self, x):
            return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x).clamp(-1, 1))

    stock = small("llama")
    stock.model.layers[0].mlp.__class__ = Clamped
    assert_same(logits(accelerated(stock), batch()), logits(stock, batch()))


@pytest.mark.parametrize("family", ["bert", "t5"])
def test_encoders_and_cross_attention(family):
    sizes = {"vocab_size": 96, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
    config = transformers.AutoConfig.for_model(family, **sizes)
    stock = randomized(transformers.AutoModel.from_config(config, attn_implementation="eager"))
    inputs = batch()
    if family == "t5":
        inputs["decoder_input_ids"] = inputs["input_ids"][:, :5]
    with torch.no_grad():
        assert_same(accelerated(stock)(**inputs)[0], stock(**inputs)[0])


def test_the_report_says_what_was_left_and_why():
    model = small("qwen2")
    model.lm_head.register_forward_hook(lambda *_: None)
    report = tw.hf.accelerate(model)
    assert report.left == {
        "lm_head": "it has hooks",
        "model.embed_tokens": "a look-up gains nothing from packing",
    }
    assert ["2", "×", "model.layers.*.mlp", "fused", "FFN,", "silu"] in map(
        str.split, str(report).splitlines()
    )


def test_refusals_leave_the_model_as_it_was():
    model = small("llama")
    with pytest.raises(ValueError, match="q3"):
        tw.hf.accelerate(model, "q3")
    model.model.norm.double()
    with pytest.raises(TypeError, match=r"model\.norm\.weight is float64"):
        tw.hf.accelerate(model)
    model.model.norm.to("meta")
    with pytest.raises(ValueError, match="must be on the CPU"):
        tw.hf.accelerate(model)
    assert model.state_dict().keys() == small("llama").state_dict().keys()


def test_a_second_acceleration_changes_nothing():
    model = accelerated(small("llama"))
    expected = logits(model, batch())
    with pytest.raises(ValueError, match="accelerated already"):
        tw.hf.accelerate(model, "q4_0")
    assert torch.equal(logits(accelerated(model), batch()), expected)


@pytest.mark.parametrize(
    ("name", "stored"),
    [("openai-community/gpt2", "f32"), ("HuggingFaceTB/SmolLM2-135M-Instruct", "bf16")],
)
def test_real_weights(name, stored):
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
        stock = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"{name} cannot be fetched: {error}")
    tokenizer.pad_token = tokenizer.eos_token
    prompts = ["The capital of France is", "In a hole in the ground there lived a small, grey"]
    inputs = tokenizer(prompts, return_tensors="pt", padding=True)
    model = copy.deepcopy(stock)
    assert tw.hf.accelerate(model).replaced["lm_head"] == f"packed linear, {stored}"

    assert_same(logits(model, inputs), logits(stock, inputs))
    assert_same_generation(model, stock, inputs, max_new_tokens=8)
    assert_same_generation(model, stock, inputs, max_new_tokens=4, num_beams=2)
