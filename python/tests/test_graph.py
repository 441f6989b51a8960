import gc
import threading

import numpy as np
import pytest
import torch
from reference import random

import tilewright as tw

KINDS = pytest.mark.parametrize("kind", [np.asarray, torch.as_tensor], ids=["numpy", "torch"])


class Layer:
    """A step from tokens to the next tokens, through attention and a MoE."""

    def __init__(self, kind):
        self.embedding = tw.quantize(random(96, 64), "q8_0")
        self.qkv, self.router = tw.pack(random(192, 64, seed=1)), kind(random(4, 64, seed=2))
        self.gate_up, self.down = tw.pack(random(4, 64, 64, seed=3)), tw.pack(random(4, 64, 32))
        self.cache, self.table = tw.PagedKVCache(4, 16, 2, 32), tw.rope_table(32, 32)
        self.tokens, self.positions = kind(np.array([5, 9])), kind(np.zeros(2, np.int32))
        self.slots, self.lengths = kind(np.zeros(2, np.int64)), [1, 1]
        self.kind = kind

    def go_to(self, step):
        self.positions[:], self.lengths[:] = step, [step + 1] * 2
        self.slots[0], self.slots[1] = step, 32 + step

    def __call__(self):
        x = self.kind(self.embedding.rows(self.tokens))
        qkv = tw.linear(x, self.qkv, norm=tw.RMSNorm()).reshape(2, 6, 32)
        tw.rope(qkv[:, :4], self.positions, self.table, out=qkv[:, :4])
        self.cache.write(qkv[:, 2:4], qkv[:, 4:], self.slots)
        tables = [[0, 1], [2, 3]], self.lengths, [0, 1, 2]
        x = tw.paged_attention(qkv[:, :2], self.cache, *tables).reshape(2, 64)
        x = tw.moe(x, self.gate_up, self.down, *tw.route(tw.linear(x, self.router), 2), residual=x)
        best = tw.linear_topk(x, self.embedding, 3)
        return x, best.indices, self.embedding.rows(best.indices[:, 1])


@KINDS
def test_a_replay_gives_the_bits_of_the_calls(kind):
    direct, recorded = Layer(kind), Layer(kind)
    with tw.Graph() as graph:
        results = recorded()
    assert graph.counts().launches == 1
    for step in range(20):
        for layer in (direct, recorded):
            layer.go_to(step)
            layer.tokens[0] = step
        graph.replay()
        for got, wanted in zip(results, direct(), strict=True):
            np.testing.assert_array_equal(got, wanted)


def test_an_index_out_of_range_leaves_the_cache_intact():
    layer = Layer(np.asarray)
    layer.go_to(0)
    with tw.Graph() as graph:
        layer()
    layer.lengths[1] = 33
    with pytest.raises(ValueError, match="seq_lens"):
        graph.replay()
    assert not np.any(layer.cache.read(np.arange(64)))
    layer.lengths[:] = [1, 1, 1]
    with pytest.raises(ValueError, match=r"seq_lens has shape \(3,\); it had \(2,\)"):
        graph.replay()
    layer.go_to(0)
    graph.replay()
    assert np.any(layer.cache.read([0]))


def test_a_graph_keeps_what_it_uses():
    x, w, bias = random(3, 64), random(32, 64, seed=1), random(32, seed=2)
    packed = [tw.pack(w)]
    with tw.Graph() as graph:
        y = tw.linear(tw.rms_norm(x.copy()), packed.pop(), bias.copy(), epilogue=lambda v: v * 2)
    gc.collect()
    litter = [np.full(size, np.nan, np.float32) for size in (32, 192) * 50]
    graph.replay()
    assert np.array_equal(y, 2 * tw.linear(tw.rms_norm(x), tw.pack(w), bias))
    assert np.isnan(litter[0]).all()


@pytest.mark.parametrize(
    ("whole", "change"),
    [
        (np.ones, lambda whole: whole.resize(1 << 20, refcheck=False)),
        (np.ones, lambda whole: whole.resize(1, refcheck=False)),
        (torch.ones, lambda whole: whole.resize_(1 << 20)),
        (torch.ones, lambda whole: whole.untyped_storage().resize_(8)),
        (torch.ones, lambda whole: whole.untyped_storage().resize_(0)),
    ],
)
@pytest.mark.parametrize("role", ["input", "cache"])
def test_resized_or_freed_memory_is_refused(whole, change, role):
    memory = whole(256, dtype=np.float32 if whole is np.ones else torch.float32)
    view = memory[128:].reshape(1, 4, 1, 32)
    cache = tw.PagedKVCache.from_arrays(view[:, :2], view[:, 2:])
    key = random(1, 1, 32)
    with tw.Graph() as graph:
        _ = tw.rms_norm(view) if role == "input" else cache.write(key, key, [1])
    graph.replay()
    change(memory)
    with pytest.raises(ValueError, match=r"resized|freed"):
        graph.replay()


