"""Quantising, and loading quantised checkpoints. This puts the arguments in the form that the
native loaders take. docs/quantisation.md has the layouts."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from tilewright import _native
from tilewright._native import PackedWeights
from tilewright._ops.dlpack import as_bytes, as_known_array, type_name
from tilewright._ops.experts import PackedExperts

_LARGEST = 1 << 62


def _integer(value: Any, name: str) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(
            f"{name} is of type {type(value).__name__}; it must be an integer"
        ) from None
    if abs(number) > _LARGEST:
        raise ValueError(f"{name} is {number}; it must be within 2^62")
    return number


def _optional(value: Any, name: str) -> int:
    """Converts an optional positive integer for the native side, which uses 0 for None."""
    if value is not None and _integer(value, name) == 0:
        raise ValueError(f"{name} is 0; it must be positive, or None")
    return 0 if value is None else _integer(value, name)


def _pair(value: Any, name: str) -> tuple[int, int]:
    if not hasattr(value, "__len__") or len(value) != 2:
        shown = (
            tuple(map(int, value)) if isinstance(value, np.ndarray) and value.ndim == 1 else value
        )
        raise ValueError(f"{name} is {shown!r}; it must be two integers, for one matrix's N and K")
    return _integer(value[0], name), _integer(value[1], name)


def _block(block: Any) -> tuple[int, int]:
    if block is None:
        return 0, 0
    rows, columns = _pair(block, "block")
    return _optional(rows, "block"), _optional(columns, "block")


def _is_plain(values: Any) -> bool:
    return isinstance(values, int | float | list | tuple | np.generic)


def _scales(scales: Any) -> Any:
    return np.asarray(scales, np.float32) if _is_plain(scales) else scales


def _widened_scales(scales: Any) -> Any:
    """Converts scales that may be copied. Those in e8m0 become float32, which is exact."""
    scales = as_known_array(scales, "scales")
    if type_name(scales) != "float8_e8m0fnu":
        return _scales(scales)
    return (
        scales.astype(np.float32) if isinstance(scales, np.ndarray | np.generic) else scales.float()
    )


def _zero_points(zero_points: Any) -> Any:
    if not (_is_plain(zero_points) or str(getattr(zero_points, "dtype", "")).endswith("int64")):
        return zero_points
    values = np.asarray(zero_points)
    if values.dtype.kind not in "iu" or values.itemsize == 1:
        return values
    if values.size and not -256 < values.min() <= values.max() < 256:
        raise ValueError("a zero point is out of range; it must be a value that a code can have")
    return np.asarray(values, np.int32)


def _words(words: Any) -> Any:
    is_unsigned = isinstance(words, np.ndarray) and words.dtype == np.uint32
    return words.view(np.int32) if is_unsigned else words


def _expert_count(count: int, name: str) -> int:
    if count > _native._most_experts:
        raise ValueError(
            f"{name} has {count} experts; it must have at most {_native._most_experts}"
        )
    return count


def _each_expert(weight: Any, pack_one: Callable[[Any], PackedWeights]) -> Any:
    if len(getattr(weight, "shape", ())) != 3:
        return pack_one(weight)
    count, n, k = weight.shape
    experts = range(_expert_count(count, "weight"))
    return PackedExperts((pack_one(weight[expert]) for expert in experts), (n, k))


def pack(weight: Any) -> Any:
    """Lays a [N, K] weight out for `linear`, in its own type. The array is not kept.

    That gives PackedWeights. Here and in `quantize`, [E, N, K] gives PackedExperts for `moe`.
    """
    return _each_expert(weight, _native._pack)


def quantize(weight: Any, format: str, *, group_size: int | None = None) -> Any:
    """Rounds a [N, K] weight to int8, int4, fp8, fp8_e5m2, mxfp4, mxfp8, q8_0 or q4_0.

    In the first four, `group_size` columns share a scale, or a whole row if it is -1. The default
    is 128 for int4, and a whole row for the others.
    """
    size = _optional(group_size, "group_size")
    return _each_expert(weight, lambda matrix: _native._quantize(matrix, format, size))


def pack_gguf(raw: Any, type: Any, shape: Any) -> Any:
    """A GGUF tensor's bytes, its type (such as "Q4_K") and its (N, K). The file lists K first.

    That gives PackedWeights, and (E, N, K) gives PackedExperts.
    """
    name = getattr(type, "name", type)
    is_buffer = isinstance(raw, bytes | bytearray | memoryview)
    data = np.frombuffer(raw, np.uint8) if is_buffer else np.asarray(raw)
    floats = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}.get(str(name).upper())
    if data.dtype.name not in ("uint8", "int8", floats):
        raise TypeError(f"raw has type {data.dtype}; for {name} it must be {floats or 'uint8'}")
    if hasattr(shape, "__len__") and len(shape) == 3:
        experts = _expert_count(_integer(shape[0], "shape"), "shape")
        if experts < 1 or data.size % experts != 0 or (data.ndim == 3 and len(data) != experts):
            raise ValueError(f"raw has shape {list(data.shape)}; it must hold {experts} experts")
        parts = data if data.ndim == 3 else data.reshape(experts, -1)
        return PackedExperts(pack_gguf(part, type, shape[1:]) for part in parts)
    n, k = _pair(shape, "shape")
    if data.ndim == 2 and n > 0 and len(data) != n:
        raise ValueError(
            f"raw has {len(data)} rows, but shape is ({n}, {k}); it must be (N, K), not (K, N)"
        )
    return _native._pack_gguf(np.ascontiguousarray(data).reshape(-1).view(np.uint8), name, n, k)


def pack_int8(
    weight: Any, scales: Any, zero_points: Any = None, *, block: tuple[int, int] | None = None
) -> PackedWeights:
    """(weight - zero_points) * scales, for a [N, K] weight of int8 or uint8.

    `scales` is one number, [N], [N, groups], or has one for each `block` of (rows, columns), which
    by default is (128, 128). `zero_points` is one number, or like `scales`.
    """
    return _native._pack_int8(
        weight, _widened_scales(scales), _zero_points(zero_points), _block(block)
    )


def pack_fp8(weight: Any, scales: Any, *, block: tuple[int, int] | None = None) -> PackedWeights:
    """weight * scales, for a [N, K] weight of float8_e4m3fn or float8_e5m2. See `pack_int8`."""
    return _native._pack_fp8(weight, _widened_scales(scales), _block(block))


def pack_mx(elements: Any, exponents: Any) -> PackedWeights:
    """MXFP8 from [N, K] 8-bit floats, or MXFP4 from [N, K / 2] or [N, K / 32, 16] uint8.

    `exponents` is [N, K / 32] of uint8 or float8_e8m0fnu. Experts are loaded one by one.
    """
    elements = as_known_array(elements, "elements")
    exponents = as_known_array(exponents, "exponents")
    if type_name(elements) == "float4_e2m1fn_x2":
        elements = as_bytes(elements)
    if type_name(exponents) == "float8_e8m0fnu":
        exponents = as_bytes(exponents)
    shape: Any = getattr(elements, "shape", ())
    if len(shape) == 3:
        elements = elements.reshape(shape[0], shape[1] * shape[2])
    return _native._pack_mx(elements, exponents)


def pack_gptq(
    qweight: Any,
    qzeros: Any,
    scales: Any,
    g_idx: Any = None,
    *,
    bits: int = 4,
    group_size: int | None = None,
    checkpoint_format: Literal["gptq", "gptq_v2"] = "gptq",
) -> PackedWeights:
    """A GPTQ layer's tensors. The keywords are as in its quantization_config."""
    sizes = _integer(bits, "bits"), _optional(group_size, "group_size")
    return _native._pack_gptq(
        _words(qweight), _words(qzeros), scales, g_idx, *sizes, checkpoint_format
    )


