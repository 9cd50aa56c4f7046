"""Copies of a candidate's nodes that read the reference's values, to measure local errors."""

from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from qanalyze.graph.dependence import constant_nodes
from qanalyze.graph.names import Names
from qanalyze.graph.shapes import inferred_values, needs_ranks
from qanalyze.graph.traverse import all_nodes, ancestors, name_of, reads, subgraphs, values_by_name


@dataclass(frozen=True)
class LocalPath:
    """A candidate with the local nodes added. They share its weights."""

    model: ir.Model
    borrowed: dict[str, str]
    """The new inputs, each with the reference tensor that feeds it."""
    outputs: dict[str, str]
    """For each reference tensor asked for, its local counterpart."""


def add_local_path(
    candidate: ir.Model, targets: Mapping[str, str], entries: Mapping[str, str]
) -> LocalPath:
    """Add nodes that compute each target from the reference's values alone.

    `targets` maps a reference tensor to the candidate value that stands for it. `entries` maps
    candidate values to the reference tensors that may replace them: the nodes between a target and
    the nearest entries of other tensors are repeated. An entry lies before a quantizer, so that the
    quantizer is repeated too.
    """
    model = candidate.clone()
    graph = model.graph
    values = values_by_name(graph)
    fixed = constant_nodes(graph)
    names = Names(graph)
    inputs: dict[str, ir.Value] = {}
    repeats: dict[tuple[ir.Node, tuple[ir.Value, ...]], ir.Node] = {}
    outputs = {}
    inferred = inferred_values(candidate) if any(map(needs_ranks, graph)) else {}

    def borrow(value: ir.Value) -> ir.Value:
        tensor = entries[name_of(value)]
        if tensor not in inputs:
            inputs[tensor] = ir.Value(name=names.fresh(f"{tensor}:reference"))
            if (like := inferred.get(name_of(value))) is not None:
                inputs[tensor].type, inputs[tensor].shape = like.type, like.shape
            graph.inputs.append(inputs[tensor])
        return inputs[tensor]

    for tensor, target in targets.items():

        def is_entry(value: ir.Value, goal: str = tensor) -> bool:
            return entries.get(name_of(value), goal) != goal and value.producer() is not None

        local: dict[ir.Value, ir.Value] = {}
        for node in ancestors([values[target]], lambda v: is_entry(v) or v.producer() in fixed):
            fed = {
                value: borrow(value) if is_entry(value) else local.get(value, value)
                for value in reads(node)
            }
            key = (node, tuple(fed.values()))
            if key not in repeats:
                repeats[key] = _repeat(node, fed, names)
                graph.append(repeats[key])
            local.update(zip(node.outputs, repeats[key].outputs, strict=True))
        outputs[tensor] = name_of(local.get(values[target], values[target]))
    return LocalPath(model, {name_of(value): tensor for tensor, value in inputs.items()}, outputs)


def _repeat(node: ir.Node, fed: Mapping[ir.Value, ir.Value], names: Names) -> ir.Node:
    attributes = [
        ir.AttrGraph(key, attribute.as_graph().clone(allow_outer_scope_values=True))
        if attribute.type == ir.AttributeType.GRAPH
        else attribute
        for key, attribute in node.attributes.items()
    ]
    outputs = [ir.Value(name=v.name and names.fresh(f"{v.name}:local")) for v in node.outputs]
    name = names.fresh(f"{node.name}:local")
    copy = ir.Node(node.domain, node.op_type, node.inputs, attributes, outputs=outputs, name=name)
    for held in all_nodes([copy]):
        for index, value in enumerate(held.inputs):
            if value is not None and value in fed:
                held.replace_input_with(index, fed[value])
    for inner in subgraphs(copy):
        for value in values_by_name(inner).values():
            value.name = names.fresh(f"{value.name}:local")
    return copy
