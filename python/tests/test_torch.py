import copy
import itertools
import json
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from reference import assert_product, random, run_python

import tilewright as tw

torch = pytest.importorskip("torch")
F = torch.nn.functional


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_tensors_give_tensors(dtype):
    x, w = torch.randn(40, 3, 5).to(dtype).permute(2, 1, 0), torch.randn(33, 40).to(dtype)
    assert tw.matmul(x, w.T).dtype == dtype
    for result in (
        tw.matmul(x, w.T, out_dtype="f32"),
        tw.linear(x, tw.pack(w), out_dtype=torch.float32),
    ):
        assert_product(result.numpy(), x.double(), w.T.double())


def test_out_is_written_in_place():
    a, whole = torch.randn(6, 6), torch.zeros(6, 12)
    tw.matmul(a, a, epilogue=lambda acc: a + acc, out=whole[:, 6:])
    assert_product(whole[:, 6:].numpy(), a, a, lambda x: x + a.numpy(), gain=1)
    assert not whole[:, :6].any()


def test_a_graph_is_never_cut_silently():
    layer, x = torch.nn.Linear(8, 4), torch.randn(2, 8)
    packed = tw.pack(layer.weight)
    with pytest.raises(ValueError, match="bias requires a gradient"):
        tw.linear(x, packed, layer.bias)
    with torch.no_grad():
        torch.testing.assert_close(tw.linear(x, packed, layer.bias), layer(x))


def test_a_scalar_parameter_does_not_cut_a_graph():
    x, scale = torch.ones(2, 2), torch.nn.Parameter(torch.tensor(3.0))
    with pytest.raises(ValueError, match="requires a gradient"):
        tw.matmul(x, x, epilogue=lambda acc: acc * scale)
    with torch.no_grad():
        assert tw.matmul(x, x, epilogue=lambda acc: acc * scale).eq(6).all()


def test_autograd_notices_that_out_was_written():
    saved, weight = torch.ones(2, 2), torch.ones(2, 2, requires_grad=True)
    loss = (saved * weight).sum()
    tw.matmul(torch.ones(2, 2), torch.ones(2, 2), out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.filterwarnings("ignore")
def test_tracing_is_refused():
    with pytest.raises(ValueError, match=r"torch\.jit\.trace"):
        torch.jit.trace(lambda x: tw.matmul(x, x), torch.ones(2, 2))


def view_of_freed_storage():
    view = torch.ones(3, 2)[1:]
    view.untyped_storage().resize_(0)
    return view


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda: torch.ones(2, 2, dtype=torch.float64), TypeError, "torch.float64"),
        (lambda: torch.ones(2, 2, device="meta"), ValueError, "must be on the CPU"),
        (lambda: torch.ones(2, 2).to_sparse(), TypeError, "must be dense"),
        (lambda: torch.nested.nested_tensor([torch.ones(2, 2)]), TypeError, "must be dense"),
        (view_of_freed_storage, ValueError, "has no storage"),
    ],
)
def test_tensors_that_cannot_be_read(make, error, words):
    with pytest.raises(error, match=words):
        tw.matmul(make(), torch.ones(2, 2))


def test_the_checkpoint_example(tmp_path):
    from safetensors.torch import save_file

    tensors = {"wte.weight": torch.randn(50, 16), "wpe.weight": torch.randn(9, 16)}
    for layer in range(2):
        tensors[f"h.{layer}.mlp.c_fc.weight"] = torch.randn(16, 64).bfloat16()
        tensors[f"h.{layer}.mlp.c_fc.bias"] = torch.randn(64).bfloat16()
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2"}))

    example = Path(__file__).parents[2] / "examples" / "checkpoint.py"
    run = run_python(example, tmp_path, "--tokens", 3)
    assert "3 linear layers" in run.stdout, run.stderr
    [row] = (line.split() for line in run.stdout.splitlines() if line.startswith("mlp.c_fc"))
    assert row[1:3] == ["64×16", "bf16"]
    assert float(row[-2]) < 1e-6


# torch.ops.tilewright

ops = torch.ops.tilewright
seeds = itertools.count()


def uniform(*shape):
    return torch.from_numpy(random(*shape, seed=next(seeds)))


