"""One batch of both models' values, seen sample by sample and without padding."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from qanalyze.errors import DataError
from qanalyze.execute.frame import Frame
from qanalyze.metrics.figures import Array
from qanalyze.metrics.sentinels import Sentinels

Outputs = Mapping[str, Any]
"""One batch's values, under the reference's names."""


def as_array(value: Any) -> Any:
    """A tensor as it is, a sequence's tensors joined, and None for an absent value."""
    if isinstance(value, list):
        return np.concatenate([item.reshape(-1) for item in value]) if value else None
    return value


class SampleBatch:
    """Gives each tensor with its samples along axis 0, and with at least one more axis.

    If the samples cannot be told apart in one of the tensors, the batch counts as one sample.
    """

    def __init__(
        self,
        frame: Frame,
        expected: Outputs,
        found: Outputs,
        sentinels: Callable[[str], Sentinels],
        names: Collection[str],
    ) -> None:
        """`names` are the tensors that will be read."""
        self.frame, self.expected, self.found, self._sentinels = frame, expected, found, sentinels
        size = frame.batch.size
        shapes = (np.shape(as_array(expected[name])) for name in names)
        self.is_divided = size == 1 or all(size in shape[:2] for shape in shapes)
        self.positions: Array = frame.batch.positions[: size if self.is_divided else 1]
        """Each sample's index in the data."""

    def reading(self, names: Collection[str]) -> "SampleBatch":
        """A view of the same batch for reading other tensors."""
        return SampleBatch(self.frame, self.expected, self.found, self._sentinels, names)

    def split(self, values: Any) -> Array:
        """Put a tensor's samples along axis 0. Axes counted from the end keep their places."""
        values = as_array(values)
        values = np.zeros(0, np.float32) if values is None else np.asarray(values)
        count = len(self.positions)
        if not self.is_divided or count not in values.shape[: 2 if count > 1 else 1]:
            values = values[None]
        elif values.shape[0] != count:  # time comes first, as in a recurrent layer's output
            values = values.swapaxes(0, 1)
        return np.asarray(values if values.ndim > 1 else values[:, None])

    def mismatch(self, name: str) -> str | None:
        """Why the two models' values of a tensor cannot be compared element by element, if so."""
        one, other = (list(np.shape(as_array(side[name]))) for side in (self.expected, self.found))
        return None if one == other else f"shapes differ: {one} and {other}"

    def pair(self, name: str) -> tuple[Array, Array, Array]:
        """The float values, the quantized ones, and a mask of the elements that count.

        Padding does not count, and nor do the huge negative values of an attention mask.
        """
        if problem := self.mismatch(name):
            raise DataError(
                f"in {name!r}, at sample {self.positions[0]}, the two models' {problem}. Choose a "
                "tensor whose shape does not depend on its values with --output."
            )
        x, y = as_array(self.expected[name]), as_array(self.found[name])
        x_split, y_split = self.split(x), self.split(y)
        counted: Array = np.broadcast_to(True, x_split.shape)
        if x_split.size:
            region, sentinels = self.frame.region(name, x.shape), self._sentinels(name)
            if sentinels or not region.is_whole:
                counted = self.split(region.keep().reshape(x.shape) & ~sentinels.shared(x, y)[0])
        return x_split, y_split, counted

    def channel_axis(self, name: str) -> int | None:
        """The axis of a tensor's columns or channels, counted from the end. None if it has none."""
        shape = np.shape(as_array(self.expected[name]))
        axis = self.frame.region(name, shape).axis if shape and 0 not in shape else None
        return None if not axis else axis - len(shape)
