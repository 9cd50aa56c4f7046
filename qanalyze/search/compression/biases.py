"""The constant through which a layer's output channels can be shifted, and changing it."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from qanalyze.graph.operators import is_op, operator
from qanalyze.graph.traverse import input_at, name_of, values_by_name
from qanalyze.graph.weights import float_constant
from qanalyze.metrics.figures import Array
from qanalyze.search.compression.weights import WeightSite

_NORM_MEAN = 3


class Bias(NamedTuple):
    """A constant with one number for each output channel, which no other node reads."""

    name: str
    values: Array
    factor: float
    """The change in this constant that adds 1 to the result of the layer's multiplication."""

    def shifted(self, shift: Array) -> Array:
        """Its new values, which add `shift` to the result of the layer's multiplication."""
        moved = self.values + self.factor * shift.reshape(self.values.shape)
        return np.asarray(moved, self.values.dtype)


def bias_of(site: WeightSite, coded: Collection[str]) -> Bias | None:
    """Find the layer's bias, or a constant of the next node that can serve. `coded` ones cannot."""
    node, view = site.uses[0].node, site.view
    alpha, beta = (node.attributes.get_float(key, 1.0) for key in ("alpha", "beta"))
    places = [(input_at(node, operator(node).bias), alpha / beta)] if beta else []
    if len(uses := list(node.outputs[0].uses())) == 1 and not node.outputs[0].is_graph_output():
        after, index = uses[0]
        if is_op(after, "BatchNormalization") and index == 0 and not is_op(node, "MatMul"):
            places.append((after.inputs[_NORM_MEAN], -alpha))
        elif is_op(after, "Add"):
            places.append((after.inputs[1 - index], alpha))
    for value, factor in places:
        array = float_constant(value)
        if value is None or array is None or array.size != view.outputs or value.name in coded:
            continue
        is_broadcast = is_op(value.consumers()[0], "Add")
        axis = view.activation_axis if is_broadcast else -1
        if len(value.uses()) == 1 and array.ndim >= -axis and array.shape[axis] == array.size:
            return Bias(name_of(value), array, factor)
    return None


def with_constants(model: ir.Model, arrays: Mapping[str, Array]) -> ir.Model:
    """A copy in which some constants have other values, or the model itself if there are none."""
    if not arrays:
        return model
    model = model.clone()
    values = values_by_name(model.graph)
    for name, array in arrays.items():
        if (node := values[name].producer()) is None:
            values[name].const_value = ir.tensor(array, name=name)
        else:
            node.attributes.clear()
            node.attributes["value"] = ir.AttrTensor("value", ir.tensor(array))
    return model
