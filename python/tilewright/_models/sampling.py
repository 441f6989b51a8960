"""Chooses a sequence's next token from its logits."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from tilewright import _native

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Sampler:
    """The sampling settings. Temperature 0 is greedy, and a `top_k` of 0 keeps every token."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    temperature_last: bool = False
    """Whether `top_p` and `min_p` see the logits before the temperature does, as in llama.cpp."""

    def choose(self, logits: Floats, random: np.random.Generator) -> int:
        filters = min(self.top_k, len(logits)), self.top_p, self.min_p, self.temperature_last
        return _native._sample(logits, random.random(), self.temperature, *filters)


@dataclass(frozen=True)
class Rules:
    """What a model's files say about choosing tokens, under transformers' names."""

    stops: frozenset[int] = frozenset()
    suppress_tokens: tuple[int, ...] = ()
    begin_suppress_tokens: tuple[int, ...] = ()
    sequence_bias: Mapping[tuple[int, ...], float] = field(default_factory=dict)
    """For each run of tokens, the bias added to its last token's logit once the others appear."""

    repetition_penalty: float = 1.0
    penalty_window: int = 0
    """How many of the latest tokens are penalised; 0 is all of them."""

    no_repeat_ngram_size: int = 0
    min_length: int = 0
    min_new_tokens: int | None = None
    """If set, this replaces `min_length`, which also counts the prompt."""

    max_length: int | None = None
    max_new_tokens: int | None = None
    """If set, this replaces `max_length`, which also counts the prompt."""

    sampler: Sampler = Sampler()
    """The defaults for sampling. Its temperature is always the user's."""

    sampling_refusal: str | None = None
    """The reason why only greedy decoding is possible, or None if sampling is too."""

    def adjust(self, logits: Floats, prompt: list[int], generated: list[int]) -> None:
        """Applies the biases, the penalty and the bans in place."""
        if self.sequence_bias or self.repetition_penalty != 1 or self.no_repeat_ngram_size:
            self._adjust_for_history(logits, prompt + generated)
        banned = self.suppress_tokens + (() if generated else self.begin_suppress_tokens)
        least = self.min_new_tokens
        if len(generated) < (self.min_length - len(prompt) if least is None else least):
            banned += tuple(self.stops)
        if banned:
            logits[[token for token in banned if token < len(logits)]] = -np.inf

    def _adjust_for_history(self, logits: Floats, history: list[int]) -> None:
        for (*before, token), bias in self.sequence_bias.items():
            if not before or history[-len(before) :] == before:
                logits[token] += bias
        if self.repetition_penalty != 1:
            _native._penalize(logits, history[-self.penalty_window :], self.repetition_penalty)
        if 0 < (size := self.no_repeat_ngram_size) <= len(history):
            ngrams = np.lib.stride_tricks.sliding_window_view(np.array(history), size)
            repeated = (ngrams[:, :-1] == ngrams[-1, 1:]).all(axis=1)
            logits[ngrams[repeated, -1]] = -np.inf
