"""Raising a model's opset."""

import numpy as np
import onnx
import onnx.version_converter
import onnx_ir as ir

from qanalyze.errors import ModelError
from qanalyze.graph.maps import hide_maps
from qanalyze.graph.names import Names, make_names_unique
from qanalyze.graph.operators import is_op
from qanalyze.graph.shapes import inferred_values
from qanalyze.graph.traverse import all_nodes, input_at, name_of, values_by_name
from qanalyze.graph.weights import add_constant, constant
from qanalyze.metrics.figures import Array
from qanalyze.rewrite.prepare import lift_constants

_LEAST_HELD_BYTES = 1024
_ASIDE = "qanalyze.aside"
"""A domain that hides from the converter the operators that only onnxruntime has."""
_LATER_INPUTS = {"Pad": ("pads", "value"), "Clip": ("min", "max")}


def opset_of(model: ir.Model) -> int:
    """The version of the standard operators that a model uses."""
    return model.opset_imports.get("", 0)


def raise_opset(model: ir.Model, opset: int) -> ir.Model:
    """A copy of a prepared model at `opset`; the model itself if it is there already.

    Nodes and tensors keep their names. The converter is not always right, so callers compare the
    two models on a sample.
    """
    source = opset_of(model)
    if source >= opset:
        return model
    copy = model.clone()
    if source:
        copy = _convert(copy, opset)
    copy.opset_imports[""] = opset
    needed = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])
    copy.ir_version = max(model.ir_version, needed)
    if source < 11:
        for node in list(all_nodes(copy.graph)):
            if is_op(node, "Resize"):
                _keep_old_resize(copy.graph, node, may_shrink=source == 10)
    if source < 21 <= opset:
        for node in list(all_nodes(copy.graph)):
            if is_op(node, "GroupNormalization"):
                _spread_over_channels(copy.graph, node)
    return copy


def _convert(model: ir.Model, opset: int) -> ir.Model:
    # The converter reads small constants, but needs only the types of the weights.
    held = {}
    for name, value in list(model.graph.initializers.items()):
        tensor = value.const_value
        if tensor is None or tensor.dtype == ir.DataType.STRING or value.is_graph_output():
            continue
        if tensor.nbytes >= _LEAST_HELD_BYTES:
            held[name] = tensor
            del model.graph.initializers[name]
            value.dtype, value.shape = tensor.dtype, ir.Shape(tensor.shape.numpy())
            model.graph.inputs.append(value)
    for node in all_nodes(model.graph):
        if is_op(node, node.op_type) and not onnx.defs.has(node.op_type, opset_of(model)):
            node.domain = _ASIDE
    model.opset_imports[_ASIDE] = 1
    if opset_of(model) < 11 <= opset:
        _convert_typed_attributes(model)
    try:
        proto = onnx.version_converter.convert_version(ir.serde.serialize_model(model), opset)
    except Exception as error:
        reason = str(error).rsplit("failed: ", 1)[-1].strip()
        raise ModelError(
            f"this needs opset {opset}, and the model's opset {opset_of(model)} cannot be "
            f"converted: {reason[:300]} Export the model with opset {opset} or later."
        ) from error
    converted = ir.serde.deserialize_model(hide_maps(proto))
    for value in list(converted.graph.inputs):
        if name_of(value) in held:
            converted.graph.inputs.remove(value)
            value.const_value = held[name_of(value)]
            converted.graph.register_initializer(value)
    converted.opset_imports.pop(_ASIDE, None)
    for node in all_nodes(converted.graph):
        node.domain = "" if node.domain == _ASIDE else node.domain
    _restore_names(model.graph, converted.graph)
    _restore_descriptions(model, converted)
    make_names_unique(converted.graph)
    lift_constants(converted)
    return converted


def _convert_typed_attributes(model: ir.Model) -> None:
    """Convert each Pad and Clip that is not float32 to opset 11, and hide it from the converter.

    From opset 11 their values are inputs of the data's type, which the converter makes float32.
    """
    nodes = [node for node in all_nodes(model.graph) if is_op(node, "Pad", "Clip")]
    inferred = inferred_values(model) if nodes else {}
    for node in nodes:
        result = inferred[name_of(node.outputs[0])]
        if result.dtype is None or result.dtype == ir.DataType.FLOAT:
            continue
        node.domain, node.outputs[0].type, node.outputs[0].shape = _ASIDE, result.type, result.shape
        made, keys = _Inserter(model.graph, node), _LATER_INPUTS[node.op_type]
        node.resize_inputs(1 + len(keys))
        for index, key in enumerate(keys, start=1):
            if (attribute := node.attributes.pop(key, None)) is not None:
                dtype = np.int64 if key == "pads" else result.dtype.numpy()
                with np.errstate(over="ignore"):  # a Clip's limit may be the largest float32
                    array = np.array(attribute.value, dtype)
                node.replace_input_with(index, made.constant(array))


