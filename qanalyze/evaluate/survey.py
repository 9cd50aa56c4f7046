"""A first look at the float model's outputs on some samples: their values, and their means."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain

import numpy as np

from qanalyze.context.model import ModelContext
from qanalyze.data.split import thinned
from qanalyze.evaluate.tasks.evidence import Centre
from qanalyze.evaluate.tasks.samples import SampleBatch
from qanalyze.execute.observer import REFERENCE
from qanalyze.execute.paired import collect
from qanalyze.metrics.figures import Array
from qanalyze.metrics.sentinels import Sentinels
from qanalyze.progress import track

SURVEYED_SAMPLES = 64
"""Taking the mean from this many samples adds under 0.1 dB to what varies in the other samples."""
_EXAMPLE_BYTES = 1 << 24  # the memory for the example batches of one tensor
_PADDED_EXAMPLES = 4  # with padding, only this many batches run at their full length


@dataclass
class TensorSurvey:
    """What the samples show of one tensor."""

    examples: list[Array] = field(default_factory=list)
    has_tokens: bool = False
    _axis: int | None = None
    _elements: Array | None = None
    """[2, ...]: each element's sum and count, for as long as the samples have one shape."""
    _means: list[Array] = field(default_factory=list)
    """Each sample's mean in each channel."""

    def add(self, batch: SampleBatch, name: str, *, is_example: bool) -> None:
        """Add one batch."""
        x, _, counted = batch.pair(name)
        fits = sum(kept.nbytes for kept in self.examples) + x.nbytes <= _EXAMPLE_BYTES
        if not self.examples or (is_example and fits):
            self.examples.append(x)
        if x.dtype.kind != "f" or not x.size:
            return
        shape = (
            np.shape(batch.expected[name]) if isinstance(batch.expected[name], np.ndarray) else ()
        )
        self.has_tokens |= bool(shape) and batch.frame.region(name, shape).masked
        counted = counted & np.isfinite(x)
        if not self._means:
            self._axis, self._elements = batch.channel_axis(name), np.zeros((2, *x.shape[1:]))
        if self._elements is not None and self._elements.shape[1:] == x.shape[1:]:
            self._elements += x.sum(0, np.float64, where=counted), counted.sum(0)
        else:
            self._elements = None
        channel = x.ndim + self._axis if self._axis is not None else 0
        others = tuple(axis for axis in range(1, x.ndim) if axis != channel)
        means = x.sum(others, np.float64, where=counted) / np.maximum(counted.sum(others), 1)
        self._means += list(means.reshape(len(x), -1))

    def centre(self) -> Centre:
        """The means so far."""
        if not self._means:
            return Centre()
        elements = channels = None
        if self._elements is not None and not self.has_tokens:
            elements = self._elements[0] / np.maximum(self._elements[1], 1)
        if self._axis is not None and len({len(means) for means in self._means}) == 1:
            channels = np.mean(self._means, 0)
        overall = float(np.mean([means.mean() for means in self._means]))
        return Centre(elements, channels, self._axis or -1, overall)


@dataclass(frozen=True, eq=False)
class Survey:
    """The examples and means of some tensors. All shards survey the same samples, so they agree."""

    examples: dict[str, list[Array]]
    centres: dict[str, Centre]
    with_tokens: set[str]
    first: SampleBatch
    """The first batch, with the float model on both sides."""


def survey(
    context: ModelContext,
    names: Sequence[str],
    sentinels: Callable[[str], Sentinels],
    samples: int,
) -> Survey:
    """Run the float model on about `samples` samples, spread over the whole data."""
    data = context.data
    some = thinned(data, math.ceil(samples * len(data) / data.samples))
    keys = [(REFERENCE, name) for name in names]
    context.reference.memo.watch(names, data)
    run = partial(collect, context.reference, keys, padding=context.padding, ahead=True)
    # Examples have the shapes of the data. The other batches give only means, without padding.
    examples = len(some) if context.padding is None else min(_PADDED_EXAMPLES, len(some))
    whole, rest = some.subset(range(examples)), some.subset(range(examples, len(some)))
    runs = track(chain(run(whole), run(rest, trim=True)), "Looking at the outputs", len(some))
    tensors, first = {name: TensorSurvey() for name in names}, None
    for at, (found, frame) in enumerate(runs):
        values = {name: value for (_, name), value in found.items()}
        first = first or SampleBatch(frame, values, values, sentinels, ())
        for name, tensor in tensors.items():
            batch = SampleBatch(frame, values, values, sentinels, [name])
            tensor.add(batch, name, is_example=at < examples)
    assert first is not None
    return Survey(
        {name: tensor.examples for name, tensor in tensors.items()},
        # What a model gives for noise may barely vary, which would say nothing of real samples.
        {name: Centre() if data.random else tensor.centre() for name, tensor in tensors.items()},
        {name for name, tensor in tensors.items() if tensor.has_tokens},
        first,
    )
