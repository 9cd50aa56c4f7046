"""Timing models as their users run them: in plain sessions, warmed up, and in turn.

A model that runs on one thread of the CPU is timed in CPU time, which leaves out the time that
other programs take from it. The wall clock is used with more threads, on another device, and where
CPU time is counted coarsely, as on Windows.
"""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from qanalyze.errors import DataError
from qanalyze.execute.child import Child, ChildError, CrashError
from qanalyze.execute.plain import on_disk
from qanalyze.execute.runtime import CPU, Runtime, brief, runner
from qanalyze.execute.vendors import VendorSession, installed_vendor
from qanalyze.graph.inputs import Feed
from qanalyze.metrics.figures import Array
from qanalyze.temporary import check_temporary_room

_BURST_SECONDS, _MOST_IN_BURST = 0.03, 20
"""A model's turn lasts about this long, and has at most this many runs."""
_SLOW_SECONDS = 0.05
"""A model that is slower than this gets one warm-up run, and any other gets two."""
_LEAST_ROUNDS = 3
_MOST_SPREAD = 1.2
"""A speedup is steady if the ends of its interval are within this ratio: about 10% either way."""
_MOST_ATTEMPTS, _MOST_SECONDS = 3, 1.5
Timer = Callable[[], float]
"""Runs a model, and gives the seconds that it took."""


@dataclass(frozen=True)
class Timing:
    """The seconds of one run: the median, and the quartiles."""

    runs: int
    median: float
    low: float
    high: float
    rounds: tuple[float, ...]
    """The median in each of the model's turns."""


class TimedModel:
    """A plain session, and the feeds that make up one pass."""

    def __init__(self, model: ir.Model | Path, runtime: Runtime, feeds: Sequence[Feed]) -> None:
        with on_disk(model) as path:
            session = runtime.plain_session(str(path))
        self._runs = [runner(session, feed) for feed in feeds]
        self._clock = runtime.clock

    def __call__(self) -> float:
        """Run each feed, and give the mean seconds."""
        began = self._clock()
        try:
            for run in self._runs:
                run()
        except Exception as error:
            raise DataError(f"the model does not run on this data: {brief(error)}") from error
        return (self._clock() - began) / len(self._runs)


def timer(model: ir.Model, file: Path | None, runtime: Runtime, feeds: Sequence[Feed]) -> Timer:
    """A timer for a model in the runtime that it is deployed on.

    `file` may name a file that already holds the model, which saves writing one.
    """
    if runtime.deployed_on == "onnxruntime":
        return TimedModel(file or model, runtime, feeds)
    session = VendorSession(model, runtime)
    return lambda: sum(map(session.seconds, feeds)) / len(feeds)


def speedup_apart(
    pair: Sequence[ir.Model | Path], runtime: Runtime, feeds: Sequence[Feed], *limits: float
) -> float | None:
    """The `steady_speedup` of two models, measured in a child process.

    A plain session holds two copies of a large model's weights. Ending the child frees them all.
    """
    try:
        with on_disk(pair[0]) as first, on_disk(pair[1]) as second, Child() as child:
            return child.call(_speedup_of_files, (first, second), runtime, feeds, *limits)
    except (ChildError, CrashError):
        return None


def _speedup_of_files(
    pair: Sequence[Path], runtime: Runtime, feeds: Sequence[Feed], seconds: float, most_rounds: int
) -> float | None:
    return steady_speedup([TimedModel(path, runtime, feeds) for path in pair], seconds, most_rounds)


def can_be_timed(runtime: Runtime) -> bool:
    """Whether a time on this machine says anything about the target."""
    vendor = installed_vendor(runtime)
    return runtime.deployed_on == "onnxruntime" or (vendor is not None and vendor.is_timed)


def time_in_turn(
    models: Sequence[Timer], seconds: float, most_rounds: int = 10_000
) -> list[Timing]:
    """Time for about `seconds`. The models take turns, so that other load slows them alike."""
    slowest = max(model() for model in models)  # the first runs plan the memory
    if slowest < _SLOW_SECONDS:
        slowest = max(model() for model in models)
    burst = min(int(min(_BURST_SECONDS, seconds / 10) / max(slowest, 1e-9)), _MOST_IN_BURST)
    times: list[list[list[float]]] = [[] for _ in models]
    end = time.perf_counter() + seconds
    for round in range(most_rounds):
        if round >= _LEAST_ROUNDS and time.perf_counter() > end:
            break
        for model, found in zip(models, times, strict=True):
            if burst:
                model()  # brings its weights back into the cache
            found.append([model() for _ in range(burst or 1)])
    return [_timing(np.array(found)) for found in times]


def _timing(seconds: Array) -> Timing:
    """Summarise the seconds of each run, which are given with a row for each round."""
    median, low, high = np.quantile(seconds, [0.5, 0.25, 0.75]).tolist()
    return Timing(seconds.size, median, low, high, tuple(np.median(seconds, axis=1).tolist()))


def steady_speedup(pair: Sequence[Timer], seconds: float, most_rounds: int) -> float | None:
    """The first model's time over the second's, or None if that varies too much to be told.

    Each round gives a ratio, so load that slows both models alike cancels. If the ratios leave
    their median in doubt, as when other programs fight for the cache, more rounds are timed,
    unless the models are slow.
    """
    ratios: list[float] = []
    began = time.perf_counter()
    for _ in range(_MOST_ATTEMPTS):
        first, second = time_in_turn(pair, seconds, most_rounds)
        ratios += [one / other for one, other in zip(first.rounds, second.rounds, strict=True)]
        low, high = _median_interval(ratios)
        if high <= _MOST_SPREAD * low:
            return float(np.median(ratios))
        if time.perf_counter() - began > _MOST_SECONDS:
            break
    return None


def _median_interval(values: Sequence[float]) -> tuple[float, float]:
    """The 95% interval of the median, by ranks. For a few values it is their whole range."""
    ranked, count = sorted(values), len(values)
    outside = max(math.floor((count - 1.96 * math.sqrt(count)) / 2), 0)
    return ranked[outside], ranked[-1 - outside]


def fused_graph(model: ir.Model, runtime: Runtime) -> ir.Graph:
    """The graph after onnxruntime's fusions. The weights' values are not loaded."""
    with on_disk(model) as path:
        fused = str(path.with_name("fused.onnx"))
        try:
            replace(runtime, provider=CPU, provider_options=()).plain_session(str(path), fused)
        finally:
            check_temporary_room()
        return ir.serde.deserialize_graph(onnx.load(fused, load_external_data=False).graph)
