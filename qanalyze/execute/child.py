"""Calling functions in a child process, so that a crash of a runtime does not end this one.

The child is a new interpreter, as a fork would inherit the locks of the runtime's threads. Calls
and replies are pickled, so the child imports only `child_worker` and the modules of the functions
that it calls.

Callers blame the model for a `ChildError` or a `CrashError`. Every other failure, such as a child
that is killed or that lacks a module, is therefore a `MachineError`.
"""

import os
import pickle
import signal
import subprocess
import sys
import warnings
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, Self, TypeVar, cast

from qanalyze.errors import MachineError, MachineWarning, QAnalyzeError
from qanalyze.execute import child_worker
from qanalyze.execute.child_worker import READY, Reply, answer

T = TypeVar("T")
_ROOT = str(Path(__file__).parents[2])
_SENT_FROM_OUTSIDE = ("SIGKILL", "SIGTERM", "SIGHUP", "SIGINT", "SIGQUIT", "SIGXCPU")
_processes: weakref.WeakSet[subprocess.Popen[bytes]] = weakref.WeakSet()


class ChildError(QAnalyzeError):
    """A function raised an exception in the child. The message is that exception's."""


class CrashError(QAnalyzeError):
    """The child crashed inside a function. The message is the signal or the exit code."""


class Child:
    """A child process. It ends when it is closed, or when this object is collected.

    The functions run in this process instead if there is no interpreter to start, as in a frozen
    application. They also do, with a warning, if the child cannot run the very first one.
    """

    def __init__(self) -> None:
        """Start the child without waiting for it."""
        self._process: subprocess.Popen[bytes] | None = None
        self._is_working = False
        self._kept: list[Any] = []
        # One thread does all the talking. Ctrl-C interrupts only the caller's wait for it, and so
        # never leaves half a message in a pipe.
        self._talker = ThreadPoolExecutor(1)
        if _has_interpreter():
            try:
                self._process = _start()
            except (OSError, ValueError) as error:
                _warn_of_no_child(str(error))
        self.close = weakref.finalize(self, _stop, self._process, self._talker)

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
        outcome, result = self._talker.submit(self._reply_to, request).result()
        if outcome == "raised":
            raise ChildError(result)
        if outcome == "out of memory":
            raise MemoryError
        if outcome == "cannot run":
            raise MachineError(
                f"a runtime cannot be used here: {result.rstrip('.')}. Reinstall its package."
            )
        return result

    def _reply_to(self, request: tuple[Any, ...]) -> Reply:
        if self._process is None:
            return answer(self._kept, *request)
        reply = self._exchange(self._process, pickle.dumps(request))
        if reply[0] != "cannot run" or self._is_working:
            self._is_working = True
            return reply
        self._process.kill()
        self._process, reason = None, reply[1]
        reply = answer(self._kept, *request)
        if reply[0] != "cannot run":
            _warn_of_no_child(reason)
        return reply

    def _exchange(self, process: subprocess.Popen[bytes], request: bytes) -> Reply:
        requests, replies = cast(IO[bytes], process.stdin), cast(IO[bytes], process.stdout)
        if not self._is_working and (reason := _wait_until_ready(process)):
            return "cannot run", reason
        try:
            # Pickled once more, so that the child reads all of a request that it cannot load.
            pickle.dump(request, requests)
            requests.flush()
            return cast(Reply, pickle.load(replies))
        except (EOFError, OSError, pickle.UnpicklingError):
            self._is_working = True
            _refuse_if_stopped(code := process.wait())
            raise CrashError(_ending(code)) from None


def kill_children() -> None:
    """Kill every child, so that no thread of a command that was stopped still waits for one."""
    for process in list(_processes):
        process.kill()


def _has_interpreter() -> bool:
    """In an application that is frozen or embeds Python, `sys.executable` is that application."""
    name = Path(sys.executable or "").name.lower()
    return "python" in name and not getattr(sys, "frozen", False)


def _start() -> subprocess.Popen[bytes]:
    # Python itself ignores what is not a string in sys.path, such as a Path.
    folders = [_ROOT, *(entry for entry in sys.path if entry and isinstance(entry, str))]
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", child_worker.__name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(folders)},
    )
    _processes.add(process)
    return process


def _wait_until_ready(process: subprocess.Popen[bytes]) -> str | None:
    """Skip what the child prints as it starts. If it ends instead, give the reason."""
    last_words = b""
    for line in cast(IO[bytes], process.stdout):
        if line.endswith(READY):
            return None
        last_words = line.strip() or last_words
    _refuse_if_stopped(code := process.wait())
    return last_words[-300:].decode(errors="replace") or _ending(code)


def _ending(code: int) -> str:
    return str(signal.strsignal(-code)) if code < 0 else f"exit code {code}"


def _refuse_if_stopped(code: int) -> None:
    for name in _SENT_FROM_OUTSIDE:
        if getattr(signal, name, None) == -code:
            advice = "Run the command again."
            if name == "SIGKILL":
                advice = "Memory may have run out: free some, or try a smaller --batch-size."
            raise MachineError(f"a child process of qanalyze was stopped by {name}. {advice}")


def _warn_of_no_child(reason: str) -> None:
    warnings.warn(
        f"qanalyze cannot use a child process ({reason.rstrip('.')}). Models are tried in this "
        "process instead, so a crash of the runtime would end it.",
        MachineWarning,
        stacklevel=1,
    )


def _stop(process: subprocess.Popen[bytes] | None, talker: ThreadPoolExecutor) -> None:
    talker.shutdown(wait=False, cancel_futures=True)
    if process is not None:
        with suppress(OSError), process:
            process.kill()
