"""Saving a quantized model as a .tflite file, which LiteRT runs before it is put in place."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from qanalyze.context.model import ModelContext
from qanalyze.data import DataOptions, open_data
from qanalyze.errors import DataError, ModelError, OptionError, RefusalError
from qanalyze.execute.litert import LiteRtSession
from qanalyze.execute.runtime import Runtime
from qanalyze.execute.vendors import VENDORS
from qanalyze.files import PathLike, atomic_write
from qanalyze.graph.inputs import Feed, InputSpec


def names_tflite(path: PathLike) -> bool:
    """Whether a path ends in .tflite."""
    return Path(path).suffix.lower() == ".tflite"


def require_litert(path: PathLike, deployed_on: str) -> None:
    """Refuse a .tflite file for a target with another runtime, or without the extra."""
    if deployed_on != "litert":
        raise OptionError(
            f"{path} would be a LiteRT file, which only a model quantized with --target full-int8 "
            "can become. Choose that target, or name an .onnx file."
        )
    if not VENDORS["litert"].is_installed:
        raise OptionError(
            f'writing {path} needs LiteRT. Install it with `pip install "qanalyze[litert]"`, or '
            "name an .onnx file."
        )


@dataclass(frozen=True)
class TfliteWriter:
    """All that it takes to write the file. It holds no session, so a result can keep it."""

    runtime: Runtime
    inputs: list[InputSpec]
    options: DataOptions
    sample: Feed | None

    @classmethod
    def of(cls, context: ModelContext) -> "TfliteWriter":
        sample = context.sample_feed if context.has_data else None
        if sample is None and context.runtime.deployed_on == "litert" and context.has_samples:
            sample = next(iter(context.data)).feed
        return cls(context.runtime, context.inputs, context.options.without_preparation, sample)

    def feed(self) -> Feed | None:
        """A batch of the file's shapes. None if neither data, the model nor `--shape` has those."""
        if self.sample is not None:
            return self.sample
        sizes = (size for spec in self.inputs for size in (spec.shape or (None, None))[1:])
        if self.options.shape or all(isinstance(size, int) for size in sizes):
            return next(iter(open_data(None, self.inputs, self.options))).feed
        return None

    def shapes(self) -> dict[str, tuple[int, ...]] | None:
        """The shapes of `feed`, in ONNX's order of the axes."""
        feed = self.feed()
        return None if feed is None else {name: np.shape(array) for name, array in feed.items()}

    def save(self, model: ir.Model, path: PathLike) -> None:
        require_litert(path, self.runtime.deployed_on)
        if (feed := self.feed()) is None:
            raise DataError(
                f"{path} needs fixed shapes, and the model's are open. Pass samples with --data, "
                f"or give --shape {self.inputs[0].name}:1x..."
            )
        try:
            session = LiteRtSession(model, self.runtime)
            session.run(feed)
        except (DataError, ModelError) as error:
            raise RefusalError(f"{path} was not written, as {error}") from error
        with atomic_write(path) as file:
            file.write(session.content)
