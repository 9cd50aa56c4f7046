"""Writing to the terminal: results on stdout, notices and progress on stderr."""

import os
import shutil
import sys
import threading
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TextIO

import click

from qanalyze.cli.status import Status
from qanalyze.errors import MachineError, MachineWarning, OutputError
from qanalyze.progress import listening

_TICK_SECONDS = 0.25
_LOG_WIDTH = 80


class _StatusLine:
    """The last line of the terminal, which progress overwrites and all other output erases."""

    def __init__(self) -> None:
        self._lock, self._length = threading.Lock(), 0

    def draw(self, text: str) -> None:
        with self._lock:
            self._overwrite(text)

    @contextmanager
    def erased(self) -> Iterator[None]:
        """Nothing is drawn inside the block, even if a pager keeps it waiting."""
        with self._lock:
            self._overwrite("")
            yield

    def _overwrite(self, text: str) -> None:
        if text or self._length:
            with suppress(OSError):
                click.echo(f"\r{text:<{self._length}}\r", err=True, nl=False)
        self._length = len(text)


_status_line = _StatusLine()


def width() -> int:
    """The columns to fill: $COLUMNS, the terminal's, or 80 in a pipe."""
    return max(40, shutil.get_terminal_size().columns)


def require_stdout() -> None:
    """Refuse, before any work is done, to run with nowhere to print the result."""
    if sys.stdout is None:
        raise OutputError(
            f"the standard output is closed. To discard the result, redirect it to {os.devnull}."
        )


def discard_output(stream: TextIO) -> None:
    """Send all further text of a stream that has failed to the null device."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def write(text: str) -> None:
    """Write to stdout, in whatever encoding it has. A closed pipe is no error."""
    encoding = sys.stdout.encoding or "utf-8"
    try:
        with _status_line.erased():
            sys.stdout.write(text.encode(encoding, "backslashreplace").decode(encoding))
            sys.stdout.flush()
    except OSError as error:
        discard_output(sys.stdout)
        if not isinstance(error, BrokenPipeError):
            raise OutputError(
                f"cannot write to the standard output: {error.strerror}. Redirect it elsewhere."
            ) from error


def show(lines: Iterable[tuple[str, str]]) -> None:
    """Print styled lines, in colour only on a terminal."""
    if not sys.stdout.isatty():
        write("".join(f"{line}\n" for line, _ in lines))
        return
    from rich.console import Console

    console = Console(highlight=False, markup=False, emoji=False)
    with console.capture() as captured:
        for line, style in lines:
            console.out(line, style=style or None)
    write(captured.get())


def tell(message: str, colour: str | None = None) -> None:
    """Print a notice on stderr."""
    from qanalyze.report.terminal import printable, wrap

    text = "\n".join(wrap(message, width())) if sys.stderr.isatty() else printable(message)
    _print_notice(text, colour)


def tell_problem(kind: str, problem: BaseException, colour: str) -> None:
    """Print an error or a warning. Commands that mend it are not wrapped, so they can be pasted."""
    from qanalyze.report.terminal import printable

    message, commands = str(problem), list[str]()
    if isinstance(problem, MachineError | MachineWarning):
        message, *commands = message.split("\n")
    tell(f"{kind}: {message}", colour)
    for command in commands:
        _print_notice(printable(command), None)


def _print_notice(text: str, colour: str | None) -> None:
    with _status_line.erased(), suppress(OSError):
        click.secho(text, err=True, fg=None if "NO_COLOR" in os.environ else colour)


@contextmanager
def showing_warnings() -> Iterator[None]:
    """Print each `MachineWarning` of the block once, without Python's file name and source line."""
    show_others, shown = warnings.showwarning, set()

    def show_warning(message: Warning | str, *details: Any, **more: Any) -> None:
        if not isinstance(message, MachineWarning):
            show_others(message, *details, **more)
        elif str(message) not in shown:
            shown.add(str(message))
            tell_problem("warning", message, "yellow")

    with warnings.catch_warnings(action="always", category=MachineWarning):
        warnings.showwarning = show_warning
        yield


@contextmanager
def showing_progress() -> Iterator[None]:
    """Report on stderr what the block is doing: in one line on a terminal, and else as a log.

    A thread does that, so a single long call does not fall silent.
    """
    status, ended = Status(), threading.Event()

    def report() -> None:
        while not ended.wait(_TICK_SECONDS):
            if sys.stderr.isatty():
                _status_line.draw(status.line(width() - 1))
            elif line := status.log_line(_LOG_WIDTH):
                with _status_line.erased(), suppress(OSError):
                    click.echo(line, err=True)

    reporter = threading.Thread(target=report, daemon=True)
    reporter.start()
    try:
        with listening(status.listen):
            yield
    finally:
        ended.set()
        reporter.join()
        _status_line.draw("")
