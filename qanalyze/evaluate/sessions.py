"""Single nodes, quantized and ready to run. A session reads and gives the float model's names."""

import hashlib
from collections.abc import Collection, Sequence
from threading import Lock
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import onnx_ir as ir

from qanalyze.execute.resuming import NodeSession
from qanalyze.graph.traverse import ancestors, name_of, reads, values_by_name, written
from qanalyze.quant.plan import NodeQuantConfig, QuantPlan
from qanalyze.quant.rewrite import activation_qparams, quantize_model
from qanalyze.quant.simulate import Simulator
from qanalyze.recipes.recipe import Recipe
from qanalyze.rewrite.branches import inline_branches
from qanalyze.rewrite.opset import opset_of


class NodeSessions:
    """Builds sessions with the rewrite that makes whole models, so that both give the same bits."""

    def __init__(self, simulator: Simulator, judged: Collection[str]) -> None:
        """A session also gives the tensors inside it that are among `judged`."""
        self._judged = judged
        self._simulator, self._reference = simulator, simulator.reference
        self._units = {unit.name: unit for unit in simulator.placement.units}
        reference = simulator.reference
        self._given = (reference.varying & reference.stage.keys()) | reference.constants.keys()
        self._given |= simulator.placement.varying - reference.varying
        self._converted: dict[int, tuple[ir.Model, dict[str, ir.Value]]] = {}
        self._converting = Lock()
        self._made: dict[Any, NodeSession] = {}
        self._weights: WeakValueDictionary[Any, Any] = WeakValueDictionary()

    def of_units(self, name: str, units: Sequence[NodeQuantConfig], recipe: Recipe) -> NodeSession:
        """Get the session of the unit `name`, with `units` quantized: itself, or those inside it.

        Sessions are cached by their formats, ranges, scales and bias corrections.
        """
        ranges = [activation_qparams(q, recipe).key for unit in units for q in unit.quantizers]
        given = [(u.scales_in(recipe), recipe.bias_corrections.get(u.name)) for u in units]
        key = hashlib.sha1(repr((units, ranges, given)).encode()).digest()
        if key not in self._made:
            part, plan = self.extract(name, units), QuantPlan(list(units), [])
            model = quantize_model(part, plan, recipe, self._simulator.weights).model
            made = written(model.graph)
            outputs = [name_of(v) for v in made if v.is_graph_output() or v.name in self._judged]
            self._made[key] = NodeSession.of(model, outputs, self._reference, self._shared)
        return self._made[key]

    def forget(self) -> None:
        """Free the sessions, and their weights."""
        self._made.clear()
        self._simulator.weights.encoded.clear()

    def extract(self, name: str, units: Sequence[NodeQuantConfig]) -> ir.Model:
        """A float model of the unit `name`, in an opset that has the formats of `units`."""
        model, values = self._at_opset(QuantPlan(list(units), []).opset)
        unit = self._units[name]
        inside = set(map(name_of, written(unit.nodes)))
        known, wanted = self._given, [values[name_of(value)] for value in unit.outputs]
        nodes = ancestors(wanted, lambda value: value.name in known and value.name not in inside)
        made = {value for node in nodes for value in node.outputs}
        read = dict.fromkeys(v for node in nodes for v in reads(node) if v not in made)
        view = ir.GraphView(
            [value for value in read if not value.is_initializer()],
            wanted,
            nodes=nodes,
            initializers=[value for value in read if value.is_initializer()],
            opset_imports=dict(model.opset_imports),
        )
        return ir.Model(view.clone(), ir_version=model.ir_version)

    def _shared(self, array: Any) -> Any:
        """Return the one copy of a weight that all the sessions which read it share."""
        key = array.shape, array.dtype, hashlib.sha1(np.ascontiguousarray(array).data).digest()
        return self._weights.setdefault(key, array)

    def _at_opset(self, opset: int) -> tuple[ir.Model, dict[str, ir.Value]]:
        opset = max(opset, opset_of(self._simulator.model))
        with self._converting:
            if opset not in self._converted:
                model = inline_branches(self._simulator.at_opset(opset), self._simulator.branches)
                self._converted[opset] = model, values_by_name(model.graph)
        return self._converted[opset]
