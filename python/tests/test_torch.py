import json
from pathlib import Path

import pytest
from reference import assert_product, run_python

import tilewright as tw

torch = pytest.importorskip("torch")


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
