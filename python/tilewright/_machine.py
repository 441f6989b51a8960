"""What the commands say of the machine."""

import platform
from pathlib import Path
from typing import Any

import tilewright as tw


def describe() -> dict[str, Any]:
    return {"version": tw.__version__, "cpu": _cpu_name(), **tw.info()}


def summary(machine: dict[str, Any]) -> str:
    threads = machine["threads"]
    return f"{machine['cpu']}, {machine['isa']}, {threads} thread{'' if threads == 1 else 's'}"


def _cpu_name() -> str:
    """With its family and model, as virtual machines give many CPUs one name."""
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        lines = []
    fields = {
        key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)
    }
    if {"model name", "cpu family", "model"} <= fields.keys():
        return f"{fields['model name']} (family {fields['cpu family']}, model {fields['model']})"
    return platform.machine()
