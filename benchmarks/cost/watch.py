"""The CPU time and peak memory of a process with its children, within limits."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import psutil

INTERVAL = 0.02
"""The seconds between two looks at the processes."""


@dataclass(frozen=True)
class Limits:
    """What one command may take before it is stopped."""

    cpu_seconds: float
    memory_mb: float


@dataclass(frozen=True)
class Usage:
    """What one command took, and how it ended."""

    cpu_seconds: float
    peak_mb: float
    outcome: str = "done"
    """Or "refused", "crashed", "timeout", "out of memory" or "not run"."""
    message: str = ""


def watch(pid: int, finished: Callable[[], bool], limits: Limits, since: float = 0.0) -> Usage:
    """Follow a process until `finished()`, or kill it and its children once it passes a limit.

    `since` is the CPU time that the process had used before the work to be measured began.
    """
    root, peak = psutil.Process(pid), 0.0
    deadline = time.monotonic() + 10 * limits.cpu_seconds  # a process that hangs uses no CPU time
    while True:
        done, family = finished(), [root, *root.children(recursive=True)]
        seconds, peak = _cpu_seconds(family) - since, max(peak, _resident_mb(family))
        if done:
            return Usage(seconds, peak)
        late = seconds > limits.cpu_seconds or time.monotonic() > deadline
        if late or peak > limits.memory_mb:
            for process in family:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            return Usage(seconds, peak, "timeout" if late else "out of memory")
        time.sleep(INTERVAL)


def _cpu_seconds(family: list[psutil.Process]) -> float:
    """The CPU time so far of these processes, and of their children that have ended."""
    total = 0.0
    for process in family:
        with suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            total += times.user + times.system + times.children_user + times.children_system
    return total


def _resident_mb(family: list[psutil.Process]) -> float:
    root, total = family[0], 0
    for process in family:
        with suppress(psutil.NoSuchProcess):
            # Until a child has loaded its own program, it shows its parent's memory as its own.
            if process == root or process.cmdline() != root.cmdline():
                total += process.memory_info().rss
    return total / 1e6
