"""Runs several prompts together: each joins when there is room, and leaves when it ends."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

import tilewright as tw
from tilewright._models.model import BLOCK_SIZE, Model, Step
from tilewright._models.sampling import Floats, Rules


@dataclass
class Sequence:
    prompt: list[int]
    limit: int
    """The most tokens that the sequence may have, including its prompt."""

    choose: Callable[[Floats], int]
    generated: list[int] = field(default_factory=list)
    cached: int = 0
    ending: str | None = None
    """Why the sequence ended: "stop" or "length". It is None until then."""

    @property
    def answer(self) -> list[int]:
        """The generated tokens, without the stop token."""
        return self.generated[:-1] if self.ending == "stop" else self.generated

    def next_tokens(self, most: int) -> list[int]:
        """A long prompt is cut evenly, so that no step needs more memory than it must."""
        if self.generated or most <= 0:
            return self.generated[-1:]
        rest = len(self.prompt) - self.cached
        steps = max(math.ceil(rest / most), 1)
        return self.prompt[self.cached : self.cached + math.ceil(rest / steps)]


@dataclass
class Pace:
    tokens: int = 0
    seconds: float = 0.0

    @property
    def tokens_a_second(self) -> float:
        return self.tokens / self.seconds if self.tokens else 0.0


@dataclass
class Batcher:
    model: Model
    rules: Rules = field(default_factory=Rules)
    batch: int = 8
    chunk: int = 512
    """The most prompt tokens in one step, so that decoding sequences do not wait long."""

    cache: str = "f16"
    prefill: Pace = field(default_factory=Pace)
    """The pace of the steps that included part of a prompt. `decode` covers the other steps."""

    decode: Pace = field(default_factory=Pace)

    def run(self, sequences: list[Sequence]) -> Iterator[None]:
        """Yields after each step."""
        longest = sorted((sequence.limit for sequence in sequences), reverse=True)[: self.batch]
        blocks = self.model.reserve(
            sum(-(-limit // BLOCK_SIZE) for limit in longest), longest[0], self.cache
        )
        waiting, running = deque(enumerate(sequences)), dict[int, Sequence]()
        while waiting or running:
            while waiting and len(running) < self.batch:
                name, sequence = waiting.popleft()
                running[name] = sequence
                blocks.add(name)
            self._advance(running, blocks)
            for name in [name for name, sequence in running.items() if sequence.ending]:
                del running[name]
                blocks.free(name)
            yield

    def _advance(self, running: dict[int, Sequence], blocks: tw.BlockAllocator) -> None:
        start, room, parts = time.perf_counter(), self.chunk, {}
        for name, sequence in running.items():
            if tokens := sequence.next_tokens(room):
                parts[name] = tokens
                room -= 0 if sequence.generated else len(tokens)

        prompts = {name: tokens for name, tokens in parts.items() if not running[name].generated}
        passes = [parts]
        if self.model.modes.prompt != self.model.modes.generated:
            passes = [prompts, {name: parts[name] for name in parts if name not in prompts}]
        for own in filter(None, passes):
            self._run_pass(own, running, blocks)

        pace = self.prefill if prompts else self.decode
        pace.tokens += sum(map(len, parts.values()))
        pace.seconds += time.perf_counter() - start

    def _run_pass(
        self, parts: dict[int, list[int]], running: dict[int, Sequence], blocks: tw.BlockAllocator
    ) -> None:
        starts = np.cumsum([0, *map(len, parts.values())])
        slots = np.concatenate([blocks.extend(name, len(tokens)) for name, tokens in parts.items()])
        positions, ready = list[int](), {}
        for (name, tokens), end in zip(parts.items(), starts[1:], strict=True):
            sequence = running[name]
            positions += range(sequence.cached, sequence.cached + len(tokens))
            sequence.cached += len(tokens)
            if sequence.cached >= len(sequence.prompt):
                ready[name] = end - 1
        tables = blocks.block_table(parts), blocks.seq_lens(parts), starts
        step = Step(
            np.concatenate([*parts.values()]),
            np.array(positions),
            slots,
            tables,
            np.array([*ready.values()], np.int64),
            has_prompt=not all(running[name].generated for name in parts),
        )

        for name, logits in zip(ready, self.model.logits(step), strict=True):
            sequence = running[name]
            self.rules.adjust(logits, sequence.prompt, sequence.generated)
            sequence.generated.append(token := sequence.choose(logits))
            if token in self.rules.stops:
                sequence.ending = "stop"
            elif len(sequence.prompt) + len(sequence.generated) == sequence.limit:
                sequence.ending = "length"
