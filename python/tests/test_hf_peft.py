"""PEFT's adapters act on an accelerated model as they do on the stock one."""

import copy

import pytest
from test_hf import accelerated, assert_same, batch, distance, logits, small

import tilewright as tw

torch = pytest.importorskip("torch")
peft = pytest.importorskip("peft")

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT warns of tied weights.

ADAPTERS = {
    "lora": ("llama", {"target_modules": ["v_proj", "gate_proj"]}),
    "dora": ("llama", {"target_modules": ["q_proj", "down_proj"], "use_dora": True}),
    "tied embeddings": ("llama", {"target_modules": ["embed_tokens", "lm_head"]}),
    "scaled embeddings": ("gemma2", {"target_modules": ["embed_tokens"]}),
    "conv1d": ("gpt2", {"target_modules": ["c_attn", "c_fc"], "fan_in_fan_out": True}),
    "modules_to_save": (
        "llama",
        {"target_modules": ["v_proj"], "modules_to_save": ["lm_head", "input_layernorm"]},
    ),
    "trainable tokens": (
        "llama",
        {"target_modules": ["v_proj"], "trainable_token_indices": [3, 17, 40]},
    ),
    "experts": ("mixtral", {"target_modules": [], "target_parameters": ["experts.down_proj"]}),
}


def adapted(model, options):
    """With an adapter whose parameters have moved, as after training."""
    torch.manual_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(**options)).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn(parameter.shape) / 10
    return model


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapter_runs_is_disabled_and_merges(name, when):
    family, options = ADAPTERS[name]
    base = small(family)
    stock = adapted(copy.deepcopy(base), options)
    model = accelerated(stock) if when == "before" else adapted(accelerated(base), options)
    assert distance(logits(stock, batch()), logits(base, batch())) > 0.01

    def compare():
        assert_same(logits(model, batch()), logits(stock, batch()))

    compare()
    with model.disable_adapter(), stock.disable_adapter():
        compare()
    for step in ("merge_adapter", "unmerge_adapter"):
        getattr(model, step)(), getattr(stock, step)()
        compare()
    model, stock = (each.merge_and_unload(safe_merge=True) for each in (model, stock))
    compare()


@pytest.mark.parametrize("name", ["lora", "modules_to_save"])
def test_a_saved_adapter_loads_into_an_accelerated_model(name, tmp_path):
    family, options = ADAPTERS[name]
    stock = adapted(small(family), options)
    stock.save_pretrained(tmp_path)
    model = peft.PeftModel.from_pretrained(accelerated(small(family)), tmp_path)
    assert_same(logits(model, batch()), logits(stock, batch()))
    model = accelerated(small(family))
    model.load_adapter(tmp_path)
    assert_same(logits(model, batch()), logits(stock, batch()))


def test_a_merge_into_quantised_weights_is_not_rounded_away():
    model = adapted(small("llama"), {"target_modules": ["v_proj"], "lora_alpha": 0.1})
    tw.hf.accelerate(model, "fp8")
    expected = logits(model, batch())
    assert_same(logits(model.merge_and_unload(), batch()), expected)
