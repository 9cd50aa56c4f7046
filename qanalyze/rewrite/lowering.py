"""Lowering: rewriting the float model for a chip that has no floats.

Such a chip rounds the output of every operator. So a formula that is written out, such as a GELU,
is fused into one operator where the chip has it, and constants are folded into the layers. An
operator that the chip lacks is replaced by others. Shapes are fixed if the target needs that.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from qanalyze.execute.resuming import ResumingExecutor, compute
from qanalyze.execute.runtime import Runtime
from qanalyze.graph.dependence import constant_nodes, is_random, sources_by_value
from qanalyze.graph.names import Names
from qanalyze.graph.operators import is_op
from qanalyze.graph.shapes import inferred_values
from qanalyze.graph.traverse import ancestors, drop_unused, input_at, name_of, reads, values_by_name
from qanalyze.graph.weights import add_constant, constant, float_constant
from qanalyze.recipes.recipe import Edition
from qanalyze.recipes.targets import Target
from qanalyze.rewrite.branches import inline_branches
from qanalyze.rewrite.formulas import fuse_formulas
from qanalyze.rewrite.fusion import fold_norms, replace_constant
from qanalyze.rewrite.masking import soften_masks
from qanalyze.rewrite.opset import opset_of, raise_opset
from qanalyze.rewrite.prepare import prepare, store_value
from qanalyze.rewrite.substitutes import substitute
from qanalyze.rewrite.unjoining import bypass_joins

_QDQ_OPSET = 13
_NEED_NEWER_OPSET = "Softmax", "LogSoftmax", "Upsample", "LSTM", "GRU", "RNN"
"""A model with one of these is first raised to `_QDQ_OPSET`. That turns the first three into other
nodes, which need quantizers too. The recurrent ones are unrolled into nodes of that opset."""


def lower(
    model: ir.Model,
    shapes: Mapping[str, Sequence[int]],
    target: Target,
    runtime: Runtime,
    edition: Edition,
) -> ir.Model:
    """Return a lowered copy of a prepared model.

    A stored recipe must still give the model that it gave, so its `edition` decides what is done.
    From edition 2 on, a Split that undoes a Concat reads that Concat's operands directly. From
    edition 3 on, more is folded, and the operators that the target lacks are replaced.
    """
    model = model.clone()
    needs_newer_opset = any(is_op(node, *_NEED_NEWER_OPSET) for node in model.graph)
    if edition > 2 and needs_newer_opset and opset_of(model) < _QDQ_OPSET:
        model = prepare(raise_opset(model, _QDQ_OPSET), runtime)
    for value in model.graph.inputs:
        if value.name in shapes:
            value.shape = ir.Shape(shapes[name_of(value)])
    _fold(model, runtime, fixed=bool(shapes))
    lacks_if = target.operators is not None and "If" not in target.operators
    if lacks_if and not shapes and any(is_op(node, "If") for node in model.graph):
        _store_tested_sizes(model)
        _fold(model, runtime, fixed=False)
    if conditions := _constant_conditions(model.graph):
        inlined = prepare(inline_branches(model, conditions), runtime)
        return lower(inlined, shapes, target, runtime, edition)
    if edition > 1:
        bypass_joins(model)
    drop_identities(model.graph)
    model = fuse_formulas(model, target.operators)
    fold_norms(model)
    names = Names(model.graph)
    for node in list(model.graph):
        _fold_bias(model.graph, node, names, transposed=edition > 2)
        _simplify_gemm(model.graph, node, names)
    if edition > 2:
        fold_norms(model)  # again, for those after an Add that has just been folded
        if substitute(model, target):
            # A substitute may compute on constants, as the first step of an unrolled LSTM does.
            _fold(model, runtime, fixed=bool(shapes))
        drop_identities(model.graph)
    soften_masks(model.graph)
    drop_unused(model.graph)
    return model


def _store_tested_sizes(model: ir.Model) -> None:
    """Make a constant of each size that an If tests, if shape inference knows that size.

    PyTorch exports `x.squeeze(1)` as an If on `x.shape[1] == 1`, even when that axis is fixed.
    """
    conditions = [c for node in model.graph if is_op(node, "If") and (c := node.inputs[0])]
    inferred = inferred_values(model)
    for gather in [node for node in ancestors(conditions) if is_op(node, "Gather")]:
        sizes, indices = gather.inputs[0], constant(gather.inputs[1])
        source = sizes.producer() if sizes else None
        if source is None or indices is None or not is_op(source, "Shape"):
            continue
        if (shape := inferred[name_of(source.inputs[0])].shape) is None:
            continue
        axes = slice(source.attributes.get_int("start"), source.attributes.get_int("end"))
        tested = [shape[axes][index] for index in indices.ravel().tolist()]
        if all(isinstance(size, int) for size in tested):
            array = np.array(tested, np.int64).reshape(indices.shape)
            store_value(model.graph, gather.outputs[0], ir.tensor(array))


def _constant_conditions(graph: ir.Graph) -> dict[str, bool]:
    """Map the name of each If whose condition is a constant to that condition."""
    return {
        name_of(node): bool(condition.any())
        for node in graph
        if is_op(node, "If") and (condition := constant(node.inputs[0])) is not None
    }


def drop_identities(graph: ir.Graph) -> None:
    """Remove each Identity and Dropout. An output keeps its name."""
    for node in [n for n in graph if is_op(n, "Identity", "Dropout") and not is_random(n)]:
        source, (result, *mask) = node.inputs[0], node.outputs
        if source is None or any(value.uses() or value.is_graph_output() for value in mask):
            continue
        if result.is_graph_output():
            if source.producer() is None or source.is_graph_output():
                continue
            source.name, result.name = result.name, f"{result.name} (dropped)"
            source.type, source.shape = result.type, result.shape
        result.replace_all_uses_with(source, replace_graph_outputs=True)
        graph.remove(node, safe=True)


def _fold(model: ir.Model, runtime: Runtime, *, fixed: bool) -> None:
    """Fold the nodes that depend only on constants.

    If the inputs' shapes are `fixed`, also fold the nodes that depend only on shapes, declare the
    outputs' shapes, and make each negative index of a Gather count from 0.
    """
    graph, folded = model.graph, constant_nodes(model.graph)
    if fixed:
        sources = sources_by_value(graph)
        known = (node for node in graph if not any(value in sources for value in node.outputs))
        folded = {} if any(map(is_random, graph)) else dict.fromkeys(known)
    read = (value for node in graph if node not in folded for value in reads(node))
    wanted = [v for v in dict.fromkeys(read) if v.producer() in folded and not v.is_graph_output()]
    if not fixed:
        made = {name_of(value): compute(model, value, runtime) for value in wanted}
    else:
        typed = ((name_of(v), v.shape, v.dtype) for v in graph.inputs)
        feed = {name: np.ones(s.numpy(), t.numpy()) for name, s, t in typed if s is not None and t}
        tables = [n.inputs[0] for n in graph if is_op(n, "Gather") and n not in folded]
        asked = [name_of(value) for value in (*wanted, *tables)]
        made = ResumingExecutor.uncut(model, runtime, asked, once=True).run(feed)
        for value in values_by_name(graph).values():
            if value.is_graph_output() and isinstance(
                array := made.get(name_of(value)), np.ndarray
            ):
                value.shape = ir.Shape(array.shape)
            elif value.producer() is not None:
                value.shape = None
    for value in wanted:
        if isinstance(array := made.get(name_of(value)), np.ndarray):
            store_value(graph, value, ir.tensor(array))
    names = Names(graph)
    for node in (node for node in graph if is_op(node, "Gather") and node not in folded):
        table, indices = made.get(name_of(node.inputs[0])), constant(node.inputs[1])
        if table is not None and indices is not None and (indices < 0).any():
            size = table.shape[node.attributes.get_int("axis", 0)]
            positive = add_constant(graph, names.fresh("indices"), np.asarray(indices % size))
            node.replace_input_with(1, positive)
    drop_unused(graph)


def _fold_bias(graph: ir.Graph, add: ir.Node, names: Names, *, transposed: bool) -> None:
    """Make an Add of one value for each channel the bias of the Conv before it.

    With `transposed`, that may also be a ConvTranspose.
    """
    if not is_op(add, "Add"):
        return
    kinds = ("Conv", "ConvTranspose") if transposed else ("Conv",)
    for x, other in (add.inputs, add.inputs[::-1]):
        conv, bias = x.producer() if x else None, float_constant(other)
        if x is None or conv is None or bias is None or not is_op(conv, *kinds):
            continue
        weight, old = float_constant(conv.inputs[1]), input_at(conv, 2)
        if (
            weight is None
            or len(x.uses()) > 1
            or x.is_graph_output()
            or (old and constant(old) is None)
        ):
            continue
        groups = conv.attributes.get_int("group", 1)
        channels = len(weight) if is_op(conv, "Conv") else weight.shape[1] * groups
        shape = (channels, *[1] * (weight.ndim - 2))
        if bias.shape in (shape, (1, *shape)):
            conv.resize_inputs(3)
            total = bias.ravel() + (np.asarray(constant(old)) if old else 0)
            replace_constant(graph, conv, 2, total, names)
            result = add.outputs[0]
            result.replace_all_uses_with(x, replace_graph_outputs=True)
            graph.remove(add, safe=True)
            x.name, x.type, x.shape = result.name, result.type, result.shape
            return


def _simplify_gemm(graph: ir.Graph, node: ir.Node, names: Names) -> None:
    """Fold α and β into the constants, and flatten the bias, as an integer Gemm needs."""
    weight = float_constant(node.inputs[1]) if is_op(node, "Gemm") else None
    if weight is None:
        return
    if (alpha := node.attributes.get_float("alpha", 1.0)) != 1:
        replace_constant(graph, node, 1, weight * weight.dtype.type(alpha), names)
        del node.attributes["alpha"]
    columns = weight.shape[0 if node.attributes.get_int("transB", 0) else 1]
    bias, beta = float_constant(input_at(node, 2)), node.attributes.get_float("beta", 1.0)
    if bias is not None and bias.shape[:-1] in ((), (1,)) and (beta, bias.shape) != (1, (columns,)):
        flat = np.broadcast_to(bias.ravel() * bias.dtype.type(beta), columns)
        replace_constant(graph, node, 2, flat, names)
        node.attributes.pop("beta", None)
