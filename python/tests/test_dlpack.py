"""Masks and scales of types that only some libraries have, directly and through DLPack."""

import ml_dtypes
import numpy as np
import pytest
from reference import random

import tilewright as tw


class Foreign:
    """It has nothing but the protocol."""

    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


def test_a_boolean_mask_of_attention():
    q, k, v = random(3, 1, 2, 5, 8)
    mask = (random(5, 10) > 0)[:, ::-2].T
    for given in (mask, mask.astype(np.float32), np.broadcast_to(mask[0], (5, 5))):
        assert np.array_equal(tw.attention(q, k, v, Foreign(given)), tw.attention(q, k, v, given))
    with pytest.raises(TypeError, match="attn_mask has type int8"):
        tw.attention(q, k, v, Foreign(mask.astype(np.int8)))


def test_a_boolean_mask_of_an_epilogue():
    a, mask = random(5, 5), random(5, 5, seed=1) > 0
    for leaf, expected in [
        (Foreign(mask), mask),
        (Foreign(np.array(False)), False),
        (tw.expr.per_row(Foreign(mask[0])), mask[0, :, None]),
        (tw.expr.per_column(Foreign(mask[:, 0])), mask[:, 0]),
    ]:
        result = tw.matmul(a, a, epilogue=lambda acc, leaf=leaf: tw.expr.where(leaf, acc, 0))
        assert np.array_equal(result, np.where(expected, tw.matmul(a, a), 0))


@pytest.mark.parametrize("library", ["ml_dtypes", "torch", "dlpack"])
def test_scales_in_e8m0(library):
    def typed(codes, name):
        if library == "ml_dtypes":
            return codes.view(getattr(ml_dtypes, name, np.uint8))
        torch = pytest.importorskip("torch")
        tensor = torch.from_numpy(codes).view(getattr(torch, name))
        return tensor if library == "torch" else Foreign(tensor)

    codes = np.random.default_rng(0).integers(0, 120, (3, 64), np.uint8)
    exponents = np.array([[0, 127, 130], [100, 1, 200]], np.uint8).T
    scales = typed(exponents, "float8_e8m0fnu")
    for name in ("float8_e4m3fn", "float8_e5m2"):
        values = codes.view(getattr(ml_dtypes, name)).astype(np.float64)
        expected = (values * 2.0 ** (exponents.repeat(32, 1) - 127.0)).astype(np.float32)
        for pack in (tw.pack_mx, tw.pack_fp8):
            assert np.array_equal(pack(typed(codes, name), scales).dequantize(), expected)

    nibbles = codes[:, :32].reshape(3, 2, 16)
    packed = tw.pack_mx(typed(nibbles, "float4_e2m1fn_x2"), scales)
    assert np.array_equal(packed.dequantize(), tw.pack_mx(nibbles, exponents).dequantize())
