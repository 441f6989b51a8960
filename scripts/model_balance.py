"""Writes the modelled balance of the schedules, over many shapes, into docs/figures/modelled."""

import numpy as np
from figure_files import DOCS, FIGURES, percent, ratio, write_records
from matplotlib.figure import Figure
from numpy.typing import NDArray

import tilewright as tw

SCHEDULES = ("data_parallel", "split_k", "tail_split_k", "stream_k")
WORKERS = (20, 64, 192)
SHAPES = np.exp(np.random.default_rng(0).uniform(np.log(128), np.log(8192), (4000, 3))).astype(int)


def plans(workers: int, schedule: str) -> list[tuple[float, float]]:
    """The balance and the cycles of each shape."""
    every = (
        tw.explain(
            m, n, k, workers=workers, tile=(128, 256, 256), schedule=schedule, pipeline="preload"
        )
        for m, n, k in SHAPES
    )
    return [(plan.balance, plan.cycles) for plan in every]


def study(workers: int) -> dict[str, NDArray[np.float64]]:
    return {schedule: np.array(plans(workers, schedule)).T for schedule in SCHEDULES}


def main() -> None:
    figure = Figure(figsize=(10, 3.3), layout="constrained")
    records = []
    for workers, axes in zip(WORKERS, figure.subplots(1, len(WORKERS), sharey=True), strict=True):
        results = study(workers)
        for schedule, (balance, cycles) in results.items():
            speedup = np.exp(np.log(results["data_parallel"][1] / cycles).mean())
            records.append(
                {
                    "workers": str(workers),
                    "schedule": schedule,
                    "mean_balance_pct": percent(balance.mean()),
                    "median_balance_pct": percent(float(np.median(balance))),
                    "shapes_from_90_pct": percent((balance >= 0.9).mean()),
                    "modelled_speedup": ratio(speedup),
                }
            )
            axes.plot(np.linspace(0, 100, len(balance)), 100 * np.sort(balance), label=schedule)
        axes.set(title=f"{workers} workers (modelled)", xlabel="% of shapes, worst first")
    figure.axes[0].set(ylabel="balance, %")
    figure.axes[0].legend(frameon=False)
    figure.savefig(DOCS / "balance.png", dpi=90)
    write_records(FIGURES / "modelled" / "balance.csv", records)


if __name__ == "__main__":
    main()
