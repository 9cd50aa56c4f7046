"""The batch that is running: which sample each element belongs to, and which are padding."""

import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from qanalyze.data import Batch
from qanalyze.errors import DataError, UnknownNameError, suggest
from qanalyze.execute.layout import Layout, Mark, Shape, follow, usual_channel
from qanalyze.graph.inputs import InputSpec
from qanalyze.graph.traverse import name_of
from qanalyze.metrics.figures import Array
from qanalyze.metrics.region import Region, split_shape, whole

DEFAULT_MASK = "attention_mask"
States = dict[tuple[str, str], Any]
"""The recurrent states of a stream, by the name of the graph and of the input that takes each."""


def choose_mask(wish: str | None, inputs: Sequence[InputSpec]) -> str | None:
    """The input that marks padding: the one named, none for "none", or else the usual one."""
    specs = {spec.name: spec for spec in inputs}
    if wish is None:
        usual = specs.get(DEFAULT_MASK)
        return DEFAULT_MASK if usual and len(usual.shape or "bt") == 2 else None
    if wish in specs:
        return wish
    if wish == "none":
        return None
    raise UnknownNameError(f"--mask {wish!r} is not an input of the model. {suggest(wish, specs)}")


@dataclass(frozen=True)
class Padding:
    """The input that marks padded positions, and the other inputs that have them."""

    mask: str
    inputs: frozenset[str]


