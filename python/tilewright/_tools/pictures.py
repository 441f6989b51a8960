"""Saves the pictures of plans and of the AI Core model."""

import os
from pathlib import Path
from typing import Any


def save(figure: Any, path: str | os.PathLike[str]) -> None:
    """Saves a figure in the format that the suffix names, or else as PNG.

    Without an explicit format, matplotlib would add a suffix and so write a different file.
    """
    figure.savefig(path, format=Path(path).suffix.removeprefix(".") or "png", dpi=110)
