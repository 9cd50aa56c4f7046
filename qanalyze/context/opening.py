"""Opening data for a model, with the help of the model itself and of the files beside it."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import onnx_ir as ir

from qanalyze.context.cache import Cache
from qanalyze.context.normalisation import CONFIG_FILES, infer_normalisation
from qanalyze.data import DataOptions, Dataset, DataSource, open_data
from qanalyze.data.hooks import ModelHooks
from qanalyze.data.normalisation import Inferred, TrialImages
from qanalyze.errors import DataError
from qanalyze.execute.resuming import ResumingExecutor, Values
from qanalyze.execute.runtime import Runtime
from qanalyze.files import PathLike
from qanalyze.graph.inputs import Feed, InputSpec
from qanalyze.graph.load import LoadedModel


@dataclass
class DataOpener:
    """Opens the data and the calibration data of one call, or takes them from the cache."""

    loaded: LoadedModel
    runtime: Runtime
    cache: Cache
    given_tokenizer: PathLike | None
    prepared: Callable[[], ir.Model]
    is_decoder: Callable[[], bool]
    """These two are functions, as they take time and much data opens without them."""

    def open(
        self,
        slot: str,
        source: DataSource,
        inputs: list[InputSpec],
        options: DataOptions,
        states: dict[str, str],
        normalised: Inferred | None,
    ) -> Dataset:
        """Open `source`, and keep it in the cache's `slot`.

        `states` are the inputs that outputs feed. Images are `normalised` so, if that is given.
        """

        def normalisation(images: TrialImages) -> Inferred:
            return normalised or infer_normalisation(self.prepared(), self.runtime, configs, images)

        def read() -> Dataset:
            self.cache.claim(source)
            data = open_data(source, inputs, options, self.refusal, hooks)
            if self.runtime.lean:
                vars(self).pop("_whole", None)
            return data

        is_path = isinstance(source, str | os.PathLike)  # only a path can hold images
        configs = [file for name in CONFIG_FILES if is_path and (file := self.beside_model(name))]
        hooks = ModelHooks(self.tokenizer, self.is_decoder, states, self.run, normalisation)
        # Random inputs are fitted to the model itself.
        origin = self.prepared() if source is None else self.cache.stamp(source)
        carried = states and (states, self.prepared())
        tokenizer = self.tokenizer and self.cache.stamp(self.tokenizer)
        evidence = is_path and (self.loaded, normalised, configs)
        key = origin, inputs, options, tokenizer, carried, evidence
        return self.cache.get(slot, key, read, lambda data: configs)

    def run(self, feed: Feed) -> Values:
        """Run the whole float model."""
        return self._whole.run(feed)

    def refusal(self, feed: Feed) -> str | None:
        """Why the model does not run on `feed`; None if it does."""
        try:
            self.run(feed)
        except DataError as error:
            return str(error)
        return None

    @cached_property
    def tokenizer(self) -> Path | None:
        """The one given, or else the one beside the model."""
        given = self.given_tokenizer
        return self.beside_model("tokenizer.json") if given is None else Path(given)

    def beside_model(self, name: str) -> Path | None:
        """A file in the model's folder; or above it, as a hub has `onnx/model.onnx`."""
        for file in self.loaded.files[:1]:
            folder = file.absolute().parent
            for near in (folder, *([folder.parent] if folder.name == "onnx" else ())):
                if (near / name).is_file():
                    return near / name
        return None

    @cached_property
    def _whole(self) -> ResumingExecutor:
        return ResumingExecutor.uncut(self.prepared(), self.runtime, once=True)