class Frame:
    """One batch on its way through the reference graph."""

    def __init__(
        self, batch: Batch, padding: Padding | None, untrimmed: Mapping[str, Layout] | None = None
    ) -> None:
        """For a batch whose padding was cut off, `untrimmed` has the layouts at full length."""
        self.batch, self.padding = batch, padding
        self.states: States = {}
        """The states that the paired graphs pass on to the next step of a stream."""
        self.earlier_states: States | None = None
        """The states from the step before. If None, every graph uses those in the batch's feed."""
        self.real = _real_tokens(padding.mask, batch.feed[padding.mask]) if padding else None
        """bool [samples, tokens]: False at padding. None without a mask."""
        shapes = (getattr(array, "shape", None) for array in batch.feed.values())
        self.signature: Hashable = (padding, batch.size, *shapes)
        """Batches with the same signature have the same layouts, unless values decide a shape."""
        self._samples = batch.size if self.real is None else len(self.real)
        self._untrimmed = untrimmed or {}
        self.layouts = {
            name: self._seed(name, array.shape, padding)
            for name, array in batch.feed.items()
            if isinstance(array, np.ndarray)
        }
        self._regions: dict[tuple[Layout, Shape], Region] = {}

    @property
    def follows(self) -> bool:
        """Whether this batch continues a stream, and so needs the states of the batch before it."""
        return self.earlier_states is not None

    def advance(
        self, nodes: Iterable[ir.Node], values: Mapping[str, Any], known: dict[str, Layout]
    ) -> None:
        """Work out the layouts of the tensors that `nodes` have computed.

        `known` caches them for all batches of the same shapes.
        """
        arrays = {name: v for name, v in values.items() if isinstance(v, np.ndarray)}
        if all(name in known and known[name].shape == v.shape for name, v in arrays.items()):
            self.layouts.update((name, known[name]) for name in arrays)
            return
        for node in nodes:
            for index, name in enumerate(map(name_of, node.outputs)):
                if name in arrays:
                    self.layouts[name] = follow(node, index, arrays[name].shape, self.layouts)
                    known[name] = self.layouts[name]

    def untrimmed_shape(self, name: str, shape: Shape) -> Shape:
        """The shape that a tensor has with all its padding."""
        layout = self._untrimmed.get(name)
        return layout.shape if layout and any(mark.token for mark in layout.marks) else shape

    def region(self, name: str, shape: Shape) -> Region:
        """The samples, channels and padding of the reference tensor `name`."""
        layout = self.layouts.get(name, Layout(shape))
        if layout.shape != shape:  # another graph's tensor, whose values decided its shape
            layout = Layout(shape, layout.channel if len(layout.shape) == len(shape) else None)
        key = layout, self.untrimmed_shape(name, shape)
        if key not in self._regions:
            region = self._region(layout)
            if region.axis is not None and (cut := key[1][region.axis] - shape[region.axis]):
                region = replace(region, trimmed_channels=cut)
            self._regions[key] = region
        return self._regions[key]

    def _seed(self, name: str, shape: Shape, padding: Padding | None) -> Layout:
        """The layout of a model input, from which those of all other tensors follow."""
        marks = []
        if self._samples > 1 and self._samples in shape[:2]:
            marks.append(Mark(shape.index(self._samples), self._samples, token=False))
        tied = padding is not None and name in (padding.mask, *padding.inputs)
        if self.real is not None and tied and len(shape) > 1 and shape[0] == len(self.real):
            tokens = self.real.shape[1]
            shapes: list[Shape] = [
                getattr(array, "shape", ()) for array in self.batch.feed.values()
            ]
            cached = {other[2] for other in shapes if len(other) == 4}
            if shape[1] == tokens and len(shape) < 4:
                marks.append(Mark(1, tokens, token=True))
            elif len(shape) < 4 and shape[1] and tokens - shape[1] in cached:
                marks.append(Mark(1, shape[1], token=True, start=tokens - shape[1]))
            elif len(shape) == 4 and 0 < shape[2] < tokens:
                marks.append(Mark(2, shape[2], token=True))
        channel = usual_channel(shape) if self.batch.feed[name].dtype.kind == "f" else None
        return Layout(shape, channel, tuple(mark for mark in marks if mark.size > 1))

    def _region(self, layout: Layout) -> Region:
        shape = layout.shape
        axis = usual_channel(shape) if layout.channel is None else layout.channel
        # Without a channel axis, every axis counts as outer.
        split = len(shape) if axis is None else axis
        batch = [mark for mark in layout.marks if not mark.token and mark.axis < split]
        tokens = [mark for mark in layout.marks if mark.token]
        if 0 in shape or not (batch or (tokens and self._samples == 1)):
            return whole(shape, axis)
        sizes = (math.prod(shape), 1, 1) if axis is None else split_shape(shape, axis)
        samples = self._samples if batch else 1
        owner = np.zeros(sizes[0], np.int32)
        if batch:
            owner[:] = _positions(batch[0], shape[:split], batch[0].axis)
        keep = [np.ones((samples, size), bool) for size in sizes[1:]]
        padded = np.zeros(sizes[0], bool)
        for mark in tokens:
            real = np.asarray(self.real)[:, mark.start :]
            if mark.axis < split:
                padded |= ~real[owner, _positions(mark, shape[:split], mark.axis)]
            elif mark.axis == split:
                keep[0] &= real[:, _positions(mark, shape[split : split + 1], 0)]
            else:
                keep[1] &= real[:, _positions(mark, shape[split + 1 :], mark.axis - split - 1)]
        owner[padded] = -1
        return Region(sizes, axis, owner, keep[0], keep[1], masked=bool(tokens))


def linked_frames(batches: Iterable[Batch], padding: Padding | None) -> Iterator[Frame]:
    """Yield a frame for each batch. A frame that `follows` must run after the one before it."""
    last, states = -1, None
    for batch in batches:
        frame = Frame(batch, padding)
        if batch.step is not None and batch.step.index and batch.first == last + 1:
            frame.earlier_states = states
        last, states = batch.first, frame.states
        yield frame


def _positions(mark: Mark, shape: Shape, axis: int) -> Array:
    """The sample or token of each element of `shape`, in the order of the flattened array."""
    step = math.prod(shape[axis + 1 :]) * mark.step
    return np.arange(math.prod(shape)) // step % mark.size


def _real_tokens(name: str, mask: Any) -> Array:
    if not isinstance(mask, np.ndarray) or mask.ndim != 2 or mask.dtype.kind not in "biuf":
        raise DataError(
            f"the padding mask {name!r} must be [batch, tokens], but its shape is "
            f"{list(np.shape(mask))}. Name another input with --mask, or pass --mask none."
        )
    if mask.dtype.kind == "f" and not np.isin(mask, (0, 1)).all():
        raise DataError(
            f"the padding mask {name!r} must hold 1 for a token and 0 for padding, but it has "
            "other values. Pass --mask none."
        )
    return np.asarray(mask != 0)
