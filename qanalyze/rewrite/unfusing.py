"""Taking apart the operators in which onnxruntime's optimisers have wrapped a layer's weights.

A model that was saved after those optimisers has FusedConv, Attention and the like, which have no
quantized form. Each becomes the Conv, Gemm, MatMul or Gather that holds its weight, and the nodes
that do the rest. The runtime fuses them again at load wherever they stay in float.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from qanalyze.graph.names import Names
from qanalyze.graph.operators import is_known
from qanalyze.graph.traverse import all_nodes, drop_unused, input_at, writes
from qanalyze.graph.weights import float_constant
from qanalyze.metrics.figures import Array
from qanalyze.rewrite.replacement import Replacement, Results

_DOMAIN = "com.microsoft"
_ACTIVATION_ATTRIBUTES = {
    "Relu": (),
    "Sigmoid": (),
    "Softplus": (),
    "Softsign": (),
    "Tanh": (),
    "Elu": ("alpha",),
    "LeakyRelu": ("alpha",),
    "ThresholdedRelu": ("alpha",),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
    "Clip": ("min", "max"),
}
"""Each activation's attributes, in the order of FusedConv's `activation_params`."""
_CLIP_READS_LIMITS = 11
"""From this opset on, a Clip takes its limits as inputs."""
_SUM_READS_AXES = 13
"""From this opset on, a ReduceSum takes its axes as an input."""


def _activation(
    new: Replacement, op: str, value: ir.Value, settings: dict[str, float], like: Array
) -> ir.Value:
    """Append an activation function. `like` is any array of the value's type."""
    if op == "Clip" and new.opset >= _CLIP_READS_LIMITS:
        limits = (new.constant(key, np.array(x, like.dtype)) for key, x in settings.items())
        return new.node(op, [value, *limits])
    return new.node(op, [value], settings)


def unfuse(model: ir.Model) -> ir.Model:
    """Unfuse a copy of a prepared model. Return the model itself if it has no fused operators."""
    if not any(map(_splitter, all_nodes(model.graph))):
        return model
    model = model.clone()
    names = Names(model.graph)
    for node in list(all_nodes(model.graph)):
        replacement, split = Replacement(model, node, names), _splitter(node)
        if split is None or node.graph is None or (results := split(node, replacement)) is None:
            continue
        replacement.install(results)
    drop_unused(model.graph)
    return model


def _splitter(node: ir.Node) -> Callable[[ir.Node, Replacement], Results] | None:
    return _SPLITTERS.get(node.op_type) if node.domain == _DOMAIN else None


def _attributes(node: ir.Node, keys: str) -> dict[str, Any]:
    return {key: node.attributes[key] for key in keys.split() if key in node.attributes}


def _conv(node: ir.Node, new: Replacement) -> Results:
    weight, op = float_constant(node.inputs[1]), node.attributes.get_string("activation", "")
    if weight is None or (op and op not in _ACTIVATION_ATTRIBUTES):
        return None
    shape = _attributes(node, "auto_pad dilations group kernel_shape pads strides")
    value = new.node("Conv", node.inputs[:3], shape)
    if (residual := input_at(node, 3)) is not None:
        value = new.node("Add", [value, residual])
    if op:
        numbers = node.attributes.get_floats("activation_params", ())
        settings = dict(zip(_ACTIVATION_ATTRIBUTES[op], numbers, strict=False))
        value = _activation(new, op, value, settings, weight)
    return [value]


def _gemm(node: ir.Node, new: Replacement) -> Results:
    weight, op = float_constant(node.inputs[1]), node.attributes.get_string("activation", "")
    if weight is None or op == "Clip" or op not in _ACTIVATION_ATTRIBUTES:
        return None
    value = new.node("Gemm", node.inputs, _attributes(node, "alpha beta transA transB"))
    given = {
        key: node.attributes.get_float(f"activation_{key}") for key in _ACTIVATION_ATTRIBUTES[op]
    }
    return [_activation(new, op, value, {k: x for k, x in given.items() if x is not None}, weight)]


