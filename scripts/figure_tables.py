"""The short tables of docs/performance.md, which sum up the CSV files."""

import re
from collections.abc import Callable
from statistics import geometric_mean
from typing import NamedTuple

from figure_files import FIGURES, Record, read_records

from tilewright._tools.bench.model.cases import file_cases
from tilewright._tools.bench.model.files import real_shapes

Table = tuple[list[str], list[list[str]]]
Cell = Callable[[list[Record]], str]
"""Sums up one machine's records of a suite. It is empty if they lack the figure."""

_CPU_NAMES = {
    "family 25 model 1": "Zen 3",
    "family 26 model 2": "Zen 5",
    "family 6 model 106": "Ice Lake",
    "family 6 model 167": "Sapphire Rapids",
}
_RESTRICTED = {("Zen 5", "avx512"), ("Zen 5", "avx_vnni")}
"""Runs with fewer instructions than the CPU has, which the page leaves to the files."""


class Machine(NamedTuple):
    name: str
    isa: str
    threads: str

    def link(self, suite: str) -> str:
        threads = "" if self.threads == "2" or suite == "comm" else f" × {self.threads}"
        return f"[{self.name}{threads}](figures/{self.isa}/{suite}.csv)"


def by_machine(suite: str) -> dict[Machine, list[Record]]:
    groups: dict[Machine, list[Record]] = {}
    for path in FIGURES.glob(f"*/{suite}.csv"):
        for record in read_records(path):
            name = _CPU_NAMES.get(record["cpu"].rpartition("(")[2].rstrip(")"), record["cpu"])
            if (name, path.parent.name) not in _RESTRICTED:
                machine = Machine(name, path.parent.name, record["threads"])
                groups.setdefault(machine, []).append(record)
    return dict(sorted(groups.items()))


def _values(records: list[Record], rows: str, column: str) -> list[float]:
    """The figures of the records whose row matches the pattern. A range gives both its ends."""
    cells = (one[column] for one in records if column in one and re.search(rows, one["row"]))
    return [float(value) for cell in cells for value in re.split(r"(?<=\d)-", cell)]


def _range(values: list[float], digits: int, unit: str) -> str:
    ends = (f"{end(values):.{digits}f}" for end in (min, max))
    return "-".join(dict.fromkeys(ends)) + unit if values else ""


def _speedup(rows: str = "", column: str = "speedup") -> Cell:
    def cell(records: list[Record]) -> str:
        if not (values := _values(records, rows, column)):
            return ""
        return f"{geometric_mean(values):.2f}×" + f" ({min(values):.2f})" * (len(values) > 1)

    return cell


def _share(rows: str = "", column: str = "limit_pct") -> Cell:
    return lambda records: _range(_values(records, rows, column), 0, "%")


def _beside(rows: str, other: str) -> Cell:
    """The speed of each row that matches, beside the row that has `other` in the match's place."""

    def cell(records: list[Record]) -> str:
        speeds = {record["row"]: float(record["gflops"]) for record in records}
        pairs = ((row, re.sub(rows, other, row)) for row in speeds if re.search(rows, row))
        return _range([speeds[row] / speeds[base] for row, base in pairs if base in speeds], 2, "×")

    return cell


_ONE_ROW, _FROM_128 = "^1×", r"^(12[89]|1[3-9]\d|[2-9]\d\d|\d{4,})×"
_BLOCKS, _PER_TOKEN = ".* (?!w8a8_per_token)", ".* w8a8_per_token"
_BY_TYPE = {"f32": _speedup("f32( even| skewed)?$"), "bf16": _speedup("bf16( even| skewed)?$")}

