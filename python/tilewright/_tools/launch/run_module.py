"""Runs a module of the installation that this file is in: run_module.py MODULE ARGUMENTS...

Python puts a script's folder on sys.path where `-m` would put the current folder. The option -P
does without both, but Python 3.10 lacks it.
"""

import importlib.util
import runpy
import sys
from pathlib import Path


def _import_package(init: Path) -> None:
    """Imports the package from that file, even if sys.path leads to another copy or to none."""
    found = importlib.util.find_spec("tilewright")
    if found and found.origin and Path(found.origin).resolve() == init.resolve():
        return  # The usual import also finds the parts that an editable install keeps elsewhere.
    spec = importlib.util.spec_from_file_location("tilewright", init)
    assert spec and spec.loader
    sys.modules["tilewright"] = package = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)


if __name__ == "__main__":
    script = Path(__file__)
    if Path(sys.path[0]) == script.resolve().parent:
        del sys.path[0]
    _import_package(script.parents[2] / "__init__.py")
    runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)
