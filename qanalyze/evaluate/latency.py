"""How fast models are beside the float one. Speed is always timed, never estimated."""

from dataclasses import replace
from functools import cached_property, partial

import onnx_ir as ir

from qanalyze.context.model import ModelContext, runnable_file
from qanalyze.data import Dataset
from qanalyze.data.split import thinned
from qanalyze.errors import DataError, ModelError
from qanalyze.evaluate.continuations import with_continuations
from qanalyze.execute.timing import (
    Timer,
    can_be_timed,
    speedup_apart,
    steady_speedup,
    timer,
)
from qanalyze.execute.trial import trial_run
from qanalyze.graph.inputs import Feed
from qanalyze.graph.weights import tensor_bytes
from qanalyze.progress import waiting
from qanalyze.results.verdict import Verdict

TIMED_BATCHES = 4
_SECONDS = 0.2  # the time to spend on measuring a speed-up
_MOST_ROUNDS = 15
_MOST_BYTES = 1 << 30
"""A larger model is not timed, as that loads both models once more. `bench` still times it."""


def timed_feeds(data: Dataset) -> list[Feed]:
    """A few batches spread over the data, or just one if they have the same shapes.

    For a decoder it is one step through its cache, as its user waits for each token.
    """
    steps = data.steps or ()
    if decoding := [
        at for at in range(len(steps)) if steps[at].index and steps[at].next_token is not None
    ]:
        return [next(iter(data.whole.subset(decoding[:1]))).feed]
    feeds = [batch.feed for batch in thinned(data, TIMED_BATCHES)]
    shapes = {repr([getattr(x, "shape", None) for x in feed.values()]) for feed in feeds}
    return feeds if len(shapes) > 1 else feeds[:1]


class Stopwatch:
    """Times models beside the context's float one."""

    def __init__(self, context: ModelContext) -> None:
        self._context, self._feeds = context, timed_feeds(context.data)

    def speedup(self, model: ir.Model, *, tried: bool = False) -> float | None:
        """The float model's time over this one's, or None if it cannot be timed steadily.

        Unless it was `tried` as deployed, a child process runs it first.
        """
        if not can_be_timed(self._context.runtime) or _is_too_large(self._context):
            return None
        with waiting("Timing the model"):
            return self._speedup(model, tried=tried)

    def _speedup(self, model: ir.Model, *, tried: bool) -> float | None:
        runtime, loaded = self._context.runtime, self._context.loaded
        if not tried and trial_run(model, runtime, self._feeds[0]) is not None:
            return None
        if runtime.low_memory and runtime.deployed_on == "onnxruntime":
            both = runnable_file(loaded) or loaded.model, model
            return speedup_apart(both, runtime, self._feeds, _SECONDS, _MOST_ROUNDS)
        try:
            pair = self._float, timer(model, None, runtime, self._feeds)
            return steady_speedup(pair, _SECONDS, _MOST_ROUNDS)
        except (DataError, ModelError):
            return None

    @cached_property
    def _float(self) -> Timer:
        loaded = self._context.loaded
        return timer(loaded.model, runnable_file(loaded), self._context.runtime, self._feeds)


def timed(context: ModelContext, verdict: Verdict, model: ir.Model, *, quick: bool) -> Verdict:
    """Add the measured speed-up to a verdict, and a decoder's greedy continuations.

    This opens the model in our own process, which is safe only once it has run as deployed.
    """
    if quick or not verdict.samples or (verdict.grade == "broken" and verdict.qsnr is None):
        return verdict
    key = context.loaded, model, context.data, context.runtime
    measure = partial(Stopwatch(context).speedup, model, tried=True)
    verdict = with_speedup(context, verdict, context.cache.get("speedup", key, measure))
    return verdict if _is_too_large(context) else with_continuations(context, verdict, model)


def with_speedup(context: ModelContext, verdict: Verdict, speedup: float | None) -> Verdict:
    """Add what a `Stopwatch` found to a verdict: the speed-up, or why there is none."""
    if speedup is not None or not can_be_timed(context.runtime):
        return replace(verdict, speedup=speedup)
    return replace(verdict, speedup=None, untimed="large" if _is_too_large(context) else "unsteady")


def _is_too_large(context: ModelContext) -> bool:
    return tensor_bytes(context.loaded.model) > _MOST_BYTES
