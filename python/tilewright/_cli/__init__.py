"""The `tilewright` command. Each subcommand is a module with JOB, EXAMPLE, `declare` and `run`.

`run` may return an exit code.
"""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

import tilewright as tw
from tilewright._cli import bench, demo, explain, generate, info, launch, profile, simulate, tune


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see --help)\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="tilewright", description=tw.__doc__, epilog="example: tilewright demo")
    parser.add_argument("--version", action="version", version=tw.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (info, demo, bench, explain, tune, profile, simulate, launch, generate):
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(
            name, help=module.JOB, description=module.JOB, epilog=f"example: {module.EXAMPLE}"
        )
        if module is not launch:
            command.add_argument("--json", action="store_true", help="print the figures as JSON")
        command.set_defaults(run=module.run)
        module.declare(command)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    if options.run in (tune.run, profile.run):  # They would overwrite that trace, and time it.
        os.environ.pop("TILEWRIGHT_TRACE", None)
    try:
        return options.run(options) or 0
    except BrokenPipeError:
        return 141
    except (ValueError, TypeError, MemoryError, OSError, tw.dist.CommError) as error:
        print(f"tilewright: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
