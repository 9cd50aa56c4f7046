"""Making onnxruntime decode the weights in stages, so that loading takes less memory.

Its constant folding frees no intermediate tensor until a pass ends, and a decoder's are several
times its weight. But it makes up to ten passes, and learns the shape of an If's result only
between two of them. So a *gate* is the Shape of such a result, and the next gate's condition.
Each stage's bytes are sliced from its gate on, which is 0, and so wait for a pass of their own.
"""

from collections.abc import Sequence
from itertools import accumulate

import onnx_ir as ir

from qanalyze.rewrite.packed.nodes import SPARSE_OPSET, NodeWriter

STAGES = 8
"""The passes that are left fuse the layers."""
LEAST_ELEMENTS = 1 << 22
_END = 1 << 40


def stage_gates(writer: NodeWriter, sizes: Sequence[int]) -> list[ir.Value | None]:
    """The gate of each of the tensors with these counts of elements. The first stage has none."""
    total = sum(sizes)
    if total < LEAST_ELEMENTS or writer.opset < SPARSE_OPSET:
        return [None] * len(sizes)
    gates: list[ir.Value | None] = []
    gate, stage = None, 0
    for size, done in zip(sizes, accumulate(sizes), strict=True):
        if (due := (done - size) * STAGES // total) > stage:
            gate, stage = _gate_after(writer, gate or writer.sizes(0)), due
        gates.append(gate)
    return gates


def behind_gate(writer: NodeWriter, value: ir.Value, gate: ir.Value) -> ir.Value:
    """`value`, once the gate is known."""
    return writer.op("Slice", value, gate, writer.sizes(_END))


def _gate_after(writer: NodeWriter, earlier: ir.Value) -> ir.Value:
    condition, branches = writer.cast(earlier, bool), {}
    for branch, length in (("else_branch", 0), ("then_branch", 1)):
        # No other operator without inputs is safe from folding. The branch taken draws nothing.
        result = ir.val(f"{condition.name}.{length}", ir.DataType.FLOAT, ir.Shape([length]))
        node = ir.node("RandomUniform", [], {"shape": [length]}, outputs=[result], name="")
        branches[branch] = ir.Graph([], [result], nodes=[node], name=branch)
    return writer.op("Shape", writer.op("If", condition, **branches))
