"""Writes what a model says is hidden on larger teams into docs/figures/modelled."""

import itertools
from collections.abc import Iterator

from figure_files import FIGURES, Record, percent, write_records

TOKENS, HIDDEN, INNER, CLUSTERS = 1024, 8192, 28672, 16
OPERATIONS_A_SECOND = 3.2e12
LATENCY, SECONDS_A_MESSAGE = 5e-6, 1e-6
OPERATORS = {
    "all_gather_matmul": (2, 1),
    "matmul_reduce_scatter": (4, 1),
    "matmul_all_reduce": (4, 2),
}
"""The bytes of an element on the wire, and how many times it travels."""


def hidden(compute: float, wire: float, messages: float, steps: int, clusters: int) -> float:
    alone, busy = wire + messages, compute + clusters * messages
    fused = max(busy, wire) + min(steps / clusters, 1) * min(busy, wire)
    return (compute + alone - fused) / min(compute, alone)


def records(ranks: int, gigabits: int) -> Iterator[Record]:
    compute = 2 * TOKENS * HIDDEN * INNER / ranks / OPERATIONS_A_SECOND
    for operator, (size, steps) in OPERATORS.items():
        wire = steps * (size * TOKENS * HIDDEN * (1 - 1 / ranks) * 8e-9 / gigabits + LATENCY)
        messages = 2 * steps * (ranks - 1) * SECONDS_A_MESSAGE  # Each is acknowledged.
        shares = {n: hidden(compute, wire, messages, steps, n) for n in (4, 8, CLUSTERS)}
        best = max(shares, key=shares.__getitem__)
        yield {
            "operator": operator,
            "ranks": str(ranks),
            "link_gbits": str(gigabits),
            "compute_ms": f"{compute * 1e3:.1f}",
            "communication_ms": f"{(wire + messages) * 1e3:.1f}",
            "modelled_hidden_pct": percent(shares[CLUSTERS]),
            "best_clusters": str(best),
            "modelled_best_hidden_pct": percent(shares[best]),
        }


def main() -> None:
    teams = itertools.product((8, 64), (25, 200))
    every = [record for team in teams for record in records(*team)]
    write_records(FIGURES / "modelled" / "hiding.csv", every)


if __name__ == "__main__":
    main()
