"""Writes small GGUF files of several of llama.cpp's architectures, with random weights."""

import gguf
import numpy as np

HIDDEN, INNER, HEADS, KV_HEADS, HEAD = 128, 192, 4, 2, 32
EXPERTS, LAYERS, VOCABULARY = 4, 2, 200

_ATTENTION = {
    "attn_norm.weight": (HIDDEN,),
    "attn_q.weight": (HEADS * HEAD, HIDDEN),
    "attn_k.weight": (KV_HEADS * HEAD, HIDDEN),
    "attn_v.weight": (KV_HEADS * HEAD, HIDDEN),
    "attn_output.weight": (HIDDEN, HEADS * HEAD),
}
_FFN = {
    "ffn_gate.weight": (INNER, HIDDEN),
    "ffn_up.weight": (INNER, HIDDEN),
    "ffn_down.weight": (HIDDEN, INNER),
}
_MOE = {name.replace(".", "_exps."): (EXPERTS, *shape) for name, shape in _FFN.items()} | {
    "ffn_gate_inp.weight": (EXPERTS, HIDDEN)
}
_ROUTING = {"expert_count": EXPERTS, "expert_used_count": 2, "expert_feed_forward_length": INNER}
_HEAD_NORMS = {"attn_q_norm.weight": (HEAD,), "attn_k_norm.weight": (HEAD,)}


def _norms(*names):
    return {f"{name}_norm.weight": (HIDDEN,) for name in names}


def _biases(tensors):
    matrices = {name: shape for name, shape in tensors.items() if len(shape) > 1}
    return {name.replace(".weight", ".bias"): shape[:-1] for name, shape in matrices.items()}


# Qwen3.5's gated delta rule, with 2 key heads and 4 value heads, and its gated attention.
_DELTA = _norms("attn") | {
    "attn_qkv.weight": (8 * HEAD, HIDDEN),
    "attn_gate.weight": (4 * HEAD, HIDDEN),
    "ssm_conv1d.weight": (8 * HEAD, 4),
    "ssm_dt.bias": (4,),
    "ssm_a": (4,),
    "ssm_beta.weight": (4, HIDDEN),
    "ssm_alpha.weight": (4, HIDDEN),
    "ssm_norm.weight": (HEAD,),
    "ssm_out.weight": (HIDDEN, 4 * HEAD),
}
_GATED = _ATTENTION | _HEAD_NORMS | {"attn_q.weight": (2 * HEADS * HEAD, HIDDEN)}

_MAMBA = _norms("attn") | {
    "ssm_in.weight": (4 * HIDDEN + 72, HIDDEN),
    "ssm_conv1d.weight": (2 * HIDDEN + 64, 4),
    "ssm_conv1d.bias": (2 * HIDDEN + 64,),
    "ssm_dt.bias": (8,),
    "ssm_a": (8, 1),
    "ssm_d": (8, 1),
    "ssm_norm.weight": (2, HIDDEN),
    "ssm_out.weight": (HIDDEN, 2 * HIDDEN),
}

FAMILIES = {
    "llama": ("llama", {}, [_ATTENTION | _FFN | _norms("ffn")]),
    "mixtral": ("llama", _ROUTING, [_ATTENTION | _MOE | _norms("ffn")]),
    "gemma": (
        "gemma2",
        {
            "attention.sliding_window": 16,
            "attn_logit_softcapping": 5.0,
            "final_logit_softcapping": 9.0,
        },
        [_ATTENTION | _FFN | _norms("post_attention", "ffn", "post_ffw")],
    ),
    "gpt-oss": (
        "gpt-oss",
        _ROUTING | {"attention.sliding_window": 16},
        [
            _ATTENTION
            | _MOE
            | _biases(_ATTENTION | _MOE)
            | _norms("post_attention")
            | {"attn_sinks.weight": (HEADS,)}
        ],
    ),
    "hybrid": (
        "qwen35",
        {
            "full_attention_interval": 2,
            "rope.dimension_count": 16,
            "rope.dimension_sections": [3, 3, 2, 0],
            "ssm.conv_kernel": 4,
            "ssm.inner_size": 4 * HEAD,
            "ssm.state_size": HEAD,
            "ssm.time_step_rank": 4,
            "ssm.group_count": 2,
        },
        [mixer | _FFN | _norms("post_attention") for mixer in (_DELTA, _GATED)],
    ),
    "mamba2": (
        "mamba2",
        {
            "ssm.conv_kernel": 4,
            "ssm.inner_size": 2 * HIDDEN,
            "ssm.state_size": 16,
            "ssm.time_step_rank": 8,
            "ssm.group_count": 2,
        },
        [_MAMBA],
    ),
}
"""The architecture, its own settings, and the shapes of each kind of layer, which take turns."""


def _finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_model(path, family, weights="F32"):
    architecture, settings, layers = FAMILIES[family]
    writer, random = gguf.GGUFWriter(path, architecture), np.random.default_rng(0)
    writer.add_tokenizer_model("no_vocab")
    common = {
        "vocab_size": VOCABULARY,
        "context_length": 2048,
        "block_count": LAYERS,
        "embedding_length": HIDDEN,
        "feed_forward_length": INNER,
        "attention.head_count": HEADS,
        "attention.head_count_kv": KV_HEADS,
        "attention.key_length": HEAD,
        "attention.value_length": HEAD,
        "attention.layer_norm_rms_epsilon": 1e-6,
    }
    adders = {int: writer.add_uint32, float: writer.add_float32, list: writer.add_array}
    for key, value in (common | settings).items():
        adders[type(value)](f"{architecture}.{key}", value)

    shapes = {"token_embd.weight": (VOCABULARY, HIDDEN)} | _norms("output")
    if family == "gpt-oss":
        shapes["output.weight"] = VOCABULARY, HIDDEN
    for number in range(LAYERS):
        shapes |= {f"blk.{number}.{name}": s for name, s in layers[number % len(layers)].items()}
    for name, shape in shapes.items():
        values = random.standard_normal(shape, np.float32)
        is_matrix = len(shape) > 1 and name.endswith("weight") and "norm" not in name
        values = values / np.float32(shape[-1] ** 0.5) if is_matrix else values / 4
        values = values + 1 if "norm" in name else -abs(values) if "ssm_a" in name else values
        is_packed = is_matrix and shape[-1] % 32 == 0 and "gate_inp" not in name
        kind = gguf.GGMLQuantizationType[weights if is_packed else "F32"]
        writer.add_tensor(name, gguf.quantize(values, kind), raw_dtype=kind)
    _finish(writer)
    return path


def write_adapter(path, family, rank=8):
    """Writes a LoRA adapter for every projection, of the experts too."""
    architecture, _, layers = FAMILIES[family]
    writer, random = gguf.GGUFWriter(path, architecture), np.random.default_rng(1)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", rank)
    for name, (*experts, n, k) in ((n, s) for n, s in layers[0].items() if len(s) > 1):
        for part, shape in ("a", (rank, k)), ("b", (n, rank)):
            values = random.standard_normal((*experts, *shape), np.float32) / 8
            writer.add_tensor(f"blk.0.{name}.lora_{part}", values)
    _finish(writer)
    return path
