"""What the operators' fronts must heed while a Graph records."""

from typing import Any

import numpy as np

from tilewright import _native
from tilewright._ops.dlpack import is_tensor

_ADVICE = "give a contiguous array, of floats unless it holds indices"


def uncopied(converted: Any, given: Any, name: str) -> Any:
    """Returns `converted`. While a graph records it must be a view, or replays would be stale."""
    if converted is given or not _native._is_recording() or np.isscalar(given):
        return converted
    if is_tensor(converted):
        is_view = converted.data_ptr() == given.data_ptr()
    else:
        is_view = hasattr(given, "shape") and np.may_share_memory(converted, given)
    if not is_view and 0 not in converted.shape:
        raise ValueError(f"{name} would be copied, so replays would be stale; {_ADVICE}")
    return converted
