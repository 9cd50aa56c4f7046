"""Getting the tensors inside an If, a Loop or a Scan, which onnxruntime cannot return.

Each subgraph, or body, gets its own session, and the control flow around it is carried out in
Python. The node that contains a body is called its holder.
"""

from collections import ChainMap
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import count
from typing import Any, cast

import numpy as np
import onnx_ir as ir

from qanalyze.errors import ModelError
from qanalyze.execute.runtime import Runtime
from qanalyze.execute.segment import Segment, is_portable
from qanalyze.graph.dependence import constant_nodes
from qanalyze.graph.operators import is_op
from qanalyze.graph.traverse import (
    all_graphs,
    ancestors,
    input_at,
    labelled_bodies,
    name_of,
    reads,
    subgraphs,
    written,
)
from qanalyze.graph.types import type_name
from qanalyze.graph.weights import constant

Indices = tuple[int, ...]
"""Identifies an iteration by its number in each enclosing node, from the outermost."""


class Iterations(dict[Indices, Any]):
    """The values of one tensor in one run of the model. A branch not taken leaves it empty."""


def each_iteration(values: Sequence[Any]) -> Iterator[Sequence[Any]]:
    """Yield the values together, once for each iteration in which all of them were computed.

    A value that is not an `Iterations` is the same in every iteration.
    """
    repeated = [value for value in values if isinstance(value, Iterations)]
    if not repeated:
        yield values
    elif all(repeated):
        depths = [len(next(iter(x))) if isinstance(x, Iterations) else 0 for x in values]
        for path in values[depths.index(max(depths))]:
            pairs = list(zip(values, depths, strict=True))
            if all(path[:n] in x for x, n in pairs if n):  # one graph may have gone another way
                yield [x[path[:n]] if n else x for x, n in pairs]


def inner_values(holder: ir.Node) -> list[ir.Value]:
    """The inputs and the computed tensors of a node's subgraphs, at any depth."""
    graphs = (graph for body in subgraphs(holder) for graph in all_graphs(body))
    return [value for graph in graphs for value in (*graph.inputs, *written(graph))]


