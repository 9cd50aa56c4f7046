"""A temporary file for data that can be read, or is worth parsing, only once."""

import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from qanalyze.errors import OutputError
from qanalyze.temporary import writing_temporary_files


class Scratch:
    """A temporary file without a name, so that not even a killed process leaves it behind."""

    def __init__(self, folder: str | None = None) -> None:
        self._folder = folder
        self._lock = threading.Lock()
        with self._guarded():
            self._file = tempfile.TemporaryFile(buffering=0, prefix="qanalyze-", dir=folder)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self.size = 0

    def append(self, content: bytes | memoryview) -> int:
        """Add bytes at the end, and give their offset."""
        view = memoryview(content).cast("B")
        with self._lock, self._guarded():
            offset, written = self._file.seek(self.size), 0
            while written < len(view):
                written += self._file.write(view[written:])
            self.size += written
        return offset

    def read(self, offset: int, length: int) -> memoryview:
        """Read `length` bytes from `offset`."""
        with self._lock, self._guarded():
            self._file.seek(offset)
            return np.fromfile(self._file, np.uint8, length).data

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        if self._folder is None:
            with writing_temporary_files():
                yield
            return
        try:
            yield
        except OSError as error:
            raise OutputError(
                f"cannot write a temporary file in {self._folder}: {error.strerror or error}. "
                "Free some space, or pass fewer samples."
            ) from error
