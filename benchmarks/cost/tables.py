"""Print the stored cells as Markdown: the goals, the figures, the outliers and the failures."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import product

from benchmarks import measure
from benchmarks.cost.cells import ANALYZER, COMMAND_LINE, WAYS, Cell, Cells
from benchmarks.cost.commands import COMMANDS
from benchmarks.cost.outliers import MEMORY, NO_REASON, QUANTITIES, TIME, Column, amount
from benchmarks.cost.subjects import START_UP, SUBJECTS

MODELS = [name for name in SUBJECTS if name != START_UP]
GOALS = (
    ("`compress-weights --min-qsnr 30` on piper in under 60 s", "piper", "compress", TIME, 60),
    ("`quantize` on t5 in under 2,000 MB", "t5", "quantize", MEMORY, 2000),
)
"""The words, the model, the command, the quantity and its limit."""
_WAYS = {COMMAND_LINE: "from the command line", ANALYZER: "through `Analyzer`"}
_UNITS = {TIME: "s", MEMORY: "MB"}
_TITLES = {
    TIME: "CPU time {}, in float runs (and seconds)",
    MEMORY: "Peak memory {}, in times the model's file (and MB)",
}
_SIGNS = {"refused": "{} †", "crashed": "{} †", "timeout": "> {}", "out of memory": "> {}"}

Marked = dict[tuple[str, str, str], list[Cell]]
"""The marked cells, by model, quantity and reason."""


def print_all(stored: Cells) -> None:
    """Print every table."""
    marked = _marked(stored)
    measure.print_table(["goal", "measured", "met"], _goals(stored, marked))
    measure.print_table(["model", "what it is", "file, MB", "float run, s"], _models(stored))
    for quantity, way in product(QUANTITIES, WAYS):
        print(f"### {_TITLES[quantity].format(_WAYS[way])}\n")
        measure.print_table(["model", *COMMANDS], _figures(stored, quantity, way))
    if marked:
        print("### Why cells are marked\n")
        rows = ([model, kind, _names(cells), why] for (model, kind, why), cells in marked.items())
        measure.print_table(["model", "in", "commands", "reason"], rows)
    if failures := list(_failures(stored)):
        print("### Commands that did not succeed\n")
        measure.print_table(["model", "commands", "outcome", "message"], failures)
    _print_origins(stored)


def _goals(stored: Cells, marked: Marked) -> Iterator[list[object]]:
    def row(words: str, measured: str, met: bool) -> list[object]:
        return [words, measured, "yes" if met else "**no**"]

    for words, model, command, quantity, limit in GOALS:
        if cell := stored.get((model, COMMAND_LINE, command)):
            value, done = amount(cell, quantity), cell.outcome == "done"
            measured = f"{_number(value)} {_UNITS[quantity]}"
            measured += "" if done else f", {cell.outcome}"
            yield row(words, measured, done and value < limit)
        else:
            yield row(words, "not measured", False)
    unexplained = sum(len(cells) for key, cells in marked.items() if key[2] == NO_REASON)
    missing = sum(key not in stored for key in product(MODELS, WAYS, COMMANDS))
    measured = f"{sum(map(len, marked.values()))} marked, {unexplained} without a reason"
    measured += f", {missing} not measured" if missing else ""
    yield row("Every marked cell has a reason", measured, not unexplained and not missing)


def _models(stored: Cells) -> Iterator[list[object]]:
    for model, subject in SUBJECTS.items():
        if cell := next((cell for cell in stored.values() if cell.model == model), None):
            yield [model, subject.description, _number(cell.file_mb), f"{cell.float_seconds:.2g}"]


def _figures(stored: Cells, quantity: str, way: str) -> Iterator[list[object]]:
    columns = [Column.of(stored, quantity, way, command) for command in COMMANDS]
    for model in MODELS:
        yield [model, *(_figure(column, column.cells.get(model)) for column in columns)]
    yield ["*median*", *(f"{_number(c.median())}×" if c.cells else "–" for c in columns)]
    yield [f"*{START_UP}*", *(f"({_number(c.start_up)})" if c.start_up else "–" for c in columns)]
    beyond = (f"{_number(c.median(c.start_up))}×" if c.cells else "–" for c in columns)
    yield ["*median without start-up*", *beyond]


def _figure(column: Column, cell: Cell | None) -> str:
    if cell is None:
        return "–"
    text = f"{_number(column.multiple(cell))}× ({_number(amount(cell, column.quantity))})"
    text = _SIGNS.get(cell.outcome, "{}").format(text)
    return f"**{text}**" if column.reason(cell) else text


def _marked(stored: Cells) -> Marked:
    marked: Marked = defaultdict(list)
    for model, quantity, way, command in product(MODELS, QUANTITIES, WAYS, COMMANDS):
        column = Column.of(stored, quantity, way, command)
        if (cell := column.cells.get(model)) and (reason := column.reason(cell)):
            marked[model, quantity, reason].append(cell)
    return marked


def _failures(stored: Cells) -> Iterator[list[object]]:
    groups = defaultdict(list)
    for cell in stored.values():
        if cell.outcome != "done":
            first_sentence = cell.message.removeprefix("error: ").split(". ")[0].rstrip(".")
            groups[cell.model, cell.outcome, " ".join(first_sentence.split())].append(cell)
    for (model, outcome, message), cells in groups.items():
        yield [model, _names(cells), outcome, message.replace("|", r"\|")]


def _print_origins(stored: Cells) -> None:
    origins = defaultdict(lambda: defaultdict(list))
    for cell in stored.values():
        origins[cell.commit, cell.machine][cell.model].append(cell)
    if len(origins) == 1:
        print("Every cell is from commit {}, on {}.".format(*next(iter(origins))))
        return
    print("### Where the cells come from\n")
    largest = max(origins, key=lambda origin: sum(map(len, origins[origin].values())))
    rows = [
        [commit, machine, "; ".join(f"{model}: {_names(cells)}" for model, cells in models.items())]
        for (commit, machine), models in origins.items()
        if (commit, machine) != largest
    ]
    measure.print_table(["commit", "machine", "cells"], [*rows, [*largest, "all the others"]])


def _names(cells: Iterable[Cell]) -> str:
    """Name some cells of one model by their commands and ways."""
    keys = {(cell.way, cell.command) for cell in cells}
    listed = {}
    for way in WAYS:
        names = [command for command in COMMANDS if (way, command) in keys]
        listed[way] = "all" if len(names) == len(COMMANDS) else ", ".join(names)
    if listed[COMMAND_LINE] == listed[ANALYZER]:
        return f"{listed[ANALYZER]}, in both ways"
    return "; ".join(f"{names} {_WAYS[way]}" for way, names in listed.items() if names)


def _number(value: float) -> str:
    if value < 1:
        return f"{value:.2f}"
    return f"{value:.1f}" if value < 10 else f"{value:,.0f}"
