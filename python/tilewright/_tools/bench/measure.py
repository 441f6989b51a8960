"""Runs a heat: checks every contender's result, races them, and gives the table's rows."""

from collections.abc import Sequence
from dataclasses import dataclass

from tilewright._tools.bench import limits
from tilewright._tools.bench.heat import Heat, Task
from tilewright._tools.bench.peers import Peer
from tilewright._tools.bench.race import Contender, Timing, race


@dataclass(frozen=True)
class Row:
    label: str
    shape: tuple[int, int, int]
    operations: int
    bytes_read: int
    ours: Timing
    peers: dict[str, Timing]
    """Each peer's fastest way, or else our variants."""

    peak: float
    """The peak rate, in operations a second."""

    bandwidth: float
    """The read bandwidth, in bytes a second."""

    @property
    def share_of_peak(self) -> float:
        return self.operations / self.peak / self.ours.seconds

    @property
    def share_of_bandwidth(self) -> float:
        return self.bytes_read / self.bandwidth / self.ours.seconds

    @property
    def share_of_limit(self) -> float:
        return max(self.share_of_peak, self.share_of_bandwidth)

    @property
    def speedup(self) -> float | None:
        """Our speed divided by the fastest peer's."""
        if not self.peers:
            return None
        return min(timing.seconds for timing in self.peers.values()) / self.ours.seconds


def _check(contender: Contender, problem: Task) -> None:
    contender.run(0, 1)
    if contender.result is None or not problem.is_solved_by(contender.result()):
        shape = "×".join(map(str, problem.shape))
        raise ValueError(f"{contender.name} gave a wrong result for {shape} in {problem.dtype}")


def measure(heat: Heat, peers: Sequence[Peer], rounds: int) -> list[Row]:
    entries = heat.prepare()
    problem = entries[-1].problem
    rivals = [contender for peer in peers for contender in peer.contenders(problem)]
    rivals += entries[-1].variants
    for entry in entries:
        _check(entry.contender, entry.problem)
    for rival in rivals:
        _check(rival, problem)

    peak, bandwidth = limits.peak(problem.dtype), limits.bandwidth()
    ours = [entry.contender for entry in entries]
    race(ours, [*rivals, peak.contender, bandwidth.contender], rounds)

    best: dict[str, Timing] = {}
    for rival in rivals:
        if rival.name not in best or rival.timing.seconds < best[rival.name].seconds:
            best[rival.name] = rival.timing
    return [
        Row(
            entry.contender.name,
            entry.problem.shape,
            entry.problem.operations,
            entry.problem.bytes_read,
            entry.contender.timing,
            best if entry.problem is problem else {},
            peak.rate,
            bandwidth.rate,
        )
        for entry in entries
    ]