def _matmul(node: ir.Node, new: Replacement) -> Results:
    weight = float_constant(node.inputs[1])
    turns_input = sum(node.attributes.get_int(key, 0) for key in ("transA", "transBatchA"))
    if weight is None or weight.ndim != 2 or turns_input:
        return None
    weight = weight.T if node.attributes.get_int("transB", 0) else weight
    scaled = weight * weight.dtype.type(node.attributes.get_float("alpha", 1.0))
    return [new.node("MatMul", [node.inputs[0], new.constant("weight", scaled)])]


def _is_usual_mask(mask: ir.Value | None) -> bool:
    """Whether it is known to have a length for each text, or a mark for each token.

    Attention also takes the ends and the starts in one vector, and a mask that broadcasts.
    """
    maker = None if mask is None else mask.producer()
    if mask is None or is_known(maker, "ReduceSum", "EmbedLayerNormalization"):
        return True
    if maker is not None and mask.shape is None and is_known(maker, "Cast"):
        return _is_usual_mask(maker.inputs[0])
    return mask.shape is not None and len(mask.shape) in (2, 3) and mask.shape[-1] != 1


def _attention(node: ir.Node, new: Replacement) -> Results:
    """Split an Attention into its query, key and value MatMuls and a MultiHeadAttention."""
    weight = float_constant(node.inputs[1])
    has_cache = input_at(node, 4) is not None or len(writes(node)) > 1
    rotates = node.attributes.get_int("do_rotary", 0) != 0
    if weight is None or has_cache or rotates or not _is_usual_mask(input_at(node, 3)):
        return None
    sizes = node.attributes.get_ints("qkv_hidden_sizes") or [weight.shape[1] // 3] * 3
    parts = zip(("query", "key", "value"), np.split(weight, np.cumsum(sizes[:2]), 1), strict=True)
    projected = [
        new.node("MatMul", [node.inputs[0], new.constant(f"{part}_weight", matrix)], part=part)
        for part, matrix in parts
    ]
    bias, mask, attention_bias = (input_at(node, index) for index in (2, 3, 5))
    settings = _attributes(node, "num_heads mask_filter_value scale unidirectional")
    inputs = [*projected, bias, mask, attention_bias]
    return [new.node("MultiHeadAttention", inputs, settings, domain=_DOMAIN)]


def _embeddings(node: ir.Node, new: Replacement) -> Results:
    ids, segment_ids, words, positions, segments, gamma, beta, mask, position_ids = (
        input_at(node, index) for index in range(9)
    )
    if float_constant(words) is None:
        return None
    total = new.node("Gather", [words, ids])
    if position_ids is None:
        count = len(np.asarray(float_constant(positions)))
        zero, one = (new.constant("index", np.array([at], np.int64)) for at in (0, 1))
        length = new.node("Gather", [new.node("Shape", [ids]), one])
        counting = new.constant("positions", np.arange(count, dtype=np.int64)[None])
        position_ids = new.node("Slice", [counting, zero, length, one])
    added = new.node("Gather", [positions, position_ids], part="positions")
    if segments is not None and segment_ids is not None:
        total = new.node(
            "Add", [total, new.node("Gather", [segments, segment_ids], part="segments")]
        )
    epsilon = {"epsilon": node.attributes.get_float("epsilon", 1e-12)}
    normalized = new.node(
        "SkipLayerNormalization", [total, added, gamma, beta], epsilon, domain=_DOMAIN
    )

    def row_sums(value: ir.Value | None) -> ir.Value:
        if new.opset < _SUM_READS_AXES:
            return new.node("ReduceSum", [value], {"axes": [1], "keepdims": 0})
        axes = new.constant("axes", np.array([1], np.int64))
        return new.node("ReduceSum", [value, axes], {"keepdims": 0})

    # Its second output is the number of real tokens in each text, or zeros if there is no mask.
    lengths = row_sums(new.node("Sub", [ids, ids]) if mask is None else mask)
    return [normalized, lengths, new.node("Add", [total, added])]


_SPLITTERS = {
    "FusedConv": _conv,
    "FusedGemm": _gemm,
    "FusedMatMul": _matmul,
    "Attention": _attention,
    "EmbedLayerNormalization": _embeddings,
}
