"""The stored measurements, so that a run can refresh some cells and keep the others."""

import csv
import threading
from dataclasses import astuple, dataclass, fields
from pathlib import Path

FILE = Path(__file__).with_name("cells.csv")
COMMAND_LINE, ANALYZER = WAYS = ("cli", "analyzer")
_STORING = threading.Lock()


@dataclass(frozen=True)
class Cell:
    """What one command took on one model."""

    model: str
    way: str
    command: str
    cpu_seconds: float
    peak_mb: float
    float_seconds: float
    """The CPU time of the float model over the data, measured in the same run."""
    file_mb: float
    outcome: str
    message: str
    commit: str
    machine: str


Cells = dict[tuple[str, str, str], Cell]
"""By model, way and command."""


def load() -> Cells:
    """Every stored cell."""
    if not FILE.exists():
        return {}
    with FILE.open(encoding="utf-8", newline="") as file:
        rows = csv.DictReader(file)
        cells = [Cell(*(item.type(row[item.name]) for item in fields(Cell))) for row in rows]
    return {(cell.model, cell.way, cell.command): cell for cell in cells}


def store(cell: Cell) -> None:
    """Store a cell in place of its earlier measurement."""
    with _STORING:
        cells = load() | {(cell.model, cell.way, cell.command): cell}
        with FILE.open("w", encoding="utf-8", newline="") as file:
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow(item.name for item in fields(Cell))
            writer.writerows(astuple(cells[key]) for key in sorted(cells))
