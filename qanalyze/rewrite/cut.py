"""The places where a graph can be cut in two, what crosses each, and the two halves."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from qanalyze.graph.dependence import constant_nodes
from qanalyze.graph.operators import is_op
from qanalyze.graph.traverse import ancestors, drop_unused, name_of, reads, values_by_name, writes

_MEASURES = ("Shape", "Size")
_COMPARES = ("Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual", "IsNaN", "IsInf")


@dataclass(frozen=True)
class Cut:
    """The place after one node, or the one before all nodes."""

    node: ir.Node | None
    tensors: tuple[str, ...]
    """What names the place: the node's outputs, or the model's inputs."""
    added: tuple[ir.Node, ...]
    """The nodes that run before this cut, but after the one before it."""
    crossing: tuple[str, ...]
    """All that exists by now and is still needed: skips, masks, shapes and finished outputs."""

    @property
    def name(self) -> str:
        return self.tensors[0]


def activations(graph: ir.Graph, mask: str | None = None) -> set[str]:
    """The values that carry the data. The others are constants, shapes and masks."""
    inputs = [name_of(value) for value in graph.inputs]
    found = {name for name in inputs if name != mask and "mask" not in name.lower()} or set(inputs)
    for node in graph:
        if not is_op(node, *_MEASURES, *_COMPARES) and _reads_any(node, found):
            found.update(map(name_of, writes(node)))
    return found


def find_cuts(graph: ir.Graph, data: Collection[str]) -> list[Cut]:
    """The cut before all nodes, then one after each node that gives one of `data`.

    Nodes keep the file's order. Arithmetic on shapes and masks runs as late as it can, and that on
    constants runs on each side that needs it. `graph` has no dead nodes.
    """
    fixed = constant_nodes(graph)
    waiting = Counter(value for node in graph if node not in fixed for value in reads(node))
    waiting.update(graph.outputs)
    live = dict.fromkeys(value for value in graph.inputs if waiting[value])
    first = sorted(map(name_of, graph.inputs), key=lambda name: name not in data)
    cuts = [Cut(None, tuple(first), (), tuple(map(name_of, live)))] if live else []
    done = set(fixed)
    added: list[ir.Node] = []

    def run(node: ir.Node) -> None:
        for step in ancestors(node.outputs, lambda value: value.producer() in done):
            done.add(step)
            added.append(step)
            live.update(dict.fromkeys(value for value in writes(step) if waiting[value]))
            for value in reads(step):
                waiting[value] -= 1
                if not waiting[value]:
                    live.pop(value, None)

    for node in [node for node in graph if _reads_any(node, data)]:
        if node in done:
            continue
        run(node)
        for value in (*reads(node), *writes(node)):  # no tensor should cross for its shape alone
            users = [user for user in value.consumers() if user not in done]
            if value in live and all(is_op(u, *_MEASURES) and u.graph is graph for u in users):
                for user in users:
                    run(user)
        given = [name_of(value) for value in writes(node) if value in live and value.name in data]
        if given and len(done) < len(graph):
            cuts.append(Cut(node, tuple(given), tuple(added), tuple(map(name_of, live))))
            added.clear()
    return cuts


def _reads_any(node: ir.Node, names: Collection[str]) -> bool:
    return any(value.name in names for value in reads(node))


def halves(
    model: ir.Model, cut: Cut, types: Mapping[str, ir.TypeProtocol], ranks: Mapping[str, int]
) -> tuple[ir.Model, ir.Model]:
    """Two models: the head gives what crosses `cut`, and the tail takes just that.

    `types` and `ranks`, from a real run, describe what shape inference cannot.
    """
    head = model.clone()
    if not any(node.op_type == "ZipMap" for node in head.graph):  # onnx-ir cannot hold its type
        ShapeInferencePass(check_type=False, strict_mode=False)(head)
    values = values_by_name(head.graph)
    for name in cut.crossing:
        value = values[name]
        value.type = types.get(name, value.type)
        if value.shape is None and name in ranks:
            value.shape = ir.Shape([None] * ranks[name])
    tail = head.clone()
    head.graph.outputs[:] = [values[name] for name in cut.crossing]
    drop_unused(head.graph)

    values = values_by_name(tail.graph)
    inputs = [_as_input(values[name]) for name in cut.crossing]
    tail.graph.inputs.clear()
    tail.graph.inputs.extend(inputs)
    drop_unused(tail.graph)
    return head, tail


def _as_input(value: ir.Value) -> ir.Value:
    if value.producer() is None:
        return value
    fed = ir.Value(name=value.name, type=value.type, shape=value.shape)
    value.replace_all_uses_with(fed, replace_graph_outputs=True)
    return fed
