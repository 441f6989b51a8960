"""Writes the error of quantised activations, ours and ggml's, into docs/quantisation.md.

Its argument is the folder that has libggml-cpu.so.
"""

import sys
from pathlib import Path

import numpy as np
from write_performance import DOCS, markdown_table, replace_section

import tilewright as tw
from tilewright._tools.bench.peers import ggml
from tilewright._tools.bench.problem import Array, Problem
from tilewright._tools.bench.quantized import FORMATS, prepare
from tilewright._tools.bench.race import Contender

M, N, K = 256, 1024, 4096


def error(contender: Contender, exact: Array) -> float:
    assert contender.result is not None
    contender.run(0, 1)
    return float(np.linalg.norm(contender.result() - exact) / np.linalg.norm(exact))


def cells(name: str, x: Array, peer: ggml.Ggml) -> list[str]:
    (entry,) = prepare(name, (M, N, K), x)
    assert isinstance(entry.problem, Problem)
    exact = x.astype(np.float64) @ entry.problem.copies[0].astype(np.float64)
    theirs = min(error(way, exact) for way in peer.contenders(entry.problem))
    return [f"{value:.3%}" for value in (error(entry.contender, exact), theirs)]


def main() -> None:
    peer = ggml.find(tw.get_num_threads(), [Path(sys.argv[1])])
    if peer is None:
        sys.exit(f"{sys.argv[1]} has no libggml-cpu.so")
    generator = np.random.default_rng(0)
    data = generator.standard_normal((M, K)), generator.standard_t(3, (M, K))
    rows = [
        [name, *(cell for x in data for cell in cells(name, x.astype(np.float32), peer))]
        for name, form in FORMATS.items()
        if form.source(16, 256).gguf is not None
    ]
    header = ["weights", "normal: Tilewright", "ggml", "heavy-tailed: Tilewright", "ggml"]
    replace_section(DOCS / "quantisation.md", "error", markdown_table(header, rows))


if __name__ == "__main__":
    main()
