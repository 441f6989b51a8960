"""What the command does with a checkpoint and its prompts."""

import argparse
import json
import secrets
import sys
import zlib
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

import tilewright as tw
from tilewright._cli.output import print_json, printable
from tilewright._models.batching import Batcher, Sequence
from tilewright._models.checkpoint import Checkpoint
from tilewright._models.files import decode
from tilewright._models.model import Model
from tilewright._models.sampling import Rules, Sampler
from tilewright._models.text import Text

_USUAL_MAX_TOKENS = 256


def _read_prompt(source: str | Path | None) -> str:
    """`source` is the prompt itself, its file, or None for standard input."""
    if isinstance(source, str):
        return source
    if source is None:
        name, data = "standard input", sys.stdin.buffer.read() if sys.stdin else b""
    else:
        name, data = str(source), source.read_bytes()
    # The newline that ends a file's last line is no part of what the user has to say.
    if not (text := decode(data, name).removesuffix("\n")):
        raise ValueError(f"{name} is empty; it must hold a prompt")
    return text


def encode(checkpoint: Checkpoint, options: argparse.Namespace) -> list[list[int]]:
    """Returns the prompts' tokens, after making every check that needs no weights."""
    if options.encoded_prompts:
        return list(json.load(sys.stdin))
    _sampler(checkpoint.rules, options)
    config, prompts = checkpoint.config, []
    for number, source in enumerate(options.prompt, 1):
        name = f"prompt {number}" if len(options.prompt) > 1 else "the prompt"
        tokens = checkpoint.text.encode(
            _read_prompt(source), raw=options.raw, system=options.system
        )
        if not 0 < len(tokens) < config.context:
            raise ValueError(
                f"{name} has {len(tokens)} tokens; it must have from 1 to {config.context - 1}, "
                f"as the model's context is {config.context}"
            )
        if max(tokens) >= config.vocabulary:
            raise ValueError(f"{name} has token {max(tokens)}, which the model's embedding lacks")
        if (limit := _limit(checkpoint, len(tokens), options)) <= len(tokens):
            raise ValueError(
                f"{name} has {len(tokens)} tokens, and the model's max_length is {limit}; "
                "give --max-tokens in its place"
            )
        prompts.append(tokens)
    return prompts


def _limit(checkpoint: Checkpoint, length: int, options: argparse.Namespace) -> int:
    """Returns the most tokens that a sequence may have if its prompt has `length` tokens."""
    limit, rules = length + (options.max_tokens or _USUAL_MAX_TOKENS), checkpoint.rules
    if options.max_tokens is None:
        stated = length + rules.max_new_tokens if rules.max_new_tokens else rules.max_length
        limit = min(limit, stated or limit)
    return int(min(limit, checkpoint.config.context))


def _sampler(rules: Rules, options: argparse.Namespace) -> Sampler:
    """Returns the model's own sampling settings, overridden by any that the user gives."""
    if options.temperature > 0 and rules.sampling_refusal:
        raise ValueError(f"{rules.sampling_refusal}, which generate does not apply in sampling")
    given = {name: getattr(options, name) for name in ("temperature", "top_k", "top_p", "min_p")}
    return replace(rules.sampler, **{name: one for name, one in given.items() if one is not None})


def _sequences(
    checkpoint: Checkpoint, prompts: list[list[int]], seed: int, options: argparse.Namespace
) -> Iterator[Sequence]:
    """Makes a sequence for each prompt.

    Its random stream does not depend on the other prompts, but each copy of a prompt gets a
    different stream.
    """
    sampler, copies = _sampler(checkpoint.rules, options), Counter[tuple[int, ...]]()
    for prompt in prompts:
        copies[tuple(prompt)] += 1
        random = np.random.default_rng([seed, copies[tuple(prompt)], len(prompt), *prompt])
        limit = _limit(checkpoint, len(prompt), options)
        yield Sequence(prompt, limit, partial(sampler.choose, random=random))


def _from_first_rank(team: tw.dist.Team, numbers: list[int]) -> list[int]:
    return list(team.all_gather(np.array(numbers if team.rank == 0 else [], np.int64)).tolist())


def _check_same_command(team: tw.dist.Team, options: argparse.Namespace) -> None:
    """A launcher's tasks become ranks of one model, so they cannot be separate jobs."""
    shared = {
        name: value for name, value in vars(options).items() if name not in ("threads", "run")
    }
    digests = team.all_gather(
        np.array([[zlib.crc32(ascii(value).encode()) for value in shared.values()]])
    )
    for name, column in zip(shared, digests.T, strict=True):
        if (column != column[0]).any():
            raise ValueError(
                f"the {team.size} tasks share one model, but differ in --{name.replace('_', '-')}; "
                "to keep them apart, start each with: tilewright launch -n 1 --"
            )


def _shared_prompts(
    team: tw.dist.Team, checkpoint: Checkpoint, options: argparse.Namespace
) -> list[list[int]]:
    """Reads the prompts on the first rank, which alone has standard input, and shares them."""
    own = encode(checkpoint, options) if team.rank == 0 else []
    lengths = _from_first_rank(team, [len(prompt) for prompt in own])
    tokens = iter(_from_first_rank(team, [token for prompt in own for token in prompt]))
    return [list(islice(tokens, length)) for length in lengths]


def _tokens_of(sequence: Sequence, steps: Iterator[None]) -> Iterator[int]:
    """Yields the tokens of a sequence's answer as they are generated."""
    shown = 0
    while True:
        yield from sequence.answer[shown:]
        shown = len(sequence.answer)
        if sequence.ending:
            return
        next(steps)


def _stream(steps: Iterator[None], sequences: list[Sequence], text: Text) -> None:
    """Prints the answers in their order, each as far as it has come."""
    shown = printable if sys.stdout and sys.stdout.isatty() else str
    for number, sequence in enumerate(sequences, 1):
        if len(sequences) > 1:
            print(f"[{number}] ", end="")
        for piece in text.stream(_tokens_of(sequence, steps)):
            print(shown(piece), end="", flush=True)
        print()


def answer(checkpoint: Checkpoint, options: argparse.Namespace) -> None:
    if options.threads is not None:
        tw.set_num_threads(options.threads)
    with tw.dist.Team.from_env(timeout=600) as team:
        _check_same_command(team, options)
        prompts = _shared_prompts(team, checkpoint, options)
        # Every rank has the same logits, and so with one seed chooses the same tokens.
        (drawn,) = _from_first_rank(team, [secrets.randbits(31)])
        seed = drawn if options.seed is None else options.seed
        sequences = list(_sequences(checkpoint, prompts, seed, options))
        model = Model(checkpoint, team, options.weights, fast_math=not options.no_fast_math)
        cache = options.cache or ("f32" if options.weights == "f32" else "f16")
        batcher = Batcher(model, checkpoint.rules, options.batch, options.chunk, cache)
        steps = batcher.run(sequences)
        if team.rank == 0 and not options.json:
            try:
                _stream(steps, sequences, checkpoint.text)
            except BrokenPipeError:
                if team.size > 1:  # The other ranks would treat this one as lost if it left early.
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