COLUMNS: dict[str, dict[str, Cell]] = {
    "model": {
        "prompts, f32": _speedup("accelerate f32 prompt"),
        "prompts, bf16": _speedup("accelerate bf16 prompt"),
        "decoding": _speedup(r"accelerate \w+ decode"),
    },
    "gemm": {"speed-up": _speedup(), "of limit": _share()},
    "linear": {
        "f32": _speedup(" f32"),
        "16 bits": _speedup("f16"),
        "of limit, 1 row": _share(_ONE_ROW),
        "from 128": _share(_FROM_128),
    },
    "epilogue": {
        "speed-up": _speedup("built-in"),
        "beside no epilogue": _beside("built-in", "bare"),
    },
    "quant": {
        "1 row": _speedup(_ONE_ROW + _BLOCKS),
        "from 128": _speedup(_FROM_128 + _BLOCKS),
        "of byte peak": _share(_FROM_128 + _BLOCKS, "byte_peak_pct"),
        "one scale a row": _speedup(_FROM_128 + _PER_TOKEN),
        "one scale, of byte peak": _share(_FROM_128 + _PER_TOKEN, "byte_peak_pct"),
    },
    "attention": _BY_TYPE | {"of limit": _share()},
    "decode": {
        "speed-up": _speedup("shuffled"),
        "int8": _beside("(?<=32768×128 bf16), int8", " shuffled"),
        "fp8": _beside("(?<=32768×128 bf16), fp8", " shuffled"),
        "caller's arrays": _beside(", the caller's arrays", " shuffled"),
    },
    "ffn": _BY_TYPE | {"of limit": _share("(32|16)$")},
    "moe": _BY_TYPE | {"of limit": _share()},
    "recurrent": {
        **{
            f"{name}, {phase}": _speedup(f"{rows}.* {name}")
            for name in ("gated_delta_rule", "ssd_scan")
            for phase, rows in (("1 token", _ONE_ROW), ("prompts", r"^\d\d+×"))
        },
        "of limit": _share("rule|scan"),
        "causal_conv1d": _speedup("conv1d"),
    },
    "encoder": {
        f"{name}, {precision}": _speedup(f"^{rows}.* {precision}$")
        for name, rows in (("1 query", "1×"), ("16 × 128", "16×"), ("ragged", "32×"))
        for precision in ("f32", "bf16", "int8")
    },
    "hybrid": {
        f"{name} {phase}": _speedup(f"{name}.* accelerate .*{rows}")
        for name in ("Qwen3.5", "Mamba-2")
        for phase, rows in (("prompts", "prompt of"), ("decoding", "decode after"))
    },
    "comm": {
        "beside gloo, f32": _speedup("^(?!all_reduce).* f32", "beside_PyTorch + gloo"),
        "beside its steps": _speedup("shm", "beside_steps"),
        "on a slow link": _speedup("tcp", "beside_steps"),
        "hidden": _share(" 1024 ", "hidden_pct"),
    },
    "schedule": {"beside the best": _speedup()},
    "policy": {"beside the best": _speedup()},
}


def _without_gaps(header: list[str], lines: list[list[str]]) -> Table:
    """Leaves out the lines and the columns that have no figure."""
    lines = [line for line in lines if any(line[1:])]
    kept = [index for index in range(len(header)) if any(line[index] for line in lines)]
    return [header[index] for index in kept], [[line[index] for index in kept] for line in lines]


def suite_table(suite: str) -> Table:
    """A line for each machine. That of `model` sums up the rows of `accelerate`."""
    lines = [
        [machine.link(suite), *(cell(records) for cell in COLUMNS[suite].values())]
        for machine, records in by_machine(suite).items()
    ]
    return _without_gaps(["", *COLUMNS[suite]], lines)


def _model_cell(record: Record) -> str:
    if "seconds" in record:
        memory = float(record["peak_mb"]) / float(record["weights_mb"])
        parts = [f"{record['seconds']} s", f"{memory:.2f}×"]
    else:
        units = {"tokens_a_second": "", "speedup": "×", "reads_pct": "%"}
        parts = [record[column] + unit for column, unit in units.items() if column in record]
    text = ", ".join(parts)
    return f"**{text}**" if record.get("targets") == "missed" else text


def real_shape_records(records: list[Record]) -> dict[str, Record]:
    names = tuple(f"{file.name} " for file in real_shapes())
    return {record["row"]: record for record in records if record["row"].startswith(names)}


def plugin_table(machine: Machine, records: dict[str, Record]) -> Table:
    """A cell has our rate, and the speed-ups over llama.cpp and over ik_llama.cpp."""

    def cell(record: Record) -> str:
        ours = record["tokens_a_second"]
        peers = (record[peer] for peer in ("llama.cpp", "ik_llama.cpp") if peer in record)
        text = ", ".join([ours, *(f"{float(ours) / float(peer):.2f}×" for peer in peers)])
        return f"**{text}**" if record.get("targets") == "missed" else text

    return _shape_table(machine.link("plugin"), records, cell)


def model_table(machine: Machine, records: dict[str, Record]) -> Table:
    return _shape_table(machine.link("model"), records, _model_cell)


def _shape_table(title: str, records: dict[str, Record], cell: Callable[[Record], str]) -> Table:
    """A line for each real shape and format."""
    phases = [*(case.label for case in file_cases()), "start"]
    cells = {label: cell(record) for label, record in records.items()}
    lines = [
        [file.name, *(cells.get(f"{file.name} {phase}", "") for phase in phases)]
        for file in real_shapes()
    ]
    return _without_gaps([title, *phases], lines)
