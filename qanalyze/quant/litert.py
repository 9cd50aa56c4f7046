"""What only LiteRT asks of a model. Its rule is the conversion itself, so the two cannot differ."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import onnx_ir as ir

from qanalyze.errors import listing
from qanalyze.graph.inputs import input_specs
from qanalyze.graph.traverse import name_of
from qanalyze.quant.qdq import QdqGraph
from qanalyze.recipes.targets import Target
from qanalyze.tflite.convert import CONVERTERS, OPEN_SHAPE, Network, convert
from qanalyze.tflite.kernels import runs_on_micro

_GUESSED_SIZE = 256


def litert_network(model: ir.Model, shapes: Mapping[str, Sequence[int]] | None = None) -> Network:
    """The model in LiteRT's operators. Without `shapes`, the open sizes of its inputs are guessed.

    A guess may not suit the model, so a shape that is then not found counts as no fault.
    """
    if shapes is not None:
        return convert(model, shapes)
    declared = {spec.name: spec.shape for spec in input_specs(model) if spec.shape is not None}
    guessed = {
        name: [
            s if isinstance(s, int) else _GUESSED_SIZE if at else 1 for at, s in enumerate(shape)
        ]
        for name, shape in declared.items()
    }
    network = convert(model, guessed)
    if any(guessed[name] != list(shape) for name, shape in declared.items()):
        network.faults[:] = [fault for fault in network.faults if fault[1] != OPEN_SHAPE]
    return network


def without_kernel(graph: QdqGraph, target: Target) -> Iterator[tuple[ir.Node, str]]:
    """The nodes of an operator that LiteRT has, but not with these attributes, ranks or types."""
    if target.runtime == "litert":
        faults = litert_network(graph.model).faults
        yield from (fault for fault in faults if fault[0].op_type in CONVERTERS)


def micro_notes(network: Network) -> list[str]:
    """Names the nodes that LiteRT runs and TFLite Micro does not."""
    nodes: dict[str, dict[str, None]] = defaultdict(dict)
    for operation in network.operations:
        if operation.node is not None and not runs_on_micro(operation):
            nodes[operation.node.op_type][name_of(operation.node)] = None
    named = "; ".join(f"{op} ({listing(names, 2)})" for op, names in nodes.items())
    return (
        [f"TFLite Micro has no integer kernel for these, though LiteRT has: {named}."]
        if named
        else []
    )
