"""Calling functions in a child process, where a crash of a runtime harms nobody.

The child is a new interpreter, as a fork would inherit the locks of the runtime's threads. Calls
and replies are pickled, so the child imports only this module and those of the functions it calls.
"""

import os
import pickle
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, Self, TypeVar, cast

from qanalyze.errors import QAnalyzeError

T = TypeVar("T")
_ROOT = str(Path(__file__).parents[2])
_READY = b"qanalyze is ready\n"
"""What the child prints before this line, as a sitecustomize module may, is not a reply."""


class ChildError(QAnalyzeError):
    """A function raised an exception in the child. The message is that exception's."""


class CrashError(QAnalyzeError):
    """The child ended without a reply. The message is the signal or the exit code."""


class Child:
    """A child process. It ends when it is closed, or when this object is collected.

    In a frozen application `sys.executable` is the application itself, so no child is started,
    and the functions run in this process.
    """

    def __init__(self) -> None:
        """Start the child without waiting for it."""
        self._process = None if getattr(sys, "frozen", False) else _start()
        self._lock, self._is_ready = threading.Lock(), False
        self._kept: list[Any] = []
        self.close = weakref.finalize(self, _stop, self._process)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    @property
    def has_ended(self) -> bool:
        """Whether the process is gone."""
        return self._process is not None and self._process.poll() is not None

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call `function` in the child, and return its result."""
        return cast(T, self._ask(function, arguments, False))

    def keep(self, make: Callable[..., object], *arguments: Any) -> None:
        """Make an object that stays in the child. Later calls get it as their first argument."""
        self._ask(make, arguments, True)

    def _ask(self, *request: Any) -> Any:
        with self._lock:
            if self._process is None:
                failure, result = _answer(self._kept, *request)
            else:
                failure, result = self._exchange(self._process, pickle.dumps(request))
        if failure is not None:
            raise ChildError(failure)
        return result

    def _exchange(self, process: subprocess.Popen[bytes], request: bytes) -> Any:
        requests, replies = cast(IO[bytes], process.stdin), cast(IO[bytes], process.stdout)
        try:
            self._is_ready = self._is_ready or any(line.endswith(_READY) for line in replies)
            requests.write(request)
            requests.flush()
            return pickle.load(replies)
        except (EOFError, OSError, pickle.UnpicklingError):
            code = process.wait()
            raise CrashError(signal.strsignal(-code) if code < 0 else f"exit code {code}") from None


def _start() -> subprocess.Popen[bytes]:
    folders = [_ROOT, *(entry for entry in sys.path if entry and isinstance(entry, str))]
    return subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(folders)},
    )


def _stop(process: subprocess.Popen[bytes] | None) -> None:
    if process is not None:
        with suppress(OSError), process:
            process.kill()


def _answer(
    kept: list[Any], function: Callable[..., Any], arguments: tuple[Any, ...], keep: bool
) -> tuple[str | None, Any]:
    """The message of the exception that the call raised, if any, and its result."""
    try:
        result = function(*kept, *arguments)
    except Exception as error:
        return str(error), None
    if keep:
        kept.append(result)
    return None, None if keep else result


def _serve() -> None:
    """Answer requests until the parent closes the pipe."""
    kept: list[Any] = []
    with open(os.dup(1), "wb") as replies, open(0, "rb") as requests:
        os.dup2(2, 1)  # what a runtime prints must not mix with the replies
        replies.write(_READY)
        replies.flush()
        while requests.peek(1):
            pickle.dump(_answer(kept, *pickle.load(requests)), replies)
            replies.flush()


if __name__ == "__main__":
    _serve()
