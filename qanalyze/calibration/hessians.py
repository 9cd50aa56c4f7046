"""The Hessian of a layer's squared error: Σxxᵀ over the vectors that its weight multiplies."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.lib.stride_tricks import sliding_window_view

from qanalyze.execute.frame import Frame
from qanalyze.graph.operators import Role, is_op, role
from qanalyze.graph.weight_layout import WeightLayout, weight_axes
from qanalyze.metrics.figures import Array

MOST_INPUTS = 8192
"""With more inputs than this, factoring a Hessian takes gigabytes, so only its diagonal is kept."""
_LEAST_ADDED = 512
"""Vectors are buffered until at least this many can be added in one matmul."""
_MOST_EXAMPLES = 4096
"""The most example vectors to keep. A layer inside a long Loop would otherwise exceed this."""


@dataclass(frozen=True)
class InputHessian:
    """The second moments of a weight's inputs, and some example inputs."""

    power: Array
    """[groups, inputs]: the mean square of each input."""
    covariance: Array | None = None
    """[groups, inputs, inputs]: their second moments, if there was room."""
    examples: Array | None = None
    """[groups, rows, inputs]: inputs that are not in the moments, to judge a rounding fairly."""
    frequent: Array | None = None
    """The rows of an embedding table that are looked up so often that they should stay exact."""
    training_examples: Array | None = None
    """Like `examples`, but from the samples that gave the moments."""
    rows: int = 0
    """The number of vectors in the moments."""

    def error(self, errors: Array, order: Array) -> Array:
        """The squared output error, as [groups, outputs], that errors in the weight cause.

        `errors` is [groups, inputs, outputs], with its inputs permuted by `order`.
        """
        if self.examples is None:
            power = np.take_along_axis(self.power, order, axis=1)
            return np.asarray(np.einsum("gi,gio->go", power, np.square(errors, dtype=np.float64)))
        unordered = np.empty_like(errors)
        unordered[np.arange(len(order))[:, None], order] = errors
        return np.asarray(np.square(self.examples @ unordered, dtype=np.float64).mean(axis=1))


class WeightInput(NamedTuple):
    """One place where a weight is multiplied."""

    tensor: str
    node: ir.Node
    position: int
    """The index of the weight among the node's inputs."""


@dataclass(frozen=True, eq=False)
class InputRequest:
    """A request for the Hessian of one weight. Weights with the same inputs share the result."""

    uses: tuple[WeightInput, ...]
    view: WeightLayout
    rows: int
    """The vectors that go into the Hessian. With none, only examples are gathered."""
    widest: float = math.inf
    """A Hessian with more inputs keeps only blocks of at most this size along its diagonal."""

    @cached_property
    def key(self) -> Any:
        """A key that is equal for weights with the same inputs, such as query and key weights."""
        kernel = self.view.shape[2:]
        uses = [(u.tensor, u.position, u.node.op_type, u.node.attributes) for u in self.uses]
        return repr((uses, kernel, self.view.sizes[:2]))

    @cached_property
    def shape(self) -> tuple[int, int]:
        """The number of blocks in all the groups, and the inputs of each."""
        groups, inputs, _ = self.view.sizes
        least = max(math.ceil(inputs / self.widest), 1)
        blocks = next((count for count in range(least, inputs + 1) if inputs % count == 0), 1)
        return groups * blocks, inputs // blocks

    @property
    def is_diagonal(self) -> bool:
        """Whether its blocks together are so large that only their diagonals are kept."""
        blocks, inputs = self.shape
        return blocks * inputs**2 > MOST_INPUTS**2

    @property
    def hessian_bytes(self) -> int:
        """The memory that gathering its Hessian takes."""
        blocks, inputs = self.shape
        rows = _LEAST_ADDED + (0 if self.is_diagonal else inputs)
        return 4 * blocks * inputs * rows if self.rows else 0

    def example_bytes(self, count: int) -> int:
        """The memory that `count` example vectors take."""
        return 4 * math.prod(self.shape) * count

    def sample(self, use: WeightInput, x: Array, frame: Frame, most: int) -> Array:
        """Sample at most `most` input vectors from one batch."""
        vectors = InputVectors(use.node, use.position, self.view, x)
        return vectors.at(self.places(vectors, use, frame, most))

    def places(self, vectors: "InputVectors", use: WeightInput, frame: Frame, most: int) -> Array:
        """Draw at most `most` positions outside the padding.

        Any model's tensor gets the same ones.
        """
        region = frame.region(use.tensor, vectors.shape)
        keep = None if region.is_whole else region.keep().reshape(vectors.shape)
        rng = np.random.default_rng([frame.batch.first, math.prod(vectors.shape)])
        return vectors.draw(keep, most, rng)


