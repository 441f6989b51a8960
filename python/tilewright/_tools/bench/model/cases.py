"""What is timed on a model, and the passes through the model that time it."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

SHORT_PROMPT, USUAL_PROMPT, LONG_PROMPT = 16, 512, 4096
NEW_TOKENS, BATCH = 64, 8


class Case(NamedTuple):
    """Reading prompts of `prompt` tokens or, if `new` is not 0, decoding that many after them."""

    prompt: int
    new: int = 0
    sequences: int = 1

    @property
    def decodes(self) -> bool:
        return self.new > 0

    @property
    def prompts(self) -> tuple[int, int]:
        """The number and the length of the prompts. Cases that agree in these share a pass."""
        return self.sequences, self.prompt

    @property
    def label(self) -> str:
        batch = f" {self.sequences} sequences" if self.sequences > 1 else ""
        if self.decodes:
            return f"decode{batch} after {self.prompt}"
        return f"prompt{batch} of {self.prompt}"


class Pass(NamedTuple):
    """Reading some prompts, and then decoding `new` tokens for each."""

    sequences: int
    prompt: int
    new: int


Paces = dict[tuple[int, int], tuple[float, float]]
"""The tokens a second of reading and of decoding, by the number and the length of the prompts."""

Speeds = dict[Case, float]

Run = Callable[[Sequence[Case]], Speeds]
"""One round of a contender. It leaves out any case that it cannot time."""


def passes_for(cases: Sequence[Case]) -> list[Pass]:
    """Returns the fewest passes that time the cases, shortest first. Each decodes something."""
    return [
        Pass(*prompts, max(1, *(case.new for case in cases if case.prompts == prompts)))
        for prompts in sorted({case.prompts for case in cases})
    ]


def speeds_of(cases: Iterable[Case], paces: Paces) -> Speeds:
    return {case: paces[case.prompts][case.decodes] for case in cases}


def file_cases(lengths: Sequence[int] = ()) -> list[Case]:
    """The cases of a GGUF file. `lengths` replace the prompts' usual lengths."""
    prompts = list(dict.fromkeys(lengths)) or [USUAL_PROMPT, LONG_PROMPT]
    contexts = prompts if lengths else [SHORT_PROMPT, LONG_PROMPT]
    return [
        *(Case(length) for length in prompts),
        *(Case(length, NEW_TOKENS) for length in contexts),
        Case(min(SHORT_PROMPT, *prompts), NEW_TOKENS, BATCH),
    ]


def accelerate_cases(lengths: Sequence[int] = ()) -> list[Case]:
    return [
        Case(length, new, sequences)
        for length in dict.fromkeys(lengths or [USUAL_PROMPT])
        for sequences in (1, BATCH)
        for new in (0, max(length // 4, 8))
    ]
