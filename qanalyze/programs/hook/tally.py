"""Counting one process's calls of one model."""

from __future__ import annotations

import itertools
import mmap
import os
import threading
from contextlib import suppress
from pathlib import Path

CALLS, NANOSECONDS = 0, 1
_BYTES = 16


class Tally:
    """Two counters that are mapped to a file, so that they outlive the process however it ends."""

    def __init__(self, model_folder: Path) -> None:
        folder = model_folder / "tallies"
        folder.mkdir(exist_ok=True)
        for process in itertools.count(len(os.listdir(folder))):
            with suppress(FileExistsError), open(folder / str(process), "x+b", 0) as file:
                file.write(bytes(_BYTES))
                self.counters = memoryview(mmap.mmap(file.fileno(), _BYTES)).cast("q")
                break
        self.process = process
        """The place of this process among those that ran the model."""
        self.lock = threading.Lock()


def totals(model_folder: Path) -> tuple[int, float]:
    """The calls of a model in all processes, and the seconds that they took if they were timed."""
    files = model_folder.glob("tallies/*")
    rows = [memoryview(file.read_bytes().ljust(_BYTES, b"\0")).cast("q") for file in files]
    return sum(row[CALLS] for row in rows), sum(row[NANOSECONDS] for row in rows) / 1e9
