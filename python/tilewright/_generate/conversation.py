"""What the command does with a checkpoint and its prompts."""

import argparse
import secrets
import sys
from collections import deque
from collections.abc import Iterator
from functools import partial

import numpy as np

import tilewright as tw
from tilewright._cli.output import print_json
from tilewright._generate.batching import Batcher, Sampler, Sequence
from tilewright._generate.checkpoint import Checkpoint
from tilewright._generate.model import Model
from tilewright._generate.text import Text


def encode(checkpoint: Checkpoint, options: argparse.Namespace) -> list[list[int]]:
    config, prompts = checkpoint.config, []
    for number, prompt in enumerate(options.prompt, 1):
        name = f"prompt {number}" if len(options.prompt) > 1 else "the prompt"
        tokens = checkpoint.text.encode(prompt, chat=not options.raw, system=options.system)
        if not 0 < len(tokens) < config.context:
            raise ValueError(
                f"{name} has {len(tokens)} tokens; it must have from 1 to {config.context - 1}, "
                f"as the model's context is {config.context}"
            )
        if max(tokens) >= config.vocabulary:
            raise ValueError(f"{name} has token {max(tokens)}, which the model's embedding lacks")
        prompts.append(tokens)
    return prompts


def _stream(steps: Iterator[None], sequences: list[Sequence], text: Text) -> None:
    """Prints the answers in their order, each as far as it has come."""
    for number, sequence in enumerate(sequences, 1):
        if len(sequences) > 1:
            print(f"[{number}] ", end="")
        piece, shown = text.stream(), 0
        while True:
            print("".join(map(piece, sequence.answer[shown:])), end="", flush=True)
            shown = len(sequence.answer)
            if sequence.ending:
                break
            next(steps)
        print()


def answer(checkpoint: Checkpoint, prompts: list[list[int]], options: argparse.Namespace) -> None:
    if options.threads is not None:
        tw.set_num_threads(options.threads)
    with tw.dist.Team.from_env(timeout=600) as team:
        # Every rank has the same logits, and so with one seed chooses the same tokens.
        first_ranks = int(team.all_gather(np.array([secrets.randbits(31)]))[0])
        seed = first_ranks if options.seed is None else options.seed
        sampler = Sampler(options.temperature, options.top_k or 0, options.top_p)
        sequences = [
            Sequence(
                prompt,
                min(len(prompt) + options.max_tokens, checkpoint.config.context),
                partial(sampler.choose, random=np.random.default_rng([seed, number])),
            )
            for number, prompt in enumerate(prompts)
        ]
        model = Model(checkpoint, team, options.weights, fast_math=not options.no_fast_math)
        cache = options.cache or ("f32" if options.weights == "f32" else "f16")
        batcher = Batcher(model, checkpoint.text.stops, options.batch, options.chunk, cache)
        steps = batcher.run(sequences)
        if team.rank == 0 and not options.json:
            try:
                _stream(steps, sequences, checkpoint.text)
            except BrokenPipeError:
                if team.size > 1:  # The others would take this rank for lost, so it ends with them.
                    deque(steps, 0)
                raise
        deque(steps, 0)
        if team.rank == 0:
            _report(batcher, sequences, checkpoint.text, seed, as_json=options.json)


def _report(
    batcher: Batcher, sequences: list[Sequence], text: Text, seed: int, *, as_json: bool
) -> None:
    paces = {"prefill": batcher.prefill, "decode": batcher.decode}
    if not as_json:
        figures = (
            f"{name}: {pace.tokens} tokens, {pace.tokens_a_second:,.1f} a second"
            for name, pace in paces.items()
        )
        print("; ".join(figures), file=sys.stderr)
        return
    answers = [
        {
            "prompt_tokens": one.prompt,
            "tokens": one.generated,
            "text": text.decode(one.answer),
            "ending": one.ending,
        }
        for one in sequences
    ]
    speeds = {
        name: vars(pace) | {"tokens_a_second": pace.tokens_a_second} for name, pace in paces.items()
    }
    sizes = {"weight_bytes": batcher.model.weight_bytes, "cache_bytes": batcher.model.cache_bytes}
    print_json({"answers": answers, **speeds, **sizes, "seed": seed})
