"""The published times of Ascend devices, and the model's for the same work."""

import csv
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from write_performance import DOCS

import tilewright as tw

Vector = NDArray[np.float64]


class Row(NamedTuple):
    kind: str
    kernel: str
    operator: str
    shape: tuple[int, ...]
    options: dict[str, Any]
    microseconds: float
    source: str = ""
    doubt: str = ""
    """Why the time says little about the chip. Such a row is never fitted to."""

    def simulate(self, **more: Any) -> tw.aicore.Run:
        options = self.options | more
        if self.operator == "matmul":
            return tw.aicore.simulate(*self.shape, **options)
        if self.operator == "attention":
            return tw.aicore.simulate_attention(*self.shape, **options)
        m, n, k = self.shape
        return tw.aicore.simulate_distributed(self.operator, m, n, k, hidden=False, **options)


def _value(text: str) -> Any:
    if not text.replace("x", "").isdecimal():
        return text or None
    sizes = tuple(map(int, text.split("x")))
    return sizes if len(sizes) > 1 else sizes[0]


def _read(name: str) -> list[dict[str, str]]:
    with (DOCS / name).open() as file:
        return list(csv.DictReader(file))


def tuned_products() -> list[Row]:
    """The A2's products whose tiles and policies are known."""
    rows = []
    for row in _read("aicore_timings.csv"):
        own = {name: _value(text) for name, text in row.items() if name != "assumed"}
        shape, time = tuple(own.pop(name) for name in "mnk"), float(own.pop("microseconds"))
        own |= {"chip": "atlas-a2", "shuffle_k": bool(own["shuffle_k"])}
        rows.append(Row("A2 products, with their settings", "CATLASS", "matmul", shape, own, time))
    return rows


def other_rows() -> list[Row]:
    rows = []
    for row in _read("aicore_operator_timings.csv"):
        own = {
            name: _value(text) for name, text in (one.split("=") for one in row["options"].split())
        }
        own |= {name: True for name in ("split_tail", "through_ub") if name in own}
        own |= {"chip": row["chip"], "cores": int(row["cores"])}
        if activation := own.pop("activation", None):
            own["epilogue"] = getattr(tw.expr, activation)
        names = row["kind"], row["kernel"], row["operator"]
        time = float(row["microseconds"])
        rows.append(Row(*names, _value(row["shape"]), own, time, row["source"], row["doubt"]))
    return rows


def errors(rows: Sequence[Row], calibration: dict[str, float] | None = None) -> Vector:
    """Returns the logarithm of each modelled time over the device's."""

    def error(row: Row) -> float:
        return float(np.log(row.simulate(calibration=calibration).microseconds / row.microseconds))

    with ThreadPoolExecutor(tw.get_num_threads()) as pool:
        return np.array(list(pool.map(error, rows)))
