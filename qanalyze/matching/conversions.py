"""The nodes that change how a tensor is stored, but not what it means."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from qanalyze.graph.operators import is_known, is_op
from qanalyze.graph.traverse import input_at, writes
from qanalyze.matching.constants import Constants
from qanalyze.quant.coding import DYNAMIC, QDQ, Coding, QdqReader

_ONE = np.ones((), np.float32)


@dataclass(frozen=True)
class Conversion:
    """A run of nodes, each reading the one before."""

    nodes: tuple[ir.Node, ...]
    coding: Coding | None = None
    """The type, scale and zero point that it quantizes to or dequantizes from."""
    encodes: bool | None = None
    """Whether the result is stored numbers or real ones. None when that does not change."""


class Conversions(QdqReader):
    """Recognises conversions in one graph."""

    def __init__(self, constants: Constants, dtypes: Mapping[str, ir.DataType]) -> None:
        super().__init__(constants.find, dtypes)
        self._constants = constants

    def at(self, node: ir.Node) -> Conversion | None:
        """The conversion that starts at `node`, if one does."""
        if is_known(node, *QDQ):
            return Conversion((node,), self.coding_of(node), node.op_type == "QuantizeLinear")
        if is_op(node, "DynamicQuantizeLinear"):
            return Conversion((node,), DYNAMIC, True)
        if is_op(node, "Identity") or (is_op(node, "Dropout") and len(writes(node)) == 1):
            return Conversion((node,))
        if is_op(node, "Cast", "CastLike"):
            return self._cast(node)
        if is_op(node, "Clip"):
            return self._narrowed(node)
        return self._scaled_cast(node) if is_op(node, "Div") else None

    def shared(self, users: Sequence[ir.Node]) -> ir.Value | None:
        """The result of the fixed conversion that all `users` apply, if they do."""
        first, *rest = [self.at(node) for node in users] or [None]
        if first is None or is_op(users[0], "DynamicQuantizeLinear"):
            return None
        alike = all(other and _same(first, other) for other in rest)
        return first.nodes[-1].outputs[0] if alike else None

    def _cast(self, node: ir.Node) -> Conversion | None:
        before, after = self.dtype(node.inputs[0]), self.dtype(node.outputs[0])
        if before is None or after is None:
            return None
        if before == after:
            return Conversion((node,))
        if before.is_integer() and before.bitwidth <= 16 and after.is_floating_point():
            return self._spelt_out(node, before)
        if not (before.is_floating_point() and after.is_floating_point()):
            return None
        return Conversion((node,), Coding(after, _ONE) if after.bitwidth < 32 else None)

    def _spelt_out(self, cast: ir.Node, dtype: ir.DataType) -> Conversion | None:
        """Recognise stored integers or rows, dequantized by a Cast, maybe a Sub, and a Mul."""
        lookup = None if cast.inputs[0] in self._constants else _lookup(cast.inputs[0])
        if cast.inputs[0] not in self._constants and (
            lookup is None or lookup.inputs[0] not in self._constants
        ):
            return None
        run, parameters, axis, block = [cast], {}, -1, 0
        for op in ("Sub", "Mul"):
            if (node := _only_reader(run[-1])) is None or not is_op(node, op):
                continue
            value = node.inputs[op == "Sub" or node.inputs[0] is run[-1].outputs[0]]
            beside = _lookup(value)
            if lookup and beside and beside.inputs[1] is lookup.inputs[1]:  # one for each row
                value = beside.inputs[0]
            elif beside and (size := self._block_size(beside)):
                value, axis, block = beside.inputs[0], beside.attributes.get_int("axis", 0), size
            if (array := self._constants.find(value)) is None:
                return None
            run.append(node)
            parameters[op] = array
        if "Mul" not in parameters:
            return None
        coding = Coding(dtype, parameters["Mul"], parameters.get("Sub"), axis, block)
        return Conversion(tuple(run), coding, False)

    def _block_size(self, gather: ir.Node) -> int:
        """How many times a Gather repeats each slice in turn; 0 if it does something else."""
        indices = self._constants.find(gather.inputs[1])
        if indices is None or indices.ndim != 1 or not (size := int(np.sum(indices == 0))):
            return 0
        return size if np.array_equal(indices, np.arange(indices.size) // size) else 0

    def _narrowed(self, node: ir.Node) -> Conversion | None:
        """Recognise a Clip that holds the next QuantizeLinear to fewer bits than its type has."""
        after = _only_reader(node)
        low, high = (self._constants.find(input_at(node, index)) for index in (1, 2))
        if low is None or high is None or not (after and is_known(after, "QuantizeLinear")):
            return None
        coding = self.coding_of(after)
        if coding.scale is None or coding.scale.size != 1:
            return None
        zero = 0 if coding.zero_point is None else int(coding.zero_point.item())
        with np.errstate(all="ignore"):
            ends = np.array([low.item(), high.item()]) / coding.scale.item() + zero
        if not np.isfinite(ends).all() or np.abs(ends - ends.round()).max() > 0.01:
            return None
        first, last = map(int, ends.round())
        bits = (last - first).bit_length()
        if last - first < 2**bits - 2 or last - first >= 2**coding.dtype.bitwidth - 1:
            return None
        return Conversion((node, after), replace(coding, levels=(first, last)), True)

    def _scaled_cast(self, node: ir.Node) -> Conversion | None:
        """Recognise a Div, a Cast to a small float, a Cast back, and a Mul by the same scale."""
        run = [node]
        while len(run) < 5 and not is_op(run[-1], "Mul") and (after := _only_reader(run[-1])):
            run.append(after)
        kinds = [member.op_type for member in run if not is_op(member, "Clip")]
        if kinds != ["Div", "Cast", "Cast", "Mul"]:
            return None
        scale, again = (self._constants.find(member.inputs[1]) for member in (node, run[-1]))
        dtype = self.dtype(run[-3].outputs[0])
        if scale is None or again is None or not np.array_equal(scale, again):
            return None
        if dtype is None or not dtype.is_floating_point():
            return None
        return Conversion(tuple(run), Coding(dtype, scale))


def _lookup(value: ir.Value | None) -> ir.Node | None:
    node = None if value is None else value.producer()
    return node if is_op(node, "Gather") else None


def _only_reader(node: ir.Node) -> ir.Node | None:
    readers = node.outputs[0].consumers()
    return readers[0] if len(readers) == 1 and not node.outputs[0].is_graph_output() else None


def _same(one: Conversion, two: Conversion) -> bool:
    a, b = one.coding, two.coding
    if a is None or b is None or a.scale is None:
        return False
    return one.encodes == two.encodes and a.equals(b)
