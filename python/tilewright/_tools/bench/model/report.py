"""The results of the `model` and `plugin` suites as tables, and beside their targets."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from statistics import median
from typing import Any

from tilewright._tools.bench.model.cases import LONG_PROMPT, Case
from tilewright._tools.bench.model.footprint import Footprint
from tilewright._tools.bench.race import Timing
from tilewright._tools.bench.targets import RATIO, SHARE, Target

OURS = "Tilewright"
Table = tuple[list[str], list[list[str]]]


def peer_of(contender: str) -> str:
    """A contender's name is its peer's, followed by a comma and the mode if there are several."""
    return contender.partition(",")[0]


def half_spread(samples: Sequence[float]) -> float:
    """Half the interquartile range, as a share of the median."""
    return Timing.of(samples).spread / 2


def with_spread(samples: Sequence[float], digits: int) -> str:
    spread = f" ±{half_spread(samples):.0%}" if len(samples) > 1 else ""
    return f"{median(samples):.{digits}f}{spread}"


@dataclass(frozen=True)
class Row:
    model: str
    case: Case
    samples: dict[str, list[float]]
    """Each contender's tokens a second in each of its rounds."""

    footprint: Footprint | None = None
    """That of the GGUF file. The rows of `accelerate` have no file, and no target."""

    bandwidths: list[float] = field(default_factory=list)
    """The bytes a second that could be read in each of our rounds."""

    @property
    def label(self) -> str:
        return f"{self.model} {self.case.label}"

    def speed(self, name: str = OURS) -> float:
        return median(self.samples[name])

    def cell(self, name: str = OURS) -> str:
        return with_spread(self.samples[name], 0 if self.speed(name) >= 100 else 1)

    @property
    def best_modes(self) -> dict[str, str]:
        """Each peer's fastest mode, among those that ran for the most rounds."""
        names = [name for name in self.samples if name != OURS]
        ranked = sorted(names, key=lambda name: (len(self.samples[name]), self.speed(name)))
        return {peer_of(name): name for name in ranked}

    @property
    def speedup(self) -> float | None:
        fastest = max(map(self.speed, self.best_modes.values()), default=None)
        return self.speed() / fastest if fastest else None

    @property
    def share_of_bandwidth(self) -> float | None:
        """The rate at which decoding reads what it must, beside the bandwidth of the same round."""
        if self.footprint is None or not self.case.decodes:
            return None
        bytes_a_token = self.footprint.step_bytes(self.case) / self.case.sequences
        rounds = zip(self.samples[OURS], self.bandwidths, strict=True)
        return median(speed * bytes_a_token / bandwidth for speed, bandwidth in rounds)

    def targets(self, isa: str) -> Iterator[Target]:
        if (footprint := self.footprint) is None:
            return
        if not self.case.decodes:
            what, least = (
                ("Quantised prompts", 1.6) if footprint.is_quantized else ("Float prompts", 1.15)
            )
        elif self.case.sequences > 1:
            what, least = f"Decoding {self.case.sequences} sequences", 1.6
        elif self.case.prompt >= LONG_PROMPT:
            what, least = "Decoding after a long prompt", 1.6
        else:
            what, least = "Decoding one sequence", 1.3 if isa == "avx2" else 1.05
            is_light = footprint.expert_bytes > 0 or footprint.parameters < 1e9
            models, share = ("a small or MoE", 0.85) if is_light else ("a large dense", 0.9)
            reached = self.share_of_bandwidth or 0.0
            yield Target(f"{what} of {models} model: lowest share of reads", reached, share, SHARE)
        if self.speedup is not None:
            yield Target(f"{what}: worst beside the fastest peer", self.speedup, least, RATIO)


class PluginRow(Row):
    """A row of llama.cpp with the plug-in. Its speed-up is over llama.cpp without."""

    def beside(self, peer: str) -> float | None:
        mode = self.best_modes.get(peer)
        return self.speed() / self.speed(mode) if mode else None

    @property
    def speedup(self) -> float | None:
        return self.beside("llama.cpp")

    def targets(self, isa: str) -> Iterator[Target]:
        if not self.case.decodes:
            what, least = "Prompts", 2.2
        elif self.case.sequences > 1 or self.case.prompt >= LONG_PROMPT:
            what, least = "Decoding a batch, or after a long prompt", 1.6
        else:
            what, least = "Decoding one sequence", 1.05
        if self.speedup is not None:
            yield Target(f"{what}: worst beside llama.cpp", self.speedup, least, RATIO)
        if (lead := self.beside("ik_llama.cpp")) is not None:
            yield Target("Worst beside ik_llama.cpp", lead, 1, RATIO)


