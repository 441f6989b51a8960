"""FFN and MoE in float64, with tolerances from the operands."""

import math

import ml_dtypes
import numpy as np
from attention_reference import NARROW_WEIGHTS
from reference import ACTIVATIONS, wide


def values_of(weights):
    return wide(weights.dequantize() if hasattr(weights, "dequantize") else weights)


def _layer(x, error, weights, bias):
    weights, bias = values_of(weights), 0 if bias is None else wide(bias)
    rounding = 2.0**-23 * (math.sqrt(x.shape[-1]) + 2)
    sizes = (error + rounding * np.abs(x)) @ np.abs(weights).T
    return x @ weights.T + bias, sizes + rounding * np.abs(bias)


def exact_ffn(
    x, up, down, *, gate=None, activation="silu", gate_bias=None, up_bias=None, down_bias=None
):
    """The result and its tolerance. No activation has a slope above 1.2."""
    narrow = NARROW_WEIGHTS and x.dtype == ml_dtypes.bfloat16
    first, error = _layer(wide(x), 0, *((up, up_bias) if gate is None else (gate, gate_bias)))
    hidden, error = ACTIVATIONS[activation](first), 1.2 * error + 2.0**-21 * (1 + np.abs(first))
    if gate is not None:
        second, second_error = _layer(wide(x), 0, up, up_bias)
        hidden, error = (
            hidden * second,
            error * np.abs(second) + (np.abs(hidden) + error) * second_error,
        )
    return _layer(hidden, error + narrow * 2.0**-8 * np.abs(hidden), down, down_bias)


def exact_moe(x, gate_up, down, ids, weights, *, activation="silu", **biases):
    total, tolerance = np.zeros((2, len(x), values_of(down[0]).shape[0]))
    for expert in sorted(set(np.ravel(ids)) - {-1, len(down)}):
        gate, up = np.split(values_of(gate_up[expert]), 2)
        own = {name: bias[expert] for name, bias in biases.items() if bias is not None}
        result, error = exact_ffn(x, up, down[expert], gate=gate, activation=activation, **own)
        shares = np.where(ids == expert, wide(weights), 0)
        total += shares.sum(1, keepdims=True) * result
        tolerance += np.abs(shares).sum(1, keepdims=True) * (error + 2.0**-21 * np.abs(result))
    return total, tolerance
