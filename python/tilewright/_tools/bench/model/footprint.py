"""How many bytes a model's file has, and how many of them a step of decoding must read."""

import math
from dataclasses import dataclass
from pathlib import Path

from tilewright._tools.bench.model.cases import Case

_CACHE_ELEMENT_BYTES = 2  # Every contender keeps an f16 cache.


@dataclass(frozen=True)
class Footprint:
    file_bytes: int
    parameters: int
    is_quantized: bool
    shared_bytes: int
    """The weights that every step reads, which are all but the experts and an untied embedding."""

    expert_bytes: int
    active_share: float
    """The share of the experts that one token uses."""

    cache_bytes_a_token: int

    def step_bytes(self, case: Case) -> float:
        """The mean over the case's steps. Each sequence is taken to choose experts at random."""
        used = 1 - (1 - self.active_share) ** case.sequences
        cached = case.sequences * (case.prompt + (case.new + 1) / 2)
        return self.shared_bytes + used * self.expert_bytes + cached * self.cache_bytes_a_token


def footprint_of(path: Path) -> Footprint:
    """Reads a GGUF file's header, and refuses a file that `generate` would refuse."""
    from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

    from tilewright._models.checkpoint import EMBEDDING, HEAD
    from tilewright._models.source import open_checkpoint

    checkpoint = open_checkpoint(path)
    config, sizes = checkpoint.config, {}
    for name, shape in checkpoint.shapes.items():
        elements, size = GGML_QUANT_SIZES[GGMLQuantizationType[checkpoint.types[name].upper()]]
        sizes[name] = math.prod(shape) // elements * size
    if HEAD in sizes:
        del sizes[EMBEDDING]
    expert_bytes = sum(size for name, size in sizes.items() if ".experts." in name)
    cached_elements = 2 * config.layers * config.kv_heads * config.head_dim
    return Footprint(
        file_bytes=path.stat().st_size,
        parameters=sum(map(math.prod, checkpoint.shapes.values())),
        is_quantized=not {*checkpoint.types.values()} <= {"f32", "f16", "bf16"},
        shared_bytes=sum(sizes.values()) - expert_bytes,
        expert_bytes=expert_bytes,
        active_share=config.experts.top_k / config.experts.count if config.experts else 0.0,
        cache_bytes_a_token=cached_elements * _CACHE_ELEMENT_BYTES,
    )
