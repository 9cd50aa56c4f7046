"""Each cell as a multiple, the medians of each command, and the cells that are far above them."""

from dataclasses import dataclass
from statistics import median

from benchmarks.cost import reasons
from benchmarks.cost.cells import Cell, Cells
from benchmarks.cost.subjects import START_UP, SUBJECTS

TIME, MEMORY = QUANTITIES = ("time", "memory")
LIMIT = 5
"""A cell needs a reason if it is over this many times its command's median."""
NO_REASON = "no reason stated"
_STOPPED_FOR = {"timeout": TIME, "out of memory": MEMORY}


def amount(cell: Cell, quantity: str) -> float:
    """The cell's CPU seconds, or its MB."""
    return cell.cpu_seconds if quantity == TIME else cell.peak_mb


@dataclass(frozen=True)
class Column:
    """The time or the memory of one command, run in one way, on every model that it ran on."""

    quantity: str
    start_up: float
    cells: dict[str, Cell]

    @classmethod
    def of(cls, stored: Cells, quantity: str, way: str, command: str) -> "Column":
        found = (stored.get((model, way, command)) for model in SUBJECTS)
        cells = {cell.model: cell for cell in found if cell and cell.outcome != "not run"}
        start_up = amount(cells.pop(START_UP), quantity) if START_UP in cells else 0.0
        return cls(quantity, start_up, cells)

    def multiple(self, cell: Cell, less: float = 0.0) -> float:
        """The cell's amount, less `less`, in float runs or in the model's files."""
        unit = cell.float_seconds if self.quantity == TIME else cell.file_mb
        return max(amount(cell, self.quantity) - less, 0) / unit

    def median(self, less: float = 0.0) -> float:
        """The median of `multiple` over the models."""
        return median(self.multiple(cell, less) for cell in self.cells.values())

    def reason(self, cell: Cell) -> str | None:
        """Why the cell is marked, or None if it is not.

        Start-up inflates the multiples of small models, and so the median, which could hide a
        large model that is slow. A cell is therefore also judged by what it takes beyond start-up,
        unless that is under half of it and may be noise. A stopped command is always marked.
        """
        mostly_work = amount(cell, self.quantity) > 2 * self.start_up
        stopped = _STOPPED_FOR.get(cell.outcome) == self.quantity
        if stopped or (mostly_work and self._is_over(cell, self.start_up)):
            return reasons.stated(cell.model, self.quantity, cell.command) or NO_REASON
        if not self._is_over(cell):
            return None
        if mostly_work:
            return "Without start-up, it is within five times the median without start-up."
        return "Start-up is over half of it."

    def _is_over(self, cell: Cell, less: float = 0.0) -> bool:
        return self.multiple(cell, less) > LIMIT * self.median(less)
