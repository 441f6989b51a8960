"""One contender's round, in a process of its own so that no other's threads are about.

Its argument is a Job as JSON, and it prints a Speeds for each batch.
"""

import json
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import tilewright as tw

Speeds = dict[str, float]
"""Tokens a second, by phase."""

_WARM_UP = 1, 32, 4


@dataclass(frozen=True)
class Job:
    kind: str
    """One of "generate", "stock" and "accelerate"."""

    path: str
    dtype: str
    threads: int
    batches: list[int]
    prompt: int
    new: int

    def runs(self) -> list[tuple[int, int, int]]:
        return [_WARM_UP, *((batch, self.prompt, self.new) for batch in self.batches)]


def _prompts(batch: int, length: int, vocabulary: int) -> Any:
    return np.random.default_rng(0).integers(vocabulary, size=(batch, length))


def _generate(job: Job) -> list[Speeds]:
    from tilewright._models.batching import Batcher, Sequence
    from tilewright._models.model import Model
    from tilewright._models.source import open_checkpoint

    tw.set_num_threads(job.threads)
    model = Model(open_checkpoint(Path(job.path)), tw.dist.Team.from_env(), None)
    speeds = []
    for batch, prompt, new in job.runs():
        batcher = Batcher(model, batch=batch)
        prompts = _prompts(batch, prompt, model.config.vocabulary).tolist()
        for _ in batcher.run(
            [
                Sequence(one, prompt + 1 + new, lambda logits: int(logits.argmax()))
                for one in prompts
            ]
        ):
            pass
        # Tokens that are decoded while other sequences are still in their prompts are not counted.
        speeds.append(
            {
                "prefill": batch * prompt / batcher.prefill.seconds,
                "decode": batcher.decode.tokens_a_second,
            }
        )
    return speeds


def _transformers(job: Job) -> list[Speeds]:
    import torch
    import transformers

    class Clock:
        """A streamer: it is given the prompt, and then each step's tokens."""

        def __init__(self) -> None:
            self.times: list[float] = []

        def put(self, _: object) -> None:
            self.times.append(time.perf_counter())

        def end(self) -> None:
            pass

    torch.set_num_threads(job.threads)
    dtype = {"f32": torch.float32, "bf16": torch.bfloat16}[job.dtype]
    model = transformers.AutoModelForCausalLM.from_pretrained(job.path, dtype=dtype)
    if job.kind == "accelerate":
        tw.hf.accelerate(model)
    speeds = []
    for batch, prompt, new in job.runs():
        tokens, clock = torch.from_numpy(_prompts(batch, prompt, model.config.vocab_size)), Clock()
        with torch.inference_mode():
            model.generate(
                tokens,
                attention_mask=torch.ones_like(tokens),
                do_sample=False,
                max_new_tokens=new + 1,
                eos_token_id=None,
                streamer=clock,
            )
        start, first, *later = clock.times
        speeds.append(
            {
                "prefill": batch * prompt / (first - start),
                "decode": batch * len(later) / (later[-1] - first),
            }
        )
    return speeds


if __name__ == "__main__":
    given = Job(**json.loads(sys.argv[1]))
    print(json.dumps((_generate if given.kind == "generate" else _transformers)(given)[1:]))
