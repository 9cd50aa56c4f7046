"""Writing to the terminal: results on stdout, notices and progress on stderr."""

import os
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

import click

from qanalyze.errors import OutputError
from qanalyze.progress import Listener, listening, throttled

_QUIET_SECONDS = 10.0
"""Without a terminal, a task prints one line each time that this long has passed."""


def width() -> int:
    """The columns to fill: $COLUMNS, the terminal's, or 80 in a pipe."""
    return max(40, shutil.get_terminal_size().columns)


def write(text: str) -> None:
    """Write to stdout, in whatever encoding it has. A closed pipe is no error."""
    encoding = sys.stdout.encoding or "utf-8"
    try:
        sys.stdout.write(text.encode(encoding, "backslashreplace").decode(encoding))
        sys.stdout.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):
            raise OutputError(f"cannot write the output: {error.strerror}.") from error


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
    with suppress(OSError):
        click.secho(text, err=True, fg=None if "NO_COLOR" in os.environ else colour)


def progress_bars() -> Listener:
    """Bars on a terminal; elsewhere, a line now and then for work that takes long."""
    return _bar if sys.stderr.isatty() else _log


@contextmanager
def _log(label: str, total: int | None) -> Iterator[Callable[[], None]]:
    of_total = f" of {total}" if total else ""
    yield throttled(lambda done: tell(f"{label}: {done}{of_total}"), _QUIET_SECONDS)


@contextmanager
def _bar(label: str, total: int | None) -> Iterator[Callable[[], None]]:
    from rich import progress
    from rich.console import Console

    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )
    with bar, listening(None):  # nested tasks draw no bars
        task = bar.add_task(label, total=total)
        yield lambda: bar.advance(task)
