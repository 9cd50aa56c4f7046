"""The benchmark of every command's cost marks the right cells, and counts child processes."""

import subprocess
import sys
from dataclasses import replace

import pytest

from benchmarks.cost import cells, reasons, tables, watch
from benchmarks.cost.cells import Cell
from benchmarks.cost.outliers import NO_REASON, Column

CELL = Cell("t5", "cli", "quantize", 2.0, 300.0, 1.0, 50.0, "done", "", "abc1234", "a machine")


def stored(**seconds):
    """Cells of `quantize` from each model's CPU seconds and float run. Start-up takes 2 s."""
    return {
        (model, "cli", "quantize"): replace(CELL, model=model, cpu_seconds=cpu, float_seconds=unit)
        for model, (cpu, unit) in (seconds | {"start-up": (2.0, 0.001)}).items()
    }


def marks(found):
    column = Column.of(found, "time", "cli", "quantize")
    return {model: why for model, cell in column.cells.items() if (why := column.reason(cell))}


def test_start_up_explains_a_tiny_model_but_not_a_large_one(monkeypatch):
    usual = dict.fromkeys(["resnet18", "minilm", "mobilenet"], (12.0, 1.0))
    found = stored(**usual, gtcrn=(2.1, 0.01), t5=(100.0, 1.0))
    monkeypatch.setattr(reasons, "REASONS", {})
    assert marks(found) == {"gtcrn": "Start-up is over half of it.", "t5": NO_REASON}
    monkeypatch.setattr(reasons, "REASONS", {("t5", "time", "stats quantize"): "It is wide."})
    assert marks(found)["t5"] == "It is wide."


def test_a_median_that_start_up_inflates_hides_no_slow_model():
    tiny = dict.fromkeys(["gtcrn", "silero", "classifier"], (2.1, 0.01))  # 210 runs, 10 of work
    assert set(marks(stored(**tiny, piper=(200.0, 1.0)))) == {"piper"}


def test_a_stopped_command_is_a_row_and_misses_its_goal(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(cells, "FILE", tmp_path / "cells.csv")
    cells.store(CELL)
    cells.store(replace(CELL, model="piper"))
    cells.store(replace(CELL, outcome="timeout", commit="def5678"))
    tables.print_all(cells.load())
    page = capsys.readouterr().out
    assert "in under 2,000 MB | 300 MB, timeout | **no** |" in page
    assert "| t5 | **> 2.0× (2.0)** |" in page
    assert "| piper | 2.0× (2.0) |" in page
    assert "| t5: quantize from the command line |" in page


@pytest.mark.parametrize(
    ("work", "limits", "outcome"),
    [
        ("import time; held = b'x' * 200_000_000; time.sleep(600)", (60, 150), "out of memory"),
        ("while True: pass", (1, 150), "timeout"),
    ],
)
def test_a_child_counts_towards_the_limits(work, limits, outcome):
    parent = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {work!r}])"
    with subprocess.Popen([sys.executable, "-c", parent], stdout=subprocess.PIPE) as process:
        usage = watch.watch(process.pid, lambda: False, watch.Limits(*limits))
        process.stdout.read()  # returns only once the child has gone too
    assert usage.outcome == outcome
