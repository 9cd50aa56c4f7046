"""Running the user's command with the hook, and passing Ctrl-C and other signals on to it."""

import os
import signal
import subprocess
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from qanalyze.errors import OptionError
from qanalyze.files import PathLike
from qanalyze.programs.spool import Spool

Command = Sequence[PathLike]
"""A program and its arguments, as `subprocess.run` takes them."""
_SIGNALLED = 128
"""A shell adds this to the number of the signal that ended a program."""


@dataclass(frozen=True)
class Ending:
    """How a program ended."""

    exit_code: int
    """The exit code as a shell would give it: 128 plus the signal's number, if one ended it."""
    stop_signal: int | None
    """The signal, such as that of Ctrl-C, by which qanalyze itself was told to stop."""

    @property
    def failure(self) -> str | None:
        """What went wrong, to follow the words "The program". It is None if all went well."""
        if self.stop_signal or self.exit_code == _SIGNALLED + signal.SIGINT:
            return "was interrupted"
        return f"ended with exit code {self.exit_code}" if self.exit_code else None


def run_program(command: Command, spool: Spool, **streams: Any) -> Ending:
    """Run a command to its end. It inherits the `streams` that are not given, such as `stdout`."""
    if isinstance(command, str | os.PathLike) or not command:
        raise OptionError(f"the command is {command!r}. Give a list, such as ['python', 'app.py'].")
    environment = {**os.environ, "PYTHONPATH": spool.python_path()}
    received: list[int] = []
    process = None

    def pass_on(number: int, _: Any) -> None:
        received.append(number)
        if process is not None and (number != signal.SIGINT or not _is_in_foreground()):
            process.send_signal(number)

    with _handling_stops(pass_on):  # from before the start, so that no signal leaves it running
        try:
            process = subprocess.Popen(command, env=environment, close_fds=False, **streams)
        except OSError as error:
            raise OptionError(
                f"cannot run {os.fspath(command[0])!r}: {error.strerror}. Give the command as you "
                "would type it, after two dashes: -- python app.py"
            ) from error
        if received:
            process.terminate()
        code = process.wait()
    return Ending(_SIGNALLED - code if code < 0 else code, next(iter(received), None))


@contextmanager
def _handling_stops(handler: Callable[[int, Any], None]) -> Iterator[None]:
    with ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():
            for number in signal.Signals:
                is_stop = number.name in ("SIGINT", "SIGTERM", "SIGHUP")
                if is_stop and signal.getsignal(number) not in (signal.SIG_IGN, None):
                    restore.callback(signal.signal, number, signal.signal(number, handler))
        yield


def _is_in_foreground() -> bool:
    """Whether the terminal sends Ctrl-C to the program itself.

    Passing on a second one would then interrupt the program's own clean-up.
    """
    if os.name == "nt":
        return True
    with suppress(OSError), open("/dev/tty", "rb", 0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
