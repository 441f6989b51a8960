"""Starts other processes of this installation.

The other modules here are run as scripts, and import only the standard library.
"""

import sys
from pathlib import Path

_FOLDER = Path(__file__).absolute().parent


def module_command(module: str) -> list[str]:
    """Like `python -m module` for a module of ours, without the current folder on sys.path.

    The new process honours PYTHONPATH and the user's site-packages if this one does.
    """
    inherited = {"-E": sys.flags.ignore_environment, "-s": sys.flags.no_user_site}
    flags = [flag for flag, is_set in inherited.items() if is_set]
    return [sys.executable, *flags, str(_FOLDER / "run_module.py"), module]


def supervisor_command() -> list[str]:
    """The supervisor does not import the package, so it starts fast and stays small."""
    return [sys.executable, "-I", "-S", str(_FOLDER / "supervisor.py")]
