"""Writes how far embeddings with narrow weights are from float32's into docs/pytorch.md."""

import copy
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from write_performance import DOCS, markdown_table, replace_section

import tilewright as tw
from tilewright._tools.bench.peers.encoders import Exported, OnnxRuntime

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TEXT = Path(__file__).with_name("divergence_text.txt")


def main() -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    stock = transformers.AutoModel.from_pretrained(MODEL).requires_grad_(False)
    sentences = [
        tokenizer(one, return_tensors="pt").input_ids
        for one in re.split(r"(?<=[.?!])\s+", TEXT.read_text().strip())
    ]

    def embeddings(states: Any) -> Any:
        """One sentence at a time, as ONNX Runtime shares a scale among a batch's activations."""
        means = np.array([np.asarray(states(ids), np.float64)[0].mean(0) for ids in sentences])
        return means / np.linalg.norm(means, axis=1, keepdims=True)

    def ours(weights: str, dtype: Any) -> Any:
        model = copy.deepcopy(stock).to(dtype)
        tw.hf.accelerate(model, weights)
        return embeddings(lambda ids: model(ids)[0].float())

    files = Exported(stock)
    run = OnnxRuntime(tw.get_num_threads()).session(files.int8(files.fused()))
    results = {
        "`bf16`, in a bfloat16 model": ours("bf16", torch.bfloat16),
        "`q8_0`": ours("q8_0", torch.float32),
        "`int8`": ours("int8", torch.float32),
        "`int8`, in a bfloat16 model": ours("int8", torch.bfloat16),
        "ONNX Runtime's int8": embeddings(
            lambda ids: run({"ids": ids.numpy(), "mask": np.ones(ids.shape)})[0]
        ),
    }
    exact, rows = embeddings(lambda ids: stock(ids)[0]), []
    for name, own in results.items():
        distances = 1 - (own * exact).sum(1)
        rows.append([name, f"{distances.mean():.1e}", f"{distances.max():.1e}"])
    header = [f"weights, over {len(sentences)} sentences", "mean cosine distance", "largest"]
    replace_section(DOCS / "pytorch.md", "embeddings", markdown_table(header, rows))


if __name__ == "__main__":
    main()
