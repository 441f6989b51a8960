"""The libraries that we are timed beside. Each offers every way it has to solve a problem."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

from tilewright._tools.bench.peers import blas, ggml, layers, onednn, pytorch
from tilewright._tools.bench.race import Contender


class Peer(Protocol):
    name: str
    version: str

    def contenders(self, problem: Any) -> Iterator[Contender]:
        """For the kind of problem that its suites have."""


def installed(suite: str, threads: int, folders: Sequence[Path] = ()) -> list[Peer]:
    """The suite's that are found, each set to `threads`. `folders` are searched first."""
    for override in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):  # It would pick slower kernels.
        os.environ.pop(override, None)
    os.environ.setdefault("KMP_BLOCKTIME", "5")  # Still spinning between calls, but not for 200 ms.
    if suite == "quant":
        return [peer] if (peer := ggml.find(threads, folders)) else []
    if suite in layers.SUITES:
        return [rival] if (rival := layers.find(suite, pytorch.find(threads))) else []
    found: list[Peer | None] = [
        pytorch.find(threads),  # First, so that the others share its OpenMP runtime.
        *blas.find(threads, folders),
        onednn.find(threads, folders),
    ]
    return sorted((peer for peer in found if peer is not None), key=lambda peer: peer.name.lower())
