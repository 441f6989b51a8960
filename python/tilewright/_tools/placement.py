"""Which CPUs each rank of a host gets."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TypeVar

Core = list[int]
"""The CPUs that are one core's hardware threads."""

Node = list[Core]
_T = TypeVar("_T")


def read_nodes(cpus: Iterable[int], folder: Path = Path("/sys/devices/system/cpu")) -> list[Node]:
    """The NUMA nodes that those CPUs are in."""
    nodes: dict[str, dict[str, Core]] = defaultdict(lambda: defaultdict(list))
    for cpu in sorted(cpus):
        own = folder / f"cpu{cpu}"
        siblings = own / "topology" / "thread_siblings_list"
        node = next((path.name for path in own.glob("node[0-9]*")), "")
        nodes[node][siblings.read_text() if siblings.exists() else str(cpu)].append(cpu)
    return [list(cores.values()) for cores in nodes.values()]


def _split(items: Sequence[_T], parts: int) -> list[Sequence[_T]]:
    """Splits items into runs of nearly equal length. If there are too few, parts share an item."""
    starts = [part * len(items) // parts for part in range(parts + 1)]
    return [items[starts[part] : max(starts[part + 1], starts[part] + 1)] for part in range(parts)]


def deal(nodes: list[Node], ranks: int) -> list[list[int]]:
    """Assigns CPUs to the ranks.

    A rank spans NUMA nodes only if there are more nodes than ranks, and shares a core only if it
    must.
    """
    if ranks <= len(nodes):
        return [
            [cpu for node in own for core in node for cpu in core] for own in _split(nodes, ranks)
        ]
    shares: list[list[int]] = []
    for node, guests in zip(nodes, _split(range(ranks), len(nodes)), strict=True):
        units = node if len(guests) <= len(node) else [[cpu] for core in node for cpu in core]
        shares += [[cpu for unit in own for cpu in unit] for own in _split(units, len(guests))]
    return shares
