"""Gives one module its fused `forward`, if `_recognize` knows its code."""

from typing import Any

from torch import nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from tilewright.hf import _activations, _fused, _packed, _recognize, _recurrent, _stock
from tilewright.hf._activations import activation_of
from tilewright.hf._adapters import projection_of
from tilewright.hf._encoders import Encoder
from tilewright.hf._families import EncoderForm, LatentForm, LayerForm
from tilewright.hf._layers import DecoderLayer
from tilewright.hf._mixin import Fused, fuse, stock_class
from tilewright.hf._parameter import PackedParameter
from tilewright.hf._recognize import is_like
from tilewright.hf._stored import FLOAT_TYPES

# Each family and class whose code a mixin stands in for. Other families have copies of them.
_MIXERS: dict[tuple[str, str], type[_recurrent.Mixer]] = {
    ("qwen3_5", "Qwen3_5GatedDeltaNet"): _recurrent.GatedDeltaNet,
    ("qwen3_next", "Qwen3NextGatedDeltaNet"): _recurrent.InterleavedGatedDeltaNet,
    ("mamba2", "Mamba2Mixer"): _recurrent.Mamba2Mixer,
}
_NORMS: dict[tuple[str, str], type[Fused]] = {
    ("llama", "LlamaRMSNorm"): _fused.RMSNorm,
    ("gpt_oss", "GptOssRMSNorm"): _fused.RMSNorm,
    ("gemma2", "Gemma2RMSNorm"): _fused.GemmaRMSNorm,
    ("qwen3_5", "Qwen3_5RMSNormGated"): _recurrent.NormThenGate,
    ("mamba2", "Mamba2RMSNormGated"): _recurrent.GateThenNorm,
}


def is_plain_parameter(weight: Any) -> bool:
    return type(weight) is nn.Parameter and weight.dtype in FLOAT_TYPES.values()


def is_embedding(module: Any) -> bool:
    known = stock_class(module) is nn.Embedding or is_like(
        module, "gemma2", "Gemma2TextScaledWordEmbedding"
    )
    return known and module.max_norm is None


def mixer_for(module: Any) -> type[_recurrent.Mixer] | None:
    known = _MIXERS.items()
    return next(
        (one for name, one in known if _recognize.calls_like(module, *name, one.functions)), None
    )


def experts_mixin(module: Any) -> type[_packed.Experts] | None:
    _activations.register()
    if is_like(module, "gpt_oss", "GptOssExperts"):
        return _packed.GptOssExperts
    is_known = is_like(module, "mixtral", "MixtralExperts") and activation_of(module.act_fn)
    return _packed.MixtralExperts if is_known else None


def why_weight_stays(model: Any, name: str) -> str | None:
    """Why this owner of a linear layer's weight needs it as a tensor."""
    module = model.get_submodule(name)
    parent, _, child = name.rpartition(".")
    if not name:
        return "it is the model itself"
    if stock_class(module) not in (nn.Linear, Conv1D) and not is_embedding(module):
        return f"its weight is shared with a {type(module).__name__}"
    if not is_plain_parameter(module.weight):
        return "its weight is not a plain parameter of floats"
    if not _stock.is_unobserved(module):
        return "it has hooks"
    if not _recognize.is_unpatched(stock_class(module), (functional, "linear")):
        return "its code is patched"
    owner = model.get_submodule(parent)
    if child == "kv_b_proj" and isinstance(_recognize.form_of_class(type(owner)), LatentForm):
        return "latent attention multiplies by it head by head"
    if _recognize.reads_weight(owner, child) and not mixer_for(owner):
        return "the model reads its weight"
    return None


def _replace_packed(module: Any) -> str | None:
    """Fuses a module whose weights are packed already."""
    own = module._parameters
    if isinstance(weight := own.get("weight"), PackedParameter):
        if is_embedding(module):
            fuse(module, _packed.Packed)
            return "rows of the packed output layer"
        if stock_class(module) in (nn.Linear, Conv1D):
            fuse(
                module,
                _packed.Conv1D if isinstance(module, Conv1D) else _packed.Linear,
                (functional, "linear"),
            )
            return f"packed linear, {weight.stored.format_name}"
    weights = [own.get(name) for name in _packed.EXPERT_WEIGHTS]
    if all(isinstance(one, PackedParameter) for one in weights) and (
        mixin := experts_mixin(module)
    ):
        fuse(module, mixin)
        return f"fused MoE, {weights[0].stored.format_name}"
    return None


def _replace_ffn(module: Any) -> str | None:
    mixin: type[Fused]
    if projection_of(module._modules.get("gate_proj")) and is_like(module, "llama", "LlamaMLP"):
        mixin, activation = _fused.GatedFfn, activation_of(module.act_fn)
    elif projection_of(module._modules.get("c_fc")) and is_like(module, "gpt2", "GPT2MLP"):
        mixin, activation = _fused.Gpt2Ffn, activation_of(module.act)
    else:
        return None
    if activation is None:
        return None
    fuse(module, mixin)
    return f"fused FFN, {activation}"


def _replace_whole(module: Any) -> str | None:
    """Fuses a decoder layer or an encoder, and registers the forms of their parts."""
    form = _recognize.form_of_class(stock_class(module))
    if not isinstance(form, LayerForm | EncoderForm) or getattr(form, "in_encoder", False):
        return None
    _, *parts = module.modules()
    for kind in set(map(type, parts)):
        _recognize.register_form(kind)
    if isinstance(form, EncoderForm):
        fuse(module, Encoder)
        return "fused encoder"
    names = [form.mixer] if isinstance(form.mixer, str) else form.mixer.values()
    if all(_stock.role_of(module._modules.get(name)) is None for name in names):
        return None
    fuse(module, DecoderLayer)
    return "fused layer"


def replace(module: Any) -> str | None:
    """Returns what the module has become, or None if it is unchanged. Its children come first."""
    _activations.register()
    if mixer := mixer_for(module):
        fuse(module, mixer, *_stock.globals_of(stock_class(module), *mixer.functions))
        return mixer.role
    for known, norm in _NORMS.items():
        if is_like(module, *known):
            fuse(module, norm)
            return norm.role
    if _recognize.is_layer_norm(module):
        fuse(module, _fused.LayerNorm, (functional, "layer_norm"))
        return "layer norm"
    return _replace_packed(module) or _replace_ffn(module) or _replace_whole(module)