def _restore_names(source: ir.Graph, converted: ir.Graph) -> None:
    """Give a node that the converter replaced, as it does Upsample, its name and its output's."""
    nodes = {name_of(node): node for node in all_nodes(converted)}
    values = values_by_name(converted)
    for node in reversed(list(all_nodes(source))):
        if node.name in nodes or not node.outputs:
            continue
        old = node.outputs[0]
        users = [(nodes.get(name_of(user)), index) for user, index in old.uses()]
        found = [values.get(name_of(old)), *(input_at(u, i) for u, i in users if u is not None)]
        new = next((value for value in found if value is not None), None)
        producer = None if new is None else new.producer()
        if producer is not None and not producer.name and is_op(producer, "Flatten"):
            new = producer.inputs[0]  # the Flatten belongs to an old Softmax that reads it
            producer = None if new is None else new.producer()
        if new is not None and producer is not None and not producer.name:
            new.name, producer.name = old.name, node.name
            nodes[name_of(node)] = producer


def _restore_descriptions(source: ir.Model, converted: ir.Model) -> None:
    """Restore the metadata that the converter drops, and remove the shapes that it adds."""
    for value in (value for node in all_nodes(converted.graph) for value in node.outputs):
        if not value.is_graph_output():
            value.shape = value.type = None
    declared = {name_of(value): value for value in (*source.graph.inputs, *source.graph.outputs)}
    for value in (*converted.graph.inputs, *converted.graph.outputs):
        old = declared.get(name_of(value), value)
        value.type, value.shape, value.doc_string = old.type, old.shape, old.doc_string
        value.metadata_props.update(old.metadata_props)
        value.meta.update(old.meta)
    nodes = {name_of(node): node for node in all_nodes(source.graph)}
    for node in all_nodes(converted.graph):
        node.metadata_props.update(nodes.get(name_of(node), node).metadata_props)
    converted.metadata_props.update(source.metadata_props)
    converted.graph.metadata_props.update(source.graph.metadata_props)


def _keep_old_resize(main: ir.Graph, node: ir.Node, *, may_shrink: bool) -> None:
    """Keep a Resize's behaviour from before opset 11, which is not the later default.

    It took the nearest pixel before where an axis grows, and the one after where it shrinks.
    """

    def choose(node: ir.Node, key: str, mode: str) -> None:
        node.attributes[key] = ir.AttrString(key, mode)

    choose(node, "coordinate_transformation_mode", "asymmetric")
    if node.attributes.get_string("mode", "nearest") != "nearest":
        return
    x, roi, scales = node.inputs[:3]
    known = constant(scales)
    shrinks = may_shrink and (known is None or (known < 1).any())
    grows = known is None or (known > 1).any()
    choose(node, "nearest_mode", "ceil" if shrinks and not grows else "floor")
    if shrinks and grows:
        made = _Inserter(main, node)
        one = made.constant(np.ones(1, np.float32))
        first = made("Resize", x, roi, made("Min", scales, one))
        node.replace_input_with(0, first)
        node.replace_input_with(2, made("Max", scales, one))
        made.nodes[1].attributes.update(node.attributes)
        choose(made.nodes[1], "nearest_mode", "ceil")


def _spread_over_channels(main: ir.Graph, node: ir.Node) -> None:
    """Give a GroupNormalization a scale and bias per channel.

    Before opset 21 they were per group.
    """
    made, groups = _Inserter(main, node), node.attributes.get_int("num_groups", 1)
    channels = made("Gather", made("Shape", node.inputs[0]), made.constant(np.array([1])))
    each = made("Div", channels, made.constant(np.array([groups])))
    for index in (1, 2):
        column = made("Reshape", node.inputs[index], made.constant(np.array([groups, -1])))
        node.replace_input_with(index, made("Reshape", made("Expand", column, each), channels))


class _Inserter:
    """Inserts new nodes before one node."""

    def __init__(self, main: ir.Graph, node: ir.Node) -> None:
        self._main, self._node, self._names = main, node, Names(main)
        self.nodes: list[ir.Node] = []

    def __call__(self, op: str, *inputs: ir.Value | None) -> ir.Value:
        name = self._names.fresh(f"{self._node.name}_{op}")
        output = ir.Value(name=self._names.fresh(f"{name}_output"))
        self.nodes.append(ir.node(op, inputs, outputs=[output], name=name))
        self._node.prepend(self.nodes[-1])
        return output

    def constant(self, array: Array) -> ir.Value:
        return add_constant(self._main, self._names.fresh(f"{self._node.name}_constant"), array)
