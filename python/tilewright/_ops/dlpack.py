"""Reads the DLPack objects whose types the operators do not take as they are."""

import sys
from typing import Any

import numpy as np

from tilewright import _native

# Type names by DLPack's type code. The size in bits is appended to each.
_FAMILIES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}

# One-byte types, by DLPack's type code and lanes. A pair of 4-bit floats is taken as uint8.
_BYTE_TYPES = {
    (6, 1): "bool",
    (10, 1): "float8_e4m3fn",
    (12, 1): "float8_e5m2",
    (14, 1): "float8_e8m0fnu",
    (17, 2): "uint8",
}


def is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def as_known_array(value: Any, name: str) -> Any:
    """A DLPack object of another library as a read-only NumPy view, and anything else as it is.

    Such an object need not have a `dtype`, a shape or indexing.
    """
    if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack__") or is_tensor(value):
        return value
    import ml_dtypes  # Most programs never come here, and need not wait for it.

    raw, code, lanes = _native._view_dlpack(value, name)
    if code in _FAMILIES and lanes == 1:
        kind = f"{_FAMILIES[code]}{8 * raw.itemsize}"
    else:
        kind = _BYTE_TYPES.get((code, lanes), "") if raw.itemsize == 1 else ""
    dtype = getattr(np, kind, None) or getattr(ml_dtypes, kind, None)
    if dtype is None:
        raise TypeError(f"{name} has DLPack's type code {code}, which no operator takes")
    return raw.view(dtype)


def type_name(array: Any) -> str:
    """Returns the name of the element type, such as "bool", for NumPy and torch alike."""
    return str(getattr(array, "dtype", "")).removeprefix("torch.")


def as_bytes(array: Any) -> Any:
    """A uint8 view of a NumPy array or a tensor whose elements have one byte."""
    return array.view(sys.modules["torch"].uint8 if is_tensor(array) else np.uint8)
