"""Choosing a fixed shape for each input, for a target that needs static shapes."""

from collections.abc import Sequence

import numpy as np

from qanalyze.data import DataOptions, Dataset, open_data
from qanalyze.errors import DataError
from qanalyze.graph.inputs import InputSpec


def fixed_shapes(
    inputs: Sequence[InputSpec], datasets: Sequence[Dataset], options: DataOptions, target: str
) -> dict[str, list[int]]:
    """Take each input's shape from the data or, without data, from the model and `--shape`."""
    if not (datasets or options.shape):
        for spec in inputs:
            if spec.shape is None or not all(isinstance(size, int) for size in spec.shape[1:]):
                raise DataError(
                    f"{target} needs fixed shapes, and those of {spec.name!r} are open. Pass "
                    f"samples with --data, or give --shape {spec.name}:1x..."
                )
    shapes: dict[str, list[int]] = {}
    for data in datasets or [open_data(None, inputs, options)]:
        for name, value in (item for batch in data for item in batch.feed.items()):
            if (shape := list(np.shape(value))) != shapes.setdefault(name, shape):
                raise DataError(
                    f"{target} needs fixed shapes, but {name!r} is {shapes[name]} in one batch and "
                    f"{shape} in another. Pad or resize the samples, and choose a --batch-size "
                    "that divides their number."
                )
    return shapes
