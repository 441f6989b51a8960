"""Packs the tensors of one module of a quantised checkpoint, by the checkpoint's method."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

import tilewright as tw
from tilewright import _native

Tensors = Mapping[str, Any]
"""One module's, by the ends of their names."""

Config = Mapping[str, Any]


class Method(NamedTuple):
    markers: tuple[str, ...]
    """A module is quantised if it has a tensor with one of these endings."""

    others: tuple[str, ...]
    """The other endings that belong to its weight."""

    pack: Callable[[Tensors, Config], Any]


# Activations and caches are not quantised with fixed scales here, so these tensors are not needed.
UNUSED = (".input_scale", ".input_zero_point", ".activation_scale", ".k_scale", ".v_scale")


def _gptq(tensors: Tensors, config: Config) -> Any:
    return tw.pack_gptq(
        tensors[".qweight"],
        tensors[".qzeros"],
        tensors[".scales"],
        tensors.get(".g_idx"),
        bits=config["bits"],
        group_size=None if ".g_idx" in tensors else config.get("group_size"),
        checkpoint_format=config.get("checkpoint_format") or config.get("format") or "gptq",
    )


def _awq(tensors: Tensors, config: Config) -> Any:
    layout = str(config.get("version") or config.get("format") or "gemm").lower()
    if layout != "gemm" or config.get("bits", 4) != 4:
        raise ValueError(
            f"its layout is {layout}, of {config.get('bits')} bits; it must be gemm, of 4"
        )
    parts = (tensors[name] for name in (".qweight", ".qzeros", ".scales"))
    return tw.pack_awq(*parts, group_size=config.get("group_size"))


def _fp8(tensors: Tensors, config: Config) -> Any:
    scales = tensors.get(".weight_scale_inv", tensors.get(".weight_scale"))
    block = config.get("weight_block_size") if scales.ndim == 2 else None
    return tw.pack_fp8(tensors[".weight"], scales, block=block)


def _mx(elements: Any, exponents: Any) -> Any:
    """transformers multiplies these weights by floats, whereas `pack_mx` follows ggml."""
    return tw.pack_mx(elements, exponents).with_activations("float")


def _compressed_tensors(tensors: Tensors, config: Config) -> Any:
    for key in ("sparsity_config", "transform_config"):
        if (own := config.get(key)) and own.get("format") != "dense":
            raise ValueError(f"its checkpoint has a {key}, which is not supported")
    if ".weight_global_scale" in tensors:
        raise ValueError("it is NVFP4 with a global scale, which is not supported")
    weight, scale = (
        tensors[".weight" if ".weight" in tensors else ".weight_packed"],
        tensors[".weight_scale"],
    )
    if weight.dtype is torch.uint8:
        return _mx(weight, scale)
    schemes = [one.get("weights") or {} for one in config.get("config_groups", {}).values()]

    if bits := {one["num_bits"] for one in schemes if "num_bits" in one} - {4, 8}:
        raise ValueError(f"its checkpoint has weights of {min(bits)} bits; they must have 4 or 8")

    def agreed(key: str) -> Any:
        """Where the checkpoint's schemes differ, the tensors' shapes decide."""
        first, *rest = [one.get(key) for one in schemes] or [None]
        return first if all(one == first for one in rest) else None

    if weight.is_floating_point():
        if scale.dtype is torch.uint8:
            return _mx(weight, scale)
        return tw.pack_fp8(weight, scale, block=agreed("block_structure"))
    return tw.pack_compressed_tensors(
        weight,
        scale,
        tensors[".weight_shape"].tolist() if ".weight_shape" in tensors else None,
        tensors[".weight_zero_point"]
        if agreed("symmetric") is False
        else tensors.get(".weight_zero_point"),
        tensors.get(".weight_g_idx"),
        bits=agreed("num_bits"),
        group_size=agreed("group_size"),
    )


def _mxfp4(tensors: Tensors, _: Config) -> Any:
    """gpt-oss's experts, whose rows stay as the checkpoint has them."""
    return tw.PackedExperts(map(_mx, tensors["_blocks"], tensors["_scales"]))


METHODS = {
    "gptq": Method((".qweight",), (".qzeros", ".scales", ".g_idx"), _gptq),
    "awq": Method((".qweight",), (".qzeros", ".scales"), _awq),
    "fp8": Method((".weight_scale_inv", ".weight_scale"), (".weight",), _fp8),
    "compressed-tensors": Method(
        (".weight_scale",),
        (
            ".weight",
            *(
                f".weight_{one}"
                for one in ("packed", "shape", "zero_point", "g_idx", "global_scale")
            ),
        ),
        _compressed_tensors,
    ),
    "mxfp4": Method(("_blocks",), ("_scales",), _mxfp4),
}

_BY_ROW = ("data", "scales", "zero_points")


def join_rows(parts: Sequence[tw.PackedWeights]) -> tw.PackedWeights:
    """Returns one matrix with the rows of all the parts, which must be quantised alike."""
    fields = [_native._unpack(part) for part in parts]
    joined = fields[0] | {"n": sum(one["n"] for one in fields)}
    if any(one[key] != joined[key] for one in fields for key in joined.keys() - {"n", *_BY_ROW}):
        raise ValueError("an expert's gate and up projections differ in their format or groups")
    return _native._pack_published(
        **joined | {key: b"".join(one[key] for one in fields) for key in _BY_ROW}
    )
