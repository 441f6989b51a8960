"""What `generate` and `hf.accelerate` share in packing a whole model."""

import ctypes


def vocabulary_format(format: str | None) -> str | None:
    """For the embedding and the output layer, where 4 bits would spoil every token."""
    return "q8_0" if format in ("q4_0", "int4", "mxfp4") else format


def return_freed_memory() -> None:
    """glibc would keep the dropped tensors' pages, which is as bad as a second copy."""
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    if trim is not None:
        trim(ctypes.c_size_t(0))
