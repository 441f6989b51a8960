"""What `generate` and `hf.accelerate` share in packing a whole model."""

import ctypes


def vocabulary_format(format: str | None) -> str | None:
    """Returns the format for the embedding and the head, where 4 bits would harm every token."""
    return "q8_0" if format in ("q4_0", "int4", "mxfp4") else format


def return_freed_memory() -> None:
    """Returns freed pages to the system. glibc would keep them, doubling the weights' memory."""
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    if trim is not None:
        trim(ctypes.c_size_t(0))
