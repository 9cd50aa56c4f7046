"""The check that a model passes before it is put in place: it loads, and it runs."""

import os
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import onnx
import onnx_ir as ir

from qanalyze.context.model import ModelContext, runnable_file
from qanalyze.context.sources import check_place, recorded_destination
from qanalyze.context.tflite import TfliteWriter, names_tflite, require_litert
from qanalyze.data import DataOptions, open_data
from qanalyze.errors import INPUT_ERRORS, RefusalError
from qanalyze.execute.runtime import Runtime
from qanalyze.execute.trial import trial_run
from qanalyze.files import PathLike, staging
from qanalyze.folder.writing import Destination
from qanalyze.graph.inputs import Feed, InputSpec
from qanalyze.graph.save import ModelFile
from qanalyze.programs.recording import SOURCE_SHA256


@dataclass(frozen=True)
class _ModelTrial:
    """A trial run of a model. It holds no session, so a result can keep it and be pickled."""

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
        except INPUT_ERRORS as error:
            return next(filter(None, outcomes), str(error))


@dataclass(frozen=True)
class MadeModel:
    """A model as a result holds it, to be saved as a file or into a folder."""

    file: ModelFile
    tflite: TfliteWriter
    destination: Destination = field(default_factory=Destination)

    def to_proto(self) -> onnx.ModelProto:
        return self.file.to_proto()

    def place(self, path: PathLike, inputs: Iterable[PathLike]) -> PathLike:
        check_place(self.destination, path, list(inputs))
        if names_tflite(self.destination.model_file(path)):
            require_litert(path, self.tflite.runtime.deployed_on)
        return self.destination.model_file(path)

    def check(self, path: PathLike) -> None:
        self.file.check(path)

    def save(self, path: PathLike, inputs: Iterable[PathLike] = ()) -> None:
        with staging(inputs):
            file = self.destination.model_file(path)
            self.destination.prepare(path)
            if names_tflite(file):
                self.tflite.save(self.file.model, file)
            else:
                self.file.save(file)


def checked_file(context: ModelContext, model: ir.Model, feed: Feed | None = None) -> MadeModel:
    """Wrap a model made from `context`, so that saving first runs it on `feed` or on the data."""
    loaded, runtime = context.loaded, context.runtime
    trial = _ModelTrial(
        runnable_file(loaded) or ModelFile(loaded.model),
        replace(runtime, custom_ops=tuple(map(os.path.abspath, runtime.custom_ops))),
        context.inputs,
        context.options.without_preparation,
        context.sample_feed if context.has_data else None,
    )
    destination = Destination()
    if context.recorded is not None:
        destination, model = recorded_destination(context.recorded), model.clone()
        model.metadata_props[SOURCE_SHA256] = context.recorded.sha256  # for `replay`
    elif loaded.files:
        destination = Destination.like(loaded.files[0], expects_folder=context.folder is not None)
    return MadeModel(
        ModelFile(model, partial(trial, feed=feed)), TfliteWriter.of(context), destination
    )
