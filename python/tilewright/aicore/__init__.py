"""A model of the Ascend AI Core: it runs, checks and times an operator without the device.

Every time is an estimate. `emit` and `emit_attention` write a kernel as code for a device.
"""

from collections.abc import Mapping
from types import MappingProxyType

from tilewright import _native
from tilewright.aicore._distributed import OPERATORS, distributed, simulate_distributed
from tilewright.aicore._emit import (
    DeviceArray,
    DeviceAttention,
    DeviceLaunch,
    DeviceProduct,
    emit,
    emit_attention,
)
from tilewright.aicore._fused import (
    attention,
    ffn,
    linear,
    moe,
    paged_attention,
    simulate_attention,
    simulate_ffn,
    simulate_moe,
)
from tilewright.aicore._options import Options
from tilewright.aicore._products import matmul, simulate, tune
from tilewright.aicore._run import Run, Span, Tuned

__all__ = [
    "CALIBRATION",
    "CHIPS",
    "OPERATORS",
    "DeviceArray",
    "DeviceAttention",
    "DeviceLaunch",
    "DeviceProduct",
    "Options",
    "Run",
    "Span",
    "Tuned",
    "attention",
    "calibration",
    "distributed",
    "emit",
    "emit_attention",
    "ffn",
    "linear",
    "matmul",
    "moe",
    "paged_attention",
    "simulate",
    "simulate_attention",
    "simulate_distributed",
    "simulate_ffn",
    "simulate_moe",
    "tune",
]

CHIPS: tuple[str, ...] = tuple(_native._chip_names())


def calibration(chip: str) -> Mapping[str, float]:
    """Returns a chip's constants that were fitted to measured times."""
    return MappingProxyType(_native._chip_calibration(chip))


CALIBRATION = calibration(CHIPS[0])
"""Those of the Atlas A2."""
