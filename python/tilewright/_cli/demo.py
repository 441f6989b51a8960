import argparse
from dataclasses import asdict

from tilewright._cli.output import print_json, print_table
from tilewright._tools import demonstration, host

JOB = "run fused operators beside NumPy"
EXAMPLE = "tilewright demo"


def declare(parser: argparse.ArgumentParser) -> None:
    """Declares nothing, because this command has no arguments of its own."""


def run(options: argparse.Namespace) -> None:
    machine = host.describe()
    results = list(demonstration.comparisons())
    if options.json:
        print_json({"machine": machine, "rows": list(map(asdict, results))})
        return
    print(f"Fused operators beside NumPy's unfused ones, on {host.summary(machine)}")
    print_table(
        ["operator", "M×N×K", "ms", "NumPy ms", "speed-up", "error", "NumPy error"],
        (
            [
                *(row.operator, row.shape),
                *(f"{row.seconds * 1e3:.2f}", f"{row.numpy_seconds * 1e3:.2f}"),
                *(f"{row.speedup:.2f}×", f"{row.error:.1e}", f"{row.numpy_error:.1e}"),
            ]
            for row in results
        ),
    )
    print("An error is the largest difference from float64, over the largest element.")
