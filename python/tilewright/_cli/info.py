import argparse

from tilewright._cli.output import print_json
from tilewright._tools import host

JOB = "show the target, threads and caches"
EXAMPLE = "tilewright info --json"


def declare(parser: argparse.ArgumentParser) -> None:
    """Declares nothing, because this command has no arguments of its own."""


def run(options: argparse.Namespace) -> None:
    machine = host.describe()
    if options.json:
        print_json(machine)
        return
    caches = (f"{level.upper()} {size >> 10} KiB" for level, size in machine["caches"].items())
    print(f"Tilewright {machine['version']}")
    print(f"CPU      {machine['cpu']}")
    print(f"Target   {machine['isa']} (this CPU runs {', '.join(machine['available_isas'])})")
    print(f"Threads  {machine['threads']}")
    print(f"Caches   {', '.join(caches)}")
