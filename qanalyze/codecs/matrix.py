"""A weight seen as the matrices that multiply its inputs, and what is known of those inputs."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from qanalyze.metrics.figures import Array


@dataclass(frozen=True)
class MatrixView:
    """A tensor as [groups, inputs, outputs]."""

    shape: tuple[int, ...]
    outputs_first: bool
    """The leading axes are the output channels, as in Conv. Otherwise they are the inputs."""
    leading: int = 1
    """How many axes are the leading ones."""
    groups: int = 1
    """Runs of output channels that each have their own inputs. Only with `outputs_first`."""

    @property
    def sizes(self) -> tuple[int, int, int]:
        rows, columns = math.prod(self.shape[: self.leading]), math.prod(self.shape[self.leading :])
        if self.outputs_first:
            return self.groups, columns, rows // self.groups
        return 1, rows, columns

    def matrices(self, tensor: Array) -> Array:
        """`tensor` as [groups, inputs, outputs], without a copy."""
        groups, inputs, outputs = self.sizes
        if self.outputs_first:
            return tensor.reshape(groups, outputs, inputs).transpose(0, 2, 1)
        return tensor.reshape(groups, inputs, outputs)

    def tensor(self, matrices: Array, order: Array) -> Array:
        """The tensor, from matrices whose inputs are in `order`."""
        tensor = np.empty(self.shape, matrices.dtype)
        self.matrices(tensor)[np.arange(self.groups)[:, None], order] = matrices
        return tensor

    def broadcast(self, vector: Array, of_outputs: bool) -> Array:
        """One number for each input or output channel, shaped to broadcast against the tensor."""
        leads = of_outputs == self.outputs_first
        return vector.reshape(
            [size if (axis < self.leading) == leads else 1 for axis, size in enumerate(self.shape)]
        )


@dataclass(frozen=True)
class InputMoments:
    """What a weight's inputs are like."""

    power: Array
    """[groups, inputs]: the mean square of each."""
    covariance: Array | None = None
    """[groups, inputs, inputs]: their second moments, if there was room."""
    examples: Array | None = None
    """[groups, rows, inputs]: inputs that are not in the moments, to judge a rounding fairly."""

    def error(self, errors: Array, order: Array) -> Array:
        """[groups, outputs]: the squared error that weight `errors`, in `order`, cause."""
        if self.examples is None:
            power = np.take_along_axis(self.power, order, axis=1)
            return np.asarray(np.einsum("gi,gio->go", power, np.square(errors, dtype=np.float64)))
        unordered = np.empty_like(errors)
        unordered[np.arange(len(order))[:, None], order] = errors
        return np.asarray(np.square(self.examples @ unordered, dtype=np.float64).mean(axis=1))
