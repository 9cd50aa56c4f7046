"""Single nodes, quantized and ready to run. A piece reads and gives the float model's names."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import onnx_ir as ir

from qanalyze.analysis.simulate import Simulator
from qanalyze.execute.program import constant_nodes
from qanalyze.execute.segment import Segment, is_large
from qanalyze.graph.traverse import ancestors, name_of, reads, values_by_name, writes
from qanalyze.quant.placement import Placed, Plan
from qanalyze.quant.recipe import Recipe
from qanalyze.quant.rewrite import WeightCache, quantize_model
from qanalyze.rewrite.branches import inline_branches
from qanalyze.rewrite.opset import opset_of


@dataclass(frozen=True, eq=False)
class Piece:
    """A session, with the dequantized weights that it is fed."""

    segment: Segment
    weights: Mapping[str, Any] = field(default_factory=dict)

    def run(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Run it. Random nodes draw the same numbers each time."""
        self.segment.rewind()
        own = self.weights
        return self.segment.run({n: own[n] if n in own else values[n] for n in self.segment.inputs})


class Pieces:
    """Makes pieces with the rewrite that makes whole models, so that they compute the same bits."""

    def __init__(self, simulator: Simulator, judged: Collection[str]) -> None:
        """A piece also gives the tensors inside it that are among `judged`."""
        self._judged = judged
        self._simulator, self._reference = simulator, simulator.reference
        self._units = {unit.name: unit for unit in simulator.placement.units}
        reference = simulator.reference
        varying = {name_of(value) for node in reference.nodes for value in writes(node)}
        self._given = (varying & reference.stage.keys()) | reference.constants.keys()
        self._large = is_large(simulator.model)
        self._converted: dict[int, tuple[ir.Model, dict[str, ir.Value]]] = {}
        self._made: dict[Any, Piece] = {}
        self._weights: WeakValueDictionary[Any, Any] = WeakValueDictionary()

    def placed(self, unit: Placed, recipe: Recipe) -> Piece:
        """The piece of one unit. It is made once for each way in which it is asked for."""
        ranges = [
            recipe.ranges[t.source].bounds(t.format) for t in unit.taps if t.format.needs_range
        ]
        given = recipe.weight_scales.get(unit.name), recipe.bias_corrections.get(unit.name)
        key = repr((unit, ranges, given))
        if key not in self._made:
            part = self.extract([unit], [name_of(v) for v in self._units[unit.name].outputs])
            self._made[key] = self.quantize(part, [unit], recipe, self._simulator.weights)
        return self._made[key]

    def extract(
        self, units: Sequence[Placed], outputs: Sequence[str], between: Sequence[ir.Node] = ()
    ) -> ir.Model:
        """A float model of some units, and of the nodes `between` them, that gives `outputs`."""
        model, values = self._at(Plan(list(units), []).opset)
        own = [*between, *(node for unit in units for node in self._units[unit.name].nodes)]
        inside = {name_of(value) for node in own for value in writes(node)}
        known, wanted = self._given, [values[name] for name in outputs]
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

    def quantize(
        self,
        part: ir.Model,
        units: Sequence[Placed],
        recipe: Recipe,
        cache: WeightCache | None = None,
    ) -> Piece:
        """The piece of an extracted model."""
        model = quantize_model(part, Plan(list(units), []), recipe, cache).model
        runtime, graph = self._reference.runtime, model.graph
        fixed = {} if self._large else constant_nodes(graph)
        nodes = [node for node in graph if node not in fixed]
        fed = [name_of(v) for node in nodes for v in reads(node) if v.producer() in fixed]
        decoder = Segment.of_nodes(model, list(fixed), fed, {}, runtime) if fed else None
        weights = {n: self._shared(a) for n, a in decoder.run({}).items()} if decoder else {}
        types = self._reference.types | (decoder.types if decoder else {})
        made = (value for node in nodes for value in writes(node))
        outputs = [name_of(v) for v in made if v.is_graph_output() or v.name in self._judged]
        segment = Segment.of_nodes(model, nodes, outputs, types, runtime, prepack=not self._large)
        return Piece(segment, weights)

    def _shared(self, array: Any) -> Any:
        """One copy of a weight serves all the pieces that read it."""
        key = array.shape, array.dtype, hashlib.sha1(np.ascontiguousarray(array).data).digest()
        return self._weights.setdefault(key, array)

    def _at(self, opset: int) -> tuple[ir.Model, dict[str, ir.Value]]:
        opset = max(opset, opset_of(self._simulator.model))
        if opset not in self._converted:
            model = inline_branches(self._simulator.converted(opset)[0], self._simulator.branches)
            self._converted[opset] = model, values_by_name(model.graph)
        return self._converted[opset]
