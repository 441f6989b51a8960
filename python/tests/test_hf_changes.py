"""A change to an accelerated model acts as it does on the stock one."""

import copy
import ctypes
import functools
import gc
import pickle
import weakref

import pytest
from test_hf import CACHE, accelerated, assert_same, batch, distance, logits, small

import tilewright as tw

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers", minversion="5")
nn, F = torch.nn, torch.nn.functional
prune = pytest.importorskip("torch.nn.utils.prune")
parametrize = torch.nn.utils.parametrize
llama = transformers.models.llama.modeling_llama

cached_small = functools.cache(small)


def pair(family="llama", weights=None):
    stock = copy.deepcopy(cached_small(family))
    return accelerated(stock, weights), stock


def check(change, model, stock, run=logits):
    """Makes the change in both, with the same random numbers. It must change the logits."""
    before = run(model, batch())
    for each in (model, stock):
        torch.manual_seed(0)
        with torch.no_grad():
            change(each)
    expected = logits(stock, batch())
    assert before.shape != expected.shape or distance(before, expected) > 1e-3
    assert_same(run(model, batch()), expected)
    assert_same(run(model, batch()), expected)


def unpacked(model):
    """The names of the packed parameters that are tensors at the moment."""
    parameters = model.named_parameters()
    return [n for n, p in parameters if hasattr(p, "stored") and p.stored._tensor is not None]


def stock_products(model):
    with torch.profiler.profile() as profile:
        logits(model, batch())
    return {event.name for event in profile.events()} & {"aten::linear", "aten::mm", "aten::addmm"}


def layer(model):
    return model.model.layers[0]


def setting(path, value):
    """A change that sets an attribute, to the value or to what it gives for the old one."""
    owner, _, name = path.rpartition(".")

    def change(model):
        target = functools.reduce(getattr, filter(None, owner.split(".")), model)
        is_function = type(value).__name__ == "function"
        setattr(target, name, value(getattr(target, name, None)) if is_function else value)

    return change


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


class Doubled(nn.Module):
    def forward(self, x):
        return 2 * x


def negated(function):
    @functools.wraps(function)
    def patched(*args, **kwargs):
        out = function(*args, **kwargs)
        return (-out[0], *out[1:]) if isinstance(out, tuple) else -out

    return patched


def random_like(old):
    return nn.Parameter(torch.randn(old.shape) / 4)


def subclassed(path):
    def change(model):
        module = model.get_submodule(path)

        class Negated(type(module)):
            def forward(self, *args, **kwargs):
                out = super().forward(*args, **kwargs)
                return (-out[0], *out[1:]) if isinstance(out, tuple) else -out

        module.__class__ = Negated

    return change


def hooked(path):
    return lambda model: model.get_submodule(path).register_forward_hook(lambda _, x, y: -y)


def pruned(remove):
    def change(model):
        module = layer(model).self_attn.v_proj
        prune.l1_unstructured(module, "weight", 0.5)
        if remove:
            prune.remove(module, "weight")

    return change


def parametrized(path, name, remove=False):
    def change(model):
        parametrize.register_parametrization(model.get_submodule(path), name, Doubled())
        if remove:
            parametrize.remove_parametrizations(model.get_submodule(path), name)

    return change


def weight_normed(model):
    module = torch.nn.utils.parametrizations.weight_norm(layer(model).mlp.up_proj)
    module.parametrizations.weight.original0.mul_(2)


def tied(model):
    model.config.tie_word_embeddings = True
    model.lm_head.weight = model.model.embed_tokens.weight


def swapped_embeddings(model):
    model.set_input_embeddings(nn.Embedding(96, 64))
    model.tie_weights()


def rotary_written_between_layers(model):
    def hook(_, args, kwargs):
        kwargs["position_embeddings"][1].neg_()

    model.model.layers[1].register_forward_pre_hook(hook, with_kwargs=True)


def rotary_with_unequal_halves(model):
    ramp = torch.linspace(0.5, 1.5, 16)
    model.model.rotary_emb.register_forward_hook(lambda _, x, y: (y[0] * ramp, y[1]))


def loaded(model):
    state = {"model.layers.0.mlp.up_proj.weight": torch.randn(96, 64) / 4}
    model.load_state_dict(state, strict=False)


