"""config.json and generation_config.json, after transformers has filled in and renamed keys."""

import math
from collections.abc import Iterable
from typing import Any

from tilewright._models import rope
from tilewright._models.checkpoint import Config, Experts
from tilewright._models.sampling import Rules, Sampler
from tilewright._models.settings import Settings, is_count

_BOOKKEEPING = (
    *("_*", "*_version", "*_token_id", "use_cache", "return_dict*", "output_past"),
    *("output_attentions", "output_hidden_states", "output_scores", "output_*logits"),
)

_HARMLESS_IN_CONFIG = (
    *_BOOKKEEPING,
    # transformers has moved these into rope_parameters, layer_types and sliding_window.
    *("rope_theta", "rope_scaling", "original_max_position_embeddings", "partial_rotary_factor"),
    *("use_sliding_window", "max_window_layers"),
    # Only training and other tasks read these.
    *("*dropout*", "initializer_range", "gradient_checkpointing", "router_aux_loss_coef"),
    *("id2label", "label2id", "num_labels", "problem_type", "finetuning_task", "prefix"),
    *("task_specific_params", "tie_encoder_decoder", "cross_attention_hidden_size", "is_decoder"),
    # These choose how the same function is computed.
    *("dtype", "torch_dtype", "*_implementation", "pretraining_tp", "chunk_size_feed_forward"),
    *("torchscript", "use_bfloat16", "tf_legacy_loss", "use_flash_attn*", "*_plan"),
    # These describe the model to other programs.
    *("architectures", "auto_map", "tokenizer_class", "name_or_path", "model_name"),
    *("is_llama_config", "transformers.js_config", "unsloth_*", "max_seq*_len*", "seq_length"),
)

_NEUTRAL_IN_CONFIG: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "is_causal": (True,),
    "is_encoder_decoder": (False,),
    "add_cross_attention": (False,),
    "pruned_heads": ({},),
    "per_layer_config": ({},),
    "rope_interleaved": (False,),
    "use_mrope": (False,),
    "bias": (False,),
}

