"""The keys of a GGUF file that describe the model and its sampling, as llama.cpp reads them."""

from collections.abc import Mapping
from typing import Any

from tilewright._models import rope
from tilewright._models.checkpoint import Config, Experts, Shape, check_architecture
from tilewright._models.sampling import Rules, Sampler
from tilewright._models.settings import Settings

# The tensors' shapes say the same as the first two. llama.cpp does not read the others for our
# architectures, though its converter may write them.
_HARMLESS_IN_ARCHITECTURE = (
    *("vocab_size", "expert_shared_feed_forward_length", "expert_group_used_count"),
    *("attention.layer_norm_epsilon", "attention.sliding_window", "rope.freq_base_swa"),
    *("rope.scaling.yarn_*", "rope.scaling.finetuned"),
)

# Where the file came from, and how it was made.
_HARMLESS = (
    *("general.*", "split.*", "quantize.*", "training.*", "imatrix.*"),
    *("mradermacher.*", "unsloth.*"),
)

_NEUTRAL_IN_ARCHITECTURE: dict[str, tuple[Any, ...]] = {
    "attention.causal": (True,),
    "pooling_type": (0,),
    "nextn_predict_layers": (0,),
    "expert_group_count": (0, 1),
    "expert_gating_func": (1,),
    "expert_weights_norm": (True,),
    "expert_weights_scale": (1,),
}

_USUAL_SAMPLERS = "penalties;dry;top_n_sigma;top_k;typ_p;top_p;min_p;xtc;temperature"


def harmless_keys(values: Settings) -> list[str]:
    architecture = values.get("general.architecture")
    return [*_HARMLESS, *(f"{architecture}.{name}" for name in _HARMLESS_IN_ARCHITECTURE)]


def _size_in_every_layer(values: Settings, name: str, default: int | None = None) -> int:
    """Reads a size that a file may give either once or for each layer."""
    sizes = values.get(name)
    if not isinstance(sizes, tuple):
        return values.size(name, default)
    if len(set(sizes)) != 1:
        values.refuse(name, "generate needs one size for all layers")
    return Settings(values.file, {name: sizes[0]}).size(name)


def config_of(values: Settings, shapes: Mapping[str, Shape]) -> Config:
    """Builds the config. The keys of `shapes` are the file's own tensor names."""
    if values.get("general.type") == "adapter":
        raise ValueError(f"{values.file} is an adapter; merge it into its model, and give that")
    if values.count("split.count") > 1:
        parts = values.get("split.count")
        raise ValueError(f"{values.file} is one of {parts} parts; merge them into one file")
    own = values.get("general.architecture")
    architecture = {"qwen3moe": "qwen3_moe"}.get(own, own)
    check_architecture(architecture)
    if architecture != "qwen3_moe" and values.count(f"{own}.expert_count"):
        values.refuse(
            f"{own}.expert_count",
            "it is a mixture of experts, as Mixtral is, and generate runs only those of qwen3moe",
        )
    for name, neutral in _NEUTRAL_IN_ARCHITECTURE.items():
        values.expect(f"{own}.{name}", *neutral)

    def rows(tensor: str, axis: int = 0) -> int:
        if tensor not in shapes:
            raise ValueError(f"the model has no tensor {tensor}")
        return shapes[tensor][axis]

    def size(name: str, default: int | None = None) -> int:
        return _size_in_every_layer(values, f"{own}.{name}", default)

    layers, hidden, heads = (
        size("block_count"),
        size("embedding_length"),
        size("attention.head_count"),
    )
    head_dim, context = size("attention.key_length", hidden // heads), size("context_length")
    for name in ("attention.value_length", "rope.dimension_count"):
        values.expect(f"{own}.{name}", head_dim)
    experts = None
    if architecture == "qwen3_moe":
        values.get(f"{own}.feed_forward_length")  # No layer has a dense FFN.
        intermediate = size("expert_feed_forward_length", rows("blk.0.ffn_down_exps.weight", -1))
        count = size("expert_count", rows("blk.0.ffn_gate_inp.weight"))
        experts = Experts(count, size("expert_used_count"), intermediate, True, range(layers))
    else:
        values.expect(f"{own}.expert_used_count", 0)
        intermediate = size("feed_forward_length", rows("blk.0.ffn_down.weight", -1))
    return Config(
        architecture,
        layers,
        hidden,
        intermediate,
        heads,
        size("attention.head_count_kv", heads),
        head_dim,
        rows("token_embd.weight"),
        context,
        values.number(f"{own}.attention.layer_norm_rms_epsilon"),
        *_rotation(values, f"{own}.rope", head_dim, context),
        # For Llama, the converter orders each head's rows so that a pair is two neighbours.
        interleaved=architecture == "llama",
        experts=experts,
    )


def _rotation(
    values: Settings, prefix: str, head_dim: int, context: int
) -> tuple[rope.Frequencies, float]:
    """Returns RoPE's frequencies and its table's scale. Scaling without a type is linear."""
    values.expect(f"{prefix}.scaling.type", "linear", "yarn", "none")
    kind, theta = values.get(f"{prefix}.scaling.type"), values.positive(f"{prefix}.freq_base", 1e4)
    older_factor = values.number(f"{prefix}.scale_linear", 0)
    factor = values.number(f"{prefix}.scaling.factor", older_factor) or 1
    trained = values.count(f"{prefix}.scaling.original_context_length") or context
    scale = values.number(f"{prefix}.scaling.attn_factor", 1)
    if kind == "yarn":
        return rope.yarn(head_dim, theta, factor, trained), scale * rope.yarn_scale(factor)
    return rope.plain(head_dim, theta) / (1 if kind == "none" else factor), scale


def rules_of(values: Settings, stops: frozenset[int]) -> Rules:
    def integer(name: str, default: int) -> int:
        return int(values.checked(name, default, lambda one: isinstance(one, int), "an integer"))

    prefix = "general.sampling"
    # Another order of samplers affects only sampling, unless it omits or postpones the penalty.
    order = values.get(f"{prefix}.sequence", _USUAL_SAMPLERS)
    values.expect(f"{prefix}.xtc_probability", 0)
    values.expect(f"{prefix}.mirostat", 0)
    window = integer(f"{prefix}.penalty_last_n", 64)
    penalty = values.positive(f"{prefix}.penalty_repeat", 1)
    if penalty != 1:
        values.expect(f"{prefix}.sequence", _USUAL_SAMPLERS)
    return Rules(
        stops,
        tuple(token for token in values.get("tokenizer.ggml.suppress_tokens", ()) if token >= 0),
        repetition_penalty=penalty if window else 1.0,
        penalty_window=max(window, 0),
        sampler=Sampler(
            top_k=max(integer(f"{prefix}.top_k", 0), 0),
            top_p=values.number(f"{prefix}.top_p", 1, most=1),
            min_p=values.number(f"{prefix}.min_p", 0, most=1),
            temperature_last=True,
        ),
        sampling_refusal=None
        if order == _USUAL_SAMPLERS
        else f"{values.file} has {prefix}.sequence",
    )
