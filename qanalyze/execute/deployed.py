"""A model as its user runs it: in one session, under the runtime's default options."""

from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property

import onnx_ir as ir

from qanalyze.errors import ModelError
from qanalyze.execute.embeddings import gather_first
from qanalyze.execute.litert import LiteRtSession
from qanalyze.execute.runtime import Runtime
from qanalyze.execute.segment import Segment, with_outputs
from qanalyze.execute.trial import trial_run
from qanalyze.execute.vendors import VendorSession
from qanalyze.graph.inputs import Feed


class Deployed:
    """A model in an optimised session. A child tries it first, as the optimiser can crash."""

    def __init__(
        self, model: ir.Model, runtime: Runtime, inner: Collection[str], feed: Feed
    ) -> None:
        """Start the trial on `feed` in the background. The session also returns `inner` tensors."""
        self.model, self._runtime, self._inner = model, runtime, inner
        pool = ThreadPoolExecutor(1)
        self._trial = pool.submit(trial_run, with_outputs(model, inner), runtime, feed)
        pool.shutdown(wait=False)

    @cached_property
    def session(self) -> Segment | ModelError:
        """The session, or the error that explains why the model has none."""
        if (problem := self._trial.result()) is not None:
            return ModelError(problem)
        model = gather_first(self.model, self._inner)
        try:
            return Segment.of_model(model, self._runtime, self._inner, optimized=True)
        except ModelError as error:
            return error


class OnVendor(Deployed):
    """A model in the target's own runtime, such as OpenVINO."""

    def __init__(self, model: ir.Model, runtime: Runtime, inner: Collection[str]) -> None:
        self.model, self._runtime, self._inner = model, runtime, inner

    @cached_property
    def session(self) -> Segment | ModelError:
        kind = LiteRtSession if self._runtime.deployed_on == "litert" else VendorSession
        try:
            return kind(with_outputs(self.model, self._inner), self._runtime)
        except ModelError as error:
            return error
