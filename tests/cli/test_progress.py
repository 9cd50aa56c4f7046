"""What a command tells on stderr while it works. The clock is the tests' own."""

import io
import sys
import threading
from functools import partial

import pytest

from qanalyze.cli import console
from qanalyze.cli.status import Status
from qanalyze.progress import listening, track, waiting


class Log:
    """The lines that a log gets as time passes."""

    def __init__(self):
        self.now, self.lines = 0, []
        self.status = Status(lambda: self.now)

    def wait(self, seconds):
        for _ in range(seconds):
            self.now += 1
            if line := self.status.log_line(80):
                self.lines.append(line)


@pytest.fixture
def log():
    log = Log()
    with listening(log.status.listen):
        yield log


def test_a_short_command_logs_nothing(log):
    for label in "abcd":
        for _ in track([0], label):
            log.wait(1)
    assert log.lines == []


def test_each_long_task_is_named_and_a_long_call_has_a_heartbeat(log):
    log.wait(6)
    for _ in track(range(4), "Calibrating (3.0 dB so far)"):
        log.wait(2)
    log.wait(1)
    with waiting("Timing the model"):
        log.wait(50)
    assert log.lines == [
        "[0:05] Working",
        "[0:10] Calibrating (3.0 dB so far): 1 of 4, 0:12 left",
        "[0:15] Working (after calibrating)",
        *(f"[{at}] Timing the model" for at in ("0:20", "0:35", "0:50", "1:05")),
    ]


def test_many_short_tasks_in_a_row_are_a_wait_too(log):
    for label in "ab" * 30:
        for _ in track([0], label):
            log.wait(1)
    assert len(log.lines) == 12


def test_the_outer_task_is_shown_and_its_count_survives_a_long_label(log):
    for _ in track(iter(range(2)), "x" * 200, 1000):
        for _ in track([0], "inner"):
            log.wait(5)
    assert (len(log.lines[0]), log.lines[0][-14:]) == (80, "xx: 0 of 1,000")


def test_a_wait_that_fails_is_over(log):
    with pytest.raises(KeyError) as kept, waiting("Failing"):
        raise KeyError
    assert kept.traceback
    assert log.status.line(80) == "[0:00] Working (after failing)"


class Stream(io.StringIO):
    def __init__(self, is_terminal):
        super().__init__()
        self.isatty, self.told = lambda: is_terminal, threading.Event()

    def write(self, text):
        count = super().write(text)
        if "Blocking" in text:
            self.told.set()
        return count


@pytest.mark.parametrize("is_terminal", [False, True])
def test_a_call_that_blocks_is_reported_on_stderr_alone(is_terminal, monkeypatch, capsys):
    stderr, clock = Stream(is_terminal), iter(range(0, 10**6, 10))
    monkeypatch.setattr(console, "Status", partial(Status, clock.__next__))
    monkeypatch.setattr(sys, "stderr", stderr)
    with console.showing_progress(), waiting("Blocking"):
        assert stderr.told.wait(60)
    assert capsys.readouterr().out == ""
    text = stderr.getvalue()
    assert text.endswith(" " * len("[0:00] Blocking") + "\r" if is_terminal else "] Blocking\n")
