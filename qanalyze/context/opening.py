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
from qanalyze.folder.configuration import Configuration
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
        configs = [
            file for name in CONFIG_FILES if is_path and (file := self.configuration.file(name))
        ]
        hooks = ModelHooks(
            tokenizer=self.tokenizer,
            is_decoder=self.is_decoder,
            caches=states,
            run=self.run,
            normalisation=normalisation,
            configuration=self.configuration,
            metadata=self.loaded.model.metadata_props,
        )
        # Random inputs are fitted to the model itself.
        origin = self.prepared() if source is None else self.cache.stamp(source)
        carried = states and (states, self.prepared())
        tokenizer = self.tokenizer and self.cache.stamp(self.tokenizer)
        evidence = is_path and (self.loaded, normalised)
        key = origin, inputs, options, tokenizer, carried, evidence, self.configuration.files
        return self.cache.get(slot, key, read, lambda data: self.configuration.files)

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
        return self.configuration.file("tokenizer.json") if given is None else Path(given)

    @cached_property
    def configuration(self) -> Configuration:
        """The files beside the model."""
        files = self.loaded.files
        return Configuration.beside(files[0]) if files else Configuration()

    @cached_property
    def _whole(self) -> ResumingExecutor:
        return ResumingExecutor.uncut(self.prepared(), self.runtime, once=True)
