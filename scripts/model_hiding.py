"""Writes what a model says is hidden on larger teams into docs/performance.md."""

import itertools
from collections.abc import Iterator

from write_performance import DOCS, markdown_table, replace_section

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


def cells(ranks: int, gigabits: int) -> Iterator[str]:
    compute = 2 * TOKENS * HIDDEN * INNER / ranks / OPERATIONS_A_SECOND
    yield f"{compute * 1e3:.1f}"
    for size, steps in OPERATORS.values():
        wire = steps * (size * TOKENS * HIDDEN * (1 - 1 / ranks) * 8e-9 / gigabits + LATENCY)
        messages = 2 * steps * (ranks - 1) * SECONDS_A_MESSAGE  # Each is acknowledged.
        shares = {n: hidden(compute, wire, messages, steps, n) for n in (4, 8, CLUSTERS)}
        best = max(shares, key=shares.__getitem__)
        other = f" ({shares[best]:.0%} with {best})" if best != CLUSTERS else ""
        yield f"{(wire + messages) * 1e3:.1f} ms, {shares[CLUSTERS]:.0%}{other}"


def main() -> None:
    teams = itertools.product((8, 64), (25, 200))
    rows = [[*map(str, team), *cells(*team)] for team in teams]
    header = ["ranks", "Gbit/s", "compute, ms", *(f"`{name}`" for name in OPERATORS)]
    replace_section(DOCS / "performance.md", "hiding", markdown_table(header, rows))


if __name__ == "__main__":
    main()
