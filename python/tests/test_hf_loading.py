"""Pickled models, and quantised folders."""

import copy
import io
import json
import pickle
import re
from pathlib import Path

import numpy as np
import pytest
from checkpoints import grouped, words
from test_hf import accelerated, assert_same, batch, logits, small
from test_hf_encoders import encoder, texts
from test_hf_layers import model_of

import tilewright as tw

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers", minversion="5.27")
safetensors = pytest.importorskip("safetensors.torch")


@pytest.mark.parametrize(
    ("name", "weights"),
    [
        ("llama", None),
        ("llama", "q4_0"),
        ("gpt2", "int8"),
        ("gpt_oss", "mxfp4"),
        ("qwen3_5", "f16"),
    ],
)
def test_a_pickled_model_comes_back_packed_and_fused(name, weights):
    model = accelerated(small(name) if name in ("llama", "gpt2") else model_of(name), weights)
    expected = logits(model, batch())
    torch.save(model, file := io.BytesIO())
    assert set(re.findall(rb"c(tilewright[\w.]*)\n", file.getvalue())) == {
        b"tilewright._pickled",
        b"tilewright.hf._pickled",
    }
    for other in (
        pickle.loads(pickle.dumps(model)),
        torch.load(io.BytesIO(file.getvalue()), weights_only=False),
    ):
        assert [*map(type, other.modules())] == [*map(type, model.modules())]
        assert [*dict(other.named_parameters())] == [
            *dict(model.named_parameters())
        ]  # And so the ties.
        assert torch.equal(logits(other, batch()), expected)


def test_a_pickled_encoder_comes_back():
    model, inputs = accelerated(encoder(), "int8"), texts(5, 9)
    assert torch.equal(pickle.loads(pickle.dumps(model))(**inputs)[0], model(**inputs)[0])


def test_a_module_of_version_1_still_opens():
    """The file has a module, an input and its output. It must never be rewritten."""
    module, x, expected = pickle.loads(
        (Path(__file__).parent / "data/module_v1.pickle").read_bytes()
    )
    assert module[0].weight.stored.packed.dtype == "fp8_e4m3"
    assert_same(module(torch.tensor(x)), torch.tensor(expected))


def gptq(n, k):
    codes, zeros, scales, g_idx, values = grouped(n, k, 4, 16, symmetric=True)
    qzeros = words(zeros.T - 1, 4)
    return {
        "qweight": words(codes, 4).T,
        "qzeros": qzeros,
        "scales": scales.T,
        "g_idx": g_idx,
    }, values


def awq(n, k):
    codes, zeros, scales, _, values = grouped(n, k, 4, 16)
    qweight, qzeros = (words(one.T, 4, [0, 2, 4, 6, 1, 3, 5, 7]) for one in (codes, zeros))
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}, values


def compressed(n, k):
    codes, _, scales, _, values = grouped(n, k, 4, 16, symmetric=True)
    return {
        "weight_packed": words(codes, 4),
        "weight_scale": scales,
        "weight_shape": np.array([n, k]),
    }, values


