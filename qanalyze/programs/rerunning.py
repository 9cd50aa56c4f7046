"""Running a program several times on the same input, and keeping what it prints."""

import os
import re
import signal
import stat
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from qanalyze.errors import Terminated
from qanalyze.programs.process import Command, Ending, run_program
from qanalyze.programs.spool import SeenModel, open_spool
from qanalyze.temporary import check_temporary_room, writing_temporary_files

_STDIN = 0
_COLOUR = re.compile(rb"\x1b\[[0-9;]*m")
_CHUNK_BYTES = 1 << 16
_ERROR_LINES, _ERROR_LENGTH = 3, 500


@dataclass(frozen=True)
class ProgramRun:
    """What one run printed, and what its models did."""

    ending: Ending
    lines: list[str]
    last_errors: str
    """The last lines of its stderr."""
    models: list[SeenModel]
    problems: list[str]


class Rerunner:
    """Runs a program several times, with the same bytes on stdin. A terminal is not read."""

    def __init__(self, command: Command) -> None:
        self._command = command
        self._piped: list[bytes] | None = None
        self._file_position: int | None = None
        self._is_pipe = False
        with suppress(OSError):  # stdin may be closed
            mode = os.fstat(_STDIN).st_mode
            self._is_pipe = stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)
            if stat.S_ISREG(mode):
                self._file_position = os.lseek(_STDIN, 0, os.SEEK_CUR)

    def run(self, swaps: Mapping[str, Path]) -> ProgramRun:
        """Run the program once. `swaps` has the replacement for a model, by its digest."""
        with (
            writing_temporary_files(),
            open_spool(swaps={digest: str(file) for digest, file in swaps.items()}) as spool,
            tempfile.TemporaryFile("a+b") as stdout,
            tempfile.TemporaryFile("a+b") as stderr,
            self._stdin() as stdin,
        ):
            ending = run_program(self._command, spool, stdin=stdin, stdout=stdout, stderr=stderr)
            if ending.stop_signal == signal.SIGINT:
                raise KeyboardInterrupt
            if ending.stop_signal is not None:
                raise Terminated(ending.stop_signal)
            check_temporary_room()  # otherwise the program's output may have been cut short
            errors = [line.strip() for line in _lines(stderr) if line.strip()]
            last_errors = " | ".join(errors[-_ERROR_LINES:])[-_ERROR_LENGTH:]
            return ProgramRun(ending, _lines(stdout), last_errors, spool.models(), spool.problems())

    @contextmanager
    def _stdin(self) -> Iterator[Any]:
        if self._file_position is not None:
            os.lseek(_STDIN, self._file_position, os.SEEK_SET)
            yield _STDIN
        elif self._is_pipe and self._piped is None:
            # The pipe may never end, so it is copied while the program reads it, and not before.
            self._piped = []
            reading, writing = os.pipe()
            threading.Thread(target=_copy_stdin, args=(writing, self._piped), daemon=True).start()
            with open(reading, "rb") as pipe:
                yield pipe
        else:
            with tempfile.TemporaryFile() as file:
                file.writelines(list(self._piped or []))
                file.seek(0)
                yield file


def _copy_stdin(descriptor: int, chunks: list[bytes]) -> None:
    with suppress(OSError), open(descriptor, "wb") as pipe:
        while chunk := os.read(_STDIN, _CHUNK_BYTES):
            chunks.append(chunk)
            pipe.write(chunk)
            pipe.flush()


def _lines(file: IO[bytes]) -> list[str]:
    file.seek(0)
    lines = _COLOUR.sub(b"", file.read()).splitlines()
    return [line.decode("utf-8", "backslashreplace") for line in lines]
