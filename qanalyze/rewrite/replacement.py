"""Building the nodes that take the place of one node."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from qanalyze.graph.names import Names
from qanalyze.graph.traverse import name_of
from qanalyze.graph.weights import add_constant
from qanalyze.metrics.figures import Array
from qanalyze.rewrite.opset import opset_of

PART_OF = "qanalyze.part_of"
"""A key in the `meta` of each new node. It holds the old node's name, which a user may give."""
Results = list[ir.Value | None] | None
"""What stands for each output of a node, or None if the node must stay as it is."""


class Replacement:
    """The nodes that take the place of one."""

    def __init__(self, model: ir.Model, old: ir.Node, names: Names) -> None:
        self._main, self._old, self._names = model.graph, old, names
        self.opset = opset_of(model)
        self.nodes: list[ir.Node] = []

    def constant(self, part: str, array: Array) -> ir.Value:
        return add_constant(self._main, self._names.fresh(f"{self._old.name}_{part}"), array)

    def node(
        self,
        op: str,
        inputs: Sequence[ir.Value | None],
        attributes: dict[str, Any] | None = None,
        *,
        part: str | None = None,
        domain: str = "",
        outputs: int = 1,
    ) -> ir.Value:
        """Append a node, and return its output. The first without a `part` gets the old name."""
        whole = name = name_of(self._old)
        if part or whole in map(name_of, self.nodes):
            name = self._names.fresh(f"{whole}_{part or op}")
        values = [ir.Value(name=self._names.fresh(f"{name}_output")) for _ in range(outputs)]
        self.nodes.append(ir.node(op, inputs, attributes, domain=domain, outputs=values, name=name))
        self.nodes[-1].meta[PART_OF] = whole
        return values[0]

    def install(self, results: Sequence[ir.Value | None]) -> None:
        """Put the nodes into the graph. `results` take the names and readers of the old outputs."""
        graph = self._old.graph
        assert graph is not None
        graph.insert_before(self._old, self.nodes)
        for old, new in zip(self._old.outputs, results, strict=False):
            if old.name and new is not None:
                new.name, new.type, new.shape = old.name, old.type, old.shape
                old.replace_all_uses_with(new, replace_graph_outputs=True)
        graph.remove(self._old, safe=True)
