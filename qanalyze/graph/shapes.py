"""The types and shapes that ONNX can infer."""

import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from qanalyze.graph.operators import is_op
from qanalyze.graph.traverse import all_nodes, values_by_name


def needs_ranks(node: ir.Node) -> bool:
    """Whether onnxruntime can run a node only if it knows the ranks of what the node reads.

    That holds for a Scan. It expands LinearAttention into one, and CausalConvWithState into a Conv
    with a group for each channel of the weight.
    """
    kinds = "Scan", "LinearAttention", "CausalConvWithState"
    return any(is_op(inner, *kinds) for inner in all_nodes([node]))


def inferred_values(model: ir.Model) -> dict[str, ir.Value]:
    """The values of a copy of the model, with the types and shapes that ONNX can infer."""
    copy = model.clone()
    infer_shapes(copy)
    return values_by_name(copy.graph)


def infer_shapes(model: ir.Model) -> None:
    """Give each value the type and shape that ONNX can infer. Each ZipMap becomes an Identity."""
    for node in [node for node in model.graph if node.op_type == "ZipMap"]:
        node.domain, node.op_type = "", "Identity"  # onnx-ir cannot hold the type of a map
    ShapeInferencePass(check_type=False, strict_mode=False)(model)
