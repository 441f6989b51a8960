"""What the layers of each family are made of.

A form names a module's children and attributes. It serves every class that has the same code as
the one that it is listed for, and so most families need no entry of their own.
"""

from collections.abc import Mapping
from typing import Literal, NamedTuple

Rotary = Literal["repeated", "single", "complex"]
"""How `position_embeddings` holds the angles: cosines and sines with two equal halves, or with one
of them, or complex numbers that rotate neighbouring elements."""


class AttentionForm(NamedTuple):
    functions: tuple[str, ...] = ("apply_rotary_pos_emb", "rotate_half")
    """The functions of its file that it calls."""

    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    output: str = "o_proj"
    head_size: str = "head_dim"
    head_norms: tuple[str, ...] = ()
    head_norms_if: str | None = None
    key_heads: str = "num_key_value_heads"
    """The attribute that counts them, if one projection gives the queries, keys and values."""

    rotary: Rotary | None = "repeated"
    rotated: str | None = "head_dim"
    """The attribute that says how much of a head is rotated. With None, the angles say."""

    scale: str | None = "scaling"
    softcap: str | None = None
    sinks: str | None = None
    gated: bool = False
    idle: tuple[str, ...] = ()
    """Here and below, these children must do nothing, as dropout does outside training."""


class LatentForm(NamedTuple):
    functions: tuple[str, ...]
    rotary: Rotary


class FfnForm(NamedTuple):
    up: str
    down: str
    activation: str
    idle: tuple[str, ...] = ()


class RouterForm(NamedTuple):
    renormalize: bool | str = True
    """A constant, or the attribute that says."""

    has_bias: bool = False
    grouping: Literal["none", "by maximum", "by sigmoid"] = "none"


class MoeForm(NamedTuple):
    router: str = "gate"
    shared: str | None = None
    shared_gate: str | None = None
    jitter: str | None = None
    returns_scores: bool = False


class NormNames(NamedTuple):
    input: str | None = None
    output: str | None = None
    sum: str | None = None


class LayerForm(NamedTuple):
    mixer: str | Mapping[str, str] = "self_attn"
    """The child, or the child for each value of `block_type`."""

    mixer_norms: NormNames = NormNames("input_layernorm")
    ffn: str | FfnForm | None = "mlp"
    ffn_norms: NormNames = NormNames("post_attention_layernorm")
    output: str | None = None
    """The mixer's last projection, if that is not the mixer's own child."""

    parallel: bool = False
    takes_scores: bool = False
    converts_input: bool = False
    """Whether it gives its input its first norm's type, and heeds `residual_in_fp32`."""

    may_call_ffn: bool = False
    """Whether it ends with x + ffn(norm(x)), so that the rest can be fused without the FFN."""

    in_encoder: bool = False
    """Whether it is fused only as part of its encoder, which removes the padding."""

    positional: tuple[str, ...] = ()
    """The arguments that its model passes by position, after the hidden states."""

    idle: tuple[str, ...] = ()
    parts: tuple[tuple[str, str], ...] = ()
    """Children that only pass values between others, and the role that each must have."""


class EncoderForm(NamedTuple):
    layers: str
    output_class: str
    parts: tuple[tuple[str, str], ...] = ()
    pooler: str | None = None
    final_norm: str | None = None
    rotary_embedding: str | None = None


_HEAD_NORMS = ("q_norm", "k_norm")
_SANDWICH = LayerForm(
    mixer_norms=NormNames("input_layernorm", "post_attention_layernorm"),
    ffn_norms=NormNames("pre_feedforward_layernorm", "post_feedforward_layernorm"),
)
_HYBRID = LayerForm({"linear_attention": "linear_attn", "full_attention": "self_attn"})
_SHARED = MoeForm(shared="shared_expert", shared_gate="shared_expert_gate")
_BERT = EncoderForm(
    "encoder.layer",
    "BaseModelOutputWithPoolingAndCrossAttentions",
    parts=(("encoder", "BERT's layers"),),
    pooler="pooler",
)

