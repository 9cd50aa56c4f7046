"""What a model asks to be fed."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

Feed = dict[str, Any]
"""Values for one run, by input name: arrays, or lists of arrays for sequence inputs."""


@dataclass(frozen=True)
class InputSpec:
    """One input of a model. Weights that are also listed as inputs have no spec."""

    name: str
    dtype: np.dtype[Any]
    """The element type; `object` for strings."""
    shape: tuple[int | str | None, ...] | None
    """Each dimension is a size, a name, or None when open. None when the rank is unknown."""
    sequence: bool = False
    """The input is a sequence of such tensors."""
    index_limit: int | None = None
    """The length of the shortest table that this input indexes."""