@dataclass
class HessianSums:
    """The running sums for one request."""

    request: InputRequest
    rows: int = 0
    examples: tuple[list[Array], list[Array]] = field(default_factory=lambda: ([], []))
    """The example vectors of the training and of the validation samples."""
    _waiting: list[Array] = field(default_factory=list)
    _total: Array | None = None
    """The sum Σxxᵀ, or only its diagonal if there are very many inputs."""

    def add(self, rows: Array) -> None:
        """Add [groups, rows, inputs] vectors to the Hessian."""
        (groups, count, _), (blocks, inputs) = rows.shape, self.request.shape
        by_block = rows.reshape(groups, count, blocks // groups, inputs).swapaxes(1, 2)
        self._waiting.append(by_block.reshape(blocks, count, inputs))
        self.rows += count
        if sum(part.shape[1] for part in self._waiting) >= max(_LEAST_ADDED, min(inputs, 2048)):
            self._flush()

    def keep(self, part: int, rows: Array) -> None:
        """Keep vectors as examples of a part of the samples."""
        if sum(kept.shape[1] for kept in self.examples[part]) < _MOST_EXAMPLES:
            self.examples[part].append(rows)

    def finish(self) -> InputHessian:
        """Return the Hessian, scaled to a mean diagonal of 1, and release the sums."""
        self._flush()
        train, validation = (np.concatenate(x, axis=1) if x else None for x in self.examples)
        total, self._total, self.examples = self._total, None, ([], [])
        validation = validation if validation is not None and validation.any() else None
        ones = np.ones(self.request.shape)
        if total is None:
            return InputHessian(ones, None, validation, training_examples=train)
        covariance = total if total.ndim == 3 else None
        power = (total if covariance is None else np.einsum("gii->gi", total)).astype(np.float64)
        mean = float(power.mean())
        if not 0 < mean * power.size < float(np.finfo(np.float32).max):
            return InputHessian(ones)
        total /= mean
        return InputHessian(power / mean, covariance, validation, None, train, self.rows)

    def _flush(self) -> None:
        if not self._waiting:
            return
        rows, self._waiting = np.concatenate(self._waiting, axis=1), []
        with np.errstate(over="ignore", invalid="ignore"):
            if self.request.is_diagonal:
                added = np.einsum("gri,gri->gi", rows, rows)
            else:
                added = rows.transpose(0, 2, 1) @ rows
            self._total = added if self._total is None else np.add(self._total, added, out=added)


class InputVectors:
    """The vectors in one tensor that a weight multiplies. For a Conv, each is a patch."""

    def __init__(self, node: ir.Node, position: int, view: WeightLayout, x: Array) -> None:
        self.shape, self._view = x.shape, view
        self._axis: int | None = None
        """The channel axis of `x`, or None if the vectors are patches."""
        if is_op(node, "Conv"):
            self._vectors = _patches(node, view.shape[2:], x)
        else:
            if is_op(node, "ConvTranspose"):
                self._axis = 1
            elif role(node) is Role.PRODUCT:
                self._axis = weight_axes(node, 1 - position, x.ndim)[1] or 0
            else:
                self._axis = -1
            self._vectors = np.moveaxis(x, self._axis, -1)[None]
        self._lengths = self._vectors.shape[: x.ndim - (self._axis is None)]
        """The lengths of the axes that index the vectors."""

    def draw(self, keep: Array | None, most: int, rng: np.random.Generator) -> Array:
        """Draw the positions of at most `most` vectors. `keep` is False at padding."""
        if keep is None or self._axis is None:
            places = np.arange(math.prod(self._lengths))
        else:
            places = np.flatnonzero(keep.any(axis=self._axis))
        return np.sort(rng.choice(places, most, replace=False)) if places.size > most else places

    def at(self, places: Array) -> Array:
        """The vectors at `places`, as float32 [groups, rows, inputs].

        Non-finite values become 0.
        """
        return self._grouped(self._vectors[np.unravel_index(places, self._lengths)], 1)

    def outputs_at(self, tensor: Array, places: Array) -> Array | None:
        """Read the same `places` from a tensor, as [groups, rows, outputs].

        The result is None unless the tensor has the shape of the layer's output.
        """
        if tensor.ndim != len(self.shape):
            return None
        moved = np.moveaxis(tensor, 1, -1) if self._axis is None else tensor[None]
        if moved.shape != (*self._lengths, self._view.outputs):
            return None
        return self._grouped(moved[np.unravel_index(places, self._lengths)], 2)

    def _grouped(self, rows: Array, side: int) -> Array:
        sizes = self._view.sizes
        rows = rows.reshape(len(rows), sizes[0], sizes[side]).transpose(1, 0, 2)
        rows = np.ascontiguousarray(rows, np.float32)
        return rows if np.isfinite(rows).all() else np.nan_to_num(rows, posinf=0, neginf=0)


def _patches(node: ir.Node, kernel: tuple[int, ...], x: Array) -> Array:
    """A view of what a convolution sees, as [batch, *positions, channels, *kernel]."""
    rank = len(kernel)
    strides = node.attributes.get_ints("strides") or [1] * rank
    dilations = node.attributes.get_ints("dilations") or [1] * rank
    spans = [(size - 1) * step + 1 for size, step in zip(kernel, dilations, strict=True)]
    pads = list(node.attributes.get_ints("pads") or [0] * 2 * rank)
    mode = node.attributes.get_string("auto_pad", "NOTSET")
    if mode.startswith("SAME"):
        for axis in range(rank):
            length, stride = x.shape[2 + axis], strides[axis]
            total = max((-(-length // stride) - 1) * stride + spans[axis] - length, 0)
            pads[axis] = (total + (mode == "SAME_LOWER")) // 2
            pads[rank + axis] = total - pads[axis]
    widths = [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:], strict=True)]
    padded = np.pad(x, widths) if any(pads) else x
    windows = sliding_window_view(padded, spans, tuple(range(2, 2 + rank)))
    steps = (slice(None, None, step) for step in (1, 1, *strides, *dilations))
    return np.moveaxis(windows[tuple(steps)], 1, 1 + rank)
