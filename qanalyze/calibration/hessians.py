"""The Hessian of a layer's squared error: Σxxᵀ over the vectors that its weight multiplies."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.lib.stride_tricks import sliding_window_view

from qanalyze.calibration.calibration import UniqueStatistic
from qanalyze.execute.frame import Frame
from qanalyze.graph.operators import Role, is_op, role
from qanalyze.graph.weight_layout import MatrixView, weight_axes
from qanalyze.metrics.figures import Array
from qanalyze.metrics.region import Region

MOST_INPUTS = 8192
"""Past this, factoring one Hessian takes gigabytes, so only its diagonal is kept."""
MOST_ROWS = 1024
"""The vectors that are taken from one batch."""
_MOST_EXAMPLES = 4096


@dataclass(frozen=True)
class InputHessian:
    """What a weight's inputs are like."""

    power: Array
    """[groups, inputs]: the mean square of each."""
    covariance: Array | None = None
    """[groups, inputs, inputs]: their second moments, if there was room."""
    examples: Array | None = None
    """[groups, rows, inputs]: inputs that are not in the moments, to judge a rounding fairly."""
    frequent: Array | None = None
    """The rows of an embedding table that are looked up so often that they should stay exact."""

    def error(self, errors: Array, order: Array) -> Array:
        """[groups, outputs]: the squared error that weight `errors`, in `order`, cause."""
        if self.examples is None:
            power = np.take_along_axis(self.power, order, axis=1)
            return np.asarray(np.einsum("gi,gio->go", power, np.square(errors, dtype=np.float64)))
        unordered = np.empty_like(errors)
        unordered[np.arange(len(order))[:, None], order] = errors
        return np.asarray(np.square(self.examples @ unordered, dtype=np.float64).mean(axis=1))


class HessianSums:
    """Σxxᵀ over the rows that one weight multiplies."""

    def __init__(self, view: MatrixView, blocks: int = 1) -> None:
        """With several `blocks`, each group's inputs are cut into that many unrelated groups."""
        groups, inputs, _ = view.sizes
        groups, inputs = groups * blocks, inputs // blocks
        self._power = np.zeros((groups, inputs))
        self._is_wide = inputs > MOST_INPUTS
        self._products: Array | None = None
        self._waiting: list[Array] = []
        self.examples: list[Array] = []
        self.rows = self._kept = 0

    def add(self, rows: Array) -> None:
        groups, count, _ = rows.shape
        blocks = rows.reshape(
            groups, count, len(self._power) // groups, self._power.shape[1]
        ).swapaxes(1, 2)
        self._waiting.append(blocks.reshape(len(self._power), count, self._power.shape[1]))
        self.rows += count
        if sum(part.shape[1] for part in self._waiting) >= MOST_ROWS // 2:
            self._flush()

    def _flush(self) -> None:
        if not self._waiting:
            return
        rows, self._waiting = np.concatenate(self._waiting, axis=1), []
        with np.errstate(over="ignore", invalid="ignore"):
            self._power += np.einsum("gri,gri->gi", rows, rows)
            if self._products is None and not self._is_wide:
                self._products = rows.transpose(0, 2, 1) @ rows
            elif self._products is not None:
                self._products += rows.transpose(0, 2, 1) @ rows

    def keep(self, rows: Array) -> None:
        """Keep vectors as examples, up to a limit that a long loop would pass."""
        if self._kept < _MOST_EXAMPLES:
            self.examples.append(rows)
            self._kept += rows.shape[1]

    def finish_examples(self) -> Array | None:
        """Hand the examples over."""
        parts, self.examples = self.examples, []
        return np.concatenate(parts, axis=1) if parts else None

    def finish(self) -> InputHessian:
        """Hand the sums over."""
        self._flush()
        products, self._products, examples = self._products, None, self.finish_examples()
        mean = float(self._power.mean())
        if not 0 < mean * self._power.size < float(np.finfo(np.float32).max):
            return InputHessian(np.ones(self._power.shape))
        if products is not None:
            products /= mean
        useful = examples is not None and examples.any()
        return InputHessian(self._power / mean, products, examples if useful else None)


@dataclass(frozen=True, eq=False)
class LayerInputs(UniqueStatistic[HessianSums]):
    """Adds a node's input vectors to a Hessian, which several nodes may share."""

    node: ir.Node
    position: int
    """That of the weight among the node's inputs."""
    view: MatrixView
    sums: HessianSums
    rng: np.random.Generator
    examples: int = 0
    """Keep this many vectors of each batch as examples, and leave the Hessian alone."""
    most: int = MOST_ROWS
    """The vectors of each batch that go into the Hessian."""
    in_order = True

    def start(self) -> HessianSums:
        return self.sums

    def update(
        self, sums: HessianSums, values: Sequence[Any], region: Region, frame: Frame
    ) -> None:
        if not (x := values[0]).size:
            return
        keep = None if region.is_whole else region.keep().reshape(x.shape)
        most = self.examples or self.most
        rows = input_rows(self.node, self.position, self.view, x, keep, most, self.rng)
        rows[~np.isfinite(rows)] = 0
        (sums.keep if self.examples else sums.add)(rows)


def input_rows(
    node: ir.Node,
    position: int,
    view: MatrixView,
    x: Array,
    keep: Array | None,
    most: int,
    rng: np.random.Generator,
) -> Array:
    """float32 [groups, rows, inputs]: at most `most` of the vectors that the weight multiplies.

    `keep` is False at padding.
    """
    if is_op(node, "Conv"):
        vectors, places, keep = _patches(node, view.shape[2:], x), x.ndim - 1, None
    else:
        if is_op(node, "ConvTranspose"):
            axis = 1
        elif role(node) is Role.PRODUCT:
            axis = weight_axes(node, 1 - position, x.ndim)[1] or 0
        else:
            axis = -1
        vectors, places = np.moveaxis(x, axis, -1)[None], x.ndim
        keep = None if keep is None else np.asarray(keep.any(axis=axis))
    lengths = vectors.shape[:places]
    chosen = np.arange(math.prod(lengths)) if keep is None else np.flatnonzero(keep)
    if chosen.size > most:
        chosen = np.sort(rng.choice(chosen, most, replace=False))
    groups, inputs, _ = view.sizes
    rows = vectors[np.unravel_index(chosen, lengths)].reshape(chosen.size, groups, inputs)
    return np.ascontiguousarray(rows.transpose(1, 0, 2), np.float32)


def _patches(node: ir.Node, kernel: tuple[int, ...], x: Array) -> Array:
    """A view of what a convolution sees, as [batch, *positions, channels, *kernel]."""
    rank = len(kernel)
    strides = node.attributes.get_ints("strides") or [1] * rank
    dilations = node.attributes.get_ints("dilations") or [1] * rank
    spans = [(size - 1) * step + 1 for size, step in zip(kernel, dilations, strict=True)]
    pads = list(node.attributes.get_ints("pads") or [0] * 2 * rank)
    mode = node.attributes.get_string("auto_pad", "NOTSET")
    for axis in range(rank) if mode.startswith("SAME") else ():
        length, stride = x.shape[2 + axis], strides[axis]
        total = max((-(-length // stride) - 1) * stride + spans[axis] - length, 0)
        pads[axis] = (total + (mode == "SAME_LOWER")) // 2
        pads[rank + axis] = total - pads[axis]
    padded = np.pad(x, [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:], strict=True)])
    windows = sliding_window_view(padded, spans, tuple(range(2, 2 + rank)))
    steps = (slice(None, None, step) for step in (1, 1, *strides, *dilations))
    return np.moveaxis(windows[tuple(steps)], 1, 1 + rank)
