"""Writes how far each format of `tilewright generate` is from float32 into docs/generate.md."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from write_performance import DOCS, markdown_table, replace_section

import tilewright as tw
from tilewright._cli.generate import WEIGHTS
from tilewright._models.model import BLOCK_SIZE, Model, Step
from tilewright._models.source import locate, open_checkpoint
from tilewright._tools.bench.model.suite import MODEL

TEXT = Path(__file__).with_name("divergence_text.txt")


def log_probabilities(model: Model, tokens: list[int], cache: str) -> NDArray[np.float64]:
    """Of what follows each token."""
    count = len(tokens)
    blocks = model.reserve(count // BLOCK_SIZE + 1, count, cache)
    slots, every = blocks.add(0, count), np.arange(count)
    tables = blocks.block_table([0]), blocks.seq_lens([0]), np.array([0, count])
    logits = model.logits(Step(np.array(tokens), every, slots, tables, every)).astype(np.float64)
    logits -= logits.max(axis=1, keepdims=True)
    logits -= np.log(np.exp(logits).sum(axis=1, keepdims=True))
    return logits


def main() -> None:
    checkpoint, team = open_checkpoint(locate(MODEL)), tw.dist.Team.from_env()
    tokens = checkpoint.text.encode(TEXT.read_text(), raw=True)
    exact = log_probabilities(Model(checkpoint, team, "f32"), tokens, "f32")
    rows = []
    for weights in WEIGHTS:
        model = Model(checkpoint, team, weights, fast_math=False)
        own = log_probabilities(model, tokens, "f32" if weights == "f32" else "f16")
        divergence = (np.exp(exact) * (exact - own)).sum(axis=1).mean()
        same = np.mean(own.argmax(axis=1) == exact.argmax(axis=1))
        perplexity = np.exp(-own[np.arange(len(tokens) - 1), tokens[1:]].mean())
        rows.append(
            [
                weights,
                f"{model.weight_bytes / 1e6:.0f}",
                f"{divergence:.2g}",
                f"{same:.1%}",
                f"{perplexity:.2f}",
            ]
        )
    header = ["`--weights`", "MB", "mean KL divergence, nats", "same likeliest token", "perplexity"]
    replace_section(DOCS / "generate.md", "divergence", markdown_table(header, rows))


if __name__ == "__main__":
    main()