L = "model.layers.0"
EXPERTS = f"{L}.mlp.experts"
CHANGES = {
    "weight": ("llama", setting(f"{L}.self_attn.k_proj.weight", random_like)),
    "bias": ("llama", setting(f"{L}.mlp.up_proj.bias", random_like)),
    "no bias": ("llama", setting(f"{L}.mlp.up_proj.bias", None)),
    "transposed": ("llama", setting(f"{L}.self_attn.o_proj.weight", lambda w: nn.Parameter(w.t()))),
    "t_": ("llama", lambda model: layer(model).self_attn.o_proj.weight.t_()),
    "untied": ("llama", setting("lm_head.weight", random_like)),
    "tied": ("qwen2", tied),
    "loaded": ("llama", loaded),
    "larger vocabulary": ("llama", lambda model: model.resize_token_embeddings(101)),
    "larger untied": ("qwen2", lambda model: model.resize_token_embeddings(101)),
    "larger gemma": ("gemma2", lambda model: model.resize_token_embeddings(101)),
    "larger gpt2": ("gpt2", lambda model: model.resize_token_embeddings(101)),
    "input embeddings": ("llama", swapped_embeddings),
    "output embeddings": ("llama", lambda model: model.set_output_embeddings(nn.Linear(64, 9))),
    "max_norm": ("llama", setting("model.embed_tokens.max_norm", 0.5)),
    "embed_scale": ("gemma2", setting("model.embed_tokens.embed_scale", torch.tensor(2.0))),
    "pruned": ("llama", pruned(remove=False)),
    "pruned for good": ("llama", pruned(remove=True)),
    "parametrized": ("llama", parametrized(f"{L}.mlp.up_proj", "weight")),
    "parametrized for good": ("llama", parametrized(f"{L}.mlp.up_proj", "weight", remove=True)),
    "parametrized bias": ("llama", parametrized(f"{L}.mlp.up_proj", "bias")),
    "parametrized norm": ("llama", parametrized(f"{L}.input_layernorm", "weight")),
    "parametrized experts": ("mixtral", parametrized(EXPERTS, "down_proj")),
    "weight_norm": ("llama", weight_normed),
    "act_fn": ("llama", setting(f"{L}.mlp.act_fn", nn.Tanh())),
    "known act_fn": ("llama", setting(f"{L}.mlp.act_fn", nn.ReLU())),
    "act of GELU": ("gemma2", setting(f"{L}.mlp.act_fn.act", torch.tanh)),
    "act of GPT-2": ("gpt2", setting("transformer.h.0.mlp.act", nn.Tanh())),
    "norm": ("llama", setting(f"{L}.input_layernorm", nn.Identity())),
    "head norm": ("qwen3", setting(f"{L}.self_attn.q_norm", nn.Identity())),
    "_norm": ("gemma2", setting(f"{L}.input_layernorm._norm", torch.tanh)),
    "mlp": ("llama", setting(f"{L}.mlp", Doubled())),
    "forward": ("llama", setting(f"{L}.mlp.forward", torch.tanh)),
    **{
        f"subclass of {part}": ("llama", subclassed(f"{L}.{part}"))
        for part in ("self_attn", "self_attn.v_proj", "mlp", "mlp.act_fn", "input_layernorm")
    },
    "subclass of a layer": ("llama", subclassed(L)),
    "scaling": ("llama", setting(f"{L}.self_attn.scaling", 1.0)),
    "eps": ("llama", setting(f"{L}.post_attention_layernorm.variance_epsilon", 1.0)),
    "eps of gemma": ("gemma2", setting(f"{L}.input_layernorm.eps", 1.0)),
    "eps of GPT-2": ("gpt2", setting("transformer.h.0.ln_1.eps", 1.0)),
    "window": ("mistral", setting("config.sliding_window", 2)),
    "rotary written": ("llama", rotary_written_between_layers),
    "rotary halves": ("llama", rotary_with_unequal_halves),
    "alpha": ("gpt_oss", setting(f"{EXPERTS}.alpha", 0.1)),
    "limit": ("gpt_oss", setting(f"{EXPERTS}.limit", 0.1)),
    "experts' bias": ("gpt_oss", lambda model: layer(model).mlp.experts.gate_up_proj_bias.neg_()),
    "experts' new bias": ("gpt_oss", setting(f"{EXPERTS}.down_proj_bias", random_like)),
    "experts' weight": ("gpt_oss", setting(f"{EXPERTS}.down_proj", random_like)),
    "experts' act_fn": ("mixtral", setting(f"{EXPERTS}.act_fn", nn.Tanh())),
    "experts' hook": ("mixtral", hooked(f"{EXPERTS}.act_fn")),
    "experts' gate": ("gpt_oss", setting(f"{EXPERTS}._apply_gate", negated)),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_takes_effect(name):
    family, change = CHANGES[name]
    check(change, *pair(family))


def test_a_norm_that_the_stock_code_does_not_call_is_not_applied():
    model, stock = pair()
    layer(model).self_attn.q_norm = accelerated(llama.LlamaRMSNorm(16))
    assert_same(logits(model, batch()), logits(stock, batch()))


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (llama.LlamaDecoderLayer, "forward"),
        (llama.LlamaAttention, "forward"),
        (llama.LlamaMLP, "forward"),
        (llama.LlamaMLP, "__call__"),
        (llama.LlamaRMSNorm, "forward"),
        (llama, "apply_rotary_pos_emb"),
        (llama, "rotate_half"),
        (nn.Linear, "forward"),
        (F, "linear"),
        (F, "silu"),
    ],
    ids=lambda value: getattr(value, "__name__", value).rpartition(".")[2],
)
def test_patched_code_takes_effect(owner, name, when, monkeypatch):
    model, stock = pair()
    before = logits(stock, batch())
    monkeypatch.setattr(owner, name, negated(getattr(owner, name)))
    if when == "before":
        model = accelerated(stock)
    assert distance(logits(stock, batch()), before) > 1e-3
    assert_same(logits(model, batch()), logits(stock, batch()))
    monkeypatch.undo()
    assert_same(logits(model, batch()), before)


