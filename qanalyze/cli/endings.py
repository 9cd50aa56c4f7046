"""How a command ends when it cannot finish: its last message and its exit code.

Exit code 1 is kept for a model that fails a gate, so that a script can tell it from these.
"""

import errno
import os
import signal
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

from qanalyze.cli.console import discard_output, tell, tell_problem
from qanalyze.cli.outputs import REPLACING
from qanalyze.errors import QAnalyzeError, Terminated

CANNOT_RUN = 2
"""The input is bad, or the machine lacks something."""
UNEXPECTED_ERROR = 3
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_CLEAN_UP_SECONDS = 2.0
"""A repeated signal is ignored for this long. `timeout`, for one, sends SIGTERM twice."""


@contextmanager
def exit_codes(ctx: click.Context) -> Iterator[None]:
    """Turn the errors that a user can meet into a message and an exit code."""
    try:
        yield
    except QAnalyzeError as error:
        tell_problem("error", error, "red")
        ctx.exit(CANNOT_RUN)
    except MemoryError:
        tell("error: out of memory. Try a smaller --batch-size or --shape.", "red")
        ctx.exit(CANNOT_RUN)
    except KeyboardInterrupt:
        _stop(ctx, "Interrupted.", 128 + signal.SIGINT)
    except Terminated as stop:
        _stop(ctx, f"Stopped by {stop.signal.name}.", 128 + stop.signal)
    except BrokenPipeError:  # the reader has seen enough, as `head` does
        discard_output(sys.stdout)
        ctx.exit(0)
    except OSError as error:  # in a library, as when numba or click cannot write
        place = f"{error.filename}: " if error.filename else ""
        advice = " Free some disk space." if error.errno in _NO_ROOM else ""
        tell(f"error: {place}{error.strerror or error}.{advice}", "red")
        ctx.exit(CANNOT_RUN)


def _stop(ctx: click.Context, message: str, code: int) -> None:
    from qanalyze.execute.child import kill_children

    kill_children()
    tell(message if ctx.meta.get(REPLACING) else f"{message} Any earlier output is unchanged.")
    ctx.exit(code)


@contextmanager
def owning_the_process() -> Iterator[None]:
    """Set up what only a program may change, and not a library: signals and standard streams."""
    _fill_closed_streams()
    is_running, stopped_at = True, -_CLEAN_UP_SECONDS

    def terminate(number: int, _: Any) -> None:
        nonlocal stopped_at
        if is_running and time.monotonic() - stopped_at >= _CLEAN_UP_SECONDS:
            stopped_at = time.monotonic()
            raise Terminated(number)

    for number in signal.Signals:
        # Under `nohup`, SIGHUP is ignored and stays so.
        if number.name in ("SIGTERM", "SIGHUP") and signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, terminate)
    try:
        yield
    except Exception:
        traceback.print_exc()
        tell("error: the error above is unexpected, and probably a bug in qanalyze.", "red")
        sys.exit(UNEXPECTED_ERROR)
    finally:
        is_running = False
        for stream in filter(None, (sys.stdout, sys.stderr)):
            try:
                stream.flush()
            except OSError:  # Python would try again as it exits, and change the exit code to 120
                discard_output(stream)


def _fill_closed_streams() -> None:
    """Otherwise the next file to be opened takes the place of a closed stream, and gets its text.

    `sys.stdout` stays None, which `require_stdout` reports.
    """
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    if sys.stderr is None:
        sys.stderr = open(os.devnull, "w", encoding="utf-8")  # noqa: SIM115
