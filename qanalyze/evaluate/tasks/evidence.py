"""All that a task is recognised from: the graph, the float model's values, and a config.json."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from qanalyze.context.language import LanguageModel
from qanalyze.graph.deciding import Deciding
from qanalyze.metrics.figures import Array

Decoder = Callable[[dict[str, Any]], Any]
"""Takes the outputs for a batch of one sample, and gives a row for each box."""

_MOST_VALUES = 1 << 20


@dataclass(frozen=True, eq=False)
class Centre:
    """The mean of a tensor in the float model, which is the part that all samples share."""

    elements: Array | None = None
    """The mean of each element. None if the samples differ in shape, or have padding."""
    channels: Array | None = None
    axis: int = -1
    """The axis of the channels, counted from the end."""
    overall: float = 0.0

    def like(self, values: Array) -> Array | float:
        """The most detailed mean that fits `values`, whose samples lie along axis 0."""
        if self.elements is not None and self.elements.shape == values.shape[1:]:
            return self.elements
        has_axis = values.ndim > -self.axis
        if self.channels is not None and has_axis and len(self.channels) == values.shape[self.axis]:
            return self.channels.reshape(-1, *[1] * (-self.axis - 1))
        return self.overall


@dataclass(frozen=True, eq=False)
class SeenTensor:
    """A tensor of the float model, as the graph and some samples show it."""

    name: str
    examples: Sequence[Array]
    """A few batches of the tensor, each with its samples along axis 0."""
    centre: Centre
    has_tokens: bool = False
    """Whether one of its axes runs over tokens, of which some may be padding."""
    step: str | None = None
    """The operator that computes its values, such as Softmax."""
    step_axis: int | None = None
    """That operator's axis, counted from the end, if this tensor still has it there."""
    is_ranked: bool = False
    """Whether a Softmax or an ArgMax reads it."""
    parts: int = 1
    """The number of operands that a final Concat joins into it."""
    logits: Deciding | None = None
    """The scores that it is computed from, if it comes from a Softmax, an ArgMax or a TopK."""
    is_cast: bool = False
    """Whether it holds integers or booleans that were only cast to float. If so, `step` is the
    operator that made those."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of its first batch."""
        return tuple(self.examples[0].shape)

    @property
    def is_float(self) -> bool:
        """Whether it holds real quantities or scores, rather than discrete answers."""
        return self.examples[0].dtype.kind == "f" and not self.is_cast

    @cached_property
    def values(self) -> Array:
        """Its finite values, flattened. If there are very many, they are subsampled evenly."""
        step = sum(batch.size for batch in self.examples) // _MOST_VALUES | 1
        values = np.concatenate([batch.reshape(-1)[::step] for batch in self.examples])
        return (
            np.asarray(values[np.isfinite(values)]) if values.dtype.kind in "fiub" else np.zeros(0)
        )

    @property
    def is_unit_range(self) -> bool:
        """Whether every value lies from 0 to 1. onnxruntime's Sigmoid can pass 1 by a little."""
        return bool(self.values.size and np.abs(self.values - 0.5).max() <= 0.5 + 1e-6)

    @property
    def is_rounded(self) -> bool:
        """Whether it holds quantities that were cast to integers, as an image's pixels may be."""
        return not self.is_float and self.step == "Cast" and not self.is_unit_range

    def rows(self, axis: int = -1) -> Array:
        """Its vectors along `axis` as [rows, width], from every batch as wide as the first."""
        width = self.shape[axis]
        fitting = (b for b in self.examples if b.ndim >= -axis and b.shape[axis] == width)
        return np.concatenate([np.moveaxis(b, axis, -1).reshape(-1, width) for b in fitting])

    def is_named(self, pattern: str) -> bool:
        """Whether its name holds a match of `pattern`, in any case."""
        return re.search(pattern, self.name, re.IGNORECASE) is not None


@dataclass(frozen=True)
class Suppression:
    """The inputs of a model's NonMaxSuppression."""

    boxes: SeenTensor
    scores: SeenTensor
    has_centres: bool
    """Whether its boxes are given by centre and size, rather than by their corners."""


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """What is known of the whole model, for recognising its tasks."""

    outputs: Sequence[SeenTensor]
    """The outputs that are to be judged, and that no task has claimed yet."""
    tokens: str | None = None
    """The input that takes token ids."""
    segments: str | None = None
    """The input that tells the two texts of a pair apart, if the data has pairs."""
    image_size: tuple[int, int] | None = None
    """The height and the width of the input, if that is an image."""
    language: LanguageModel | None = None
    suppression: Suppression | None = None
    selected: Sequence[str] = ()
    """The outputs whose rows a NonMaxSuppression or a TopK picks."""
    decode: Decoder | None = None
