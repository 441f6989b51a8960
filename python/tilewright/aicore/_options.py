"""The options of the model, and how they reach the native side."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

_COMMUNICATION = ("interval", "comm_cores", "comm_swizzle", "payload", "link_gigabytes_a_second")

# Activations that are quantised already: their stored type, and the weights that they go with.
_QUANTISED = {
    "fp8_e4m3": ("float8_e4m3fn", "fp8_e4m3"),
    "fp8_e5m2": ("float8_e5m2", "fp8_e5m2"),
    "mxfp8": ("float8_e4m3fn", "mxfp8"),
    "mxfp4": ("uint8", "mxfp4"),
}


@dataclass(frozen=True)
class Options:
    """The keyword arguments that every function here takes. None leaves one to the model."""

    chip: str = "atlas-a2"
    cores: int | None = None
    """The number of cube cores. The default is 20 on the A2 and 32 on the 950."""

    layout_a: str | None = None
    """A's layout in GM: "row", "col", "zN" or "nZ". The default is the array's own, or "row"."""

    layout_b: str | None = None
    l1_tile: tuple[int, int, int] | None = None
    """An output block and the depth of one load: (128, 256, 256) for 16-bit types."""

    l0_tile: tuple[int, int, int] | None = None
    """The size of one multiply: (128, 256, 64) for that L1 tile."""

    swizzle: int | tuple[int, int] | None = (3, 0)
    pipeline: str = "pingpong"
    """One of "small", "pingpong", "preload", "preload_async", "resident_a" and "auto"; or
    "shuffle_k" or "padded", which are "preload" with that."""

    schedule: str = "data_parallel"
    shuffle_k: bool | None = None
    unit_flag: bool | None = None
    padding: bool | None = None
    hf32: bool = False
    stages: int | None = None
    """The number of stages in L1. Each buffer has from 1 to 4."""

    l0a_stages: int | None = None
    l0b_stages: int | None = None
    l0c_stages: int | None = None
    preload_stages: int | None = None
    """In a fused operator, the products by which the cube may run ahead of the vector cores."""

    epilogue: Callable[..., Any] | None = None
    """A function written with `tilewright.expr`, for the vector cores."""

    calibration: dict[str, float] | None = None
    """Values that override some of the chip's fitted constants."""

    sample: bool | None = None
    """False times all of a large operator, and not only its first waves of work."""

    interval: int | None = None
    """The most rows that one rank sends another between two barriers."""

    comm_cores: int | None = None
    """How many of a card's vector cores move rows. The default is all."""

    comm_swizzle: int | tuple[int, int] | None = None
    """The order in which they take chunks of rows and peers."""

    payload: str | None = None
    """With "exact", an operator that is only timed sends f32, as one that computes does."""

    link_gigabytes_a_second: float | None = None
    """The bandwidth of each direction of a link."""

    split_tail: bool = False
    """Cuts a plain product's last wave of blocks along M and N, so that no core is idle in it."""

    through_ub: bool = False
    """Passes a plain product's sums through the vector cores, even with no epilogue."""


FUSED = Options(pipeline="auto", schedule="auto")
"""The defaults of attention, FFN and MoE."""


def given_options(
    defaults: Options, options: dict[str, Any], *, is_distributed: bool = False
) -> dict[str, Any]:
    """Returns every field of Options."""
    for name in options.keys() - vars(defaults).keys():
        raise TypeError(f"there is no option '{name}'; the options are {', '.join(vars(defaults))}")
    for name in _COMMUNICATION:
        if options.get(name) is not None and not is_distributed:
            raise ValueError(f"{name} is for a distributed operator")
    return vars(defaults) | options


def split_activations(activations: Any, given: dict[str, Any]) -> Any:
    """Moves "fp8", which only a chip has, to the options. Returns what the CPU would be given."""
    if not isinstance(activations, str) or activations != "fp8":
        return activations
    given["fp8_activations"] = True
    return "auto"


def types_of(
    given: dict[str, Any],
    dtype: Any,
    out_dtype: Any,
    weights: str | None = None,
    activations: str = "auto",
) -> tuple[Any, ...]:
    """Returns the types of an operator that is only timed."""
    if isinstance(dtype, str) and dtype in _QUANTISED:
        dtype, usual = _QUANTISED[dtype]
        weights = weights or usual
    return dtype, out_dtype, weights, split_activations(activations, given)
