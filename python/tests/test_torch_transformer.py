"""The transformer operators beside PyTorch's, on its tensors."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tilewright as tw

torch = pytest.importorskip("torch")
functional = torch.nn.functional
DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def random(*shape, seed=0, dtype=torch.float32):
    return (torch.rand(shape, generator=torch.Generator().manual_seed(seed)) * 2 - 1).to(dtype)


def assert_agrees(result, expected, dtype):
    """For results up to about 1, beside PyTorch's in float64."""
    assert result.dtype == dtype
    tolerance = 2e-6 + torch.finfo(dtype).eps
    torch.testing.assert_close(result.double(), expected, atol=tolerance, rtol=tolerance)


@settings(max_examples=100)
@given(st.data())
def test_attention_means_what_scaled_dot_product_attention_does(data):
    draw = data.draw
    dtype, group = draw(st.sampled_from(DTYPES)), draw(st.integers(1, 3))
    queries, keys, size, value_size = (draw(st.integers(1, 90)) for _ in range(4))
    q = random(2, queries, 2 * group, size, dtype=dtype).transpose(1, 2)
    k, v = (
        random(2, 2, keys, size, seed=1, dtype=dtype),
        random(2, 2, keys, value_size, seed=2, dtype=dtype),
    )
    masks = [None, random(2, 1, queries, keys) > -0.5, random(queries, keys, dtype=dtype)]
    mask = masks[draw(st.integers(0, 2))]
    options = {
        "is_causal": mask is None and draw(st.booleans()),
        "scale": draw(st.sampled_from([None, 0.3])),
        "enable_gqa": True,
    }
    wide_mask = mask.double() if mask is masks[2] else mask
    expected = functional.scaled_dot_product_attention(
        q.double(), k.double(), v.double(), wide_mask, **options
    )
    assert_agrees(tw.attention(q, k, v, mask, **options), expected, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_decode_over_tensors_of_the_callers(dtype):
    q, (k, v) = random(1, 4, 32, dtype=dtype), random(2, 5, 16, 2, 32, dtype=dtype)
    table = torch.tensor([[3, 0, 4]], dtype=torch.int32)
    out = tw.paged_attention(q, (k, v), table, torch.tensor([40]), torch.tensor([0, 1]))
    dense = (
        x.transpose(0, 1).double() for x in (q, *(x[table[0]].flatten(0, 1)[:40] for x in (k, v)))
    )
    assert_agrees(
        out, functional.scaled_dot_product_attention(*dense, enable_gqa=True).transpose(0, 1), dtype
    )


@pytest.mark.parametrize("dtype", DTYPES)
def test_norms(dtype):
    x, (weight, bias) = random(3, 5, 100, dtype=dtype), random(2, 100, dtype=dtype)
    wide = x.double(), [100], weight.double()
    assert_agrees(tw.rms_norm(x, weight, 1e-6), functional.rms_norm(*wide, 1e-6), dtype)
    assert_agrees(
        tw.layer_norm(x, weight, bias, 1e-5), functional.layer_norm(*wide, bias.double()), dtype
    )


@pytest.mark.parametrize("dtype", DTYPES)
def test_ffn_and_moe(dtype):
    x, logits = random(7, 32, dtype=dtype), random(7, 4)
    gate_up, down = random(4, 96, 32, dtype=dtype) / 4, random(4, 32, 48, dtype=dtype) / 8
    gate, up = (x.double() @ gate_up.double().mT).chunk(2, -1)
    results = functional.silu(gate) * up @ down.double().mT
    assert_agrees(tw.ffn(x, gate_up[2, 48:], down[2], gate=gate_up[2, :48]), results[2], dtype)

    weights, ids = logits.double().softmax(-1).topk(2)
    chosen = tw.route(logits, 2, renormalize=False)
    assert torch.equal(chosen.topk_ids.long(), ids)
    expected = (results[ids, torch.arange(7)[:, None]] * weights[..., None]).sum(1)
    assert_agrees(tw.moe(x, gate_up, tw.pack(down), *chosen), expected, dtype)
