"""Ranges that know their reader: no step is spent on values that the next operators ignore.

HardSwish gives 0 for everything under −3, HardSigmoid is constant outside ±3, and SiLU is nearly 0
under −7. Such a function may also be spelt out in several nodes, so it is probed and not looked up:

1. Collect the elementwise nodes that compute from the tensor and from single numbers alone.
2. Run them on values from all over the tensor's range.
3. Cut off each end over which all that they hand on changes by under a quarter of a step.
"""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import onnx_ir as ir

from qanalyze.algorithms.layers import WIDEST_REPAIRED
from qanalyze.algorithms.state import ModelState
from qanalyze.algorithms.step import Proposal, Step
from qanalyze.execute.resuming import NodeSession
from qanalyze.graph.operators import is_known, is_op
from qanalyze.graph.traverse import ancestors, name_of, written
from qanalyze.graph.types import element_type
from qanalyze.graph.weights import constant
from qanalyze.metrics.figures import Array
from qanalyze.quant.calibrators import reaching
from qanalyze.recipes.formats import Format
from qanalyze.recipes.recipe import Range
from qanalyze.results.steps import Action

_FLATTENING = (
    *("Relu", "Clip", "HardSwish", "HardSigmoid", "Sigmoid", "Swish", "Tanh", "Erf", "Elu"),
    *("Gelu", "FastGelu", "QuickGelu", "Mish", "Softplus", "Min", "Max"),
)
_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Pow", "Neg", "Identity")
_PROBES = 2048
_USUAL_SPAN = 8.0
"""A function's output counts as no wider than this, as clipping may narrow its range later."""


@dataclass(frozen=True, kw_only=True)
class ReaderRanges(Step):
    """Cuts each range down to the values that its readers tell apart."""

    name: ClassVar[str] = "reader-ranges"
    action: ClassVar[Action] = "calibrate"

    min_gain: float = -3.0
    """The cut loses nothing on any data. Any new scale moves the figure of a poor model on so few
    samples by a dB or so either way, and only a clear loss undoes it."""
    min_saving: float = 0.1
    """The share of a range that must go."""

    def propose(self, state: ModelState) -> Proposal:
        recipe, values = state.recipe, state.simulator.reference.values
        ranges, read_ranges = {}, {}
        for tensor, format in _ranged(state).items():
            old = recipe.ranges[tensor]
            low, high = old.bounds(format)
            if tensor not in values or not (nodes := _function_of(values[tensor])):
                continue
            probes = np.linspace(low, high, _PROBES)
            first, last = _told_apart(_results(state, nodes, values[tensor], probes), format)
            new = min(float(probes[first]), 0.0), max(float(probes[last]), 0.0)
            if 0 < new[1] - new[0] < (1 - self.min_saving) * (high - low):
                read_ranges[tensor] = (
                    new[0] if first > _PROBES * self.min_saving / 4 else None,
                    new[1] if last < _PROBES * (1 - self.min_saving / 4) else None,
                )
                new = reaching(new, read_ranges[tensor], format)
                ranges[tensor] = Range(*new, format.bits, old.seen or (old.low, old.high))
        changed = replace(
            recipe, ranges=recipe.ranges | ranges, read_ranges=recipe.read_ranges | read_ranges
        )
        return Proposal(changed, list(ranges), "what its reader ignores")


def _ranged(state: ModelState) -> dict[str, Format]:
    """The tensors whose range sets a scale, each with its widest format. None is judged itself."""
    quantizers = sorted(state.plan.quantizers, key=lambda quantizer: quantizer.format.bits)
    formats = {q.tensor: q.format for q in quantizers if q.format.is_static_int and not q.fixed}
    judged = set(state.objective.tensors)
    return {
        tensor: format
        for tensor, format in formats.items()
        if format.bits <= WIDEST_REPAIRED and tensor in state.recipe.ranges and tensor not in judged
    }


def _function_of(source: ir.Value) -> list[ir.Node]:
    """The nodes that depend on it alone. Empty if others read it too, or if none can flatten it."""
    known, nodes = {source}, []
    pending = list(source.consumers())
    while pending:
        node = pending.pop()
        others = (constant(value) for value in node.inputs if value and value not in known)
        is_elementwise = is_known(node, *_FLATTENING, *_ARITHMETIC) and node.graph is source.graph
        is_alone = all(array is not None and array.size == 1 for array in others)
        if is_elementwise and is_alone and node.outputs[0] not in known:
            known.add(node.outputs[0])
            nodes.append(node)
            pending += node.outputs[0].consumers()
    flattens = any(is_known(node, *_FLATTENING) for node in nodes)
    return nodes if flattens and not _leaves(source, nodes) else []


def _leaves(value: ir.Value, nodes: list[ir.Node]) -> bool:
    """Whether anything but these nodes reads the numbers in a tensor."""
    readers = (node for node in value.consumers() if not is_op(node, "Shape", "Size"))
    return value.is_graph_output() or any(node not in nodes for node in readers)


def _results(state: ModelState, nodes: list[ir.Node], source: ir.Value, probes: Array) -> Array:
    """[tensors, probes]: what the nodes hand on."""
    reference = state.simulator.reference
    handed_on = [value for value in written(nodes) if _leaves(value, nodes)]
    ordered = ancestors(handed_on, lambda value: value is source)
    name, outputs = name_of(source), list(map(name_of, handed_on))
    types, dtype = {name: reference.types[name]}, element_type(reference.types[name]).numpy()
    session = NodeSession.of_nodes(reference.model, ordered, outputs, types, reference.runtime)
    found = session.run({name: probes.astype(dtype)})
    return np.array([found[output].ravel() for output in outputs], np.float64)


def _told_apart(results: Array, format: Format) -> tuple[int, int]:
    """The first and the last probe that matter."""
    if not np.isfinite(results).all():
        return 0, _PROBES - 1
    span = np.minimum(np.ptp(results, axis=1, keepdims=True), _USUAL_SPAN)
    tolerance = span / 2 ** max(format.bits, 8) / 4
    first, last = (
        max(int((np.abs(side - side[:, :1]) > tolerance).any(axis=0).argmax()) - 1, 0)
        for side in (results, results[:, ::-1])
    )
    return first, _PROBES - 1 - last