class BodyRunner:
    """Runs one If, Loop or Scan to get tensors inside it. A schedule uses it like a `Segment`."""

    nodes: Sequence[ir.Node] = ()

    def __init__(
        self,
        model: ir.Model,
        holder: ir.Node,
        wanted: Collection[str],
        types: Mapping[str, str],
        runtime: Runtime,
    ) -> None:
        """`types` must have the type of every tensor that `holder` reads."""
        self._holder = holder
        self.inputs = [name_of(value) for value in reads(holder) if not value.is_initializer()]
        self.outputs = [name for name in map(name_of, inner_values(holder)) if name in wanted]
        self.types: dict[str, str] = {}
        """The type of each inner tensor that is computed."""
        self._bodies = {}
        for body in subgraphs(holder):
            outer = {**types, **_input_types(holder, body, types)}
            self._bodies[body] = _Body(model, holder, body, wanted, outer, runtime)
            self.types |= {name_of(value): outer[name_of(value)] for value in body.inputs}
            self.types |= self._bodies[body].types

    def run(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Run the node, and return the `Iterations` of each wanted tensor."""
        found = {name: Iterations() for name in self.outputs}
        self.record(values, (), found)
        return found

    def record(
        self, values: Mapping[str, Any], path: Indices, found: Mapping[str, Iterations]
    ) -> None:
        """Run the node as ONNX defines it, and add the wanted tensors to `found`.

        `path` is the current iteration of the nodes that enclose this one.
        """
        holder = self._holder
        given: list[Any] = [
            None if value is None else _value(value, values) for value in holder.inputs
        ]
        if is_op(holder, "If"):
            key = "then_branch" if np.any(given[0]) else "else_branch"
            self._bodies[holder.attributes[key].as_graph()].run(values, [], (*path, 0), found)
            return
        ((graph, body),) = self._bodies.items()
        if is_op(holder, "Loop"):
            most, goes_on, *state = given + [None] * (2 - len(given))
            goes_on = np.array(True) if goes_on is None else goes_on
            for step in count() if most is None else range(most.item()):
                if not goes_on.all():
                    break
                first = map(_shaped_for, graph.inputs, (np.array(step, np.int64), goes_on))
                goes_on, *made = body.run(values, [*first, *state], (*path, step), found)
                state = made[: len(state)]
            return
        scanned = holder.attributes.get_int("num_scan_inputs", 1)
        axes = holder.attributes.get_ints("scan_input_axes") or [0] * scanned
        backwards = holder.attributes.get_ints("scan_input_directions") or [0] * scanned
        state = given[:-scanned]
        series = [
            np.moveaxis(array, axis, 0)[:: -1 if back else 1]
            for array, axis, back in zip(given[-scanned:], axes, backwards, strict=True)
        ]
        for step in range(len(series[0])):
            slices = [np.array(array[step, ...], order="C") for array in series]
            state = body.run(values, [*state, *slices], (*path, step), found)[: len(state)]


class _Body:
    """The session of one subgraph, with a runner for each control-flow node inside it."""

    def __init__(
        self,
        model: ir.Model,
        holder: ir.Node,
        graph: ir.Graph,
        wanted: Collection[str],
        types: Mapping[str, str],
        runtime: Runtime,
    ) -> None:
        self._inputs = list(map(name_of, graph.inputs))
        self._results = [] if is_op(holder, "If") else list(graph.outputs)
        asked = [value for value in (*graph.inputs, *written(graph)) if value.name in wanted]
        self._wanted = list(map(name_of, asked))
        nested = [node for node in graph if any(v.name in wanted for v in inner_values(node))]
        needed = [*asked, *self._results, *(value for node in nested for value in reads(node))]
        made = [v for v in needed if v.producer() is not None and v.graph is graph]
        nodes = ancestors(made, lambda value: value.graph is not graph)
        self._segment = (
            Segment.of_nodes(model, nodes, map(name_of, made), types, runtime, prepack=False)
            if nodes
            else None
        )
        self.types = dict(self._segment.types) if self._segment else {}
        self._nested = [
            BodyRunner(model, n, wanted, {**types, **self.types}, runtime) for n in nested
        ]
        for runner in self._nested:
            self.types |= runner.types

    def run(
        self,
        outer: Mapping[str, Any],
        inputs: Sequence[Any],
        path: Indices,
        found: Mapping[str, Iterations],
    ) -> list[Any]:
        values = ChainMap(dict(zip(self._inputs, inputs, strict=True)), cast(Any, outer))
        values.update(self._segment.run(values) if self._segment else {})
        for name in self._wanted:
            found[name][path] = values[name]
        for runner in self._nested:
            runner.record(values, path, found)
        return [_value(value, values) for value in self._results]


def _value(value: ir.Value, values: Mapping[str, Any]) -> Any:
    return values[name_of(value)] if name_of(value) in values else constant(value)


def _shaped_for(value: ir.Value, number: Any) -> Any:
    return number.reshape([1] * len(value.shape or ()))


def _input_types(holder: ir.Node, body: ir.Graph, types: Mapping[str, str]) -> dict[str, str]:
    found = {}
    for index, value in enumerate(body.inputs):
        source = input_at(holder, index)
        if is_op(holder, "Loop") and index < 2:
            found[name_of(value)] = ("tensor(int64)", "tensor(bool)")[index]
        else:
            found[name_of(value)] = types.get(name_of(source)) or type_name((source or value).type)
    return found


class Bodies:
    """The tensors that can be measured inside the Ifs, Loops and Scans of a graph."""

    def __init__(
        self, model: ir.Model, nodes: Sequence[ir.Node], types: Mapping[str, str], runtime: Runtime
    ) -> None:
        """A node is left out if one of its tensors has a type that numpy lacks, such as int4."""
        self._model = model
        self.types: dict[str, str] = {}
        self.holder: dict[str, ir.Node] = {}
        """For each measurable inner tensor, the node of the main graph that contains it."""
        for node in (n for n in nodes if is_op(n, "If", "Loop", "Scan")):
            with suppress(ModelError, KeyError):
                names = set(map(name_of, inner_values(node)))
                runner = BodyRunner(model, node, names, types, runtime)
                kinds = [*runner.types.values(), *(types[name] for name in runner.inputs)]
                if all(map(is_portable, kinds)):
                    self.types |= runner.types
                    self.holder |= dict.fromkeys(names, node)
        self._open = set(self.holder.values())

    def graphs(self, node: ir.Node) -> dict[str, ir.Graph]:
        """The bodies in a node of the main graph, at any depth, by their labels."""
        return labelled_bodies(node) if node in self._open else {}

    def unfolded(self, nodes: Sequence[ir.Node]) -> list[ir.Node]:
        """These nodes of the main graph, each preceded by its inner nodes that are not constant."""
        return [
            each
            for node in nodes
            for each in (*(n for g in self.graphs(node).values() for n in g), node)
            if each is node or each not in self._fixed
        ]

    @cached_property
    def _fixed(self) -> dict[ir.Node, None]:
        fixed: dict[ir.Node, None] = {}
        for graph in all_graphs(self._model.graph):
            fixed |= constant_nodes(graph, fixed)
        return fixed
