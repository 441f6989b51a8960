"""Saves the pictures of plans and of the AI Core model."""

import os
from pathlib import Path
from typing import Any


def save(figure: Any, path: str | os.PathLike[str]) -> None:
    """As the suffix says, or else as PNG. Unless it is told the format, matplotlib would add a
    suffix, and so write a file that was not named."""
    figure.savefig(path, format=Path(path).suffix.removeprefix(".") or "png", dpi=110)
