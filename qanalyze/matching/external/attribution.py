"""Where the other model rounds its activations, in terms of the reference's rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from qanalyze.graph.operators import Role, operator
from qanalyze.graph.traverse import subgraphs
from qanalyze.matching import stored
from qanalyze.matching.external.rows import MatchedRow
from qanalyze.matching.steps import Operand, Operation, Tensor
from qanalyze.matching.structure import Alignment
from qanalyze.metrics.figures import Array
from qanalyze.quant.coding import Coding

_ACTIVATIONS = ("Relu", "Clip")


@dataclass(frozen=True)
class Rounding:
    """One quantizer of the other model."""

    ref: Tensor | None
    """The reference tensor that it rounds. None if the reference has none, as after smoothing."""
    coding: Coding


@dataclass(frozen=True)
class MatchedQuantizers:
    """What the other model does in place of one row's nodes."""

    compared: Operand
    """The stored form of the other model's tensor that is compared with the reference."""
    roundings: Sequence[Rounding] = ()
    output: Coding | None = None
    """The quantization parameters of `compared`, if it is quantized."""
    exact: bool = True
    smoothing: Array | None = None
    """The factors by which it multiplies its input first, for its weight to divide out."""


class QuantizerAttribution:
    """Assigns each quantizer of the other model to a row, from the edges alone.

    A quantizer that all of a tensor's readers share belongs to the producer if that is quantized
    itself, and is then part of its row. Otherwise it belongs to the readers.
    """

    def __init__(self, alignment: Alignment, rows: Sequence[MatchedRow]) -> None:
        self._alignment, self._other = alignment, alignment.other
        self._ref_of = {pair.other: pair.ref for pair in alignment.pairs()}
        self._ends = {*self._other.inputs, *(row.pair.other for row in rows)}
        self._regions = {row: self._region(row.pair.other) for row in rows if row.steps}
        self._owned = {row.pair.other for row in self._regions if self._owns_output(row)}

    def place(self, row: MatchedRow) -> MatchedQuantizers:
        """Find the quantizers that belong to one row."""
        other = row.pair.other
        compared = other.final if other in self._owned else self._other.operands[other.value]
        if not row.steps:
            return MatchedQuantizers(self._same_type(row) or compared)
        region, output = self._regions[row], self._coding(compared)
        read = list(self._reads(region))
        if output and self._only_moves(region, output):
            return MatchedQuantizers(compared, (), output)
        is_quantized = output or self._has_coded_constant(region) or _multiplies_only(region)
        if not is_quantized:  # the producers' rows already count these quantizers
            read = [(step, o) for step, o in read if not self._is_owned(o)]
        roundings = [
            Rounding(self._rounded(row, step, operand), coding)
            for step, operand in read
            if (coding := self._coding(operand)) is not None
        ]
        if output:
            roundings.append(Rounding(row.pair.ref, output))
        if output is None and region[-1].op == "Transpose":  # it was rounded in the other layout
            output = next((r.coding for r in roundings if r.ref is row.pair.ref), None)
        exact = not roundings and self._is_unchanged(row.steps, region)
        smoothers = (step for step in region if step.outputs[0] in self._alignment.smoothed)
        smoothing = next((stored.gain(self._other, step) for step in smoothers), None)
        return MatchedQuantizers(compared, roundings, output, exact, smoothing)

    def _region(self, last: Tensor) -> list[Operation]:
        """The steps that compute a tensor from those of other rows, first to last."""
        found: dict[Operation, None] = {}
        pending = [last]
        while pending:
            step = pending.pop().step
            if step is not None and step not in found:
                found[step] = None
                pending += [t for t in step.sources if t.is_real and t not in self._ends]
        return list(reversed(found))

    def _reads(self, region: Sequence[Operation]) -> Iterator[tuple[Operation, Operand]]:
        return ((s, o) for s in region for o in s.inputs if o and o.tensor and o.tensor.is_real)

    def _coding(self, operand: Operand) -> Coding | None:
        """How an operand is rounded, if it is.

        A narrower float type than the reference's counts.
        """
        other = operand.tensor
        ref = None if other is None else self._ref_of.get(other)
        if other is None or ref is None or ref.dtype is None:
            return operand.coding
        if operand.coding is None and other.coding is not None:  # a table's rows, decoded
            return None
        coding = operand.coding or Coding(other.dtype or ref.dtype, np.ones((), np.float32))
        width = min(ref.dtype.bitwidth, 32)
        is_kept = coding.dtype.is_floating_point() and coding.dtype.bitwidth >= width
        return None if is_kept or _is_narrowed(ref, coding) else coding

    def _owns_output(self, row: MatchedRow) -> bool:
        other, region = row.pair.other, self._regions[row]
        has_lost_activation = row.steps[-1].op in _ACTIVATIONS and region[-1].op not in _ACTIVATIONS
        is_output = other.final.value.is_graph_output()
        return (
            other.coding is not None
            or (is_output and not _is_narrowed(row.pair.ref, other.final.coding))
            or has_lost_activation
            or self._has_coded_constant(region)
            or any(self._coding(operand) for _, operand in self._reads(region))
        )

    def _only_moves(self, region: Sequence[Operation], output: Coding) -> bool:
        """Whether the steps only move values that were already quantized as the output is."""
        source = region[0].input(0)
        if not (source and source.tensor and self._is_owned(source)):
            return False
        coding, roles = self._coding(source), (Role.RESHAPE, Role.MOVE)
        moves = all(step.role in roles and operator(step.plain).keeps_scale for step in region)
        return moves and coding is not None and coding.equals(output)

    def _is_owned(self, operand: Operand) -> bool:
        tensor = operand.tensor
        if tensor is None or operand.coding is None:
            return True
        shared = tensor.final.coding
        return tensor in self._owned and shared is not None and shared.equals(operand.coding)

    def _has_coded_constant(self, region: Sequence[Operation]) -> bool:
        slots = ((step, index) for step in region for index in range(len(step.inputs)))
        return any(stored.weight_coding(self._other, step, index) for step, index in slots)

    def _rounded(self, row: MatchedRow, reader: Operation, operand: Operand) -> Tensor | None:
        other = operand.tensor
        if other is None or other in self._alignment.smoothed:
            return None
        # Before a Relu, a quantizer's range need only cover what the Relu lets through.
        if reader.op in _ACTIVATIONS and other not in self._ends:
            return row.pair.ref
        # One scale rounds and clips the same values, in whatever order they lie.
        for tensor in _rearrangements(other):
            if tensor in self._alignment.smoothed:
                return None
            if ref := self._ref_of.get(tensor) or self._alignment.quantity.get(tensor):
                return ref
        return None

    def _same_type(self, row: MatchedRow) -> Operand | None:
        """If the reference casts a tensor to a narrower type, find the other model's same cast."""
        if (wanted := row.ref.coding) is None:
            return None
        forms = (o for o in self._other.operands.values() if o.tensor is row.pair.other)
        return next((o for o in forms if o.coding and o.coding.equals(wanted)), None)

    def _is_unchanged(self, ref: Sequence[Operation], other: Sequence[Operation]) -> bool:
        """Whether these are the very same nodes, on tensors that were matched."""
        heads = [self._alignment.heads.get(step) for step in ref]
        return heads == list(other) and all(map(self._is_same, ref, other))

    def _is_same(self, ref: Operation, other: Operation) -> bool:
        if ref.node.op_identifier() != other.node.op_identifier() or subgraphs(ref.node):
            return False
        if _settings(ref.node) != _settings(other.node) or len(ref.inputs) != len(other.inputs):
            return False
        return all(map(self._is_same_input, ref.inputs, other.inputs))

    def _is_same_input(self, ref: Operand | None, other: Operand | None) -> bool:
        if ref is None or other is None:
            return ref is other
        if ref.tensor is not None and other.tensor is not None:
            quantity = self._alignment.quantity
            return quantity.get(other.tensor) is quantity[ref.tensor]
        expected = stored.real_constant(self._alignment.reference, ref)
        found = stored.real_constant(self._other, other)
        return expected is not None and found is not None and np.array_equal(expected, found)


def _rearrangements(tensor: Tensor) -> Iterator[Tensor]:
    """A tensor, and then those before and after it that hold its values in another layout."""

    def rearranges(step: Operation) -> bool:
        return bool(step.sources) and (step.role is Role.RESHAPE or step.op == "Transpose")

    earlier = later = tensor
    yield tensor
    while earlier.step is not None and rearranges(earlier.step):
        yield (earlier := earlier.step.sources[0])
    while later.follower is not None and rearranges(later.follower):
        yield (later := later.follower.outputs[0])


def _multiplies_only(region: Sequence[Operation]) -> bool:
    """Whether a step multiplies two activations, and so has no weight to show its precision."""
    return any(step.multiplies and not stored.weight_indices(step) for step in region)


def _is_narrowed(ref: Tensor, coding: Coding | None) -> bool:
    """Whether the reference casts the tensor down in the same way."""
    return bool(coding and ref.final.coding and ref.final.coding.equals(coding))


def _settings(node: ir.Node) -> dict[str, str]:
    return {name: repr(attribute.value) for name, attribute in node.attributes.items()}
