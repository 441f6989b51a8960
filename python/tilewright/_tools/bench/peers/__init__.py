"""The libraries that we are timed beside. Each offers every way it has to solve a problem."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

from tilewright._tools.bench.peers import (
    blas,
    encoders,
    ggml,
    ggml_recurrent,
    layers,
    onednn,
    pytorch,
)
from tilewright._tools.bench.race import Contender


class Peer(Protocol):
    name: str
    version: str

    def contenders(self, problem: Any) -> Iterator[Contender]:
        """Yields each way in which this peer can solve a problem from one of its suites."""


def installed(suite: str, threads: int, folders: Sequence[Path] = ()) -> list[Peer]:
    """Returns the suite's installed peers, each set to `threads`. `folders` are searched first."""
    # These variables would make OpenBLAS pick slower kernels.
    for override in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(override, None)
    # OpenMP's threads still spin between calls, but for 5 ms and not 200.
    os.environ.setdefault("KMP_BLOCKTIME", "5")
    if suite == "quant":
        both: list[Peer | None] = [ggml.find(threads, folders), onednn.find(threads, folders)]
        return [peer for peer in both if peer is not None]
    if suite == "encoder":
        return [*encoders.find(threads)]
    if suite == "recurrent":
        return [ggml_recurrent.GgmlRecurrent(own)] if (own := ggml.find(threads, folders)) else []
    if suite in layers.SUITES:
        return [rival] if (rival := layers.find(suite, pytorch.find(threads))) else []
    found: list[Peer | None] = [
        pytorch.find(threads),  # PyTorch loads first, so that the others share its OpenMP runtime.
        *blas.find(threads, folders),
        onednn.find(threads, folders),
    ]
    return sorted((peer for peer in found if peer is not None), key=lambda peer: peer.name.lower())
