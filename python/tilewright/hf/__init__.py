"""Runs transformers models on Tilewright's operators. It needs torch and transformers 5."""

import transformers as _transformers

if int(_transformers.__version__.partition(".")[0]) < 5:
    raise ImportError(
        f"transformers is {_transformers.__version__}; tilewright.hf needs 5 or later"
    )

from tilewright.hf import _pickled  # noqa: F401 (It registers how models are pickled.)
from tilewright.hf._accelerate import accelerate
from tilewright.hf._loading import from_pretrained
from tilewright.hf._report import Report

__all__ = ["Report", "accelerate", "from_pretrained"]
