"""The decoder. Each rank has some of the heads, of each FFN and of the vocabulary."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

import tilewright as tw
from tilewright._models.checkpoint import EMBEDDING, HEAD, Checkpoint
from tilewright._models.loading import return_freed_memory
from tilewright._models.products import Modes, running_with
from tilewright._models.sampling import Floats
from tilewright._models.weights import Loader
from tilewright._ops.layer import Step as LayerStep
from tilewright._ops.layer import transformer_layer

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


@dataclass(frozen=True)
class _Recorded:
    """A graph that takes one token for each sequence, and the arrays that it uses."""

    graph: tw.Graph
    x: Floats
    step: Step
    logits: Floats

    def replay(self, x: Floats, step: Step) -> Floats:
        own, (table, lengths, _) = self.step, step.tables
        self.x[:], own.positions[:], own.slots[:] = x, step.positions, step.slots
        own.tables[0][:, : table.shape[1]], own.tables[1][:] = table, lengths
        self.graph.replay()
        return self.logits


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
        self._kv_heads, self._tokens = len(loader.keys), loader.tokens
        self.weight_bytes = loader.nbytes
        own = Modes.of(checkpoint.types, format, fast_math=fast_math)
        # The ranks must make the same passes, even on different CPUs.
        self.modes = Modes(*team.all_gather(np.array([own])).all(axis=0).tolist())
        return_freed_memory()

    def reserve(self, blocks: int, longest: int, dtype: str) -> tw.BlockAllocator:
        """Makes a new cache, for sequences of up to `longest` tokens."""
        config = self.config
        self._recorded: _Recorded | None = None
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
        """Adds the step's tokens to the cache.

        The result is [wanted, vocabulary] on every rank, and lasts until the next step.
        """
        x = self._embed(step.tokens)
        if step.has_prompt or self._team.size > 1:
            return self._forward(x, step)
        if self._recorded is None or len(self._recorded.x) != len(x):
            self._recorded = None  # Its memory is freed first.
            self._recorded = self._record(x, step)
        return self._recorded.replay(x, step)

    def _record(self, x: Floats, like: Step) -> _Recorded:
        table, lengths, starts = like.tables
        widest = -(-len(self._rotations) // BLOCK_SIZE)
        tables = np.pad(table, [(0, 0), (0, widest - table.shape[1])]), lengths.copy(), starts
        own = like.positions.copy(), like.slots.copy(), tables, like.wanted
        x, step = np.empty_like(x), Step(like.tokens, *own, has_prompt=False)
        with tw.Graph() as graph:
            logits = self._forward(x, step)
        return _Recorded(graph, x, step, logits)

    def _forward(self, x: Floats, step: Step) -> Floats:
        """Overwrites x."""
        rope = step.positions, self._rotations, self.config.interleaved, 0
        team = self._team if self._team.size > 1 else None
        shared = LayerStep({"causal": True}, rope, step.slots, step.tables, team=team)
        *earlier, last = zip(self._layers, self._caches, strict=True)
        with running_with(fast_math=self.modes.prompt if step.has_prompt else self.modes.generated):
            for layer, cache in earlier:
                transformer_layer(x, layer, cache, shared, x)
            out = x
            if len(step.wanted) < len(x):  # No later layer needs the other tokens.
                out, shared = x[step.wanted], shared._replace(kept_tokens=step.wanted)
            transformer_layer(x, *last, shared, out)
        with running_with(fast_math=self.modes.generated):
            return self._project(out)

    def _embed(self, tokens: Integers) -> Floats:
        x = np.zeros((len(tokens), self.config.hidden), np.float32)
        first, last = tokens.min(), tokens.max()
        for part, weights in self._embedding:
            if part.start <= last and first < part.stop:
                (here,) = ((tokens >= part.start) & (tokens < part.stop)).nonzero()
                x[here] = weights.rows(tokens[here] - part.start)
        return x if self._team.size == 1 else self._team.all_reduce(x, out=x)

    def _project(self, x: Floats) -> Floats:
        x = tw.rms_norm(x, self._norm.weight, self._norm.eps)
        logits = np.empty((len(x), len(self._tokens)), np.float32)
        for part, weights in self._head:
            first = part.start - self._tokens.start
            tw.linear(x, weights, out=logits[:, first : first + len(part)])
        if self._team.size == 1:
            return logits
        return np.ascontiguousarray(self._team.all_gather(logits.T).T)
