"""A run replaces only its own rows of the figures, and the page's tables follow the figures."""

import importlib
from pathlib import Path

import pytest

from tilewright._tools.bench.measure import Row
from tilewright._tools.bench.race import Timing
from tilewright._tools.bench.report import Report

ROOT = Path(__file__).parents[2]


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    return importlib.import_module


def test_a_run_replaces_only_its_own_rows(script, tmp_path, monkeypatch):
    files = script("figure_files")
    monkeypatch.setattr(files, "FIGURES", tmp_path)

    def write(cpu, labels, seconds, peers):
        rows = [Row(one, (1, 1, 1), 10**9, 1, Timing(seconds, 0), peers, 1, 1) for one in labels]
        machine = {"cpu": cpu, "isa": "avx2", "threads": 2}
        saved = Report("gemm", machine, {"BLIS": "2.0"}, rows).as_json()
        return files.merge_records("avx2", "gemm", script("figure_records").records_of(saved))

    write("one", ["a", "b, c"], 1, {})
    write("another", ["a"], 0.25, {})
    records = files.read_records(write("one", ["a"], 0.5, {"BLIS": Timing(1, 0)}))
    assert [(one["row"], one["gflops"], one.get("speedup")) for one in records] == [
        ("a", "2.0", "2.00"),
        ("b, c", "1.0", None),
        ("a", "4.0", None),
    ]


def test_the_page_has_the_tables_that_the_figures_give(script, tmp_path, monkeypatch):
    writer = script("write_performance")
    text = writer.PAGE.read_text()
    monkeypatch.setattr(writer, "PAGE", tmp_path / "page.md")
    writer.PAGE.write_text(text)
    writer.write_page()
    assert writer.PAGE.read_text() == text, "run scripts/write_performance.py"
