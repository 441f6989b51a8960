"""What the commands say of the machine."""

from typing import Any

import tilewright as tw


def describe() -> dict[str, Any]:
    return {"version": tw.__version__, **tw.info()}


def summary(machine: dict[str, Any]) -> str:
    threads = machine["threads"]
    return f"{machine['cpu']}, {machine['isa']}, {threads} thread{'' if threads == 1 else 's'}"