# transformers reads each of these for some kinds of RoPE, and ignores it for the others.
_ROPE_KEYS = (
    *("type", "factor", "original_max_position_embeddings", "low_freq_factor", "high_freq_factor"),
    *("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
    "finetuned",
)

_HARMLESS_IN_GENERATION = (
    *_BOOKKEEPING,
    # --temperature decides whether to sample, and at what temperature.
    *("do_sample", "temperature"),
    # Only beam search reads these.
    *("early_stopping", "length_penalty", "diversity_penalty", "num_beam_groups"),
    # These choose how the same tokens are found.
    *("cache_config", "max_cache_len", "*compile*", "low_memory", "prefill_chunk_size"),
    *("*assistant*", "target_lookbehind", "prompt_lookup_num_tokens", "max_matching_ngram_size"),
    *("use_mtp", "speculation_type", "continuous_batching_config", "renormalize_logits"),
    # Logits that are not finite are an error here.
    "remove_invalid_values",
    # These describe the model to other programs.
    *("chat_format", "trust_remote_code", "attn_implementation"),
)

_NEUTRAL_IN_GENERATION: dict[str, tuple[Any, ...]] = {
    "num_beams": (1,),
    "num_return_sequences": (1,),
    "guidance_scale": (1,),
    "penalty_alpha": (0,),
    "encoder_repetition_penalty": (1,),
    "encoder_no_repeat_ngram_size": (0,),
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
    "token_healing": (False,),
    "forced_bos_token_id": (None,),
    "forced_eos_token_id": (None,),
    "stop_strings": ([],),
}

_NEUTRAL_IN_SAMPLING = {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None}


def config_of(values: Settings, generation_keys: Iterable[str]) -> Config:
    if values.get("quantization_config"):
        raise ValueError(
            f"{values.file} has a quantization_config: the model is quantised by another library; "
            "give its original, or a GGUF"
        )
    for name, neutral in _NEUTRAL_IN_CONFIG.items():
        values.expect(name, *neutral)

    hidden, heads = values.size("hidden_size"), values.size("num_attention_heads")
    head_dim, context = (
        values.size("head_dim", hidden // heads),
        values.size("max_position_embeddings"),
    )
    architecture, layers = values.get("model_type"), values.size("num_hidden_layers")
    _refuse_sliding_windows(values, architecture, context)
    config = Config(
        architecture,
        layers,
        hidden,
        values.size("intermediate_size"),
        heads,
        values.size("num_key_value_heads", heads),
        head_dim,
        values.size("vocab_size"),
        context,
        values.number("rms_norm_eps"),
        *_rotation(
            Settings(f"the RoPE in {values.file}", values.get("rope_parameters")), head_dim, context
        ),
        experts=_experts(values, layers) if architecture == "qwen3_moe" else None,
    )
    checked_with_the_tensors = (
        *("tie_word_embeddings", "transformers_weights"),
        *("attention_bias", "mlp_bias", "qkv_bias"),
    )
    values.refuse_unread([*_HARMLESS_IN_CONFIG, *checked_with_the_tensors, *generation_keys])
    return config


def biased_modules(resolved: Any) -> tuple[str, ...]:
    """Returns the name suffixes of the modules to which transformers gives a bias."""
    if resolved.model_type == "qwen2":
        return "q_proj", "k_proj", "v_proj"
    in_attention = ("q_proj", "k_proj", "v_proj", "o_proj") if resolved.attention_bias else ()
    in_mlp = resolved.model_type == "llama" and resolved.mlp_bias
    return in_attention + (("gate_proj", "up_proj", "down_proj") if in_mlp else ())


def _refuse_sliding_windows(values: Settings, architecture: str, context: int) -> None:
    """Refuses a sliding window, unless it spans the whole context and so hides nothing."""
    kinds, window = set(values.get("layer_types", ())), values.size("sliding_window", context)
    if kinds - {"full_attention", "sliding_attention"}:
        values.refuse("layer_types", "generate supports only full_attention")
    if window < context and (
        "sliding_attention" in kinds or architecture not in ("qwen2", "qwen3")
    ):
        values.refuse("sliding_window", "generate has no sliding window")


def _experts(values: Settings, layers: int) -> Experts:
    step, dense = values.size("decoder_sparse_step"), values.get("mlp_only_layers", ())
    return Experts(
        values.size("num_local_experts", values.get("num_experts")),
        values.size("num_experts_per_tok"),
        values.size("moe_intermediate_size"),
        values.flag("norm_topk_prob"),
        {layer for layer in range(step - 1, layers, step) if layer not in dense},
    )


def _rotation(values: Settings, head_dim: int, context: int) -> tuple[rope.Frequencies, float]:
    """Returns RoPE's frequencies and the scale of its table."""
    kind, theta = values.get("rope_type"), values.positive("rope_theta")
    if kind not in ("default", "linear", "dynamic", "llama3", "yarn"):
        raise ValueError(
            f"the model's RoPE is '{kind}'; it must be default, linear, dynamic, llama3 or yarn"
        )
    values.expect("partial_rotary_factor", 1)
    values.refuse_unread(_ROPE_KEYS)
    if kind in ("default", "dynamic"):  # Dynamic scaling begins only past the context's end.
        return rope.plain(head_dim, theta), 1.0
    if kind == "linear":
        return rope.plain(head_dim, theta) / values.positive("factor"), 1.0

    trained = values.size("original_max_position_embeddings")
    if kind == "llama3":
        low, high = values.positive("low_freq_factor"), values.positive("high_freq_factor")
        if low > high:
            values.refuse("low_freq_factor", "it must not be above high_freq_factor")
        return rope.llama3(head_dim, theta, values.positive("factor"), trained, low, high), 1.0

    factor = values.positive("factor", context / trained)
    mscale, mscale_all = values.number("mscale", 0), values.number("mscale_all_dim", 0)
    scale = rope.yarn_scale(factor)
    if mscale and mscale_all:
        scale = rope.yarn_scale(factor, mscale) / rope.yarn_scale(factor, mscale_all)
    frequencies = rope.yarn(
        head_dim,
        theta,
        factor,
        trained,
        beta_fast=values.number("beta_fast", 0) or 32,
        beta_slow=values.number("beta_slow", 0) or 1,
        truncate=values.flag("truncate", True),
    )
    return frequencies, values.number("attention_factor", scale)


def rules_of(values: Settings, vocabulary: int) -> Rules:
    """Builds the sampling rules from the keys of a `GenerationConfig`."""

    def is_tokens(value: Any) -> bool:
        return isinstance(value, list) and all(map(is_count, value))

    def is_sequence(value: Any) -> bool:
        return is_tokens(value) and max(value, default=vocabulary) < vocabulary

    def is_bias(value: Any) -> bool:
        is_pair = isinstance(value, list) and len(value) == 2
        return is_pair and is_sequence(value[0]) and isinstance(value[1], int | float)

    def tokens(name: str) -> tuple[int, ...]:
        one = values.get(name)
        return (
            (one,)
            if is_count(one)
            else tuple(values.checked(name, [], is_tokens, "tokens, which are numbers from 0"))
        )

    def listed(name: str, is_valid: Any, kind: str) -> Any:
        return values.checked(
            name, [], lambda many: isinstance(many, list) and all(map(is_valid, many)), kind
        )

    for name, neutral in _NEUTRAL_IN_GENERATION.items():
        values.expect(name, *neutral)
    if values.get("cache_implementation") == "quantized":
        values.refuse("cache_implementation", "generate has only the types of --cache")
    unsupported = [
        name for name, usual in _NEUTRAL_IN_SAMPLING.items() if values.get(name, usual) != usual
    ]
    stops = tokens("eos_token_id")
    pairs = listed("sequence_bias", is_bias, "pairs of some of the model's tokens and a number")
    bad_words = listed("bad_words_ids", is_sequence, "lists of the model's tokens")
    rules = Rules(
        frozenset(stops),
        tokens("suppress_tokens"),
        tokens("begin_suppress_tokens"),
        {tuple(sequence): bias for sequence, bias in pairs}
        | {tuple(word): -math.inf for word in bad_words if len(word) > 1 or word[0] not in stops},
        values.positive("repetition_penalty", 1),
        no_repeat_ngram_size=values.count("no_repeat_ngram_size"),
        min_length=values.count("min_length"),
        min_new_tokens=values.count("min_new_tokens") if "min_new_tokens" in values else None,
        max_length=values.size("max_length") if "max_length" in values else None,
        max_new_tokens=values.size("max_new_tokens") if "max_new_tokens" in values else None,
        sampler=Sampler(
            top_k=max(values.checked("top_k", 0, lambda k: isinstance(k, int), "an integer"), 0),
            top_p=values.number("top_p", 1, most=1),
            min_p=values.number("min_p", 0, most=1),
        ),
        sampling_refusal=f"{values.file} has {unsupported[0]}" if unsupported else None,
    )
    values.refuse_unread(_HARMLESS_IN_GENERATION)
    return rules