def test_a_result_without_axes_is_an_array_that_replays_fill():
    a, scale = random(8), np.array(1, np.float32)
    with tw.Graph() as graph:
        dot = tw.matmul(a, a, epilogue=lambda v: v * scale)
    a[:], scale[()] = 2, 3
    graph.replay()
    assert dot == 96


def test_what_cannot_be_replayed_is_refused(tmp_path):
    x, team = random(4, 32), tw.dist.Team.from_env()
    cache, ids = tw.PagedKVCache(1, 16, 1, 32), np.zeros((2, 2, 1), int).transpose(1, 0, 2)
    calls = [
        lambda: tw.pack(x),
        lambda: tw.grouped_matmul(x, x.T[None], [4]),
        lambda: tw.merge_attention([x], [x[:, 0]]),
        lambda: tw.tune(4, 4, 4, path=tmp_path / "tuning.csv"),
        lambda: tw.explain_call(lambda: tw.attention(x, x, x)),
        lambda: tw.aicore.matmul(x, x.T),
        lambda: team.all_reduce(x),
        lambda: tw.dist.matmul_all_reduce(team, x, x),
        lambda: cache.read([0]),
        lambda: cache.copy_block(0, 0),
    ]
    with tw.Graph():
        for call in calls:
            with pytest.raises(ValueError, match="cannot record"):
                call()
        with pytest.raises(ValueError, match="topk_ids would be copied"):
            tw.moe(x.reshape(2, 2, 32), random(1, 8, 32), random(1, 32, 4), ids, random(2, 2, 1))
        with pytest.raises(ValueError, match="a boolean array would be copied"):
            tw.linear(x, x, epilogue=lambda v: v * (x[:, :4] > 0))
    assert np.array_equal(team.all_reduce(x), x)


def test_an_exception_drops_only_its_own_recording():
    x, first, second = random(2, 8), np.zeros((2, 8), np.float32), np.zeros((2, 8), np.float32)
    graph = tw.Graph()
    with graph:
        tw.rms_norm(x, out=first)

    def record_more():
        with graph:
            tw.rms_norm(x, out=second)
            graph.replay()

    with pytest.raises(ValueError, match="one call at a time"):
        record_more()
    graph.replay()
    assert first.all()
    assert not second.any()


def test_other_threads_are_not_recorded():
    x, results = random(2, 8), []
    with tw.Graph() as graph:
        thread = threading.Thread(target=lambda: results.append(tw.rms_norm(x)))
        thread.start()
        thread.join()
    assert np.array_equal(results[0], tw.rms_norm(x))
    assert graph.counts().launches == 0


@KINDS
def test_empty_results_replay(kind):
    with tw.Graph() as graph:
        y = tw.linear(tw.rms_norm(kind(random(0, 8))), kind(random(4, 8)))
    graph.replay()
    assert tuple(y.shape) == (0, 4)


def test_dequantize_is_replayed():
    w = tw.quantize(random(40, 32), "q8_0")
    with tw.Graph() as graph:
        y = w.dequantize()
    y[:] = 0
    graph.replay()
    assert np.array_equal(y, w.rows(np.arange(40)))


def test_what_a_replay_would_not_see_is_refused():
    x, w = random(2, 32), tw.pack(random(40, 32))
    with tw.Graph():
        with pytest.raises(TypeError, match="alpha is an array"):
            tw.matmul(x, x.T, alpha=np.array(2, np.float32))
        with pytest.raises(TypeError, match="ids is computed by the graph"):
            w.rows(tw.linear_topk(x, w, 1).indices.view(np.uint64))


def test_a_store_must_not_overlap_the_norms_weight():
    x, stored = random(4, 32), random(4, 32, seed=1)
    w, options = random(32, 32), {"norm": tw.RMSNorm(stored[2])}
    for lora in (None, (w, w, 1.0)):
        with pytest.raises(ValueError, match="overlaps the norm's weight"):
            tw.linear(x, w, epilogue=lambda v: tw.expr.store(v, stored), lora=lora, **options)
