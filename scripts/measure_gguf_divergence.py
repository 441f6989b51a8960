"""Writes how far `generate` and llama.cpp are from float32, on the same GGUF files, into the docs.

Its argument is the folder that holds llama-quantize and llama-perplexity.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from measure_divergence import TEXT, log_probabilities
from numpy.typing import NDArray
from write_performance import DOCS, markdown_table, replace_section

import tilewright as tw
from tilewright._models.model import Model
from tilewright._models.source import locate, open_checkpoint
from tilewright._tools.bench.model.suite import MODEL
from tilewright._tools.bench.model.to_gguf import write_gguf

TYPES = ("Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "Q4_0")
CONTEXT = 128

Logs = NDArray[np.float64]


def run(*command: object) -> None:
    subprocess.run(list(map(str, command)), check=True, capture_output=True)


def from_llama(tools: Path, model: Path) -> tuple[list[list[int]], Logs]:
    """Returns each chunk's tokens, and the log-probabilities in the second half of each."""
    saved = model.with_suffix(".logits")
    options = "-c", CONTEXT, "-b", CONTEXT, "--save-all-logits", saved
    run(tools / "llama-perplexity", "-m", model, "-f", model.with_name("text"), *options)
    _, vocabulary, chunks = np.fromfile(saved, np.int32, 3, offset=8)
    tokens = np.fromfile(saved, np.int32, chunks * CONTEXT, offset=20)
    row = np.dtype([("scale", "f4"), ("least", "f4"), ("codes", "u2", vocabulary + vocabulary % 2)])
    rows = np.fromfile(saved, row, offset=20 + tokens.nbytes)
    logs = rows["codes"][:, :vocabulary] * rows["scale"][:, None] + rows["least"][:, None]
    return tokens.reshape(chunks, CONTEXT).tolist(), logs.astype(np.float64)


def from_generate(path: Path, chunks: list[list[int]], cache: str) -> Logs:
    model = Model(open_checkpoint(path), tw.dist.Team.from_env(), None)
    logs = np.concatenate([log_probabilities(model, c, cache)[CONTEXT // 2 : -1] for c in chunks])
    clipped: Logs = np.maximum(logs, logs.max(axis=1, keepdims=True) - 16)  # As llama.cpp's are.
    return clipped


def divergence(exact: Logs, own: Logs) -> str:
    return f"{(np.exp(exact) * (exact - own)).sum(axis=1).mean():.4f}"


def main(tools: Path, folder: Path) -> None:
    (folder / "text").write_text(TEXT.read_text() + (DOCS.parent / "LICENSE").read_text())
    write_gguf(locate(MODEL), whole := folder / "f32.gguf", "f32")
    chunks, _ = from_llama(tools, whole)
    exact, rows = from_generate(whole, chunks, "f32"), []
    for name in TYPES:
        run(tools / "llama-quantize", whole, path := folder / f"{name}.gguf", name)
        ours, theirs = from_generate(path, chunks, "f16"), from_llama(tools, path)[1]
        rows.append([name, divergence(exact, ours), divergence(exact, theirs)])
    table = markdown_table(["file", "`generate`", "llama.cpp"], rows)
    replace_section(DOCS / "generate.md", "GGUF divergence", table)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]), Path(scratch))
