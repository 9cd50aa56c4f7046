"""What reading data needs to know of the model, besides its inputs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from qanalyze.data.normalisation import Inferred, TrialImages
from qanalyze.folder.configuration import Configuration
from qanalyze.graph.inputs import Feed


@dataclass(frozen=True)
class ModelHooks:
    """What readers may ask of the model. The defaults suit one without text or state."""

    tokenizer: Path | None = None
    """The file that was given, or else the one that lies beside the model."""
    is_decoder: Callable[[], bool] = lambda: False
    caches: Mapping[str, str] = field(default_factory=dict)
    """For each input with a decoder's keys or values, the output that feeds it."""
    run: Callable[[Feed], Mapping[str, Any]] = dict
    """Gives the float model's outputs."""
    normalisation: Callable[[TrialImages], Inferred | None] = lambda images: None
    """Chooses how to normalise images that come without flags. None leaves them from 0 to 1."""
    configuration: Configuration = field(default_factory=Configuration)
    metadata: Mapping[str, str] = field(default_factory=dict)
    """The model file's own `metadata_props`."""
