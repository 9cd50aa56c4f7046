"""The clock that times a session."""

import itertools
import time

import pytest

from qanalyze.execute import runtime


@pytest.mark.parametrize(("tick", "is_used"), [(1e-6, True), (1 / 64, False)])
def test_cpu_time_is_used_only_where_it_is_counted_finely(monkeypatch, tick, is_used):
    seconds = itertools.count(step=3e-7)  # about the time that one reading takes
    monkeypatch.setattr(time, "thread_time", lambda: next(seconds) // tick * tick)
    uncached = runtime._thread_clock_is_fine.__wrapped__
    monkeypatch.setattr(runtime, "_thread_clock_is_fine", uncached)
    assert runtime.Runtime().clock is (time.thread_time if is_used else time.perf_counter)
    assert runtime.Runtime(threads=2).clock is time.perf_counter
