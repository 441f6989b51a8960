"""How the commands print."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

# Control characters other than tab and newline, and the surrogates that stand for invalid bytes.
_UNPRINTABLE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: object) -> str:
    """Makes a file's name or contents safe to print, since a terminal would obey escape codes."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], str(text))


def console() -> Console:
    return Console(markup=False, highlight=False, width=200)  # Never cut a figure short.


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, padding=(0, 0, 0, 1))
    for number, title in enumerate(header):
        table.add_column(title, justify="right" if number else "left")
    for row in rows:
        table.add_row(*map(printable, row))
    console().print(table)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def sizes(shape: Iterable[int | str]) -> str:
    return "×".join(map(str, shape))
