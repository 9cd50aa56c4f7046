"""What a command is doing, as one line for someone who is waiting."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

_QUIET_SECONDS = 5.0
"""A log gets no line from a shorter command, and no two lines closer together than this."""
_HEARTBEAT_SECONDS = 15.0
"""While the task stays the same, a log gets a line this often."""


@dataclass(eq=False)
class _Task:
    label: str
    total: int | None
    began: float
    done: int = 0

    def advance(self) -> None:
        self.done += 1


class Status:
    """Follows the tasks of one command. Another thread asks it for lines."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._began = self._logged_at = clock()
        self._running: list[_Task] = []
        self._between = "Working"
        """What is said while no task runs."""
        self._logged_label = ""

    @contextmanager
    def listen(self, label: str, total: int | None) -> Iterator[Callable[[], None]]:
        """The listener for `qanalyze.progress`."""
        task = _Task(label, total, self._clock())
        self._running.append(task)
        try:
            yield task.advance
        finally:
            self._running.remove(task)
            self._between = f"Working (after {label[:1].lower()}{label[1:].partition(' (')[0]})"

    def line(self, width: int) -> str:
        """Such as "[1:05] Calibrating: 12 of 48, 0:30 left". Tasks within a task are not shown."""
        now, task, count = self._clock(), self._outermost(), ""
        if task.total:
            count = f": {task.done:,} of {task.total:,}"
            if 0 < task.done < task.total:
                left = (now - task.began) * (task.total - task.done) / task.done
                count += f", {_minutes(left)} left"
        elif task.done:
            count = f": {task.done:,}"
        elapsed = f"[{_minutes(now - self._began)}] "
        return f"{elapsed}{task.label[: width - len(elapsed) - len(count)]}{count}"

    def log_line(self, width: int) -> str | None:
        """The line, if one is due in a log: soon for a new task, and now and then for the same."""
        now, label = self._clock(), self._outermost().label
        pause = _HEARTBEAT_SECONDS if label == self._logged_label else _QUIET_SECONDS
        if now - self._logged_at < pause:
            return None
        self._logged_at, self._logged_label = now, label
        return self.line(width)

    def _outermost(self) -> _Task:
        return next(iter(self._running), _Task(self._between, None, self._began))


def _minutes(seconds: float) -> str:
    return "{}:{:02}".format(*divmod(round(seconds), 60))
