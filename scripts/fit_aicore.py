"""Fits the AI Core model's constants to docs/aicore_timings.csv. It takes about five minutes.

Copy what it prints into `Calibration` in aicore/arch/chip.hpp, build, and run write_aicore.py.
"""

import csv
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray
from write_performance import DOCS, replace_section

import tilewright as tw

Vector = NDArray[np.float64]

# A first guess, and the most that is physically possible.
CONSTANTS = {
    "launch_microseconds": (9, np.inf),
    "issue_cycles": (6, np.inf),
    "start_cycles": (20, np.inf),
    "latency_cycles": (600, np.inf),
    "gm_core_rate": (75, 256),
    "l2_core_rate": (140, 256),
    "gm_efficiency": (0.85, 1),
    "run_bytes": (80, np.inf),
    "unaligned_speed": (1 / 3, 1),
    "contention": (0.05, np.inf),
}
GUESS, MOST = np.log(list(CONSTANTS.values())).T

# Fifteen rows do not settle ten constants. Moving one by a factor of e from its guess costs as much
# as this error in one row.
PULL = 0.1


def read_rows() -> list[dict[str, str]]:
    with (DOCS / "aicore_timings.csv").open() as file:
        return list(csv.DictReader(file))


def simulate(row: dict[str, str], **options: Any) -> tw.aicore.Run:
    def numbers(column: str) -> tuple[int, ...] | None:
        return tuple(map(int, row[column].split("x"))) if row[column] else None

    options |= {name: numbers(name) for name in ("l1_tile", "l0_tile", "swizzle")}
    options |= {
        name: row[name] for name in ("dtype", "layout_a", "layout_b", "pipeline", "schedule")
    }
    m, n, k, cores, shuffle_k = (int(row[name]) for name in ("m", "n", "k", "cores", "shuffle_k"))
    return tw.aicore.simulate(m, n, k, cores=cores, shuffle_k=bool(shuffle_k), **options)


def errors(rows: Sequence[dict[str, str]], point: Vector) -> Vector:
    """Of each row, as a logarithm. So are the constants in `point`."""
    constants = dict(zip(CONSTANTS, np.exp(point).tolist(), strict=True))
    with ThreadPoolExecutor() as pool:
        times = list(pool.map(lambda row: simulate(row, calibration=constants).microseconds, rows))
    ratios: Vector = np.array(times) / [float(row["microseconds"]) for row in rows]
    return np.log(ratios)


def slopes(rows: Sequence[dict[str, str]], point: Vector) -> Vector:
    step = 0.15  # Smaller ones would see the noise of who reads what when.
    here = errors(rows, point)
    return (
        np.array([errors(rows, point + step * axis) - here for axis in np.eye(len(point))]).T / step
    )


def improved(rows: Sequence[dict[str, str]], point: Vector, slope: Vector) -> Vector:
    """Most of a step of Gauss-Newton."""
    matrix = np.vstack([slope, PULL * np.eye(len(point))])
    misses = np.concatenate([errors(rows, point), PULL * (point - GUESS)])
    moved: Vector = np.minimum(point - 0.7 * np.linalg.lstsq(matrix, misses, rcond=None)[0], MOST)
    return moved


def left_out_error(rows: list[dict[str, str]], number: int, slope: Vector) -> float:
    """The slopes are the model's own, and are not worked out again for each fit."""
    others, point = rows[:number] + rows[number + 1 :], GUESS
    for _ in range(5):
        point = improved(others, point, np.delete(slope, number, axis=0))
    return float(np.expm1(errors([rows[number]], point)[0]))


def main() -> None:
    rows, point = read_rows(), GUESS
    for _ in range(5):
        slope = slopes(rows, point)
        point = improved(rows, point, slope)
    for name, value in zip(CONSTANTS, np.exp(point), strict=True):
        print(f"{name} = {value:.3g}")
    print("errors:", np.expm1(errors(rows, point)).round(2), flush=True)

    left_out = np.abs([left_out_error(rows, number, slope) for number in range(len(rows))])
    text = (
        "With each row left out of the fit in turn, its error has a median of "
        f"{np.median(left_out):.1%},\n"
        f"a mean of {left_out.mean():.1%} and a worst of {left_out.max():.0%}."
    )
    print(text)
    replace_section(DOCS / "aicore_figures.md", "left out", text)


if __name__ == "__main__":
    main()