def fp8(n, k):
    weight, scales = (
        torch.randn(n, k).to(torch.float8_e4m3fn),
        torch.rand(-(-n // 32), -(-k // 32)) / 5,
    )
    values = weight.float() * scales.repeat_interleave(32, 0).repeat_interleave(32, 1)[:n, :k]
    return {"weight": weight, "weight_scale_inv": scales, "input_scale": torch.ones(1)}, values


METHODS = {
    "gptq": (gptq, {"bits": 4, "group_size": 16}),
    "awq": (awq, {"bits": 4, "group_size": 16, "version": "gemm"}),
    "compressed-tensors": (
        compressed,
        {"config_groups": {"0": {"weights": {"num_bits": 4, "group_size": 16}}}},
    ),
    "fp8": (fp8, {"weight_block_size": [32, 32]}),
}


def save_both(stock, root, method, settings, quantize):
    """Saves a quantised folder, and returns a stock model that has its values."""
    tensors, floats = {}, {}
    for folder in ("quantised", "floats"):
        stock.save_pretrained(root / folder)
    for name, tensor in safetensors.load_file(root / "floats/model.safetensors").items():
        own, values = quantize(name, tensor) or ({name: tensor}, tensor)
        tensors |= {key: torch.as_tensor(one).clone().contiguous() for key, one in own.items()}
        floats[name] = torch.as_tensor(values).clone().contiguous()
    for folder, own in (("quantised", tensors), ("floats", floats)):
        safetensors.save_file(own, root / folder / "model.safetensors", {"format": "pt"})
    config = stock.config.to_dict() | {"quantization_config": settings | {"quant_method": method}}
    (root / "quantised/config.json").write_text(json.dumps(config))
    return type(stock).from_pretrained(root / "floats", attn_implementation="eager")


def save_quantised(stock, root, method):
    make, settings = METHODS[method]

    def quantize(name, tensor):
        if not name.endswith(("_proj.weight", "w1.weight", "w2.weight", "w3.weight")):
            return None
        own, values = make(*tensor.shape)
        return {f"{name.removesuffix('weight')}{end}": one for end, one in own.items()}, values

    return save_both(stock, root, method, settings, quantize)


def assert_loads(folder, stock, packed_name):
    with torch.profiler.profile(profile_memory=True) as profile:
        model = tw.hf.from_pretrained(folder)
    size = stock.get_parameter(packed_name).nbytes
    assert size not in {event.self_cpu_memory_usage for event in profile.events()}  # No float copy.
    assert model.get_parameter(packed_name).stored.packed.dtype not in ("f32", "f16", "bf16")
    for name, values in stock.state_dict().items():
        assert torch.equal(model.state_dict()[name], values), name
    for own in (model, pickle.loads(pickle.dumps(model))):
        assert_same(logits(own, batch()), logits(stock, batch()))
    return model


@pytest.mark.parametrize("method", METHODS)
def test_a_quantised_folder_loads_into_packed_weights(method, tmp_path):
    stock = save_quantised(small("llama", intermediate_size=160), tmp_path, method)
    model = assert_loads(tmp_path / "quantised", stock, "model.layers.1.mlp.up_proj.weight")
    model.save_pretrained(tmp_path / "again")
    again = type(stock).from_pretrained(tmp_path / "again")
    assert_same(logits(again, batch()), logits(stock, batch()))


@pytest.mark.parametrize(
    ("name", "method"), [("mixtral", "gptq"), ("qwen2_moe", "awq"), ("deepseek_v3", "fp8")]
)
def test_quantised_experts_are_joined(name, method, tmp_path):
    stock = save_quantised(model_of(name), tmp_path, method)
    assert_loads(tmp_path / "quantised", stock, "model.layers.1.mlp.experts.gate_up_proj")


def test_mxfp4_experts_load_as_transformers_dequantises_them(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    def quantize(name, tensor):
        if not name.endswith(("gate_up_proj", "down_proj")):
            return None
        experts, k, n = tensor.shape
        blocks = torch.randint(256, (experts, n, k // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 124, blocks.shape[:3], dtype=torch.uint8)
        values = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        return {f"{name}_blocks": blocks, f"{name}_scales": scales}, values

    torch.manual_seed(0)
    stock = save_both(model_of("gpt_oss"), tmp_path, "mxfp4", {}, quantize)
    assert_loads(tmp_path / "quantised", stock, "model.layers.1.mlp.experts.gate_up_proj")


def test_compressed_tensors_mxfp4_keeps_float_activations(tmp_path):
    levels = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    levels = torch.cat([levels, -levels])

    def quantize(name, tensor):
        if not name.endswith("_proj.weight"):
            return None
        n, k = tensor.shape
        codes, scales = torch.randint(16, (n, k)), torch.randint(120, 124, (n, k // 32))
        values = levels[codes] * 2.0 ** (scales - 127).repeat_interleave(32, 1)
        packed = codes[:, ::2] | codes[:, 1::2] << 4
        return {f"{name}_packed": packed.byte(), f"{name}_scale": scales.byte()}, values

    torch.manual_seed(0)
    model = small("llama", intermediate_size=160)
    stock = save_both(model, tmp_path, "compressed-tensors", {}, quantize)
    assert_loads(tmp_path / "quantised", stock, "model.layers.1.mlp.up_proj.weight")


def test_an_adapters_folder_is_refused_with_the_way_to_load_it(tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(ValueError, match=r"only an adapter.*PeftModel.from_pretrained"):
        tw.hf.from_pretrained(tmp_path)


def test_a_skipped_module_gets_floats_and_weights_apply_to_the_rest(tmp_path):
    stock = save_quantised(small("qwen2"), tmp_path, "awq")
    model = tw.hf.from_pretrained(tmp_path / "quantised", "int8", skip="layers.0")
    assert type(weight := model.model.layers[0].mlp.up_proj.weight) is torch.nn.Parameter
    assert torch.equal(weight, stock.model.layers[0].mlp.up_proj.weight)
    assert model.lm_head.weight.stored.packed.dtype == "int8"
    assert_same(logits(tw.hf.from_pretrained(tmp_path / "floats"), batch()), logits(stock, batch()))


def test_a_bad_folder_is_refused_by_its_cause(tmp_path):
    save_quantised(small("qwen2"), tmp_path, "awq")
    folder = tmp_path / "quantised"
    config, tensors = (
        json.loads((folder / "config.json").read_text()),
        safetensors.load_file(folder / "model.safetensors"),
    )
    name = "model.layers.0.mlp.up_proj"
    for settings, dropped, message in [
        ({"quant_method": "hqq"}, None, "quantised by hqq; it must be one of gptq"),
        ({"version": "gemv"}, None, "its layout is gemv"),
        ({}, f"{name}.scales", f"{name} cannot be loaded: .* lacks .*scales"),
        ({}, f"{name}.qweight", f"lacks {name}.weight"),
    ]:
        own = copy.deepcopy(config)
        own["quantization_config"] |= settings
        (folder / "config.json").write_text(json.dumps(own))
        kept = {key: one.clone() for key, one in tensors.items() if key != dropped}
        safetensors.save_file(kept, folder / "next", {"format": "pt"})
        (folder / "next").replace(folder / "model.safetensors")
        with pytest.raises(ValueError, match=message):
            tw.hf.from_pretrained(folder)


def test_gpt2_loads_with_options_and_its_adapter_saves(tmp_path):
    def quantize(name, tensor):
        if not name.endswith(("c_proj.weight", "c_fc.weight")):
            return None
        own, values = gptq(*tensor.T.shape)
        return {name.removesuffix("weight") + end: one for end, one in own.items()}, values.T

    stock = save_both(small("gpt2"), tmp_path, "gptq", METHODS["gptq"][1], quantize)
    model = tw.hf.from_pretrained(
        tmp_path / "quantised", skip="attn.c_proj", use_cache=False, dtype="auto"
    )
    assert not model.config.use_cache
    assert_same(logits(model, batch()), logits(stock, batch()))
    peft = pytest.importorskip("peft")
    options = peft.LoraConfig(target_modules=["c_fc"], fan_in_fan_out=True)
    peft.get_peft_model(model, options).save_pretrained(tmp_path / "adapter")
    assert peft.PeftConfig.from_pretrained(tmp_path / "adapter").base_model_name_or_path == str(
        tmp_path / "quantised"
    )


@pytest.mark.parametrize(
    ("method", "dropped", "change"),
    [
        ("fp8", "weight_scale_inv", {}),
        ("compressed-tensors", "weight_packed", {}),
        (
            "compressed-tensors",
            "weight_zero_point",
            {"config_groups": {"0": {"weights": {"symmetric": False}}}},
        ),
    ],
)
def test_a_missing_part_of_a_weight_is_refused(method, dropped, change, tmp_path):
    save_quantised(small("qwen2"), tmp_path, method)
    folder = tmp_path / "quantised"
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] |= change
    (folder / "config.json").write_text(json.dumps(config))
    tensors = safetensors.load((folder / "model.safetensors").read_bytes())
    tensors.pop(f"model.layers.0.mlp.up_proj.{dropped}", None)
    safetensors.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(ValueError, match=r"_proj.* lacks its"):
        tw.hf.from_pretrained(folder)
