"""A change to the modules or the code of an accelerated model acts as it does on the stock one."""

import functools

import pytest
from hf_pairs import check, layer, pair, stock_products, unpacked
from test_hf import CACHE, accelerated, assert_same, batch, distance, logits, small

import tilewright as tw

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers", minversion="5")
nn, F = torch.nn, torch.nn.functional
prune = pytest.importorskip("torch.nn.utils.prune")
parametrize = torch.nn.utils.parametrize
llama = transformers.models.llama.modeling_llama


def setting(path, value):
    """A change that sets an attribute, to the value or to what it gives for the old one."""
    owner, _, name = path.rpartition(".")

    def change(model):
        target = functools.reduce(getattr, filter(None, owner.split(".")), model)
        is_function = type(value).__name__ == "function"
        setattr(target, name, value(getattr(target, name, None)) if is_function else value)

    return change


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