def calls():
    """Operator, arguments, options, and the same by the Python functions."""
    x, w, vector, bias = uniform(2, 3, 32), uniform(48, 32), uniform(32), uniform(48)
    down, q4 = uniform(32, 48), tw.quantize(w, "q4_0")
    gate_up, downs = tw.pack(uniform(4, 32, 32)), uniform(4, 32, 16)
    routes = tw.route(uniform(2, 3, 4), 2)
    small = torch.arange(-6, 6, dtype=torch.int8).reshape(3, 4)
    offs, ends = torch.tensor([2, 6]), torch.tensor([0, 2, 6])
    q, k, v = uniform(1, 4, 3, 8), uniform(2, 2, 5, 8), uniform(2, 2, 5, 16)
    mask = uniform(3, 5) > -0.5
    ragged = uniform(6, 4, 8), uniform(6, 2, 8), uniform(6, 2, 16), ends, ends
    pool = uniform(3, 4, 2, 8), uniform(3, 4, 2, 16)
    tables = torch.tensor([[2, 0], [1, -1]]), torch.tensor([7, 4]), ends
    table = torch.from_numpy(tw.rope_table(9, 16))
    handle = tw.torch.handle

    def alike(name, *args, **options):
        return name, args, options, getattr(tw, name)(*args, **options)

    def with_lse(name, *args, **options):
        expected = getattr(tw, name)(*args, return_lse=True, **options)
        return f"{name}_with_lse", args, options, expected

    return [
        alike("matmul", x, w.T, c=bias, alpha=2.0, beta=0.5, bias=bias, activation="gelu"),
        alike("matmul", vector, uniform(5, 32, 7), out_dtype=torch.bfloat16),
        alike("matmul", x, vector),
        alike("matmul", small, small.T, bias=torch.ones(3, dtype=torch.int32)),
        alike("matmul", small, small.T, alpha=0.5),
        alike("linear", x.bfloat16(), w, bias, activation="silu", residual=uniform(2, 3, 48)),
        alike("linear", x[:, :0], w),
        ("linear", (x, handle(q4)), {}, tw.linear(x, q4)),
        (
            "linear",
            (x, w),
            {"norm": "layer", "norm_weight": vector, "norm_bias": -vector, "norm_eps": 0.5},
            tw.linear(x, w, norm=tw.LayerNorm(vector, -vector, 0.5)),
        ),
        (
            "linear",
            (x, handle(q4)),
            {"lora_a": w[:4], "lora_b": handle(tw.pack(down.T[:, :4])), "lora_scale": 0.5},
            tw.linear(x, q4, lora=(w[:4], tw.pack(down.T[:, :4]), 0.5)),
        ),
        alike("linear_logsumexp", x.bfloat16(), w, bias=bias, softcap=2.0),
        alike("linear_cross_entropy", x, w, torch.tensor([[0, 47, 3], [3, 1, 2]]), ignore_index=3),
        (
            "linear_topk",
            (x, handle(q4), 5),
            {"norm": "rms"},
            tw.linear_topk(x, q4, 5, norm=tw.RMSNorm()),
        ),
        alike("grouped_matmul", uniform(6, 8), uniform(2, 8, 5), offs),
        alike("grouped_matmul", uniform(4, 6), uniform(6, 5), offs),
        ("embedding", (offs[None], handle(q4)), {}, torch.from_numpy(q4.rows([[2, 6]]))),
        alike("ffn", x, w, down),
        (
            "ffn",
            (x, w, handle(tw.pack(down))),
            {"gate": handle(q4), "norm": "rms", "residual": x},
            tw.ffn(x, w, tw.pack(down), gate=q4, norm=tw.RMSNorm(), residual=x),
        ),
        ("moe", (x, handle(gate_up), downs, *routes), {}, tw.moe(x, gate_up, downs, *routes)),
        alike("route", x, 3, scoring="sigmoid", bias=vector, groups=4, top_groups=2),
        alike("rms_norm", x.transpose(0, 1) / 1000, vector),
        alike("layer_norm", x / 1000, vector, vector),
        ("add_rms_norm", (x.half(), x), {}, tw.rms_norm(x.half(), residual=x)),
        ("add_layer_norm", (x, -x / 2), {}, tw.layer_norm(x, residual=-x / 2)),
        alike("rope", x, offs, table, interleaved=True, offset=8),
        alike("attention", q, k, v, mask, enable_gqa=True, softcap=2.0, sinks=uniform(4)),
        with_lse("attention", q, k, v, is_causal=True, enable_gqa=True, window=(1, 0)),
        alike("attention", q, k, v, enable_gqa=True, block_mask=mask[:2, :3], block_size=(2, 2)),
        alike("attention", q, k, v, enable_gqa=True, key_indices=torch.tensor([[4, 0, -1]])),
        alike("gated_delta_rule", k, -k, v, -k[..., 0].abs(), k[..., 1], qk_l2norm=True),
        alike("ssd_scan", ragged[0], uniform(6, 4), uniform(4), *[ragged[2]] * 2, cu_seqlens=ends),
        alike("causal_conv1d", x.half(), uniform(32, 1, 4), vector, activation="silu"),
        alike("causal_conv1d", x, uniform(32, 2), state=uniform(2, 32, 4)),
        alike("attention_varlen", *ragged),
        with_lse("attention_varlen", *ragged, causal=True),
        (
            "paged_attention",
            (ragged[0], *pool, *tables),
            {},
            tw.paged_attention(ragged[0], pool, *tables),
        ),
        (
            "paged_attention_with_lse",
            (ragged[0], *pool, *tables),
            {"causal": False},
            tw.paged_attention(ragged[0], pool, *tables, causal=False, return_lse=True),
        ),
        alike("merge_attention", [x, -x], [uniform(2, 3), uniform(2, 3)]),
    ]


