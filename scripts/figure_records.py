"""Turns a report of `tilewright bench` into lines of a CSV file."""

from collections.abc import Iterable, Iterator, Mapping
from statistics import median
from typing import Any

from figure_files import Record, percent, rate, ratio, setting

from tilewright._tools.bench.comm.report import FUSED, SHAPED, SHARED, UNSHAPED, CommReport
from tilewright._tools.bench.model.report import OURS, ModelReport, half_spread
from tilewright._tools.bench.report import Report
from tilewright._tools.bench.targets import Target, share_of_byte_peak


def _versions(peers: Mapping[str, str], timed: Iterable[str]) -> dict[str, str]:
    return {name: peers[name] for name in timed if name in peers}


def _spread(samples: list[float]) -> str:
    return percent(half_spread(samples)) if len(samples) > 1 else ""


def _verdict(targets: Iterable[Target]) -> str:
    margins = [target.margin for target in targets]
    return "" if not margins else "met" if min(margins) >= 0 else "missed"


def _operator_records(report: Report) -> Iterator[Record]:
    for row in report.rows:
        record = {
            "row": row.label,
            "gflops": rate(row.operations / row.ours.seconds / 1e9),
            "spread_pct": percent(row.ours.spread / 2),
            "speedup": ratio(row.speedup),
        }
        if report.suite == "quant":
            record["reads_pct"] = percent(row.share_of_bandwidth)
            record["times_f32_peak"] = ratio(row.share_of_peak)
            record["byte_peak_pct"] = percent(share_of_byte_peak(row, report.machine["isa"]))
        else:
            record["limit_pct"] = percent(row.share_of_limit)
        for name, timing in row.peers.items():
            if name in report.peers:
                record[name] = rate(row.operations / timing.seconds / 1e9)
                record[f"{name}_spread_pct"] = percent(timing.spread / 2)
            else:
                gain = percent(row.ours.seconds / timing.seconds - 1)
                record[f"{name}_gain_pct"] = "same" if timing == row.ours else gain
        record |= {"peak_gflops": rate(row.peak / 1e9), "read_gbs": rate(row.bandwidth / 1e9)}
        yield record | setting(report.machine, _versions(report.peers, row.peers))


def _comm_records(report: CommReport) -> Iterator[Record]:
    def time(prefix: str, samples: list[float]) -> Record:
        spread = _spread(samples)
        return {f"{prefix}us": rate(median(samples) * 1e6), f"{prefix}spread_pct": spread}

    for row in report.on(SHARED):
        record = {"row": row.label, **time("", row.samples[FUSED])}
        if row.operator != "all_reduce":
            record["beside_steps"] = ratio(row.beside_steps)
        peers = _versions(report.peers, row.samples)
        record |= {f"beside_{name}": ratio(row.speedup(name)) for name in peers}
        yield record | setting(report.machine, peers)
    for row, unshaped in zip(report.on(SHAPED), report.on(UNSHAPED), strict=True):
        yield {
            "row": row.label,
            **time("", row.samples[FUSED]),
            "beside_steps": ratio(row.beside_steps),
            "link_gbits": ratio((row.rate or 0) * 8e-9),
            **time("compute_", row.samples["compute"]),
            **time("communication_", row.samples["communication"]),
            "hidden_pct": percent(row.hidden),
            **time("unshaped_communication_", unshaped.samples["communication"]),
            "unshaped_hidden_pct": percent(unshaped.hidden),
            **setting(report.machine),
        }


def _model_records(report: ModelReport) -> Iterator[Record]:
    for row in report.rows:
        record = {
            "row": row.label,
            "tokens_a_second": rate(row.speed()),
            "spread_pct": _spread(row.samples[OURS]),
            "rounds": str(len(row.samples[OURS])),
            "speedup": ratio(row.speedup),
            "reads_pct": percent(row.share_of_bandwidth),
            "targets": _verdict(row.targets(report.machine["isa"])),
            "read_gbs": rate(median(row.bandwidths) / 1e9) if row.bandwidths else "",
        }
        for peer, mode in row.best_modes.items():
            samples = row.samples[mode]
            record[peer] = rate(row.speed(mode))
            record[f"{peer}_spread_pct"] = _spread(samples)
            record[f"{peer}_mode"] = mode.partition(", ")[2]
        yield record | setting(report.machine, _versions(report.peers, row.best_modes))
    for start in report.starts:
        yield {
            "row": start.label_of(start.model),
            "seconds": ratio(median(start.seconds)),
            "spread_pct": _spread(start.seconds),
            "rounds": str(len(start.seconds)),
            "targets": _verdict(start.targets()),
            "file_mb": rate(start.file_bytes / 1e6),
            "weights_mb": rate(start.weight_bytes / 1e6),
            "peak_mb": rate(start.peak_bytes / 1e6),
            **setting(report.machine),
        }


def _scaling_records(saved: dict[str, Any]) -> Iterator[Record]:
    for row in saved["rows"]:
        yield {
            "row": row["label"],
            "tokens_a_second": rate(median(row["samples"])),
            "spread_pct": _spread(row["samples"]),
            "beside_one_thread": ratio(row["speedup"]),
            "reads_pct": percent(row["share_of_bandwidth"]),
            "read_gbs": rate(median(row["bandwidths"]) / 1e9),
            **setting(saved["machine"] | {"threads": row["threads"]}),
        }


def records_of(saved: dict[str, Any]) -> Iterator[Record]:
    """`saved` is what `tilewright bench SUITE --json` printed."""
    if saved["suite"] == "comm":
        return _comm_records(CommReport.from_json(saved))
    if saved["suite"] in ("model", "plugin"):
        return _model_records(ModelReport.from_json(saved))
    if saved["suite"] == "scaling":
        return _scaling_records(saved)
    return _operator_records(Report.from_json(saved))
