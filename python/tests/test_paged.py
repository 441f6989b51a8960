"""The KV cache, its allocator, and attention over them."""

import ml_dtypes
import numpy as np
import pytest
from attention_reference import assert_sequences
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import DTYPES, random, wide
from strategies import attention_choice, poisoned, restride, score_options

import tilewright as tw

STORED = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}
E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2


def slots_of(row, length, block_size):
    tokens = np.arange(length)
    return row[tokens // block_size] * block_size + tokens % block_size


def draw_cache(draw, blocks, block_size, heads, size, value_size):
    """What attention takes, and what writes to it."""
    if draw(st.booleans()):
        dtype = draw(st.sampled_from([*STORED, "int8", "fp8"]))
        cache = tw.PagedKVCache(blocks, block_size, heads, size, dtype, value_dim=value_size)
        return cache, cache
    dtype = draw(st.sampled_from([*DTYPES, np.int8, E4M3, E5M2]))
    arrays = [
        restride(draw, np.zeros((blocks, block_size, heads, d), dtype)) for d in (size, value_size)
    ]
    if dtype in DTYPES:
        return tuple(arrays), tw.PagedKVCache.from_arrays(*arrays)
    cache = tw.PagedKVCache.from_arrays(*arrays, 0.01, 0.02 + np.abs(random(heads, 1)))
    return cache, cache


@settings(max_examples=400)
@given(st.data())
def test_any_mixture_of_prefills_and_decodes_with_nan_in_every_other_slot(data):
    draw = data.draw
    chunks = st.tuples(st.sampled_from([0, 1, 1, 2, 30]), st.integers(0, 200))
    new, old = np.array(draw(st.lists(chunks, min_size=1, max_size=4))).T
    lengths, starts = new + old, np.r_[0, new.cumsum()]
    block_size = draw(st.sampled_from([1, 5, 16, 16, 32, 40]))
    key_heads, group = draw(st.integers(1, 2)), draw(st.integers(1, 5))
    size, value_size = (draw(st.sampled_from([3, 32, 80])) for _ in range(2))
    table = np.random.default_rng(0).permutation(len(new) * (lengths.max() // block_size + 1))
    given_cache, cache = draw_cache(draw, table.size, block_size, key_heads, size, value_size)
    every = np.arange(table.size * block_size)
    poison = [np.full((every.size, key_heads, d), np.nan, np.float32) for d in (size, value_size)]
    try:
        cache.write(*poison, every)
    except ValueError:  # An int8 with a fixed scale has no NaN.
        assert cache.dtype == "int8"
        cache.write(*map(np.ones_like, poison), every)

    table = table.reshape(len(new), -1).astype(draw(st.sampled_from([np.int32, np.int64])))
    stored = []
    for i, (row, length) in enumerate(zip(table, lengths, strict=True)):
        slots = slots_of(row, length, block_size)
        cache.write(*(random(length, key_heads, d, seed=i + d) for d in (size, value_size)), slots)
        stored.append([x.astype(STORED.get(cache.dtype, x.dtype)) for x in cache.read(slots)])
        row[-(-length // block_size) :] = -1

    dtype = draw(st.sampled_from(DTYPES))
    q = restride(draw, random(starts[-1], key_heads * group, size, dtype=dtype))
    options = score_options(draw, len(new), q.shape[1]) | {"causal": draw(st.booleans())}
    out = poisoned(draw, (*q.shape[:2], value_size), dtype)
    results = tw.paged_attention(
        q,
        given_cache,
        table,
        lengths,
        starts,
        **options,
        **attention_choice(draw),
        return_lse=True,
        out=out,
    )
    assert_sequences(results, q, *zip(*stored, strict=True), starts, **options)


@settings(max_examples=100)
@given(st.data())
def test_kv_heads_that_lie_side_by_side_are_decoded_together(data):
    draw = data.draw
    key_heads, group = draw(st.sampled_from([2, 7, 19])), draw(st.integers(1, 3))
    lengths = np.array([700, *draw(st.lists(st.integers(1, 300), max_size=2))])
    block_size, dtype = draw(st.sampled_from([5, 16])), draw(st.sampled_from([np.float32, np.int8]))
    table = np.random.default_rng(0).permutation(len(lengths) * 140).reshape(-1, 140)
    arrays = np.zeros((2, table.size, block_size, key_heads, 128), dtype)
    scales = [0.02 + np.abs(random(key_heads, 1))] * 2 if dtype is np.int8 else []
    cache, stored = tw.PagedKVCache.from_arrays(*arrays, *scales), []
    if draw(st.booleans()):
        cache = tw.PagedKVCache(table.size, block_size, key_heads, 128, dtype)
    for i, (row, length) in enumerate(zip(table, lengths, strict=True)):
        slots = slots_of(row, length, block_size)
        cache.write(*random(2, length, key_heads, 128, seed=i), slots)
        stored.append(cache.read(slots))

    q, starts = random(len(lengths), key_heads * group, 128), np.arange(len(lengths) + 1)
    step, options = (q, cache, table, lengths, starts), score_options(draw, *q.shape[:2])
    window = draw(st.sampled_from([None, (400, 0)]))  # A plan is right for any other.
    workers = draw(st.integers(1, min(key_heads - 1, 3)))
    plan = tw.plan_attention(*step, window=window, workers=workers)
    assert plan.item_heads > 1
    results = tw.paged_attention(*step, **options, plan=plan, return_lse=True)
    assert_sequences(results, q, *zip(*stored, strict=True), starts, **options, causal=True)


@pytest.mark.parametrize("magnitude", [1e-3, 1, 5000])
@pytest.mark.parametrize("dtype", [*STORED, "int8", "fp8"])
def test_what_is_read_is_what_was_written_and_appends_move_nothing(dtype, magnitude):
    cache = tw.PagedKVCache(3, 16, 2, 40, dtype)
    written = magnitude * random(2, 5, 2, 40)
    cache.write(*written, [47, 0, -1, 16, 17])
    before = cache.read([47, 0, 16, 17])
    cache.write(*(1000 * random(2, 1, 2, 40)), [18])
    assert np.array_equal(cache.read([47, 0, 16, 17]), before)
    assert not np.any(cache.read([*range(1, 16), *range(19, 47)]))

    exact = written[:, [0, 1, 3, 4]]
    largest = np.abs(exact).max(-1, keepdims=True)
    if dtype in STORED:
        assert np.array_equal(before, exact.astype(STORED[dtype]).astype(np.float32))
    else:
        step = (
            largest / 127 if dtype == "int8" else np.maximum(np.abs(exact) / 8, largest / 448 / 512)
        )
        assert np.all(np.abs(before - exact) <= step / 2 + 2**-22 * largest)
    assert cache.nbytes == 2 * 96 * {"f32": 160, "f16": 80, "bf16": 80}.get(dtype, 44)


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_every_8_bit_float_is_read_exactly(dtype):
    codes = np.arange(256, dtype=np.uint8).view(dtype).reshape(1, 256, 1, 1).repeat(16, 3)
    cache = tw.PagedKVCache.from_arrays(np.zeros_like(codes), codes)
    slots = np.arange(256)
    assert np.array_equal(cache.read(slots)[1], codes[0].astype(np.float32), equal_nan=True)
    by_slot = tw.PagedKVCache.from_arrays(np.zeros_like(codes).swapaxes(0, 1), codes.swapaxes(0, 1))
    out = tw.paged_attention(
        random(256, 1, 16), by_slot, slots[:, None], np.ones(256, int), np.arange(257)
    )
    assert np.array_equal(out, codes[0].astype(np.float32), equal_nan=True)


@pytest.mark.parametrize("dtype", ["bf16", "int8"])
def test_a_latent_cache_stores_each_token_once(dtype):
    cache = tw.PagedKVCache(8, 16, 1, 576, dtype, value_dim=512, latent=True)
    assert cache.nbytes <= 128 * 580 * (2 if dtype == "bf16" else 1)
    cache.write(random(100, 1, 576), None, np.arange(100))
    k, v = cache.read(np.arange(100))
    assert np.array_equal(v, k[..., :512])
    for heads in (4, 128):
        q = random(1, heads, 576)
        results = tw.paged_attention(q, cache, [range(8)], [100], [0, 1], return_lse=True)
        assert_sequences(results, q, [k], [v], [0, 1], causal=True)


@pytest.mark.parametrize("interleaved", [False, True])
def test_a_write_rotates_the_keys_as_rope_does(interleaved):
    cache, table = tw.PagedKVCache(1, 16, 2, 48, "f32"), tw.rope_table(50, 32)
    (k, v), positions, form = (
        random(2, 3, 2, 48),
        [49, 0, 7],
        {"interleaved": interleaved, "offset": 16},
    )
    cache.write(k, v, [5, 6, 7], positions=positions, rope_table=table, **form)
    assert np.array_equal(cache.read([5, 6, 7]), [tw.rope(k, positions, table, **form), v])


def one_sequence(length, heads=1):
    cache = tw.PagedKVCache(length // 16, 16, heads, 64)
    return cache, [range(length // 16)], [length]


def test_one_sequence_with_one_kv_head_is_split_for_every_worker():
    plan = tw.plan_attention(random(1, 8, 64), *one_sequence(32768), [0, 1], workers=16)
    assert plan.workers == 16
    ends = sorted(item[3:] for item in plan.work)
    assert [begin for begin, _ in ends] == [0, *(end for _, end in ends[:-1])]
    assert ends[-1][1] * plan.tile[1] >= 32768
    assert max(end - begin for begin, end in ends) <= ends[-1][1] / 16


def test_heads_are_decoded_apart_if_a_window_leaves_too_few_tiles():
    step = random(1, 32, 64), *one_sequence(32768, heads=8), [0, 1]
    assert tw.plan_attention(*step, workers=4).item_heads == 8
    plan = tw.plan_attention(*step, window=(100, 0), workers=4)
    assert (plan.item_heads, plan.workers) == (1, 4)


@pytest.mark.parametrize("workers", [2, 7, 32])
def test_causal_triangles_and_ragged_batches_are_balanced(workers):
    new, lengths = np.array([[4096, 1, 1, 300, 1], [4096, 30000, 50, 5000, 900]])
    cache, table, _ = one_sequence(32768, heads=2)
    query = np.zeros((new.sum(), 8, 64), np.float32)
    plan = tw.plan_attention(
        query, cache, table * 5, lengths, np.r_[0, new.cumsum()], workers=workers
    )
    loads = np.zeros(workers)
    for sequence, _, row, begin, end in plan.work:
        loads[loads.argmin()] += min(plan.tile[0], 4 * new[sequence] - row * plan.tile[0]) * (
            end - begin
        )
    assert loads.mean() >= 0.95 * loads.max()
    triangle = sum(end - begin for sequence, _, _, begin, end in plan.work if sequence == 0)
    assert triangle * plan.tile[0] * plan.tile[1] <= 0.6 * 8 * 4096**2


def test_the_workspace_does_not_grow_with_the_length():
    def workspace(length):
        query = np.zeros((length, 4, 64), np.float32)
        return tw.plan_attention(
            query, *one_sequence(length), [0, length], workers=2
        ).workspace_bytes

    assert workspace(32768) <= workspace(4096) < 8 << 20


def test_a_plan_serves_every_layer_of_its_step_and_no_other_step():
    q, step = random(2, 4, 64), ([range(40), range(40, 80)], [600, 333], [0, 1, 2])
    layers = [tw.PagedKVCache(80, 16, 2, 64, dtype) for dtype in ("bf16", "int8")]
    plan = tw.plan_attention(q, layers[0], *step, window=(200, 0), workers=5, tile=(8, 32))
    for cache, window in zip(layers, [(7, 0), None], strict=True):
        cache.write(*random(2, 1280, 2, 64), np.arange(1280))
        results = tw.paged_attention(q, cache, *step, window=window, plan=plan, return_lse=True)
        stored = cache.read(np.arange(600)), cache.read(640 + np.arange(333))
        assert_sequences(
            results, q, *zip(*stored, strict=True), step[2], causal=True, window=window
        )
    with pytest.raises(ValueError, match="the plan is for other sequences"):
        tw.paged_attention(q, layers[0], step[0], [601, 333], step[2], plan=plan)
    with pytest.raises(ValueError, match="must then be left to it"):
        tw.paged_attention(q, layers[0], *step, plan=plan, workers=2)
    with pytest.raises(ValueError, match="the plan is for 4 query heads"):
        tw.paged_attention(q[:, :2], layers[0], *step, plan=plan)


@pytest.mark.parametrize(
    ("table", "lengths", "starts", "message"),
    [
        ([[0, 4]], [20], [0, 2], r"block_table\[0, 1\] is 4"),
        ([[-1, 1]], [20], [0, 2], r"block_table\[0, 0\] is -1"),
        ([[0, 1]], [33], [0, 2], r"seq_lens\[0\] is 33"),
        ([[0, 1]], [1], [0, 2], "must count the sequence's 2 new tokens"),
        ([[0, 1]], [-1], [0, 2], r"seq_lens\[0\] is -1"),
        ([[0, 1]], [20, 20], [0, 2], "seq_lens has 2 elements"),
        ([[0], [1]], [9, 9], [0, 2, 1], r"query_start_loc\[2\] is 1"),
        ([0, 1], [20], [0, 2], "block_table has shape"),
    ],
)
def test_an_index_out_of_range_is_named_and_nothing_is_written(table, lengths, starts, message):
    out = np.full((2, 1, 8), 7, np.float32)
    with pytest.raises(ValueError, match=message):
        tw.paged_attention(
            random(2, 1, 8), tw.PagedKVCache(4, 16, 1, 8), table, lengths, starts, out=out
        )
    assert np.all(out == 7)


def test_a_wrong_write_leaves_the_cache_as_it_was():
    cache, x = tw.PagedKVCache(1, 16, 1, 8), random(2, 1, 8)
    with pytest.raises(ValueError, match=r"slot_mapping\[1\] is 16"):
        cache.write(x, x, [0, 16])
    with pytest.raises(ValueError, match=r"value has shape \[1, 1, 8\]"):
        cache.write(x, x[:1], [0, 1])
    with pytest.raises(ValueError, match=r"positions\[1\] is 9"):
        cache.write(x, x, [0, 1], positions=[0, 9], rope_table=tw.rope_table(9, 8))
    assert not np.any(cache.read(range(16)))
    cache.write(x, x, [-1, -1], positions=[-1, 9], rope_table=tw.rope_table(9, 8))
    with pytest.raises(ValueError, match="must be given a scale"):
        tw.PagedKVCache.from_arrays(*np.zeros((2, 1, 16, 1, 8), np.int8))
    with pytest.raises(ValueError, match="block_size is 0"):
        tw.PagedKVCache(1, 0, 1, 8)
    with pytest.raises(MemoryError, match="the KV cache"):
        tw.PagedKVCache(1 << 30, 16, 4, 8192)


@settings(max_examples=100)
@given(st.data())
def test_sequences_keep_their_tokens_through_any_history(data):
    caches = [tw.PagedKVCache(10, 4, 1, 2, dtype) for dtype in ("f32", "int8")]
    blocks, held = tw.BlockAllocator(caches), {}
    for stamp in range(1, 40):
        name, tokens = data.draw(st.integers(0, 4)), data.draw(st.integers(0, 9))
        other = data.draw(st.booleans()) and held and data.draw(st.sampled_from(sorted(held)))
        if name in held and tokens == 0:
            blocks.free(name)
            del held[name]
        elif name not in held and type(other) is int:
            held[name] = held[other][: tokens or None]
            blocks.fork(other, name, len(held[name]))
        else:
            try:
                slots = (blocks.extend if name in held else blocks.add)(name, tokens)
            except MemoryError:
                assert blocks.free_blocks * 4 < tokens + 4
            else:
                held[name] = held.get(name, []) + [stamp] * tokens
                for cache in caches:
                    cache.write(*np.full((2, tokens, 1, 2), stamp, np.float32), slots)

        table = blocks.block_table(held)
        assert [number in blocks for number in range(5)] == [number in held for number in range(5)]
        assert blocks.seq_lens(held).tolist() == [len(stamps) for stamps in held.values()]
        assert blocks.free_blocks == 10 - len(set(table.flat) - {-1})
        for row, stamps in zip(table, held.values(), strict=True):
            for cache in caches:
                stored = wide(cache.read(slots_of(row, len(stamps), 4))).round()
                assert np.all(stored == np.reshape(stamps, (-1, 1, 1)))


def test_a_fork_shares_its_prefix_until_it_grows():
    blocks = tw.BlockAllocator(tw.PagedKVCache(4, 4, 1, 2))
    assert blocks.add(7, 10).tolist() == list(range(10))
    blocks.fork(7, 8)
    with pytest.raises(MemoryError, match="the pool is exhausted"):
        blocks.extend(8, 3)
    assert blocks.block_table([7, 8]).tolist() == [[0, 1, 2], [0, 1, 2]]
    assert blocks.extend(8, 2).tolist() == [14, 15]
    assert blocks.extend(7).tolist() == [10]
    with pytest.raises(ValueError, match="there is a sequence 7 already"):
        blocks.add(7)
    with pytest.raises(ValueError, match="there is no sequence 9"):
        blocks.free(9)


def test_padding_needs_no_pages():
    pool = np.zeros((0, 16, 1, 8), np.float32)
    query, table = np.ones((2, 1, 8), np.float32), np.zeros((0, 0), np.int32)
    assert not tw.paged_attention(query, (pool, pool), table, np.zeros(0, np.int32), [0]).any()