@dataclass(frozen=True)
class Start:
    """From starting `tilewright generate` as a new process to its first token."""

    model: str
    seconds: list[float]
    file_bytes: int
    weight_bytes: int
    """The size of the packed weights."""

    peak_bytes: int
    """The largest resident memory of any round."""

    @staticmethod
    def label_of(model: str) -> str:
        return f"{model} start"

    @property
    def allowed_seconds(self) -> float:
        return 0.5 + self.file_bytes / 1e9

    def targets(self) -> Iterator[Target]:
        time = median(self.seconds) / self.allowed_seconds
        memory = self.peak_bytes / self.weight_bytes
        yield Target("Start: worst beside 0.5 s + 1 s a GB", time, 1, RATIO, is_ceiling=True)
        yield Target("Start: most memory beside the weights", memory, 1.2, RATIO, is_ceiling=True)

    def cells(self) -> list[str]:
        return [
            self.label_of(self.model),
            with_spread(self.seconds, 2),
            f"{self.allowed_seconds:.2f}",
            *(f"{size / 1e6:.0f}" for size in (self.weight_bytes, self.peak_bytes)),
            f"{self.peak_bytes / self.weight_bytes:.2f}",
        ]


@dataclass(frozen=True)
class ModelReport:
    machine: dict[str, Any]
    peers: dict[str, str] = field(default_factory=dict)
    """Names and versions."""

    rows: list[Row] = field(default_factory=list)
    starts: list[Start] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    suite: str = "model"

    def tables(self) -> Iterator[Table]:
        peers = sorted({peer for row in self.rows for peer in row.best_modes})

        def cells(row: Row) -> list[str]:
            modes = row.best_modes
            return [
                row.label,
                row.cell(),
                *(row.cell(modes[peer]) if peer in modes else "-" for peer in peers),
                "-" if row.speedup is None else f"{row.speedup:.2f}",
                "-" if row.share_of_bandwidth is None else f"{row.share_of_bandwidth:.0%}",
            ]

        if self.rows:
            beside = "× llama.cpp" if self.suite == "plugin" else "× fastest"
            header = ["tokens a second", OURS, *peers, beside, "of reads"]
            yield header, [*map(cells, self.rows)]
        if self.starts:
            header = ["first token", "seconds", "target", "weights, MB", "peak, MB", "× weights"]
            yield header, [start.cells() for start in self.starts]

    def targets(self) -> list[Target]:
        """Returns each target with the figure of the row that is furthest from it."""
        every = [target for row in self.rows for target in row.targets(self.machine["isa"])]
        every += [target for start in self.starts for target in start.targets()]
        return [
            min((one for one in every if one.what == what), key=lambda one: one.margin)
            for what in dict.fromkeys(target.what for target in every)
        ]

    def as_json(self) -> dict[str, Any]:
        def saved(row: Row) -> dict[str, Any]:
            figures = {"speedup": row.speedup, "share_of_bandwidth": row.share_of_bandwidth}
            return {"label": row.label, **asdict(row), "case": row.case._asdict(), **figures}

        rows, targets = [*map(saved, self.rows)], [*map(str, self.targets())]
        return {**asdict(self), "rows": rows, "targets": targets}

    @staticmethod
    def from_json(saved: dict[str, Any]) -> "ModelReport":
        def row(values: dict[str, Any]) -> Row:
            footprint = Footprint(**values["footprint"]) if values["footprint"] else None
            case = Case(**values["case"])
            kind = PluginRow if saved["suite"] == "plugin" else Row
            return kind(values["model"], case, values["samples"], footprint, values["bandwidths"])

        rows, starts = [*map(row, saved["rows"])], [Start(**one) for one in saved["starts"]]
        return ModelReport(
            saved["machine"], saved["peers"], rows, starts, saved["notes"], saved["suite"]
        )
