"""The `tilewright` command. Each subcommand is a module with JOB, EXAMPLE, `declare` and `run`.

`run` may return an exit code.
"""

import argparse
import importlib
import io
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

import tilewright as tw
from tilewright._cli.output import printable

_COMMANDS = (
    "info",
    "demo",
    "bench",
    "explain",
    "tune",
    "profile",
    "simulate",
    "emit",
    "launch",
    "generate",
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {printable(message)} (see --help)\n")


def _parser(names: Sequence[str]) -> argparse.ArgumentParser:
    parser = _Parser(prog="tilewright", description=tw.__doc__, epilog="example: tilewright demo")
    parser.add_argument("--version", action="version", version=tw.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in names:
        module = importlib.import_module(f"{__name__}.{name}")
        command = commands.add_parser(
            name, help=module.JOB, description=module.JOB, epilog=f"example: {module.EXAMPLE}"
        )
        if name != "launch":
            command.add_argument("--json", action="store_true", help="print the figures as JSON")
        command.set_defaults(run=module.run)
        module.declare(command)
    return parser


def _run(arguments: Sequence[str] | None) -> int:
    words = sys.argv[1:] if arguments is None else arguments
    name = words[0] if words else None
    # Importing every command would take longer than loading a small model.
    options = _parser([name] if name in _COMMANDS else _COMMANDS).parse_args(words)
    # These two would overwrite that trace, and tracing would slow what they time.
    if name in ("tune", "profile"):
        os.environ.pop("TILEWRIGHT_TRACE", None)
    if arguments is None and name in ("generate", "tune"):
        # These read a model's files with transformers, which would spend seconds loading torch.
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    return options.run(options) or 0


def _discard_output() -> None:
    """Python flushes both streams as it exits, and would report a failed write again."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command. Without `arguments`, it reads sys.argv and assumes it owns the process."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # Its encoding may lack a character.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        try:
            return _run(arguments)
        finally:
            print(end="", flush=True)
    except BrokenPipeError:
        _discard_output()
        return 141
    except (ValueError, TypeError, MemoryError, OSError, tw.dist.CommError) as error:
        print(f"tilewright: {printable(error)}", file=sys.stderr)
        _discard_output()
        return 1
    except KeyboardInterrupt:
        return 130
