"""The paged KV cache, and the allocator of its blocks."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright import _native
from tilewright._ops.formats import _scales


class PagedKVCache:
    """One layer's pool of blocks. A token's slot is block * block_size + offset.

    `dtype` is "bf16", "f16", "f32", "int8" or "fp8"; the last two keep a scale for each head of
    each token. If it is `latent`, a value is the first `value_dim` of its key, and takes no room.
    """

    def __init__(
        self,
        num_blocks: int,
        block_size: int,
        num_kv_heads: int,
        head_dim: int,
        dtype: Any = "bf16",
        *,
        value_dim: int | None = None,
        latent: bool = False,
    ) -> None:
        stored = "f8_e4m3" if isinstance(dtype, str) and dtype == "fp8" else dtype
        self._pool = _native._Cache.allocate(
            num_blocks, block_size, num_kv_heads, head_dim, stored, value_dim, latent
        )

    @classmethod
    def from_arrays(
        cls, key_cache: Any, value_cache: Any, key_scale: Any = None, value_scale: Any = None
    ) -> "PagedKVCache":
        """A view of the caller's arrays, each [blocks, block_size, Hkv, D] with any strides.

        Each element is multiplied by a scale, which broadcasts to [blocks, block_size, Hkv, 1].
        """
        cache = cls.__new__(cls)
        scales = _scales(key_scale), _scales(value_scale)
        cache._pool = _native._Cache.view(key_cache, value_cache, *scales, True)
        return cache

    @property
    def num_blocks(self) -> int:
        return self._pool.sizes[0]

    @property
    def block_size(self) -> int:
        return self._pool.sizes[1]

    @property
    def num_kv_heads(self) -> int:
        return self._pool.sizes[2]

    @property
    def head_dim(self) -> int:
        return self._pool.sizes[3]

    @property
    def value_dim(self) -> int:
        return self._pool.sizes[4]

    @property
    def dtype(self) -> str:
        return {"i8": "int8", "f8_e4m3": "fp8"}.get(self._pool.dtype, self._pool.dtype)

    @property
    def nbytes(self) -> int:
        """The bytes of memory that the cache owns."""
        return self._pool.nbytes

    def write(
        self,
        key: Any,
        value: Any,
        slot_mapping: Any,
        *,
        positions: Any = None,
        rope_table: Any = None,
        interleaved: bool = False,
        offset: int = 0,
    ) -> None:
        """Stores tokens of [T, Hkv, D]. Negative slots are skipped; a latent cache's value is None.

        With `positions` and `rope_table`, the keys are first rotated as by `rope`. A finite
        element that the cache's type or fixed scale cannot hold raises ValueError, and then nothing
        has been written.
        """
        if (positions is None) != (rope_table is None):
            raise ValueError("only one of positions and rope_table is given; both must be, or none")
        rope = None if positions is None else (positions, rope_table, interleaved, offset)
        self._pool.write(key, value, slot_mapping, rope)

    def read(self, slot_mapping: Any) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """The keys and values that some slots stand for, as float32 NumPy arrays."""
        return self._pool.read(slot_mapping)

    def copy_block(self, source: int, target: int) -> None:
        """Copies all of one block over another."""
        self._pool.copy_block(source, target)

    def __repr__(self) -> str:
        sizes = ", ".join(map(str, self._pool.sizes[:4]))
        return f"PagedKVCache({sizes}, dtype={self.dtype!r})"


def pool_of(cache: Any) -> _native._Cache:
    if isinstance(cache, PagedKVCache):
        return cache._pool
    if isinstance(cache, tuple | list) and len(cache) == 2:
        return _native._Cache.view(cache[0], cache[1], None, None, False)
    raise TypeError(
        f"cache is of type {type(cache).__name__}; it must be a PagedKVCache, or a pair "
        "(key_cache, value_cache)"
    )


class BlockAllocator:
    """Says which blocks hold which sequence, in one cache or in those of all a model's layers.

    Sequences are named by integers of the caller's. An exhausted pool raises MemoryError, and
    leaves every sequence as it was.
    """

    def __init__(self, caches: PagedKVCache | Iterable[PagedKVCache]) -> None:
        self._caches = list(caches) if isinstance(caches, Iterable) else [caches]
        if not all(isinstance(cache, PagedKVCache) for cache in self._caches):
            raise TypeError("caches must be a PagedKVCache, or a list of them")
        pools = {(cache.num_blocks, cache.block_size) for cache in self._caches}
        if len(pools) != 1:
            raise ValueError(
                f"the caches have (num_blocks, block_size) of {sorted(pools)}; they must have one"
            )
        # Checking now means that a later copy on write cannot be refused.
        for cache in self._caches:
            cache.copy_block(0, 0)
        self._blocks = _native._Allocator.make(*pools.pop())

    @property
    def free_blocks(self) -> int:
        return self._blocks.free_blocks

    def add(self, sequence: int, tokens: int = 0) -> NDArray[np.int64]:
        """Starts a sequence, and returns the slots of its tokens."""
        return self._blocks.add(sequence, tokens)[0]

    def extend(self, sequence: int, tokens: int = 1) -> NDArray[np.int64]:
        """Extends a sequence, and returns the new tokens' slots. A shared last block is copied."""
        slots, copy = self._blocks.extend(sequence, tokens)
        if copy is not None:
            for cache in self._caches:
                cache.copy_block(*copy)
        return slots

    def fork(self, parent: int, child: int, tokens: int | None = None) -> None:
        """Starts `child` as the first `tokens` of `parent`, by default all, in the same blocks."""
        self._blocks.fork(parent, child, tokens)

    def free(self, sequence: int) -> None:
        """Ends a sequence. Its blocks go back to the pool, unless another has them too."""
        self._blocks.free(sequence)

    def block_table(self, sequences: Iterable[int]) -> NDArray[np.int64]:
        """Returns a row of block numbers for each sequence, padded with -1."""
        rows = [self._blocks.blocks(sequence) for sequence in sequences]
        table = np.full((len(rows), max(map(len, rows), default=0)), -1, np.int64)
        for row, blocks in zip(table, rows, strict=True):
            row[: len(blocks)] = blocks
        return table

    def seq_lens(self, sequences: Iterable[int]) -> NDArray[np.int64]:
        return np.array([self._blocks.length(sequence) for sequence in sequences], np.int64)

    def __contains__(self, sequence: int) -> bool:
        return self._blocks.contains(sequence)
