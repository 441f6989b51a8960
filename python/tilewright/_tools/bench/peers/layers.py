"""PyTorch's attention and FFN, and transformers' experts."""

from collections.abc import Callable, Iterator
from typing import Any

from tilewright._tools.bench.layer_problems import AttentionProblem, ExpertsProblem
from tilewright._tools.bench.peers.pytorch import PyTorch
from tilewright._tools.bench.race import Contender


class _OnTorch:
    name = "PyTorch"

    def __init__(self, peer: PyTorch) -> None:
        self._peer, self._torch, self.version = peer, peer.torch, peer.version

    def _contender(self, call: Callable[[Any], Any], copies: list[Any]) -> Contender:
        contender = self._peer.contender(self._torch.inference_mode()(call), copies)
        contender.name = self.name
        return contender


class TorchAttention(_OnTorch):
    def contenders(self, problem: AttentionProblem) -> Iterator[Contender]:
        torch, attend = self._torch, self._torch.nn.functional.scaled_dot_product_attention
        queries, keys, values = (
            [self._peer.tensor(array)[None] for array in arrays]
            for arrays in (problem.queries, problem.keys, problem.values)
        )
        _, heads, tokens, size = queries[0].shape
        key_heads = keys[0].shape[1]
        if tokens > 1:
            pair = keys[0], values[0]
            for stored in (pair, [x.repeat_interleave(heads // key_heads, 1) for x in pair]):
                yield self._contender(
                    lambda own: attend(queries[0], *own, is_causal=True, enable_gqa=True)[
                        0
                    ].transpose(0, 1),
                    [stored],
                )
            return

        # Contiguous keys, and the query heads folded into rows. Equal lengths go in one call.
        calls = [[query.view(1, key_heads, -1, size) for query in queries], keys, values]
        if len({key.shape for key in keys}) == 1:
            calls = [[torch.cat(side)] for side in calls]
        copies = [[[x.clone() for x in side] for side in calls] for _ in range(problem.copies)]
        yield self._contender(
            lambda own: torch.cat([*map(attend, *own)]).view(-1, heads, size), copies
        )


class TorchFfn(_OnTorch):
    def contenders(self, problem: ExpertsProblem) -> Iterator[Contender]:
        torch, functional = self._torch, self._torch.nn.functional
        x, gate_up, down = map(self._peer.tensor, (problem.x, problem.gate_up, problem.down))
        copies = list(zip(gate_up, down, strict=True))

        def swiglu(linear: Callable[[Any, Any], Any]) -> Callable[[Any], Any]:
            def call(weights: Any) -> Any:
                gate, up = linear(x, weights[0]).chunk(2, -1)
                return linear(functional.silu(gate).mul_(up), weights[1])

            return call

        yield self._contender(swiglu(functional.linear), copies)
        if self._peer.prepacks(problem.dtype):
            mkldnn = torch.ops.mkldnn
            packed = [[mkldnn._reorder_linear_weight(w, len(x)) for w in own] for own in copies]
            linear = mkldnn._linear_pointwise.default
            yield self._contender(swiglu(lambda a, w: linear(a, w, None, "none", [], "")), packed)


class TransformersExperts(_OnTorch):
    name = "transformers"

    def __init__(self, peer: PyTorch) -> None:
        import transformers
        from transformers.models.qwen3_moe import modeling_qwen3_moe

        super().__init__(peer)
        self.version = transformers.__version__
        self._config, self._layer = transformers.Qwen3MoeConfig, modeling_qwen3_moe.Qwen3MoeExperts

    def contenders(self, problem: ExpertsProblem) -> Iterator[Contender]:
        # batched_mm copies an expert's weights for each route.
        gathered = problem.ids.size * 3 * problem.down[0].nbytes
        aligned = all(size % 8 == 0 for size in problem.down.shape[1:])
        for path, runs in (
            ("eager", True),
            ("grouped_mm", aligned),
            ("batched_mm", gathered < 3 << 30),
        ):
            if runs:
                yield self._on_path(path, problem)

    def _on_path(self, path: str, problem: ExpertsProblem) -> Contender:
        torch, tensor = self._torch, self._peer.tensor
        experts, size, inner = problem.down.shape
        config = self._config(
            hidden_size=size,
            moe_intermediate_size=inner,
            num_experts=experts,
            experts_implementation=path,
        )
        with torch.device("meta"):
            layer = self._layer(config)
        layer.gate_up_proj = torch.nn.Parameter(tensor(problem.gate_up), requires_grad=False)
        layer.down_proj = torch.nn.Parameter(tensor(problem.down), requires_grad=False)
        x = tensor(problem.x)
        shares = tensor(problem.weights).to(x.dtype)
        return self._contender(
            lambda ids: layer(x, ids, shares), [tensor(ids).long() for ids in problem.turns]
        )


SUITES = {
    "attention": TorchAttention,
    "decode": TorchAttention,
    "ffn": TorchFfn,
    "moe": TransformersExperts,
}


def find(suite: str, peer: PyTorch | None) -> Any:
    try:
        return peer and SUITES[suite](peer)
    except (ImportError, AttributeError):  # No transformers, or one without these experts.
        return None
