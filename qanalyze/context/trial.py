"""The check that a model passes before it is put in place: it loads, and it runs."""

import os
import warnings
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import onnx_ir as ir

from qanalyze.context.model import ModelContext, runnable_file
from qanalyze.data import DataOptions, open_data
from qanalyze.errors import QAnalyzeError, RefusalError
from qanalyze.execute.runtime import Runtime
from qanalyze.execute.trial import trial_run
from qanalyze.files import PathLike
from qanalyze.graph.inputs import Feed, InputSpec
from qanalyze.graph.save import ModelFile


@dataclass(frozen=True)
class _ModelTrial:
    """All that a trial needs. It holds no session, so a result can keep it and be pickled."""

    source: Path | ModelFile
    """The user's model, which shows whether a failure is ours."""
    runtime: Runtime
    inputs: list[InputSpec]
    options: DataOptions
    feed: Feed | None
    """One batch of the data. Without it, random inputs are made when they are needed."""

    def __call__(self, model: ir.Model | Path, path: PathLike, feed: Feed | None = None) -> None:
        """Refuse `model` for `path` if it fails where the user's model does not.

        Where both fail, as for want of an operator library, this warns. `feed` is for a model
        whose inputs are not the source's.
        """
        problem = self._run(model) if feed is None else trial_run(model, self.runtime, feed)
        if problem is None:
            return
        source = self.source if isinstance(self.source, Path) else self.source.model
        gone = isinstance(source, Path) and not source.exists()
        load = partial(trial_run, runtime=self.runtime, feed=None)
        if gone or self._run(source) is None or (load(model) and not load(source)):
            raise RefusalError(
                f"{path} was not written, as it fails under the default options: {problem} Try "
                "another scheme, keep the node named in float with --exclude, or upgrade "
                "onnxruntime."
            )
        message = f"{path} could not be checked, as the original fails here too: {problem}"
        warnings.warn(message, stacklevel=5)

    def _run(self, model: ir.Model | Path) -> str | None:
        run = partial(trial_run, model, self.runtime)
        if self.feed is not None:
            return run(self.feed)
        outcomes: list[str | None] = []

        def attempt(feed: Feed) -> str | None:
            outcomes.append(run(feed))
            return outcomes[-1]

        try:
            open_data(None, self.inputs, self.options, attempt)
            return None
        except QAnalyzeError as error:
            return next(filter(None, outcomes), str(error))


def checked_file(context: ModelContext, model: ir.Model, feed: Feed | None = None) -> ModelFile:
    """A model made from `context`, which is tried when it is saved: on `feed`, or on the data."""
    loaded, runtime = context.loaded, context.runtime
    trial = _ModelTrial(
        runnable_file(loaded) or ModelFile(loaded.model),
        replace(runtime, custom_ops=tuple(map(os.path.abspath, runtime.custom_ops))),
        context.inputs,
        context.options,
        context.sample_feed if context.has_data else None,
    )
    return ModelFile(model, partial(trial, feed=feed))
