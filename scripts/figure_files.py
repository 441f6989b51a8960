"""The CSV files in docs/figures, which have a line for each row of a benchmark."""

import csv
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

DOCS = Path(__file__).parents[1] / "docs"
FIGURES = DOCS / "figures"

Record = dict[str, str]

_LAST_COLUMNS = ("peak_gflops", "read_gbs", "cpu", "threads", "peers", "note")


def percent(share: float | None) -> str:
    return "" if share is None else str(round(100 * share))


def ratio(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}"


def rate(value: float) -> str:
    return f"{value:.{0 if value >= 100 else 1}f}"


def setting(machine: Mapping[str, Any], peers: Mapping[str, str] | None = None) -> Record:
    versions = "; ".join(map(" ".join, (peers or {}).items()))
    return {"cpu": machine["cpu"], "threads": str(machine["threads"]), "peers": versions}


def read_records(path: Path) -> list[Record]:
    """Empty cells are left out of the records."""
    if not path.exists():
        return []
    with path.open(newline="", encoding="utf-8") as file:
        return [{key: cell for key, cell in line.items() if cell} for line in csv.DictReader(file)]


def write_records(path: Path, records: list[Record]) -> None:
    """Columns that no record fills are left out, and those of the setting come last."""
    used = dict.fromkeys(key for record in records for key, cell in record.items() if cell)
    columns = [key for key in used if key not in _LAST_COLUMNS]
    columns += [key for key in _LAST_COLUMNS if key in used]
    path.parent.mkdir(exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, columns, extrasaction="ignore", lineterminator="\n")
        writer.writeheader()
        writer.writerows(records)


def merge_records(isa: str, name: str, records: Iterable[Record]) -> Path:
    """A record replaces the line with the same row, CPU and threads. All other lines stay."""
    path = FIGURES / isa / f"{name}.csv"
    merged = {
        (record["row"], record["cpu"], record["threads"]): record
        for record in (*read_records(path), *records)
    }
    write_records(path, list(merged.values()))
    return path
