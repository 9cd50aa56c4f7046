"""Opening data for a model, with the help of the model itself and of the files beside it."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import onnx_ir as ir

from qanalyze.context.cache import Cache
from qanalyze.context.language import LanguageModel
from qanalyze.context.normalisation import UnknownScaleError, infer_normalisation
from qanalyze.context.stand_in import open_stand_ins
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
    language: Callable[[], LanguageModel | None]
    """This and the two fields above are functions, since they are slow and often not needed."""

    def open(
        self,
        slot: str,
        source: DataSource,
        inputs: list[InputSpec],
        options: DataOptions,
        states: dict[str, str],
        normalised: Inferred | None,
        *,
        stand_in: bool = False,
    ) -> Dataset:
        """Open `source`, and keep it in the cache under `slot`.

        `states` maps each input that carries a state to the output that feeds it. `normalised`, if
        given, is how images are normalised. Without a source the inputs are random, unless
        `stand_in` allows generated pictures or text and those suit the model.
        """

        def normalisation(images: TrialImages) -> Inferred:
            try:
                return normalised or infer_normalisation(
                    self.prepared(), self.runtime, self.configuration, images
                )
            except UnknownScaleError as error:
                if source is not None:
                    raise
                return Inferred(error.nearest)  # the verdict says that this is an assumption

        def read() -> Dataset:
            self.cache.claim(source)
            if source is None and stand_in:
                data = self._stand_ins(inputs, options, hooks)
            else:
                data = open_data(source, inputs, options, self.refusal, hooks)
            if self.runtime.low_memory:
                vars(self).pop("_whole", None)
            return data

        hooks = ModelHooks(
            tokenizer=self.tokenizer,
            is_decoder=self.is_decoder,
            caches=states,
            run=self.run,
            normalisation=normalisation,
            configuration=self.configuration,
            metadata=self.loaded.model.metadata_props,
        )
        # Generated inputs are fitted to the model itself.
        origin = (self.prepared(), stand_in) if source is None else self.cache.stamp(source)
        carried = states and (states, self.prepared())
        tokenizer = self.tokenizer and self.cache.stamp(self.tokenizer)
        is_path = isinstance(source, str | os.PathLike)  # only a path can hold images
        evidence = is_path and (self.loaded, normalised)
        key = origin, inputs, options, tokenizer, carried, evidence, self.configuration.files
        return self.cache.get(slot, key, read, lambda data: self.configuration.files)

    def _stand_ins(
        self, inputs: list[InputSpec], options: DataOptions, hooks: ModelHooks
    ) -> Dataset:
        """Generate pictures or text. Fall back to random inputs if the model cannot use those."""
        notes = []
        try:
            data = open_stand_ins(
                inputs, options, hooks, self.language, is_large=self.runtime.low_memory
            )
            if data is not None:
                return data
        except DataError as error:
            if options != options.without_preparation:
                raise  # the flags show that the user wants pictures
            notes.append(f"Stand-in samples could not be used: {error}")
        data = open_data(None, inputs, options, self.refusal, hooks)
        return Dataset(replace(data.source, notes=(*notes, *data.source.notes)), data.inputs)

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
        """The tokenizer file: the one that the user gave, or else the one beside the model."""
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
