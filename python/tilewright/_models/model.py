"""The decoder. Each rank has some of the heads, of each FFN and of the vocabulary."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

import tilewright as tw
from tilewright._models.checkpoint import EMBEDDING, HEAD, Checkpoint
from tilewright._models.loading import return_freed_memory
from tilewright._models.products import Modes, running_with
from tilewright._models.sampling import Floats
from tilewright._models.weights import Layer, Loader

Integers = NDArray[np.int64]

BLOCK_SIZE = 32


@dataclass(frozen=True)
class Step:
    """The next tokens of several sequences, concatenated."""

    tokens: Integers
    positions: Integers
    slots: Integers
    tables: tuple[Integers, Integers, Integers]
    """The block table, the sequences' lengths, and where each begins among the tokens."""

    wanted: Integers
    """The tokens whose logits are wanted."""

    has_prompt: bool = True


class Model:
    def __init__(
        self,
        checkpoint: Checkpoint,
        team: tw.dist.Team,
        format: str | None,
        *,
        fast_math: bool = True,
    ) -> None:
        self.config, self._team = checkpoint.config, team
        loader = Loader(checkpoint, format, team.size, team.rank)
        self._embedding = list(loader.vocabulary(EMBEDDING))
        tied = HEAD not in checkpoint.shapes
        self._head = self._embedding if tied else list(loader.vocabulary(HEAD))
        self._layers = [loader.layer(number) for number in range(self.config.layers)]
        self._norm = loader.norm("model.norm")
        self._heads, self._kv_heads, self._tokens = (
            len(loader.queries),
            len(loader.keys),
            loader.tokens,
        )
        self.weight_bytes = loader.nbytes
        own = Modes.of(checkpoint.types, format, fast_math=fast_math)
        # The ranks must make the same passes, even on different CPUs.
        self.modes = Modes(*team.all_gather(np.array([own])).all(axis=0).tolist())
        return_freed_memory()

    def reserve(self, blocks: int, longest: int, dtype: str) -> tw.BlockAllocator:
        """Makes a new cache, for sequences of up to `longest` tokens."""
        config = self.config
        self._caches = [
            tw.PagedKVCache(blocks, BLOCK_SIZE, self._kv_heads, config.head_dim, dtype)
            for _ in self._layers
        ]
        self._rotations = tw.rope_table(
            longest, config.head_dim, frequencies=config.frequencies, scale=config.rope_scale
        )
        self.cache_bytes = sum(cache.nbytes for cache in self._caches)
        return tw.BlockAllocator(self._caches)

    def logits(self, step: Step) -> Floats:
        """Adds the step's tokens to the cache. The result is [wanted, vocabulary] on every rank."""
        with running_with(fast_math=self.modes.prompt if step.has_prompt else self.modes.generated):
            x = self._decode(step)
        with running_with(fast_math=self.modes.generated):
            return self._project(x)

    def _decode(self, step: Step) -> Floats:
        x = self._embed(step.tokens)
        spare, attend = np.empty_like(x), self._attention_for(step)
        for layer, cache in zip(self._layers, self._caches, strict=True):
            attended = attend(layer, cache, x)
            if layer is self._layers[-1]:  # No later layer needs the other tokens.
                x, attended = x[step.wanted], attended[step.wanted]
            if self._team.size == 1:
                tw.linear(attended, layer.output, layer.output_bias, residual=x, out=x)
            else:
                tw.dist.matmul_all_reduce(
                    self._team, attended, layer.output, layer.output_bias, residual=x, out=x
                )
            x, spare = self._sum(self._feed_forward(layer, x, spare[: len(x)])), x
        return x

    def _embed(self, tokens: Integers) -> Floats:
        x = np.zeros((len(tokens), self.config.hidden), np.float32)
        for part, weights in self._embedding:
            (here,) = ((tokens >= part.start) & (tokens < part.stop)).nonzero()
            if len(here):
                x[here] = weights.rows(tokens[here] - part.start)
        return self._sum(x)

    def _attention_for(self, step: Step) -> Callable[[Layer, tw.PagedKVCache, Floats], Floats]:
        """The layers share the step's buffers and its plan."""
        config, count = self.config, len(step.tokens)
        qkv = np.empty((count, self._heads + 2 * self._kv_heads, config.head_dim), np.float32)
        query, key, value = np.split(qkv, [self._heads, self._heads + self._kv_heads], axis=1)
        columns, rotated = qkv.reshape(count, -1), qkv[:, : -self._kv_heads]
        heads = np.empty_like(query, order="C")
        attended = heads.reshape(count, self._heads * config.head_dim)
        plan = tw.plan_attention(query, self._caches[0], *step.tables) if self._heads else None

        def attend(layer: Layer, cache: tw.PagedKVCache, x: Floats) -> Floats:
            if not self._heads:  # There are more ranks than heads.
                return attended
            for weights, bias, part in layer.qkv:
                tw.linear(x, weights, bias, norm=layer.attention_norm, out=columns[:, part])
            if layer.head_norms is not None:
                tw.rms_norm(query, layer.head_norms[0], config.eps, out=query)
                tw.rms_norm(key, layer.head_norms[1], config.eps, out=key)
            tw.rope(
                rotated,
                step.positions,
                self._rotations,
                interleaved=config.interleaved,
                out=rotated,
            )
            cache.write(key, value, step.slots)
            tw.paged_attention(query, cache, *step.tables, plan=plan, out=heads)
            return attended

        return attend

    def _feed_forward(self, layer: Layer, x: Floats, out: Floats) -> Any:
        """Returns this rank's part of the layer's output. The ranks' parts add up to the next x."""
        residual = x if self._team.rank == 0 else None
        experts = self.config.experts
        if layer.router is None or experts is None:
            return tw.ffn(x, **layer.ffn, norm=layer.ffn_norm, residual=residual, out=out)
        scores = tw.linear(x, layer.router, norm=layer.ffn_norm)
        routes = tw.route(scores, experts.top_k, renormalize=experts.renormalize)
        return tw.moe(
            x, **layer.ffn, **routes._asdict(), norm=layer.ffn_norm, residual=residual, out=out
        )

    def _project(self, x: Floats) -> Floats:
        x = tw.rms_norm(x, self._norm.weight, self._norm.eps)
        logits = np.empty((len(x), len(self._tokens)), np.float32)
        for part, weights in self._head:
            first = part.start - self._tokens.start
            tw.linear(x, weights, out=logits[:, first : first + len(part)])
        return logits if self._team.size == 1 else self._team.all_gather(logits.T).T

    def _sum(self, x: Floats) -> Floats:
        return x if self._team.size == 1 else self._team.all_reduce(x, out=x)