def test_a_patched_cache_takes_effect(monkeypatch):
    model, stock = pair()
    layer_class = transformers.cache_utils.DynamicLayer
    monkeypatch.setattr(layer_class, "update", negated(layer_class.update))
    ids, results = batch()["input_ids"], []
    for each in (model, stock):
        cache = {CACHE: transformers.DynamicCache()}
        results.append([each(part, **cache).logits.detach() for part in ids.chunk(2, 1)][-1])
    assert_same(*results)


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
def test_a_global_hook_takes_effect(family):
    def hook(module, _, out):
        is_part = isinstance(module, nn.Linear) or "activations" in type(module).__module__
        return -out if is_part else None

    model, stock = pair(family)
    with nn.modules.module.register_module_forward_hook(hook):
        assert_same(logits(model, batch()), logits(stock, batch()))


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss", "gpt2"])
def test_dropout_applies_in_training_mode(family):
    stock = small(family, attention_dropout=0.5)
    model, results = accelerated(stock), []
    for each in (model, stock):
        torch.manual_seed(0)
        results.append(logits(each.train(), batch(padded=family != "gemma2")))
    assert_same(*results)


@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_oss"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_a_conversion_rounds_the_weights_and_keeps_ties(family, dtype):
    model, stock = pair(family)
    if family == "gpt_oss":  # Its other implementations have no float64.
        model.set_experts_implementation("eager")
    assert model.to(dtype).to("cpu").dtype == dtype
    assert model(**batch()).logits.dtype == dtype
    assert unpacked(model) == []
    assert_same(logits(model.float(), batch()), logits(stock.to(dtype).float(), batch()))
    assert len(list(model.parameters())) == len(list(stock.parameters()))


def test_a_conversion_keeps_a_quantised_format():
    model, _ = pair(weights="q4_0")
    packed = layer(model).mlp.up_proj.weight.stored.packed
    assert layer(model.bfloat16().float()).mlp.up_proj.weight.stored.packed is packed


def test_a_float32_head_on_a_bfloat16_model_gives_float32_logits():
    model = accelerated(small("qwen2").bfloat16())
    model.model.norm.float(), model.lm_head.float()
    assert model(**batch()).logits.dtype == torch.float32


def test_a_weight_that_requires_a_gradient_gets_it():
    model, stock = pair("qwen2")
    for each in (model, stock):
        each.lm_head.requires_grad_(True)
        each(**batch(padded=False)).logits.square().mean().backward()
    assert_same(model.lm_head.weight.grad, stock.lm_head.weight.grad)


def test_accelerating_again_packs_what_was_replaced():
    model, stock = pair()
    check(setting(f"{L}.mlp.up_proj.weight", random_like), model, stock)
    assert stock_products(model)
    tw.hf.accelerate(model)
    assert not stock_products(model)
    assert_same(logits(model, batch()), logits(stock, batch()))


def test_padded_positions_have_the_logits_of_sdpa():
    model, stock = pair()
    stock.set_attn_implementation("sdpa")
    assert_same(model(**batch()).logits, stock(**batch()).logits.detach())


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_changes_reach_a_compiled_model(backend, monkeypatch):
    torch.compiler.reset()
    stock = small("llama", num_hidden_layers=1)
    model = accelerated(stock)
    compiled = torch.compile(model, fullgraph=True, backend=backend)

    def run(_, inputs):
        return logits(compiled, inputs)

    def write(each):
        each.model.embed_tokens.weight[5:].mul_(2)
        layer(each).mlp.up_proj.weight.data = torch.randn(96, 64) / 4

    def swap_and_patch(each):
        layer(each).mlp.act_fn = nn.Tanh()
        if each is stock:
            monkeypatch.setattr(llama.LlamaRMSNorm, "forward", negated(llama.LlamaRMSNorm.forward))

    check(write, model, stock, run)
    if backend == "eager":
        check(swap_and_patch, model, stock, run)


def test_a_model_can_be_exported():
    stock, ids = small("llama", num_hidden_layers=1), batch()["input_ids"]
    program = torch.export.export(accelerated(stock), (ids,), {"use_cache": False})
    assert_same(program.module()(ids, use_cache=False).logits, stock(ids).logits.detach())


def test_a_write_inside_a_compiled_function_takes_effect():
    @torch.compile(backend="aot_eager")
    def write(weight):
        weight[1:].mul_(2)
        weight.add_(0.1)
        weight.data[0].zero_()
        weight.data = weight.data * 0.9

    check(lambda each: write(layer(each).mlp.up_proj.weight), *pair())