with tw.torch.threads():  # With the same thread count, the bits are the same.
    CALLS = calls()
each_call = pytest.mark.parametrize(
    ("name", "args", "options", "expected"), CALLS, ids=[call[0] for call in CALLS]
)


def assert_equal(result, expected):
    torch.testing.assert_close(result, expected, rtol=0, atol=0)


@each_call
def test_operators_and_their_shape_functions(name, args, options, expected):
    operator = getattr(ops, name).default
    assert_equal(operator(*args, **options), expected)
    torch.library.opcheck(operator, args, options, test_utils="test_faketensor")


def test_all_operators_compile_into_one_graph():
    def everything(arguments):
        return [getattr(ops, name)(*args, **options) for name, args, options in arguments]

    compiled = torch.compile(everything, fullgraph=True, backend="aot_eager")
    assert_equal(compiled([call[:3] for call in CALLS]), [call[3] for call in CALLS])


def test_one_compiled_graph_serves_other_weights_and_sizes():
    @torch.compile(fullgraph=True, dynamic=True)
    def layer(x, w):
        return ops.rms_norm(ops.linear(x, w, activation="relu"))

    with torch._dynamo.config.patch(error_on_recompile=True):
        for tokens, format in ((3, "q4_0"), (7, "int8")):
            x, w = uniform(tokens, 64), tw.quantize(uniform(48, 64), format)
            with tw.torch.threads():
                expected = tw.rms_norm(tw.linear(x, w, activation="relu"))
            assert_equal(layer(x, tw.torch.handle(w)), expected)


def test_the_gpt_oss_gate():
    x, gate, up, down = uniform(3, 16), uniform(8, 16), uniform(8, 16), uniform(16, 8)
    out = ops.ffn(x, up, down, gate=gate, activation="gpt_oss", gpt_oss_limit=0.5)
    g, u = (x @ gate.T).clamp(max=0.5), (x @ up.T).clamp(-0.5, 0.5)
    torch.testing.assert_close(out, (g * torch.sigmoid(1.702 * g) * (u + 1)) @ down.T)


def test_a_compiled_graph_writes_the_cache_before_it_reads():
    def step(q, k, v, keys, values, slots, tables):
        ops.write_cache(keys, values, k, v, slots)
        return ops.paged_attention(q, keys, values, *tables)

    q, k, v = uniform(3, 4, 8), uniform(3, 2, 8), uniform(3, 2, 8)
    keys, values = torch.full((2, 2, 4, 2, 8), torch.nan).unbind()
    tables = torch.tensor([[1]]), torch.tensor([3]), torch.tensor([0, 3])
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    out = compiled(q, k, v, keys, values, torch.arange(4, 7), tables)
    heads_first = (x.transpose(0, 1) for x in (q, k, v))
    expected = F.scaled_dot_product_attention(*heads_first, is_causal=True, enable_gqa=True)
    torch.testing.assert_close(out, expected.transpose(0, 1))
    assert_equal(values[1, :3], v)


@pytest.mark.parametrize("compiled", [False, True])
def test_an_operator_refuses_a_gradient(compiled):
    def layer(x, bias):
        return ops.matmul(x, x, bias=bias)

    x, bias = torch.ones(2, 2), torch.ones(2, requires_grad=True)
    run = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer
    with torch.no_grad():
        assert run(x, bias).eq(3).all()
    with pytest.raises((ValueError, RuntimeError), match="matmul requires a gradient"):
        run(x, bias)


@pytest.mark.filterwarnings("ignore")
def test_function_transforms_get_no_zeros_for_a_gradient():
    x = torch.ones(2, 2)
    with pytest.raises(ValueError, match="requires a gradient"):
        torch.func.grad(lambda a: ops.matmul(a, a).sum())(x)
    with pytest.raises(ValueError, match="requires a gradient"):
        torch.func.jvp(lambda a: ops.matmul(a, a), (x,), (x,))


