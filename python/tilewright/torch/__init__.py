"""The operators as `torch.ops.tilewright.*`, which importing this registers."""

import torch as _torch

if not hasattr(_torch.library, "register_fake"):
    raise ImportError(f"torch is {_torch.__version__}; tilewright.torch needs 2.4 or later")

from tilewright.torch import _operators  # noqa: F401
from tilewright.torch._handles import handle
from tilewright.torch._threads import threads

__all__ = ["handle", "threads"]
