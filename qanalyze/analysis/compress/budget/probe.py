"""What changed weights cost at the model's outputs, measured by running it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from qanalyze.analysis.subject import Subject
from qanalyze.data import Dataset
from qanalyze.errors import DataError, ModelError, listing
from qanalyze.execute.collect import collect
from qanalyze.execute.segment import Segment
from qanalyze.execute.walk import REFERENCE
from qanalyze.graph.traverse import name_of
from qanalyze.metrics.figures import Array
from qanalyze.metrics.sums import ErrorSums
from qanalyze.rewrite.branches import inline_branches
from qanalyze.rewrite.prepare import prepare

RUINED = 10.0
"""The noise, as a multiple of the signal, of an output that is broken or cannot be compared."""
_LEAST_CASES = 4


@dataclass(frozen=True)
class Noise:
    """Squared error over squared signal."""

    total: float
    """Summed over the outputs."""
    worst: float
    doubt: float
    """The standard error of `worst`, as a share of it."""


class Probe:
    """One session that takes the weights as inputs, with a few samples and their true outputs."""

    def __init__(
        self,
        subject: Subject,
        source: ir.Model,
        names: Iterable[str],
        outputs: Sequence[str],
        batches: Dataset,
    ) -> None:
        model = inline_branches(prepare(source), subject.branches)
        self._weights = _feed_weights(model, names)
        self._segment = Segment.of_model(model, subject.runtime, outputs, optimized=True)
        self.serial = self._segment.random
        """Random draws repeat only when one measurement follows another."""
        self._cases = []
        keys = [(REFERENCE, name) for name in outputs]
        for _, frame in collect(subject.reference, keys, batches, mask=subject.mask):
            made = self._segment.run(frame.batch.feed | self._weights)
            truth = {
                name: (x, frame.region(name, x.shape))
                for name in outputs
                if isinstance(x := made.get(name), np.ndarray) and x.dtype.kind == "f"
            }
            self._cases.append((frame.batch.feed, truth))
        if not any(x.size for _, truth in self._cases for x, _ in truth.values()):
            raise ModelError(
                f"a budget is spent by the error of float outputs, but {listing(outputs)} gave no "
                "floats on this data. Name an inner tensor with --output."
            )

    def measure(self, changed: Mapping[str, Array], effort: float = 1.0) -> Noise:
        """The noise when these weights replace the originals, on that share of the samples."""
        self._segment.rewind()
        weights = self._weights | {n: array for n, array in changed.items() if n in self._weights}
        energies: dict[str, list[tuple[float, float]]] = {}
        for feed, truth in self._cases[: max(round(effort * len(self._cases)), _LEAST_CASES)]:
            try:
                made = self._segment.run(feed | weights)
            except DataError:  # the error has changed a shape or an index
                return Noise(RUINED, RUINED, 0.0)
            for name, (x, region) in truth.items():
                sums = ErrorSums(per_channel=False)
                sums.add(x, made[name], region)
                noise = math.inf if sums.problem else sums.noise
                energies.setdefault(name, []).append((sums.signal, noise))
        ratios = [_ratio(np.array(pairs)) for pairs in energies.values()]
        return Noise(sum(ratio for ratio, _ in ratios), *max(ratios))


def _ratio(energies: Array) -> tuple[float, float]:
    """From each batch's signal and noise: their pooled ratio, and its relative standard error."""
    signal, noise = energies.sum(axis=0)
    if not 0 < noise < RUINED * signal:
        return (RUINED if noise else 0.0), 0.0
    residuals = energies[:, 1] - noise / signal * energies[:, 0]
    return float(noise / signal), float(np.sqrt(residuals @ residuals) / noise)


def _feed_weights(model: ir.Model, names: Iterable[str]) -> dict[str, Array]:
    """Turn the named initializers that the model still has into inputs, and return them."""
    graph, arrays = model.graph, {}
    for value in [graph.initializers[name] for name in names if name in graph.initializers]:
        tensor = value.const_value
        assert tensor is not None
        arrays[name_of(value)] = tensor.numpy()
        del graph.initializers[name_of(value)]
        value.dtype, value.shape = tensor.dtype, ir.Shape(tensor.shape.numpy())
        value.const_value = None
        graph.inputs.append(value)
    return arrays
