"""Fits each chip's constants to the published times of its products. It takes some minutes.

Copy what it prints into aicore/arch/chip.hpp, build, and run write_aicore.py. Attention and the
collectives are never fitted to.
"""

from collections.abc import Sequence

import numpy as np
from aicore_timings import Row, Vector, errors, other_rows, tuned_products
from numpy.typing import NDArray
from write_performance import DOCS, markdown_table, replace_section

# A first guess, and the most that is physically possible.
CONSTANTS = {
    "launch_microseconds": (4, np.inf),
    "cold_start_microseconds": (5, np.inf),
    "issue_cycles": (6, np.inf),
    "start_cycles": (20, np.inf),
    "latency_cycles": (500, np.inf),
    "gm_core_rate": (75, 256),
    "l2_core_rate": (140, 256),
    "gm_efficiency": (0.85, 1),
    "run_bytes": (80, np.inf),
    "unaligned_speed": (1 / 3, 1),
    "contention": (0.1, np.inf),
}

# The 950 has no cold start. Its rows are too alike to tell its other constants from the A2's.
OF_THE_950 = ("launch_microseconds", "run_bytes", "unaligned_speed")

# So few rows do not settle the constants. Moving one by a factor of e from its guess costs as much
# as this error in one row.
PULL = 0.1

# A row's weight halves at this error, so that a poor kernel does not bend the model.
OUTLIER = 0.15


class Fit:
    """Gauss-Newton on the logarithms of the times and of the constants in `names`."""

    def __init__(self, rows: Sequence[Row], names: Sequence[str], fixed: dict[str, float]) -> None:
        self.rows, self.names, self.fixed = rows, names, fixed
        self.guess, self.most = np.log([CONSTANTS[name] for name in names]).T
        self.point: Vector = self.guess
        self.misses = self.errors(rows, self.point)
        for _ in range(6):
            step = 0.15  # Smaller ones would see the noise of who reads what when.
            moved = [self.errors(rows, self.point + step * axis) for axis in np.eye(len(names))]
            self.slope: Vector = (np.array(moved) - self.misses).T / step
            self.point = self.point + 0.8 * (self.best(np.ones(len(rows), bool)) - self.point)
            self.misses = self.errors(rows, self.point)

    def constants(self, point: Vector) -> dict[str, float]:
        return dict(zip(self.names, np.exp(point).tolist(), strict=True))

    def errors(self, rows: Sequence[Row], point: Vector) -> Vector:
        return errors(rows, self.fixed | self.constants(point))

    def best(self, is_used: NDArray[np.bool_]) -> Vector:
        """Returns the best constants for some rows, if the errors keep their present slopes."""
        slope, point = self.slope[is_used], self.guess
        for _ in range(50):
            misses = self.misses[is_used] + slope @ (point - self.point)
            weights = (1 + (misses / OUTLIER) ** 2) ** -0.5
            matrix = np.vstack([weights[:, None] * slope, PULL * np.eye(len(point))])
            wanted = np.concatenate([weights * misses, PULL * (point - self.guess)])
            # A constant stays at its limit while the errors push it there.
            matrix[:, (point >= self.most) & (wanted @ matrix < 0)] = 0
            point = np.minimum(point - np.linalg.lstsq(matrix, wanted, rcond=None)[0], self.most)
        best: Vector = point
        return best

    def left_out(self) -> Vector:
        """Returns each row's error with the constants that are best without it."""
        others = ~np.eye(len(self.rows), dtype=bool)
        points = [self.best(is_used) for is_used in others]
        misses = [self.errors([row], point) for row, point in zip(self.rows, points, strict=True)]
        return np.expm1(np.concatenate(misses))


def print_constants(fit: Fit) -> None:
    for name, value in fit.constants(fit.point).items():
        print(f"{name} = {value:.3g}", flush=True)


def summary(what: str, misses: Vector) -> list[str]:
    sizes = np.abs(misses)
    return [what, f"{np.median(sizes):.1%}", f"{sizes.mean():.1%}", f"{sizes.max():.0%}"]


def main() -> None:
    rows = tuned_products()
    a2 = Fit(rows, list(CONSTANTS), {})
    print_constants(a2)
    table = [summary("each of the A2's rows", a2.left_out())]
    rows = [row for row in other_rows() if row.kind == "950 products" and not row.doubt]
    fixed = a2.constants(a2.point) | {"cold_start_microseconds": 0}
    print_constants(Fit(rows, OF_THE_950, fixed))
    misses = []
    for source in dict.fromkeys(row.source for row in rows):
        fit = Fit([row for row in rows if row.source != source], OF_THE_950, fixed)
        misses.append(fit.errors([row for row in rows if row.source == source], fit.point))
    table.append(summary("each source of the 950's rows", np.expm1(np.concatenate(misses))))
    header = ["left out of the fit in turn", "median error", "mean", "worst"]
    replace_section(DOCS / "aicore_figures.md", "left out", markdown_table(header, table))


if __name__ == "__main__":
    main()