def test_gradients_flow_beside_an_operator_in_a_compiled_graph():
    @torch.compile(fullgraph=True, backend="aot_eager")
    def loss(x, scale):
        return (ops.matmul(x, x) * scale).sum()

    scale = torch.ones((), requires_grad=True)
    loss(torch.ones(2, 2), scale).backward()
    assert scale.grad == 8


def test_a_handle_keeps_its_weights_for_just_as_long_as_it_lives():
    x, w = uniform(2, 8), uniform(3, 4, 8)
    experts = tw.pack(w)
    alive, view = weakref.ref(experts), tw.torch.handle(experts).detach()
    del experts
    assert alive() is not None
    stale = view.clone()
    del view
    assert alive() is None
    with pytest.raises(ValueError, match="gate_up is int64 but names no packed weights"):
        ops.moe(x, stale, w[:, :, :2].mT, torch.zeros(2, 1, dtype=torch.int32), x[:, :1])


def test_a_changed_handle_is_refused_and_a_copy_is_not():
    x, packed = uniform(2, 8), tw.pack(uniform(8, 8))
    w = tw.torch.handle(packed)
    for copied in (w.clone(), w.T.T, copy.deepcopy(w)):
        assert_equal(ops.linear(x, copied), ops.linear(x, w))
    written = tw.torch.handle(packed)
    written[3, 5] = 0
    for changed in (w.T, w.T.contiguous(), w.flip(1), w[[1, 0, *range(2, 8)]], w + 1, written):
        with pytest.raises(ValueError, match="transposed, reordered or written to"):
            ops.linear(x, changed)


def test_wrong_arguments_to_operators():
    x, w = uniform(2, 8), tw.torch.handle(tw.pack(uniform(4, 8)))
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        with pytest.raises(TypeError, match="handle that was converted"):
            torch.ops.tilewright.linear(x, w.to(dtype))
    with pytest.raises(ValueError, match="must be the whole handle"):
        ops.linear(x, w[:2])
    with pytest.raises(ValueError, match="norm is None"):
        ops.linear(x, w, norm_weight=x[0])
    with pytest.raises(TypeError, match="must be PackedWeights"):
        tw.torch.handle(x)


def test_threads_follow_torch_and_are_given_back():
    own, before = tw.get_num_threads(), torch.get_num_threads()
    try:
        torch.set_num_threads(own + 3)
        with tw.torch.threads():
            with pytest.raises(ValueError, match="must"):
                ops.matmul(uniform(2, 3), uniform(2, 3))
            assert tw.get_num_threads() == own + 3
            with ThreadPoolExecutor(1) as other:
                assert other.submit(tw.get_num_threads).result() == own
        assert tw.get_num_threads() == own
    finally:
        torch.set_num_threads(before)


THREADS_SCRIPT = r"""
import os, re, sys
import {first}
assert "{first}" == "torch" or "torch" not in sys.modules
import torch, tilewright as tw

def threads():
    return set(os.listdir("/proc/self/task"))

def product(operator=torch.ops.tilewright.matmul):
    assert (operator(a, a).numpy() == 512).all()

torch.set_num_threads(1)
a, alone = torch.ones(512, 512), threads()
product()
assert threads() == alone

torch.set_num_threads(3)
before = threads()
product()
team = threads()
assert len(team - before) == 2, "the operator starts torch's team"
torch.ones(1 << 22).sum()
product()
assert threads() == team, "and torch uses the same one"

if (child := os.fork()) == 0:
    product()
    os._exit(0)
assert os.waitpid(child, 0)[1] == 0

before = threads()
product(tw.matmul)
assert len(threads() - before) == 4, "our own pool had not been started"
runtimes = set(re.findall(r"/\S*/lib[gi]?omp\d*[-.]\S*", open("/proc/self/maps").read()))
print(*sorted(runtimes))
"""


@pytest.mark.skipif(not torch.backends.openmp.is_available(), reason="torch has no OpenMP")
@pytest.mark.parametrize("first", ["torch", "tilewright"])
def test_one_openmp_runtime_and_one_team_in_either_import_order(first):
    run = run_python("-c", THREADS_SCRIPT.format(first=first), TILEWRIGHT_NUM_THREADS="5")
    assert run.returncode == 0, run.stderr
    assert len(run.stdout.split()) == 1


def test_the_package_works_without_torch():
    script = "import sys; sys.modules['torch'] = None; from tilewright import *; print(info())"
    run = run_python("-c", script)
    assert "isa" in run.stdout, run.stderr
