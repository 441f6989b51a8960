"""Gradients through packed weights, and LoRA adapters that run fused."""

import copy

import pytest
from test_hf import accelerated, assert_same, assert_same_generation, batch, logits, small
from test_hf_encoders import encoder, texts
from test_hf_layers import model_of
from test_hf_peft import adapted

import tilewright as tw

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ops = torch.ops.tilewright
EVERY_PROJECTION = {
    "target_modules": [f"{one}_proj" for one in ("q", "k", "v", "o", "gate", "up", "down")]
}


def gradients(function, *inputs):
    out = function(*inputs)
    weights = torch.randn(out.shape, generator=torch.Generator().manual_seed(0))
    return torch.autograd.grad((out * weights).sum(), inputs)


def assert_same_gradients(ours, theirs, *shapes):
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    for one, other in zip(gradients(ours, *inputs), gradients(theirs, *inputs), strict=True):
        assert_same(one, other)


@pytest.mark.parametrize("compiled", [False, True])
def test_linear_passes_gradients_through_packed_weights(compiled):
    packed = tw.quantize(torch.randn(1100, 64), "q4_0")
    w, values = tw.torch.handle(packed), torch.from_numpy(packed.dequantize())

    def ours(x, bias, a, b):
        return ops.linear(x, w, bias, lora_a=a, lora_b=b, lora_scale=0.5)

    def theirs(x, bias, a, b):
        return x @ (values + 0.5 * b @ a).T + bias

    ours = torch.compile(ours, backend="aot_eager", fullgraph=True) if compiled else ours
    assert_same_gradients(ours, theirs, (2, 3, 64), (1100,), (4, 64), (1100, 4))


def test_linear_passes_gradients_to_plain_weights_and_refuses_what_it_cannot():
    assert_same_gradients(ops.linear, torch.nn.functional.linear, (5, 8), (3, 8))
    with pytest.raises(ValueError, match="does not compute with these arguments"):
        ops.linear(torch.ones(1, 2, requires_grad=True), torch.ones(2, 2), activation="relu")


@pytest.mark.parametrize("masked", [False, True])
def test_attention_passes_gradients(masked):
    mask = torch.rand(2, 1, 7, 9, generator=torch.Generator().manual_seed(0)) < 0.6
    mask[0, 0, 2] = False
    options = {"enable_gqa": True, "scale": 0.3} | (
        {"attn_mask": mask} if masked else {"is_causal": True}
    )
    stock = torch.nn.functional.scaled_dot_product_attention
    shapes = (2, 4, 7, 16), (2, 2, 9, 16), (2, 2, 9, 16)
    assert_same_gradients(
        lambda *x: ops.attention(*x, **options), lambda *x: stock(*x, **options), *shapes
    )


def test_attention_passes_gradients_to_its_sinks():
    def stock(q, k, v, sinks):
        scores = torch.cat((q @ k.mT / 4, sinks[:, None, None].expand(1, 2, 3, 1)), -1)
        return scores.softmax(-1)[..., :-1] @ v

    shapes = *[(1, 2, 3, 16)] * 3, (2,)
    assert_same_gradients(lambda *x: ops.attention(*x[:3], sinks=x[3]), stock, *shapes)


@pytest.mark.parametrize(
    "name", ["llama", "gpt2", "gemma2", "gpt_oss", "qwen2_moe", "deepseek_v3", "qwen3_5"]
)
def test_gradients_reach_a_models_inputs(name):
    stock = small(name) if name in ("llama", "gpt2") else model_of(name)
    mask = batch()["attention_mask"]

    def run(model):
        return lambda x: model(inputs_embeds=x, attention_mask=mask).logits * mask[..., None]

    torch.manual_seed(0)
    assert_same_gradients(run(accelerated(stock)), run(stock), (3, 12, 64))


@pytest.mark.parametrize(("when", "weights"), [("before", None), ("after", None), ("after", "fp8")])
def test_an_adapter_trains_as_on_stock(when, weights):
    base = small("llama")
    model = accelerated(base, weights)
    if weights:  # A stock model with the very same numbers.
        base.load_state_dict(model.state_dict())
    stock = adapted(base, EVERY_PROJECTION)
    model = accelerated(stock) if when == "before" else adapted(model, EVERY_PROJECTION)
    inputs, losses = batch(padded=False), []
    for each in (model, stock):
        trained = [one for one in each.parameters() if one.requires_grad]
        optimizer = torch.optim.SGD(trained, lr=0.05)
        each.train()
        for _ in range(3):
            losses.append(loss := each(**inputs, labels=inputs["input_ids"]).loss)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        each.eval()
    assert losses[2] < losses[0]
    assert_same(torch.stack(losses[:3]), torch.stack(losses[3:]))
    assert_same(logits(model, batch()), logits(stock, batch()))
    assert not any(one.stored.is_open for one in model.parameters() if hasattr(one, "stored"))


@pytest.mark.parametrize("when", ["before", "after"])
def test_adapters_run_fused_and_switch(when, layer_calls):
    base = small("llama")
    stock = adapted(copy.deepcopy(base), EVERY_PROJECTION)
    model = accelerated(stock) if when == "before" else adapted(accelerated(base), EVERY_PROJECTION)
    for each in (model, stock):
        torch.manual_seed(1)
        each.add_adapter(
            "other", peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
        )
        each.eval()
    for name, count in (("default", 3), ("other", 1), ("default", 3)):
        model.set_adapter(name), stock.set_adapter(name), layer_calls.clear()
        assert_same_generation(model, stock, batch(), max_new_tokens=4)
        assert {sum(one.lora is not None for one in layer.mixer.qkv) for layer in layer_calls} == {
            count
        }


def test_an_encoders_adapter_runs_fused_and_trains(layer_calls):
    options, inputs = {"target_modules": ["query", "intermediate.dense"]}, texts(6, 6)
    model, stock = adapted(accelerated(encoder()), options), adapted(encoder(), options)
    with torch.no_grad():
        assert_same(model(**inputs)[0], stock(**inputs)[0])
    assert len(layer_calls) == 2
    for each in (model, stock):
        each(**inputs)[1].sum().backward()
    for ours, theirs in zip(model.parameters(), stock.parameters(), strict=True):
        assert ours.requires_grad == theirs.requires_grad
        if ours.requires_grad:
            assert_same(ours.grad, theirs.grad)


def test_a_packed_head_trains_beside_an_adapter():
    options = {"target_modules": ["query"], "task_type": "SEQ_CLS"}
    base = encoder("roberta", transformers.AutoModelForSequenceClassification)
    inputs, results = texts(6, 4), []
    for each in (adapted(accelerated(base), options), adapted(base, options)):
        optimizer = torch.optim.SGD([one for one in each.parameters() if one.requires_grad], lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            each(**inputs, labels=torch.tensor([0, 1])).loss.backward()
            optimizer.step()
        results.append(each(**inputs).logits)
    assert_same(*results)
