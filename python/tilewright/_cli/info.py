import argparse

from tilewright import _machine
from tilewright._cli.output import print_json

JOB = "show the target, threads and caches"
EXAMPLE = "tilewright info --json"


def declare(parser: argparse.ArgumentParser) -> None:
    """It has no arguments of its own."""


def run(options: argparse.Namespace) -> None:
    machine = _machine.describe()
    if options.json:
        print_json(machine)
        return
    caches = (f"{level.upper()} {size >> 10} KiB" for level, size in machine["caches"].items())
    print(f"Tilewright {machine['version']}")
    print(f"CPU      {machine['cpu']}")
    print(f"Target   {machine['isa']} (this CPU runs {', '.join(machine['available_isas'])})")
    print(f"Threads  {machine['threads']}")
    print(f"Caches   {', '.join(caches)}")