FORMS: dict[tuple[str, str], object] = {
    # Llama, Mistral, Qwen and Gemma.
    ("llama", "LlamaDecoderLayer"): LayerForm(may_call_ffn=True),
    ("llama", "LlamaAttention"): AttentionForm(),
    ("mistral", "MistralAttention"): AttentionForm(),
    ("qwen2", "Qwen2Attention"): AttentionForm(),
    ("qwen3", "Qwen3Attention"): AttentionForm(head_norms=_HEAD_NORMS),
    ("gemma2", "Gemma2DecoderLayer"): _SANDWICH,
    ("gemma2", "Gemma2Attention"): AttentionForm(softcap="attn_logit_softcapping"),
    ("gemma3", "Gemma3Attention"): AttentionForm(head_norms=_HEAD_NORMS),
    # Their mixtures of experts.
    ("mixtral", "MixtralDecoderLayer"): LayerForm(may_call_ffn=True),
    ("mixtral", "MixtralSparseMoeBlock"): MoeForm(jitter="jitter_noise"),
    ("mixtral", "MixtralTopKRouter"): RouterForm(),
    ("qwen2_moe", "Qwen2MoeSparseMoeBlock"): _SHARED,
    ("qwen3_moe", "Qwen3MoeSparseMoeBlock"): MoeForm(),
    ("qwen3_moe", "Qwen3MoeTopKRouter"): RouterForm("norm_topk_prob"),
    # gpt-oss.
    ("gpt_oss", "GptOssDecoderLayer"): LayerForm(takes_scores=True),
    ("gpt_oss", "GptOssAttention"): AttentionForm(
        ("apply_rotary_pos_emb", "_apply_rotary_emb"), rotary="single", sinks="sinks"
    ),
    ("gpt_oss", "GptOssMLP"): MoeForm("router", returns_scores=True),
    ("gpt_oss", "GptOssTopKRouter"): RouterForm(has_bias=True),
    # Phi.
    ("phi", "PhiDecoderLayer"): LayerForm(
        ffn_norms=NormNames("input_layernorm"), parallel=True, idle=("resid_dropout",)
    ),
    ("phi", "PhiAttention"): AttentionForm(
        output="dense",
        head_norms=("q_layernorm", "k_layernorm"),
        head_norms_if="qk_layernorm",
        rotated="rotary_ndims",
    ),
    ("phi", "PhiMLP"): FfnForm("fc1", "fc2", "activation_fn"),
    ("phi3", "Phi3DecoderLayer"): LayerForm(idle=("resid_attn_dropout", "resid_mlp_dropout")),
    ("phi3", "Phi3Attention"): AttentionForm(qkv=("qkv_proj",), rotated=None),
    ("phi3", "Phi3MLP"): FfnForm("gate_up_proj", "down_proj", "activation_fn"),
    # GPT-2.
    ("gpt2", "GPT2Block"): LayerForm(
        "attn",
        NormNames("ln_1"),
        FfnForm("mlp.c_fc", "mlp.c_proj", "mlp.act", idle=("mlp.dropout",)),
        NormNames("ln_2"),
        positional=("cache", "attention_mask", "encoder_hidden_states"),
        parts=(("mlp", "GPT-2 FFN"),),
    ),
    ("gpt2", "GPT2Attention"): AttentionForm(
        (),
        ("c_attn",),
        "c_proj",
        key_heads="num_heads",
        rotary=None,
        idle=("attn_dropout", "resid_dropout"),
    ),
    # DeepSeek.
    ("deepseek_v2", "DeepseekV2Attention"): LatentForm(("apply_rotary_emb",), "complex"),
    ("deepseek_v2", "DeepseekV2TopkRouter"): RouterForm(False, grouping="by maximum"),
    ("deepseek_v3", "DeepseekV3Attention"): LatentForm(
        ("apply_rotary_pos_emb", "apply_rotary_pos_emb_interleave", "rotate_half"), "repeated"
    ),
    ("deepseek_v3", "DeepseekV3MoE"): MoeForm(shared="shared_experts"),
    ("deepseek_v3", "DeepseekV3TopkRouter"): RouterForm("norm_topk_prob", grouping="by sigmoid"),
    # The hybrids. `_recurrent` has their mixers.
    ("qwen3_5", "Qwen3_5DecoderLayer"): _HYBRID,
    ("qwen3_next", "Qwen3NextDecoderLayer"): _HYBRID,
    ("qwen3_5_moe", "Qwen3_5MoeDecoderLayer"): _HYBRID,
    ("qwen3_5_moe", "Qwen3_5MoeTopKRouter"): RouterForm(),
    ("qwen3_5", "Qwen3_5Attention"): AttentionForm(
        head_norms=_HEAD_NORMS, rotated=None, gated=True
    ),
    ("mamba2", "Mamba2Block"): LayerForm(
        "mixer", NormNames("norm"), None, NormNames(), converts_input=True
    ),
    # BERT, RoBERTa and XLM-R.
    ("bert", "BertModel"): _BERT,
    ("bert", "BertEmbeddings"): "BERT's embeddings",
    ("bert", "BertEncoder"): "BERT's layers",
    ("bert", "BertLayer"): LayerForm(
        "attention.self",
        NormNames(sum="attention.output.LayerNorm"),
        FfnForm("intermediate.dense", "output.dense", "intermediate.intermediate_act_fn"),
        NormNames(sum="output.LayerNorm"),
        output="attention.output.dense",
        in_encoder=True,
        idle=("attention.output.dropout", "output.dropout"),
        parts=(
            ("attention", "BERT's attention"),
            ("attention.output", "add and norm"),
            ("intermediate", "activated linear"),
            ("output", "add and norm"),
        ),
    ),
    ("bert", "BertAttention"): "BERT's attention",
    ("bert", "BertOutput"): "add and norm",
    ("bert", "BertIntermediate"): "activated linear",
    ("bert", "BertSelfAttention"): AttentionForm(
        (), ("query", "key", "value"), head_size="attention_head_size", idle=("dropout",)
    ),
    # ModernBERT.
    ("modernbert", "ModernBertModel"): EncoderForm(
        "layers", "BaseModelOutput", final_norm="final_norm", rotary_embedding="rotary_emb"
    ),
    ("modernbert", "ModernBertEncoderLayer"): LayerForm(
        "attn", NormNames("attn_norm"), "mlp", NormNames("mlp_norm"), in_encoder=True
    ),
    ("modernbert", "ModernBertAttention"): AttentionForm(
        qkv=("Wqkv",), output="Wo", scale=None, idle=("out_drop",)
    ),
    ("modernbert", "ModernBertMLP"): FfnForm("Wi", "Wo", "act", idle=("drop",)),
}
"""By family and class. A string is the role of a module that only passes values between others."""
