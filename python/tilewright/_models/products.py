"""Which products the decoder runs, and in which modes. `tilewright tune` also uses this."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import tilewright as tw
from tilewright._models.checkpoint import EMBEDDING, HEAD, Config
from tilewright._models.loading import vocabulary_format


class Linear(NamedTuple):
    n: int
    k: int
    format: str
    is_head: bool = False
    is_router: bool = False
    """A router never runs with fast maths."""


def joined_projections(types: Mapping[str, str], attention: str) -> list[str]:
    """Groups q, k and v into products, such as ["qk", "v"].

    Neighbouring projections share a product unless their types differ or only one has a bias.
    """

    def form(part: str) -> tuple[str, bool]:
        return types[f"{attention}.{part}_proj.weight"], f"{attention}.{part}_proj.bias" in types

    return ["".join(parts) for _, parts in itertools.groupby("qkv", form)]


def vocabulary_parts(tokens: range) -> list[range]:
    """The embedding and the head are loaded and run in parts, as they are the largest tensors."""
    size = 8192 * max(len(tokens) // (8 * 8192), 1)
    return [range(first, min(first + size, tokens.stop)) for first in tokens[::size]]


def linears(config: Config, types: Mapping[str, str], format: str | None) -> Iterator[Linear]:
    """Yields the weights that the decoder passes to `linear` when it runs on one rank."""
    rows = {"q": config.heads * config.head_dim} | dict.fromkeys(
        "kv", config.kv_heads * config.head_dim
    )
    for number in range(config.layers):
        attention = f"model.layers.{number}.self_attn"
        for parts in joined_projections(types, attention):
            stored = types[f"{attention}.{parts[0]}_proj.weight"]
            yield Linear(sum(rows[part] for part in parts), config.hidden, format or stored)
        yield Linear(config.hidden, rows["q"], format or types[f"{attention}.o_proj.weight"])
        mlp = f"model.layers.{number}.mlp"
        if experts := config.experts_of(number):
            yield Linear(experts.count, config.hidden, types[f"{mlp}.gate.weight"], is_router=True)
            continue
        gate, up, down = (
            format or types[f"{mlp}.{part}_proj.weight"] for part in ("gate", "up", "down")
        )
        if gate != up:  # Otherwise they are one pair of products, which no tuning row describes.
            yield from (Linear(config.intermediate, config.hidden, own) for own in (gate, up))
        yield Linear(config.hidden, config.intermediate, down)
    head = vocabulary_format(format) or types.get(HEAD, types[EMBEDDING])
    for part in vocabulary_parts(range(config.vocabulary)):
        yield Linear(len(part), config.hidden, head, is_head=True)


class Moe(NamedTuple):
    intermediate: int
    format: str
    """The format of the up projection."""

    experts: int
    top_k: int


def moes(config: Config, types: Mapping[str, str], format: str | None) -> Iterator[Moe]:
    """Yields the weights that the decoder passes to `moe` when it runs on one rank."""
    for number in range(config.layers):
        if experts := config.experts_of(number):
            stored = types[f"model.layers.{number}.mlp.experts.0.up_proj.weight"]
            yield Moe(experts.intermediate, format or stored, experts.count, experts.top_k)


class Modes(NamedTuple):
    """Whether prompts' tokens, and generated ones, are multiplied with fast maths.

    Both run in batch-invariant mode. A token's mode must not depend on what shares its step, so
    where the two differ, each kind has a pass of its own.
    """

    prompt: bool
    generated: bool

    @staticmethod
    def of(types: Mapping[str, str], format: str | None, *, fast_math: bool = True) -> "Modes":
        # Rounding to bf16 costs little beside weights that are no more precise themselves.
        matrices = (EMBEDDING, HEAD, "_proj.weight")
        formats = {format or types[name] for name in types if name.endswith(matrices)}
        rounds = fast_math and not formats <= {"f32", "f16"}
        # AMX's tiles, which fast maths would use, read weights too slowly for a few rows.
        return Modes(rounds, rounds and tw.info()["isa"] != "amx")


@contextlib.contextmanager
def running_with(*, fast_math: bool) -> Iterator[None]:
    """Sets the library's modes as the decoder needs them."""
    before = tw.is_batch_invariant(), tw.is_fast_math()
    tw.set_batch_invariant(True)
    tw.set_fast_math(fast_math)
    try:
        yield
    finally:
        tw.set_batch_invariant(before[0])
        tw.set_fast_math(before[1])
