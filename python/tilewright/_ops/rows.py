"""The norms and the rotary embedding."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from tilewright import _native
from tilewright._ops.formats import _integer
from tilewright._ops.recording import uncopied


@dataclass(frozen=True)
class RMSNorm:
    """`rms_norm`, as the `norm` of `linear`, `ffn`, `moe` or an operator of `dist`."""

    weight: Any = None
    eps: float = 1e-6
    bias: ClassVar[None] = None
    _centres: ClassVar[bool] = False
    _zero_centred: ClassVar[bool] = False


class ZeroCentredRMSNorm(RMSNorm):
    """Gemma's, which multiplies by 1 + weight."""

    _zero_centred = True


@dataclass(frozen=True)
class LayerNorm:
    """`layer_norm`, as the `norm` of `linear`, `ffn`, `moe` or an operator of `dist`."""

    weight: Any = None
    bias: Any = None
    eps: float = 1e-5
    _centres: ClassVar[bool] = True
    _zero_centred: ClassVar[bool] = False


def rms_norm(
    x: Any,
    weight: Any = None,
    eps: float = 1e-6,
    *,
    residual: Any = None,
    residual_out: Any = None,
    out: Any = None,
    out_dtype: Any = None,
) -> Any:
    """x / sqrt(mean(x²) + eps) * weight, along the last axis and in float32.

    With `residual`, it normalises x + residual, and returns (result, that sum). The sum has the
    residual's type, and `residual_out` may be `residual` itself.
    """
    return _native._normalize(x, RMSNorm(weight, eps), residual, residual_out, out, out_dtype)


def layer_norm(
    x: Any,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    *,
    residual: Any = None,
    residual_out: Any = None,
    out: Any = None,
    out_dtype: Any = None,
) -> Any:
    """(x - mean) / sqrt(variance + eps) * weight + bias. The rest is as in `rms_norm`."""
    norm = LayerNorm(weight, bias, eps)
    return _native._normalize(x, norm, residual, residual_out, out, out_dtype)


def rope_table(
    positions: int,
    rotary_dim: int,
    theta: float = 10000.0,
    *,
    frequencies: Any = None,
    scale: float = 1.0,
) -> NDArray[np.float32]:
    """[positions, rotary_dim]: each pair's cosine and then each pair's sine, times `scale`.

    Pair i turns by theta ** (-2i / rotary_dim) a position, unless `frequencies` says otherwise.
    """
    size = _integer(rotary_dim, "rotary_dim")
    if size < 0 or size % 2 != 0:
        raise ValueError(f"rotary_dim is {size}; it must be even, and at least 0")
    if frequencies is None and not theta > 0:
        raise ValueError(f"theta is {theta}; it must be positive")
    given = frequencies.tolist() if hasattr(frequencies, "tolist") else frequencies
    usual = given is None
    rates = np.asarray(theta ** (-np.arange(0, size, 2) / size) if usual else given, np.float64)
    if rates.shape != (size // 2,):
        raise ValueError(f"frequencies has shape {list(rates.shape)}; it must be [{size // 2}]")
    return _native._rope_table(positions, rates.tolist(), float(scale))


def rope(
    x: Any,
    positions: Any,
    table: Any,
    *,
    interleaved: bool = False,
    offset: int = 0,
    out: Any = None,
    out_dtype: Any = None,
) -> Any:
    """Rotates each head of x, which is [..., H, D], by its token's row of a `rope_table`.

    `positions` broadcasts to the leading axes. The table's width is rotated, from `offset` on. A
    pair is an element from each half of that, or two neighbours if `interleaved`. `out` may be `x`.
    """
    tokens = tuple(getattr(x, "shape", ()))[:-2]
    wide = positions
    try:
        if getattr(positions, "shape", None) != tokens:  # Broadcasting takes longer than one token.
            wide = np.broadcast_to(positions, tokens or np.shape(positions))
    except ValueError:
        raise ValueError(
            f"positions has shape {list(np.shape(positions))}; it must broadcast to "
            f"{list(tokens)}, the axes of x before its heads"
        ) from None
    positions = uncopied(wide, positions, "positions")
    return _native._rope(x, (positions, table, interleaved, offset), out, out_dtype)