def pack_awq(
    qweight: Any, qzeros: Any, scales: Any, *, group_size: int | None = None
) -> PackedWeights:
    """An AWQ layer's tensors, in the 4-bit GEMM layout."""
    return _native._pack_awq(
        _words(qweight), _words(qzeros), scales, _optional(group_size, "group_size")
    )


def pack_compressed_tensors(
    weight: Any,
    weight_scale: Any,
    weight_shape: Any = None,
    weight_zero_point: Any = None,
    weight_g_idx: Any = None,
    *,
    bits: int | None = None,
    group_size: int | None = None,
) -> PackedWeights:
    """compressed-tensors' int32 `weight_packed` and `weight_shape`, or its int8 `weight`."""
    if "float8" in str(getattr(weight, "dtype", "")):
        raise TypeError("weight is of 8-bit floats; those are for pack_fp8")
    if weight_shape is None and not str(getattr(weight, "dtype", "")).endswith("int8"):
        raise ValueError("weight_shape is None; it must be given unless weight is int8")
    return _native._pack_compressed_tensors(
        _words(weight),
        _widened_scales(weight_scale),
        _pair(weight.shape if weight_shape is None else weight_shape, "weight_shape"),
        _words(weight_zero_point),
        weight_g_idx,
        _optional(bits, "bits"),
        _optional(group_size, "group_size"),
    )


@dataclass(frozen=True)
class QuantizedActivations:
    """(values - zero_points) * scales, as an `x` for `linear`.

    `values` is [..., K] of int8 or uint8. The others are one number, or [...] or [..., 1] for one
    to each token, or [..., groups] for one to each `group_size` columns.
    """

    values: Any
    scales: Any
    zero_points: Any = None
    group_size: int | None = None

    def __post_init__(self) -> None:
        shape = tuple(getattr(self.values, "shape", ()))

        def with_groups(array: Any) -> Any:
            own = tuple(getattr(array, "shape", ()))
            if len(own) < len(shape) - 1 and any(size != 1 for size in own):
                raise ValueError(
                    f"x's scales or zero points have shape {list(own)}; for values of "
                    f"{list(shape)} they must be one number, [...] or [..., groups]"
                )
            per_token = len(shape) > 1 and len(own) == len(shape) - 1
            return array[..., None] if per_token else array

        scales, zero_points = map(
            with_groups, (_widened_scales(self.scales), _zero_points(self.zero_points))
        )
        size = _optional(self.group_size, "group_size")
        groups = max((1, *getattr(array, "shape", ()))[-1] for array in (scales, zero_points))
        if size == 0 and groups > 1 and shape:
            size = _native._implied_group_size(shape[-1], groups)
        known = {
            "scales": scales,
            "zero_points": zero_points,
            "group_size": None if size in (0, -1) else size,
        }
        for name, value in known.items():
            object.__setattr__(self, name, value)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.values.shape)


def quantize_activations(
    x: Any, format: Literal["int8", "int4"] = "int8", *, group_size: int = 32
) -> QuantizedActivations:
    """Quantises `x` once for several calls of `linear`. A `group_size` of -1 is a whole token."""
    size = _optional(group_size, "group_size")
    values, scales = _native._quantize_activations(x, format, size)
    return QuantizedActivations(values, scales, group_size=group_size)
