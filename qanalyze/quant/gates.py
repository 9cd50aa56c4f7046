"""Dividing the channels of a gated activation, such as HardSwish or SiLU.

f(x) = x·g(x) does not commute with a scale, so equalization cannot pass through it. But f(x) / s is
(x / s)·g(x). The previous layer computes x / s, and one Mul restores x for the gate alone. That
copy needs only the narrow range in which the gate moves, so the small channels keep their
precision.
"""

from collections.abc import Collection
from dataclasses import dataclass

import onnx_ir as ir

from qanalyze.graph.names import Names
from qanalyze.graph.operators import is_op
from qanalyze.graph.traverse import name_of
from qanalyze.graph.weights import add_constant
from qanalyze.metrics.figures import Array

_HARD_SWISH = {"alpha": 1 / 6, "beta": 0.5}
_SIGMOID_REACH = 7.0
"""For x below the negative of this, x·sigmoid(x) is under 0.007 in magnitude."""


@dataclass(frozen=True)
class Gated:
    """A gated activation on the way to a layer."""

    source: ir.Value
    """The x that it reads."""
    gate: ir.Node
    """The HardSwish itself, or else the Sigmoid or HardSigmoid of x."""
    products: tuple[ir.Node, ...]
    """The node that gives f(x), and any Mul of a squeeze-and-excitation block after it."""

    @property
    def reach(self) -> float:
        """The magnitude of the negative x below which f(x) is 0, or nearly."""
        if is_op(self.gate, "Sigmoid"):
            return _SIGMOID_REACH
        given = self.gate.attributes
        usual = _HARD_SWISH["alpha"] if is_op(self.gate, "HardSwish") else 0.2
        return given.get_float("beta", 0.5) / given.get_float("alpha", usual)


def find_gated(value: ir.Value | None) -> Gated | None:
    """The gated activation that computes `value`, directly or through one more Mul."""
    if (found := _activation(value)) is not None or value is None:
        return found
    product = value.producer()
    if product is None or not is_op(product, "Mul") or value.is_graph_output():
        return None
    first, second = product.inputs
    found = _activation(first) or _activation(second)
    if found is None or first is second or found.gate.graph is not product.graph:
        return None
    return Gated(found.source, found.gate, (*found.products, product))


def _activation(value: ir.Value | None) -> Gated | None:
    node = None if value is None or value.is_graph_output() else value.producer()
    if node is not None and is_op(node, "HardSwish") and node.inputs[0] is not None:
        return Gated(node.inputs[0], node, (node,))
    if node is None or not is_op(node, "Mul"):
        return None
    for x, other in (node.inputs, node.inputs[::-1]):
        gate = other.producer() if other else None
        if x and gate and is_op(gate, "Sigmoid", "HardSigmoid") and gate.inputs[0] is x:
            rises = gate.attributes.get_float("alpha", 0.2) > 0
            return Gated(x, gate, (node,)) if rises and gate.graph is node.graph else None
    return None


def restore_for_others(
    gated: Gated, readers: Collection[ir.Node], divisor: Array, main: ir.Graph, names: Names
) -> None:
    """After x was divided, multiply it back for the gate, and f(x) for all nodes but `readers`."""

    def restored(value: ir.Value) -> ir.Value:
        name, maker = names.fresh(f"{value.name}_restored"), value.producer()
        assert maker is not None
        factors = add_constant(main, names.fresh(f"{name}_factors"), divisor)
        output = ir.Value(name=name)
        maker.append(
            ir.node("Mul", [value, factors], outputs=[output], name=names.fresh(f"{name}_Mul"))
        )
        return output

    gate, whole = gated.gate, restored(gated.source)
    if is_op(gate, "HardSwish"):
        name = names.fresh(f"{name_of(gate)}_gate")
        opening = ir.Value(name=names.fresh(f"{name}_output"))
        gate.prepend(ir.node("HardSigmoid", [whole], _HARD_SWISH, outputs=[opening], name=name))
        gate.op_type = "Mul"
        gate.resize_inputs(2)
        gate.replace_input_with(1, opening)
    else:
        gate.replace_input_with(0, whole)
    for product in gated.products:
        value = product.outputs[0]
        takes_divided = (
            (*gated.products, *readers) if product is gated.products[-1] else gated.products
        )
        others = [use for use in value.uses() if use.node not in takes_divided]
        if others := [use for use in others if not is_op(use.node, "Shape", "Size")]:
            whole = restored(value)
            for node, index in others:
                node.replace_input_with(index, whole)
