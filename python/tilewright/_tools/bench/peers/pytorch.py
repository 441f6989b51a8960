"""PyTorch's eager operators."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tilewright._tools.bench.problem import Array, Problem
from tilewright._tools.bench.race import Contender, repeating


class PyTorch:
    name = "PyTorch"

    def __init__(self, torch: Any) -> None:
        self.torch = torch
        self.version = str(torch.__version__)

    def contenders(self, problem: Problem) -> Iterator[Contender]:
        torch = self.torch
        a, out = self.tensor(problem.a), self.tensor(problem.new_output())
        copies = [self.tensor(b) for b in problem.copies]
        if problem.bias is not None and problem.residual is not None:
            bias, residual = self.tensor(problem.bias), self.tensor(problem.residual)
            gelu_in_place = torch.ops.aten.gelu_
            yield self.contender(
                lambda b: gelu_in_place(torch.addmm(bias, a, b, out=out)).add_(residual), copies
            )
            return
        yield self.contender(lambda b: torch.mm(a, b, out=out), copies)

        if problem.prepack and self.prepacks(problem.dtype):
            mkldnn = torch.ops.mkldnn
            packed = [mkldnn._reorder_linear_weight(b.T, len(a)) for b in copies]
            linear = mkldnn._linear_pointwise.default
            yield self.contender(lambda w: linear(a, w, None, "none", [], ""), packed)

    def prepacks(self, dtype: str) -> bool:
        if not self.torch.backends.mkldnn.is_available():
            return False
        query = {"bf16": "_is_mkldnn_bf16_supported", "f16": "_is_mkldnn_fp16_supported"}.get(dtype)
        return query is None or bool(getattr(self.torch.ops.mkldnn, query)())

    def contender(self, call: Callable[[Any], Any], weights: list[Any]) -> Contender:
        last: list[Any] = [None]

        def keep(copy: int) -> None:
            last[0] = call(weights[copy])

        return Contender(self.name, repeating(keep), len(weights), lambda: last[0].float().numpy())

    def tensor(self, array: Array) -> Any:
        if array.dtype.name == "bfloat16":
            return self.torch.from_numpy(array.view(np.int16)).view(self.torch.bfloat16)
        return self.torch.from_numpy(array)


def find(threads: int) -> PyTorch | None:
    try:
        import torch
    except ImportError:
        return None
    torch.set_num_threads(threads)
    return PyTorch(torch)
