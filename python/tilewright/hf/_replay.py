"""Runs layers as a graph, once the same call has come twice."""

from collections import deque
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

import tilewright as tw
from tilewright import _native


class Replay:
    """A call that is recorded on copies of its inputs."""

    def __init__(self, call: Callable[..., Any], inputs: Sequence[Any]) -> None:
        self._inputs = [one.clone(memory_format=torch.contiguous_format) for one in inputs]
        with _native.Graph() as self._graph:
            self._out = call(*self._inputs)

    def __call__(self, inputs: Sequence[Any]) -> Any:
        for own, given in zip(self._inputs, inputs, strict=True):
            own.copy_(given)
        self._graph._replay_unchecked()
        return self._out.clone()


class Replays:
    """The latest few graphs of one description. Its owner drops them if a parameter moves."""

    def __init__(self, most: int) -> None:
        self._most, self._replays = most, dict[Hashable, Replay]()
        self._seen = deque[Hashable](maxlen=most)

    def run(self, call: Callable[..., Any], inputs: Sequence[Any], key: Hashable) -> Any:
        """Returns `call(*inputs)` for tensors. `key` must tell apart all else that it uses."""
        modes = tw.is_batch_invariant(), tw.is_fast_math(), torch.is_inference_mode_enabled()
        key = key, modes, torch.get_num_threads(), *(one.shape for one in inputs)
        # A graph is taken out while it runs, so that another thread makes its own.
        if (replay := self._replays.pop(key, None)) is None:
            if key not in tuple(self._seen):
                self._seen.append(key)
                return call(*inputs)
            replay = Replay(call, inputs)
        out = replay(inputs)
        self._replays[key] = replay
        for old in list(self._replays)[: -self._most]:
            self._replays.pop(old, None)
        return out
