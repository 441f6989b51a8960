"""A packed weight reads, changes and saves as the stock parameter does."""

import copy
import ctypes
import gc
import pickle
import weakref

import pytest
from hf_pairs import check, layer, pair, stock_products, unpacked
from test_hf import assert_same, batch, logits, small

import tilewright as tw

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers", minversion="5")
nn, F = torch.nn, torch.nn.functional


def add_to_data(w):
    w.data += 0.1


def zero_by_address(w):
    ctypes.memset(w.data_ptr(), 0, w.nbytes // 2)


def in_inference_mode(w):
    with torch.inference_mode():
        w[1:].mul_(2)
        w.T.add_(0.1) if w.ndim == 2 else w.add_(0.1)


WRITES = {
    "mul_": lambda w: w.mul_(0),
    "data +=": add_to_data,
    "data =": lambda w: setattr(w, "data", torch.randn(w.shape) / 4),
    "setitem": lambda w: w.__setitem__(slice(1, 40), 0.5),
    "index_put": lambda w: w.__setitem__(w > 0.1, 0),
    "data row": lambda w: [w.data[i].copy_(-w[i]) for i in range(4)],
    "detach": lambda w: w.detach().neg_(),
    "transpose": lambda w: w.mT[..., :2, :].fill_(1),
    "view": lambda w: w.view(-1)[::3].zero_(),
    "chunk": lambda w: w.chunk(2)[1].zero_(),
    "init": lambda w: nn.init.normal_(w, std=0.1),
    "out": lambda w: torch.mul(w, 2, out=w),
    "numpy": lambda w: w.detach().numpy().__imul__(2),
    "dlpack": lambda w: torch.from_dlpack(w.detach()).mul_(2),
    "address": zero_by_address,
    "storage": lambda w: w.untyped_storage().fill_(0),
    "foreach": lambda w: torch._foreach_mul_([w], 2.0),
    "apply_": lambda w: w.detach().apply_(abs),
    "set_": lambda w: w.set_(torch.randn(w.shape) / 4),
    "inference mode": in_inference_mode,
}
OTHER_WEIGHTS = [
    ("llama", "model.embed_tokens.weight"),
    ("gpt2", "transformer.h.0.mlp.c_fc.weight"),
    ("mixtral", "model.layers.0.mlp.experts.down_proj"),
    ("gpt_oss", "model.layers.0.mlp.experts.gate_up_proj"),
]


@pytest.mark.parametrize(
    ("family", "name", "write"),
    [("llama", "model.layers.0.mlp.gate_proj.weight", write) for write in WRITES]
    + [
        (*weight, write)
        for weight in OTHER_WEIGHTS
        for write in ("data =", "setitem", "transpose", "view", "address", "inference mode")
    ],
)
def test_a_write_takes_effect_and_the_weight_is_packed_again(family, name, write):
    model, stock = pair(family)
    check(lambda each: WRITES[write](each.get_parameter(name)), model, stock)
    assert unpacked(model) == []
    assert torch.equal(model.get_parameter(name), stock.get_parameter(name))


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2", "qwen2_moe", "gpt_oss"])
def test_parameters_are_those_of_the_stock_model(family):
    model, stock = pair(family)
    ours, theirs = dict(model.named_parameters()), dict(stock.named_parameters())
    assert list(ours) == list(theirs)
    assert all(torch.equal(ours[name], theirs[name]) for name in ours)

    def scale_all(each):
        for parameter in each.parameters():
            parameter.data.mul_(0.9)
            assert len(unpacked(each)) <= 1

    check(scale_all, model, stock)
    assert unpacked(model) == []


@pytest.mark.parametrize("view", [lambda w: w.data, lambda w: w[2:], lambda w: w.detach().numpy()])
def test_a_view_stays_the_weight_across_calls(view):
    model, stock = pair()
    views = {each: view(each.lm_head.weight) for each in (model, stock)}
    for _ in range(2):
        check(lambda each: views[each].__imul__(1.5), model, stock)
    views.clear()
    assert not stock_products(model)
    assert unpacked(model) == []


def test_an_assigned_tensor_stays_the_weight_until_it_is_dropped():
    model, stock = pair()
    tensors = {each: torch.full((64, 96), 0.1) for each in (model, stock)}
    check(lambda m: setattr(layer(m).mlp.down_proj.weight, "data", tensors[m]), model, stock)
    check(lambda m: tensors[m][::2].neg_(), model, stock)
    storage = weakref.ref(tensors.pop(model).untyped_storage())
    logits(model, batch())
    gc.collect()
    assert storage() is None


def test_a_plain_parameter_can_share_a_packed_one():
    model, stock = pair("qwen2")
    check(lambda m: setattr(m.model.embed_tokens.weight, "data", m.lm_head.weight), model, stock)
    check(lambda m: m.model.embed_tokens.weight.mul_(2), model, stock)


def test_native_code_cannot_take_the_address_of_a_packed_weight():
    with pytest.raises(RuntimeError, match="data pointer"):
        torch.utils.dlpack.to_dlpack(pair()[0].lm_head.weight)


def test_a_parameter_taken_before_accelerate_is_still_the_weight():
    stock = small("llama")
    model = copy.deepcopy(stock)
    weights = {each: layer(each).mlp.up_proj.weight for each in (model, stock)}
    tw.hf.accelerate(model)
    check(lambda each: weights[each].neg_(), model, stock)


def test_a_shallow_copy_of_a_weight_is_still_the_weight():
    check(lambda each: copy.copy(layer(each).mlp.up_proj.weight).data.neg_(), *pair())


def test_a_tensor_that_is_set_to_a_weight_is_still_the_weight():
    check(lambda each: torch.empty(0).set_(layer(each).mlp.up_proj.weight).neg_(), *pair())


def test_a_weight_can_be_read_as_a_tensor():
    model, stock = pair()
    weight, expected = model.lm_head.weight, stock.lm_head.weight.detach()
    other = nn.Parameter(torch.empty(0))
    other.data = weight.data
    readings = other, pickle.loads(pickle.dumps(weight)), torch.tensor(weight.tolist()), weight.T.T
    assert all(torch.equal(reading, expected) for reading in readings)
    assert repr(expected) in repr(weight)
    up, down = (
        [getattr(layer(each).mlp, name).weight.detach() for each in (model, stock)]
        for name in ("up_proj", "down_proj")
    )
    assert_same(tw.ffn(expected, up[0], down[0]), tw.ffn(expected, up[1], down[1]))


@pytest.mark.parametrize("format", ["q8_0", "int4", "bf16"])
def test_a_small_write_to_a_rounded_weight_is_kept_exactly(format):
    model, _ = pair(weights=format)
    weight, before = layer(model).mlp.up_proj.weight, logits(model, batch())
    packed = weight.stored.packed.dtype
    values = weight.data.clone()
    assert torch.equal(logits(model, batch()), before)
    assert weight.stored.packed.dtype == packed

    weight.add_(1e-4)
    assert not torch.equal(logits(model, batch()), before)
    assert torch.equal(weight, values + 1e-4)
    weight.zero_()
    logits(model, batch())
    assert weight.stored.packed.dtype == packed


def test_copies_share_packed_weights_but_not_changes():
    model, stock = pair()
    other, expected = copy.deepcopy(model), logits(stock, batch())
    assert other.lm_head.weight.stored.packed is model.lm_head.weight.stored.packed
    assert other.lm_head.weight is other.model.embed_tokens.weight
    view = model.lm_head.weight.data
    third = copy.deepcopy(model)
    check(lambda each: (view if each is model else each.lm_head.weight).mul_(2), model, stock)
    assert_same(logits(other, batch()), expected)
    assert_same(logits(third, batch()), expected)


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral", "gpt_oss"])
def test_a_state_dict_holds_the_current_values(family, tmp_path):
    model, stock = pair(family)
    check(lambda each: [weight.mul_(0.9) for weight in each.state_dict().values()], model, stock)
    state = model.state_dict()
    assert unpacked(model) == []
    torch.save(state, tmp_path / "state.pt")
    torch.testing.assert_close(torch.load(tmp_path / "state.pt"), stock.state_dict())
    model.save_pretrained(tmp_path)
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(saved.state_dict(), stock.state_dict(), rtol=0, atol=0)
    assert_same(logits(model, batch()), logits(stock, batch()))
    assert unpacked(model) == []
