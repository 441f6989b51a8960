"""One round of a Python contender, in a process of its own so that no other's threads are about.

Its argument is a Job and its passes as JSON, and it prints its result as JSON.
"""

import json
import os
import subprocess
import sys
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import tilewright as tw
from tilewright._tools.bench.model.cases import Pass
from tilewright._tools.launch import module_command

_WARM_UP = Pass(1, 16, 2)


@dataclass(frozen=True)
class Job:
    kind: str
    """One of "generate", "start", "stock" and "accelerate"."""

    path: str
    threads: int
    dtype: str = ""
    """The type that transformers loads the model in."""


def _prompts(sequences: int, length: int, vocabulary: int) -> Any:
    return np.random.default_rng(0).integers(vocabulary, size=(sequences, length))


def _generate(job: Job, passes: list[Pass]) -> Iterator[tuple[float, float]]:
    """Yields each pass's tokens a second, in reading its prompts and in decoding."""
    from tilewright._models.batching import Batcher, Sequence
    from tilewright._models.model import Model
    from tilewright._models.sampling import Sampler
    from tilewright._models.source import open_checkpoint

    tw.set_num_threads(job.threads)
    model = Model(open_checkpoint(Path(job.path)), tw.dist.Team.from_env(), None)
    vocabulary, random = model.config.vocabulary, np.random.default_rng(1)
    greedy = Sampler(temperature=0.0)

    def choose(logits: Any) -> int:
        # With random weights the likeliest token may repeat, and its experts would stay in cache.
        if not np.isfinite(logits[greedy.choose(logits, random=random)]):
            raise ValueError("the model's logits are not finite")
        return int(random.integers(vocabulary))

    for sequences, prompt, new in passes:
        batcher = Batcher(model, batch=sequences)
        prompts = _prompts(sequences, prompt, vocabulary).tolist()
        deque(batcher.run([Sequence(one, prompt + 1 + new, choose) for one in prompts]), 0)
        yield sequences * prompt / batcher.prefill.seconds, batcher.decode.tokens_a_second


def _transformers(job: Job, passes: list[Pass]) -> Iterator[tuple[float, float]]:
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
    tw.set_num_threads(job.threads)
    dtype = {"f32": torch.float32, "bf16": torch.bfloat16}[job.dtype]
    model = transformers.AutoModelForCausalLM.from_pretrained(job.path, dtype=dtype)
    if job.kind == "accelerate":
        tw.hf.accelerate(model)
    for sequences, prompt, new in passes:
        tokens = torch.from_numpy(_prompts(sequences, prompt, model.config.vocab_size))
        clock = Clock()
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
        yield sequences * prompt / (first - start), sequences * len(later) / (later[-1] - first)


def _start(job: Job) -> dict[str, float]:
    """Times a new `tilewright generate` up to the output of its first token.

    Linux counts a parent's peak memory towards its child's, so this small process starts it.
    """
    command = [*module_command("tilewright"), "generate", f"--model={job.path}", "--json"]
    command += ["--raw", "--prompt=Hello", "--max-tokens=1", f"--threads={job.threads}"]
    variables = os.environ | {"PYTHONUNBUFFERED": "1"}
    begun = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=variables) as process:
        assert process.stdout is not None
        output = process.stdout.read(1)
        seconds = time.perf_counter() - begun
        output += process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode != 0:
        sys.exit(process.returncode if process.returncode > 0 else "generate ended by a signal")
    weight_bytes = json.loads(output)["weight_bytes"]
    return {"seconds": seconds, "peak_bytes": usage.ru_maxrss * 1024, "weight_bytes": weight_bytes}


def _main(job: Job, passes: list[Pass]) -> object:
    if job.kind == "start":
        return _start(job)
    paces = (_generate if job.kind == "generate" else _transformers)(job, [_WARM_UP, *passes])
    return list(paces)[1:]


if __name__ == "__main__":
    fields, wanted = json.loads(sys.argv[1])
    print(json.dumps(_main(Job(**fields), [Pass(*one) for one in wanted])))
