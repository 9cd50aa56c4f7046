"""Finding out which inputs have padding that the model ignores.

An input is a candidate if the graph combines it with the mask. A test run then confirms that other
values at its padded positions change no output.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from qanalyze.data import Batch
from qanalyze.errors import DataError
from qanalyze.execute.frame import Frame, Padding
from qanalyze.execute.observer import REFERENCE
from qanalyze.execute.program import Reference
from qanalyze.execute.resuming import ResumingExecutor
from qanalyze.execute.schedule import Schedule
from qanalyze.graph.dependence import sources_by_value
from qanalyze.graph.traverse import name_of, reads
from qanalyze.metrics.figures import Array
from qanalyze.metrics.sentinels import SENTINEL

_ROUNDING = 1e-5
"""A change of an output by less than this share of its largest value is no change."""


def find_padding(
    reference: Reference,
    batches: Iterable[Batch],
    mask: str,
    outputs: Sequence[str],
    *,
    named: bool,
) -> Padding | None:
    """The mask and the inputs that it pads, or None if no padded position can be left out.

    The first batch with padding is run with other values at its padded positions. If that changes a
    real position of the `outputs`, the input is not treated as padded. If the user has `named` the
    mask, every input is a candidate.
    """
    sources = sources_by_value(reference.model.graph)
    tied = _tied_inputs(reference.model.graph, sources, mask)
    if named:
        tied = frozenset(map(name_of, reference.model.graph.inputs)) - {mask}
    padding = Padding(mask, tied)
    frames = (Frame(batch, padding) for batch in batches)
    batch = next((frame.batch for frame in frames if _is_padded(frame.real)), None)
    if batch is None:
        return padding if tied else None
    downstream = [name_of(v) for v, inputs in sources.items() if mask in inputs and len(inputs) > 1]
    probe = _Probe(reference, batch, outputs, list(filter(reference.is_float, downstream)))
    if tied and probe.reaches(padding, tied):
        reaching = {name for name in tied if probe.reaches(padding, [name])}
        padding = Padding(mask, tied - reaching)
        # A 4-D input that matters may be an image that was mistaken for a key-value cache. Any
        # other holds tokens, and then the padded positions matter in every input.
        if any(batch.feed[name].ndim < 4 for name in reaching):
            return None
        if probe.reaches(padding, padding.inputs):
            return None
    return padding if padding.inputs and not probe.fill_reaches(padding) else None


def _tied_inputs(
    graph: ir.Graph, sources: Mapping[ir.Value, frozenset[str]], mask: str
) -> frozenset[str]:
    """The inputs that meet the mask in a node, or whose token axis has the name of the mask's."""
    tied: set[str] = set()
    for node in graph:
        read = [sources.get(value, frozenset()) for value in reads(node)]
        if {mask} in read:
            tied.update(*read)
    shapes = {name_of(value): list(value.shape or ())[1:2] for value in graph.inputs}
    if any(isinstance(size, ir.SymbolicDim) and size.value for size in shapes[mask]):
        tied.update(name for name, tokens in shapes.items() if tokens == shapes[mask])
    return frozenset(tied - {mask})


def _is_padded(real: Array | None) -> bool:
    """Whether a batch has padding that a test can use.

    A sample with no real token attends to all its padding, so it would prove nothing.
    """
    return real is not None and not real.all() and bool(real.any(axis=1).all())


class _Probe:
    """Runs one batch with changes at its padded positions."""

    def __init__(
        self, reference: Reference, batch: Batch, outputs: Sequence[str], downstream: Sequence[str]
    ) -> None:
        """`downstream` names the activations that depend on the mask."""
        self._reference, self._batch = reference, batch
        self._outputs = [name for name in outputs if name in reference.stage]
        inner = [name for name in downstream if name in reference.stage and name not in outputs]
        self._names = [*self._outputs, *inner]
        self._schedule = Schedule(reference, [[(REFERENCE, name)] for name in self._names], {})
        self._unchanged: dict[Padding, tuple[Frame, dict[str, Any]]] = {}
        self._filled: list[str] = []

    def reaches(self, padding: Padding, inputs: Collection[str]) -> bool:
        """Whether other values at the padded positions of these inputs change an output."""
        if padding not in self._unchanged:
            self._unchanged[padding] = self._run(padding, self._batch)
        frame, before = self._unchanged[padding]
        feed = dict(self._batch.feed)
        for name in inputs:
            if (real := _real(frame, name, feed.get(name))) is not None and real.any():
                # Real values are valid wherever they stand.
                other = np.random.default_rng(0).choice(feed[name][real], real.shape)
                other = other + 1 if other.dtype.kind == "f" else other
                feed[name] = np.where(real, feed[name], other)
        try:
            _, after = self._run(padding, replace(self._batch, feed=feed))
        except DataError:
            return True
        inner = self._names[len(self._outputs) :]
        self._filled = [name for name in inner if before[name] and before[name] == after[name]]
        return self._differ(frame, before, after)

    def fill_reaches(self, padding: Padding) -> bool:
        """Whether an output reads padded values that come from no input, such as a bias.

        The last call of `reaches` found the tensors that have such values. Here they are multiplied
        by 1.5, which leaves zeros as they are and masked scores very negative.
        """
        if not self._filled:
            return False
        (frame, before), reference = self._unchanged[padding], self._reference
        cuts = [*([name] for name in self._filled), self._outputs]
        executor = ResumingExecutor.with_cuts(
            reference.model, reference.runtime, cuts, self._outputs
        )
        values = executor.start(self._batch.feed)
        for stage, name in enumerate(self._filled):
            values = executor.resume(values, stage, stage + 1)
            if (real := _real(frame, name, values[name])) is not None:
                values[name] = np.where(real, values[name], 1.5 * values[name])
        return self._differ(frame, before, executor.resume(values, len(self._filled)))

    def _run(self, padding: Padding, batch: Batch) -> tuple[Frame, dict[str, Any]]:
        """Run a batch. For an inner tensor, keep only the sum of its padded values' magnitudes."""
        frame, found = Frame(batch, padding), dict[str, Any]()

        def visit(at: int, values: Sequence[Any], frame: Frame) -> None:
            name, value = self._names[at], values[0]
            if at >= len(self._outputs):
                real = _real(frame, name, value)
                fill = np.zeros(0) if real is None else value[~real]
                value = float(np.abs(fill).sum(where=fill > SENTINEL, dtype=np.float64))
            found[name] = value

        self._schedule.run(frame, visit)
        return frame, found

    def _differ(self, frame: Frame, before: Mapping[str, Any], after: Mapping[str, Any]) -> bool:
        for name in (name for name in self._outputs if isinstance(before[name], np.ndarray)):
            if before[name].shape != after[name].shape:
                return True
            region = frame.region(name, before[name].shape)
            x, y = region.select(before[name]), region.select(after[name])
            if x.dtype.kind == "f":
                ordinary = (x > SENTINEL) & np.isfinite(x)
                limit = _ROUNDING * np.abs(x).max(initial=0, where=ordinary)
                if not np.allclose(x, y, _ROUNDING, limit, equal_nan=True):
                    return True
            elif not np.array_equal(x, y):
                return True
        return False


def _real(frame: Frame, name: str, value: Any) -> Array | None:
    """An array that is False at a tensor's padded positions, or None if it has no padding."""
    if not isinstance(value, np.ndarray) or (region := frame.region(name, value.shape)).is_whole:
        return None
    return region.keep().reshape(value.shape)
