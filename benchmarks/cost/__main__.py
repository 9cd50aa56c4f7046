"""Measure the chosen cells, store them, and print the tables of all the stored cells."""

import argparse
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from benchmarks import provenance
from benchmarks.cost import cells, commands, subjects, tables
from benchmarks.cost.cells import ANALYZER, COMMAND_LINE, WAYS, Cell
from benchmarks.cost.commands import COMMANDS
from benchmarks.cost.subjects import START_UP, SUBJECTS
from benchmarks.cost.watch import Limits, Usage


def usages(
    model: str, ways: list[str], chosen: list[str], limits: Limits
) -> Iterator[tuple[str, str, Usage]]:
    """Yield the way, the command and the usage of each cell as soon as it is measured."""
    # A call on an Analyzer reuses the work of those before it, so they are all made.
    calls = list(COMMANDS)[: max(map(list(COMMANDS).index, chosen)) + 1]
    if any(COMMANDS[name].compares for name in (calls if ANALYZER in ways else chosen)):
        commands.make_quantized(model, limits)
    if COMMAND_LINE in ways:
        for name in chosen:
            yield COMMAND_LINE, name, commands.from_command_line(model, name, limits)
    if ANALYZER in ways:
        for name, usage in zip(calls, commands.through_analyzer(model, calls, limits), strict=True):
            yield ANALYZER, name, usage


def refresh(model: str, ways: list[str], chosen: list[str], limits: Limits, jobs: int) -> None:
    """Measure and store some of a model's cells."""
    units = round(subjects.float_seconds(model), 6), SUBJECTS[model].model().stat().st_size / 1e6
    machine = provenance.machine() + (f", {jobs} models at a time" if jobs > 1 else "")
    origin = provenance.commit(), machine
    for way, name, usage in usages(model, ways, chosen, limits):
        figures = round(usage.cpu_seconds, 2), round(usage.peak_mb)
        cells.store(Cell(model, way, name, *figures, *units, usage.outcome, usage.message, *origin))
        print(model, way, name, "{} s, {} MB,".format(*figures), usage.outcome, file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks cost", description=__doc__)
    for flag, known in {"--models": SUBJECTS, "--commands": COMMANDS, "--ways": WAYS}.items():
        names = {"choices": known, "default": list(known), "help": ", ".join(known)}
        parser.add_argument(flag, nargs="+", metavar="NAME", **names)
    parser.add_argument("--cpu-limit", type=float, default=120, help="seconds for one command")
    parser.add_argument("--memory-limit", type=float, default=8000, help="MB for one command")
    parser.add_argument("--jobs", type=int, default=1, help="models to measure at a time")
    parser.add_argument("--stored", action="store_true", help="measure nothing")
    given = parser.parse_args()
    if given.stored and not cells.load():
        parser.error(f"{cells.FILE} holds no measurement yet. Run without --stored first.")
    if not given.stored:
        limits = Limits(given.cpu_limit, given.memory_limit)
        run = partial(
            refresh, ways=given.ways, chosen=given.commands, limits=limits, jobs=given.jobs
        )
        run(START_UP)  # alone and first, as it also makes numba compile
        with ThreadPoolExecutor(given.jobs) as pool:
            list(pool.map(run, [model for model in given.models if model != START_UP]))
    tables.print_all(cells.load())


if __name__ == "__main__":
    main()
