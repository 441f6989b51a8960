"""Block masks and key indices beside dense attention in float64 under the same mask."""

import json

import ml_dtypes
import numpy as np
import pytest
from attention_reference import assert_close, exact_attention
from reference import random

import tilewright as tw

OPTIONS = [
    {},
    {"is_causal": True},
    {"is_causal": True, "causal_align": "bottom_right", "window": (70, -1)},
    {"softcap": 2.0, "alibi_slopes": np.float32([0.1, 0, 0.02, 0.15]), "sinks": np.ones(4, "f")},
    {"attn_mask": random(1, 333) > -0.5},
]


def arrays(queries, keys=333, dtype=np.float32):
    shapes = (2, 4, queries, 32), (2, 2, keys, 32), (2, 2, keys, 24)
    return [random(*shape, seed=seed).astype(dtype) for seed, shape in enumerate(shapes)]


def check(q, k, v, kept, sparse, options):
    """`kept` is the mask of single scores that `sparse` stands for."""
    kept = np.repeat(kept, 4 // kept.shape[1], 1) & options.get("attn_mask", True)
    expected = exact_attention(q, k, v, **options | {"attn_mask": kept})
    for workers in (None, 7):
        results = tw.attention(
            q, k, v, enable_gqa=True, return_lse=True, workers=workers, **sparse, **options
        )
        for result, exact in zip(results, expected, strict=True):
            assert_close(result, exact)


def spread(mask, sizes, queries, keys=333):
    return mask.repeat(sizes[0], -2).repeat(sizes[1], -1)[..., :queries, :keys]


def listed(indices, keys=333):
    kept = np.zeros((*indices.shape[:-1], keys + 1), bool)
    np.put_along_axis(kept, indices, True, -1)
    return kept[..., :keys]


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize(
    ("queries", "heads", "sizes"),
    [(150, 1, (64, 64)), (150, 2, (16, 7)), (40, 4, (32, 100)), (1, 2, (1, 16))],
)
def test_a_block_mask(queries, heads, sizes, options):
    mask = random(2, heads, -(-queries // sizes[0]), -(-333 // sizes[1])) > 0
    check(
        *arrays(queries),
        spread(mask, sizes, queries),
        {"block_mask": mask, "block_size": sizes},
        options,
    )


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize(
    ("queries", "shape"), [(20, (2, 1, 20, 300)), (20, (1, 4, 20, 9)), (50, (2, 2, 1, 60))]
)
def test_key_indices_with_repeats_and_padding(queries, shape, options):
    indices = np.random.default_rng(0).integers(-40, 333, shape).clip(-1)
    check(*arrays(queries), listed(indices), {"key_indices": indices}, options)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("queries", [1, 70])
def test_16_bits_and_keys_that_are_stored_by_columns(queries, dtype):
    q, k, v = arrays(queries, dtype=dtype)
    mask, indices = np.ones((1, 1, 1, 11), bool), np.int32([[[range(332, 0, -3)]]])
    mask[..., 3:9] = False
    for keys in (k, np.ascontiguousarray(k.mT).mT):
        check(q, keys, v, spread(mask, (1, 32), 1), {"block_mask": mask}, {})
        check(q, keys, v, listed(indices), {"key_indices": indices}, {})


def test_keys_that_are_not_kept_are_not_multiplied_and_have_no_effect(tmp_path):
    q, k, v = arrays(64, 4096)
    mask = np.arange(64)[None] % 16 == 5
    hidden = ~mask[0].repeat(64)
    k[:, :, hidden] = v[:, :, hidden] = np.nan
    for sparse in ({"block_mask": mask}, {"key_indices": np.flatnonzero(~hidden)}):
        with tw.trace(tmp_path / "trace.json"):
            out = tw.attention(q, k, v, enable_gqa=True, **sparse)
        assert_close(out, exact_attention(q, k[:, :, ~hidden], v[:, :, ~hidden])[0])
        events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
        [call] = (event["args"] for event in events if "operations" in event.get("args", {}))
        assert call["operations"] == 2 * 8 * 64 * 256 * (32 + 24)


def test_a_block_size_is_taken_from_the_shapes_only_if_they_leave_no_doubt():
    q, k, v = (x[:, :2] for x in arrays(96, 333))
    mask = random(2, 3) > 0
    stated = tw.attention(q[:, :, :71], k, v, block_mask=mask, block_size=(64, 128))
    with pytest.raises(ValueError, match="3 blocks for 333 tokens"):  # 111 or 128
        tw.attention(q[:, :, :71], k, v, block_mask=mask)
    with pytest.raises(ValueError, match="3 blocks for 120 tokens"):  # 40 or 48
        tw.attention(q[:, :, :71], k[:, :, :120], v[:, :, :120], block_mask=mask)
    told = tw.attention(q[:, :, :71], k[:, :, :331], v[:, :, :331], block_mask=mask)
    assert_close(
        told,
        exact_attention(
            q[:, :, :71], k[:, :, :331], v[:, :, :331], spread(mask, (64, 128), 71, 331)
        )[0],
    )
    assert_close(stated, exact_attention(q[:, :, :71], k, v, spread(mask, (64, 128), 71))[0])


def test_in_batch_invariant_mode_a_query_alone_has_the_bits_of_its_row(batch_invariant):
    q, k, v = arrays(64, 1024)
    for sparse in ({"block_mask": random(1, 64) > -0.6}, {"key_indices": np.arange(0, 1024, 2)}):
        options = {"enable_gqa": True, "causal_align": "bottom_right", "window": (700, 0)} | sparse
        whole = tw.attention(q, k, v, **options)
        assert np.array_equal(tw.attention(q[:, :, -1:], k, v, **options), whole[:, :, -1:])


def test_a_graph_reads_the_selection_at_each_replay():
    q, k, v = arrays(3)
    mask, indices = np.zeros((1, 21), bool), np.zeros((3, 8), np.int32)
    selections = {"block_mask": mask, "block_size": 16}, {"key_indices": indices}
    with tw.Graph() as graph:
        results = [tw.attention(q, k, v, enable_gqa=True, **one) for one in selections]
    for seed in range(2):
        mask[:], indices[:] = (
            random(21, seed=seed) > 0,
            np.random.default_rng(seed).integers(333, size=(3, 8)),
        )
        graph.replay()
        for result, one in zip(results, selections, strict=True):
            assert np.array_equal(result, tw.attention(q, k, v, enable_gqa=True, **one))
    indices[2, 7] = 333
    with pytest.raises(ValueError, match="key_indices holds 333"):
        graph.replay()


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"key_indices": [[-2]]}, ValueError, "key_indices holds -2"),
        ({"key_indices": np.zeros((4, 2), int)}, ValueError, r"broadcast to \[2, 4, 5, 2\]"),
        ({"key_indices": np.zeros((5, 2))}, TypeError, "key_indices"),
        ({"block_mask": np.ones((1, 3), bool), "block_size": 64}, ValueError, "blocks of 64x64"),
        ({"block_mask": np.ones((1, 1), bool), "block_size": 0}, ValueError, "block_size is"),
        ({"block_mask": np.ones((1, 1), "f")}, TypeError, "block_mask has type float32"),
        ({"block_mask": np.ones((1, 1), bool), "key_indices": [0]}, ValueError, "takes one"),
        ({"block_size": 64}, ValueError, "block_mask is not"),
    ],
)
def test_wrong_selections_write_nothing(options, error, words):
    out = np.ones((2, 4, 5, 24), np.float32)
    with pytest.raises(error, match=words):
        tw.attention(*arrays(5), enable_gqa=True, out=out, **options)
    assert (out == 1).all()
