"""Times the contenders for one model in turn, so that changes in the machine affect them alike."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median

from tilewright._tools.bench import limits
from tilewright._tools.bench.model.cases import LONG_PROMPT, Case, Run, Speeds
from tilewright._tools.bench.model.processes import ContenderError
from tilewright._tools.bench.model.report import OURS, peer_of

Samples = dict[Case, dict[str, list[float]]]
"""For each case, each contender's tokens a second in each of its rounds."""

_CLOSE = 0.85
"""A peer's mode is dropped if its first round is under this share of that peer's best mode."""


def _read_rates() -> list[float]:
    ceiling = limits.bandwidth()
    for _ in range(3):
        ceiling.contender.sample()
    return [ceiling.units / seconds for seconds in ceiling.contender.samples]


@dataclass
class WithBandwidth:
    """A contender around whose rounds the read bandwidth is measured."""

    run: Run
    bandwidths: dict[Case, list[float]] = field(default_factory=dict)
    """The bytes a second in each round of each case."""

    def __call__(self, cases: Sequence[Case]) -> Speeds:
        before = _read_rates()
        speeds = self.run(cases)
        bandwidth = median(before + _read_rates())
        for case in speeds:
            self.bandwidths.setdefault(case, []).append(bandwidth)
        return speeds


def _worth_repeating(name: str, samples: Samples) -> list[Case]:
    """Returns the cases of every pass in which this mode is close to its peer's best in a phase."""

    def is_close(speeds: dict[str, list[float]]) -> bool:
        modes = [speeds[other][0] for other in speeds if peer_of(other) == peer_of(name)]
        return name in speeds and speeds[name][0] >= _CLOSE * max(modes)

    close = {case.prompts for case, speeds in samples.items() if is_close(speeds)}
    return [case for case in samples if case.prompts in close]


def race(
    contenders: Mapping[str, Run],
    cases: Sequence[Case],
    rounds: int,
    *,
    announce: Callable[[str], object],
    note: Callable[[str], object],
) -> Samples:
    """Long prompts take a third of the rounds. A peer that fails is left out, with a note."""
    samples: Samples = {case: {} for case in cases}
    wanted = {name: list(cases) for name in contenders}
    names = list(contenders)
    for number in range(rounds):
        with_long = number < math.ceil(rounds / 3)
        turn = number % len(names)
        for name in names[turn:] + names[:turn]:
            own = [case for case in wanted[name] if with_long or case.prompt < LONG_PROMPT]
            if not own:
                continue
            announce(f"round {number + 1}/{rounds}: {name}")
            try:
                for case, speed in contenders[name](own).items():
                    samples[case].setdefault(name, []).append(speed)
            except ContenderError as error:
                if name.startswith(OURS):
                    raise
                note(f"{name} is left out, because {error}")
                wanted[name] = []
        if number == 0:
            wanted = {name: _worth_repeating(name, samples) for name in names}
    return samples
