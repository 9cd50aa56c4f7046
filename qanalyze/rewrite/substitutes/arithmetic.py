"""Substitutes for elementwise operators, activation functions and reductions."""

from functools import reduce

import numpy as np
import onnx_ir as ir

from qanalyze.graph.traverse import input_at
from qanalyze.graph.weights import constant, float_constant
from qanalyze.rewrite.replacement import Results
from qanalyze.rewrite.substitutes.formula import Formula

_SELU_ALPHA, _SELU_GAMMA = 1.6732632, 1.0507010


def multiply_by_inverse(node: ir.Node, new: Formula) -> Results:
    """A Div by a constant. Few chips divide, and a small divisor could be rounded to zero."""
    divisor = float_constant(node.inputs[1])
    if divisor is None or (np.abs(divisor) < np.finfo(divisor.dtype).tiny).any():
        return None
    return [new("Mul", node.inputs[0], np.asarray(1 / divisor))]


def global_mean(node: ir.Node, new: Formula) -> Results:
    """A GlobalAveragePool would keep its input's scale, though averages span much less."""
    x = node.inputs[0]
    shape = new.shape(x)
    return None if shape is None else [new.reduce("ReduceMean", x, range(2, len(shape)))]


def _sum(node: ir.Node, new: Formula) -> Results:
    """Sum and Mean."""
    if len(node.inputs) == 1:
        return [new("Identity", *node.inputs)]
    total = reduce(lambda a, b: new("Add", a, b), node.inputs)
    return [total if node.op_type == "Sum" else new("Mul", total, 1 / len(node.inputs))]


def _negate(node: ir.Node, new: Formula) -> Results:
    return [new("Mul", node.inputs[0], -1)]


def _reciprocal(node: ir.Node, new: Formula) -> Results:
    return [new("Div", 1, node.inputs[0])]


def _power(node: ir.Node, new: Formula) -> Results:
    x, exponent = node.inputs[0], constant(node.inputs[1])
    if exponent is None or exponent.size != 1:
        return None
    if exponent.ndim and len(new.shape(x) or ()) < exponent.ndim:  # it would add axes to x
        return None
    match exponent.item():
        case 2:
            return [new("Mul", x, x)]
        case 3:
            return [new("Mul", new("Mul", x, x), x)]
        case 0.5:
            return [new("Sqrt", x)]
        case -0.5:
            return [new("Div", 1, new("Sqrt", x))]
    return None


def _softplus_of(x: ir.Value | None, new: Formula) -> ir.Value:
    """As max(x, 0) − log(sigmoid(|x|)). The usual log(1 + exp(x)) needs far more than 8 bits."""
    return new("Sub", new("Relu", x), new("Log", new("Sigmoid", new("Abs", x))))


def _softplus(node: ir.Node, new: Formula) -> Results:
    return [_softplus_of(node.inputs[0], new)]


def _mish(node: ir.Node, new: Formula) -> Results:
    x = node.inputs[0]
    return [new("Mul", x, new("Tanh", _softplus_of(x, new)))]


def _swish(node: ir.Node, new: Formula) -> Results:
    x, alpha = node.inputs[0], node.attributes.get_float("alpha", 1.0)
    return [new("Mul", x, new("Sigmoid", x if alpha == 1 else new("Mul", x, alpha)))]


def _softsign(node: ir.Node, new: Formula) -> Results:
    x = node.inputs[0]
    return [new("Div", x, new("Add", new("Abs", x), 1))]


def _selu(node: ir.Node, new: Formula) -> Results:
    """An Elu whose two halves are scaled apart: a LeakyRelu multiplies the negative one."""
    alpha = node.attributes.get_float("alpha", _SELU_ALPHA)
    gamma = node.attributes.get_float("gamma", _SELU_GAMMA)
    return [new("Mul", new("LeakyRelu", new("Elu", node.inputs[0]), alpha=alpha), gamma)]


def _celu(node: ir.Node, new: Formula) -> Results:
    if (alpha := node.attributes.get_float("alpha", 1.0)) <= 0:
        return None
    return [new("Mul", new("Elu", new("Mul", node.inputs[0], 1 / alpha)), alpha)]


def _norm(node: ir.Node, new: Formula) -> Results:
    """ReduceL1, ReduceL2 and ReduceSumSquare."""
    x, axes = node.inputs[0], node.attributes.get_ints("axes")
    if (given := input_at(node, 1)) is not None:
        if (array := constant(given)) is None:
            return None
        axes = array.tolist()
    if not axes and node.attributes.get_int("noop_with_empty_axes"):
        return None
    terms = new("Abs", x) if node.op_type == "ReduceL1" else new("Mul", x, x)
    keepdims = node.attributes.get_int("keepdims", 1)
    total = new.reduce("ReduceSum", terms, axes or None, keepdims)
    return [new("Sqrt", total) if node.op_type == "ReduceL2" else total]


SUBSTITUTES = {
    **dict.fromkeys(("Sum", "Mean"), _sum),
    **dict.fromkeys(("ReduceL1", "ReduceL2", "ReduceSumSquare"), _norm),
    "Neg": _negate,
    "Reciprocal": _reciprocal,
    "Pow": _power,
    "Softplus": _softplus,
    "Mish": _mish,
    "Swish": _swish,
    "Softsign": _softsign,
    "Selu": _selu,
    "Celu": _celu,
}
