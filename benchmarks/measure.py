"""Time and memory of whole processes, and Markdown tables of the results."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from benchmarks.cache import ROOT

# A child's peak memory starts at its parent's size, so a small launcher starts and measures it.
_LAUNCHER = """
import os, subprocess, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(subprocess.Popen(sys.argv[2:]).pid, 0)
seconds = time.perf_counter() - start
with open(sys.argv[1], "w") as file:
    print(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss, file=file)
sys.exit(os.waitstatus_to_exitcode(status))
"""
FAIR = {"NNCF_CI": "1", "PYTHONDONTWRITEBYTECODE": ""}
"""NNCF's telemetry is off, and bytecode is cached as in an ordinary install."""
T = TypeVar("T")


@dataclass(frozen=True)
class Cost:
    """What one process took, and what it printed."""

    seconds: float
    cpu_seconds: float
    peak_mb: float
    stdout: str


def run(
    *command: object,
    repeats: int = 1,
    env: Mapping[str, str] | None = None,
    cwd: Path = ROOT,
    accepted: Collection[int] = (0,),
) -> Cost:
    """Run a command in `cwd`, and return the fastest of `repeats` runs.

    An exit status that is not `accepted` is an error.
    """
    words = [str(word) for word in command]
    costs = (_once(words, env or {}, cwd, accepted) for _ in range(repeats))
    return min(costs, key=lambda cost: cost.seconds)


def qanalyze(*arguments: object, repeats: int = 1, accepted: Collection[int] = (0,)) -> Cost:
    """The cost of one qanalyze command."""
    return run(sys.executable, "-m", "qanalyze", *arguments, repeats=repeats, accepted=accepted)


def warmed(measurement: Callable[[], T], root: Path = ROOT) -> T:
    """Make a measurement, and make it again if numba compiled for the package in `root` meanwhile.

    A user pays for each kernel only once, as numba keeps it on disk.
    """

    def kernels() -> dict[Path, float]:
        return {file: file.stat().st_mtime for file in (root / "qanalyze").rglob("*.nbi")}

    before, result = kernels(), measurement()
    return result if kernels() == before else measurement()


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table, each row as soon as it is known. Floats get two decimals."""
    print(f"| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for row in rows:
        cells = (f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in row)
        print(f"| {' | '.join(cells)} |", flush=True)
    print()


def _once(command: list[str], env: Mapping[str, str], cwd: Path, accepted: Collection[int]) -> Cost:
    with tempfile.NamedTemporaryFile("r") as figures:
        done = subprocess.run(
            [sys.executable, "-S", "-c", _LAUNCHER, figures.name, *command],
            cwd=cwd,
            env={**os.environ, **FAIR, **env},
            capture_output=True,
            text=True,
        )
        if done.returncode not in accepted:
            raise RuntimeError(f"{' '.join(command)} failed:\n{done.stderr[-2000:]}")
        seconds, cpu_seconds, peak = map(float, figures.read().split())
    unit = 1 if sys.platform == "darwin" else 1024
    return Cost(seconds, cpu_seconds, peak * unit / 1e6, done.stdout)
