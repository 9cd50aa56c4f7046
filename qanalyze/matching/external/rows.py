"""Which of the reference's nodes get a row, and why the others do not."""

from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from qanalyze.execute.program import Reference
from qanalyze.graph.traverse import name_of, writes
from qanalyze.matching.match import Matching
from qanalyze.matching.steps import Operand, Operation
from qanalyze.matching.structure import Pair
from qanalyze.results.base import Skipped
from qanalyze.rewrite.fusion import Unit, float_units

_FUSED = ("Attention", "Normalization", "Gelu")


@dataclass(frozen=True, eq=False)
class MatchedRow:
    """Nodes of the reference, one of their outputs, and its counterpart."""

    unit: Unit
    ref: Operand
    pair: Pair
    steps: tuple[Operation, ...]
    """Empty when the nodes only pass a tensor on, as Identity does."""

    @property
    def tensor(self) -> str:
        """The name of the output."""
        return name_of(self.ref.value)


@dataclass(frozen=True)
class FoundRows:
    """What became of each of the reference's nodes."""

    rows: list[MatchedRow]
    skipped: list[Skipped]
    fused: dict[Operation, Operation]
    """For each step without a row, the other model's fused step that does its work."""


def find_rows(reference: Reference, matching: Matching) -> FoundRows:
    """The rows of `stats`, joined further where the other model fused more nodes."""
    return _RowFinder(reference, matching).find()


class _RowFinder:
    def __init__(self, reference: Reference, matching: Matching) -> None:
        view = matching.alignment.reference
        self._matching, self._is_float, self._operands = matching, reference.is_float, view.operands
        self._units = float_units(reference)
        self._unit_from = {unit.head: unit for unit in self._units}
        self._steps = {step.node: step for step in view.steps}
        inputs = {tensor.name: tensor for tensor in matching.alignment.other.inputs}
        self._pairs = {pair.ref: pair for pair in matching.pairs}
        self._pairs |= {
            t: Pair(t, inputs[t.name], "structure") for t in view.inputs if t.name in inputs
        }
        self._fused, self._present = self._find_fused(), matching.alignment.matched()

    def find(self) -> FoundRows:
        rows: list[MatchedRow] = []
        skipped = []
        taken: set[ir.Node] = set()
        for unit in (unit for unit in self._units if unit.head not in taken):
            found = next(filter(None, map(self._rows, self._groups(unit))), [])
            rows += found
            taken.update(found[0].unit.nodes if found else ())
            tensors = {row.tensor for row in found}
            for node in unit.nodes:
                left = [v for v in writes(node) if self._is_float(name_of(v))]
                left = [value for value in left if value.name not in tensors]
                if left and (node not in taken or len(writes(node)) > 1):
                    skipped.append(Skipped(name=name_of(node), reason=self._reason(left[0])))
        return FoundRows(
            rows, skipped, {s: o for s, o in self._fused.items() if s.node not in taken}
        )

    def _find_fused(self) -> dict[Operation, Operation]:
        """Find the steps that the other model has fused into an attention, a norm or a GELU."""
        fused: dict[Operation, Operation] = {}
        plain = set(self._matching.alignment.heads.values())
        for pair in self._matching.pairs:
            holder = pair.other.step
            if holder is None or holder in plain or not holder.op.endswith(_FUSED):
                continue
            pending = list(pair.ref.step.sources) if pair.ref.step else []
            while pending:
                tensor = pending.pop()
                step = tensor.step
                if step and tensor.is_real and tensor not in self._pairs and step not in fused:
                    fused[step] = holder
                    pending += step.sources
        return fused

    def _groups(self, unit: Unit) -> Iterator[Unit]:
        """Yield groups to try as a row: the unit, longer runs that may be fused, shorter ones."""
        yield unit
        nodes = unit.nodes
        while (last := self._steps.get(nodes[-1])) and (after := last.outputs[0].follower):
            is_absorbed = after in self._matching.alignment.absorbed
            is_affine = after.constant_term("Mul", "Div", "Add")
            is_scaling = self._steps[unit.head].multiplies and is_affine
            if after.node not in self._unit_from or not (is_absorbed or is_scaling):
                break
            nodes += self._unit_from[after.node].nodes
            yield Unit(nodes)
        yield from (Unit(unit.nodes[:count]) for count in range(len(unit.nodes) - 1, 0, -1))

    def _rows(self, unit: Unit) -> list[MatchedRow]:
        steps = tuple(self._steps[node] for node in unit.nodes if node in self._steps)
        operands = (self._operands.get(v) for v in unit.outputs if self._is_float(name_of(v)))
        return [
            MatchedRow(unit, ref, self._pairs[ref.tensor], steps)
            for ref in operands
            if ref is not None and ref.tensor is not None and ref.tensor in self._pairs
        ]

    def _reason(self, value: ir.Value) -> str:
        matching, alignment = self._matching, self._matching.alignment
        tensor = self._operands[value].tensor if value in self._operands else None
        if tensor in matching.refused:
            return "the match file says that it has no counterpart"
        if tensor in matching.rescaled:
            return "the other model rescales it on purpose, and undoes that in the next weight"
        if tensor is not None and tensor.step is not None and tensor.step in self._fused:
            return f"fused into the other model's {self._fused[tensor.step].node.op_type}"
        if tensor is not None and tensor.step in alignment.undecided:
            return "several nodes of the other model fit equally well: choose one with --match"
        if tensor is not None and alignment.quantity[tensor] in self._present:
            return "the other model has its values only in another shape, or fewer times"
        return "nothing in the other model computes it: it was fused, rewritten or removed"
