"""The head size of a decoder's cache, where the export leaves it open.

onnxruntime-genai declares a cache as [batch, heads, length, "kv_cache_dim"]. The node that appends
the new keys or values to it shows how wide they are.
"""

import onnx_ir as ir

from qanalyze.graph.operators import Role, is_known, is_op, role
from qanalyze.graph.traverse import input_at

_PAST_KEY = {"GroupQueryAttention": 3, "MultiHeadAttention": 6, "Attention": 4}
"""The position of each operator's cached keys. The cached values come next."""
_NEW_KEY = 1


def head_size(cache: ir.Value) -> int | None:
    """The size of the last axis of a four-dimensional input, if attention reads it as a cache."""
    heads = cache.shape[1] if cache.shape is not None and len(cache.shape) == 4 else None
    if not isinstance(heads, int) or heads < 1:
        return None
    sizes = (_appended(node, position, heads) for node, position in cache.uses())
    return next(filter(None, sizes), None)


def _appended(node: ir.Node, position: int, heads: int) -> int | None:
    if is_op(node, "Concat") and node.attributes.get_int("axis") in (2, -2) and position == 0:
        return _width(node.inputs[-1])
    if not is_known(node, *_PAST_KEY) or (part := position - _PAST_KEY[node.op_type]) not in (0, 1):
        return None
    new = input_at(node, _NEW_KEY + part)
    if new is None:  # the queries, keys and values are packed side by side
        new, heads = node.inputs[0], node.attributes.get_int("num_heads", 0) + 2 * heads
    elif new.shape is not None and len(new.shape) == 4:
        heads = 1
    width = _width(new)
    return width // heads if width and width % heads == 0 else None


def _width(value: ir.Value | None) -> int | None:
    """The size of a tensor's last axis: as it is declared, or from the layer that makes it."""
    while value is not None:
        if value.shape is not None and len(value.shape) and isinstance(value.shape[-1], int):
            return value.shape[-1]
        if (node := value.producer()) is None:
            return None
        if is_known(node, "MatMulNBits"):
            return node.attributes.get_int("N")
        if is_op(node, "MatMul"):
            value = input_at(node, 1)
        elif role(node) in (Role.ELEMENTWISE, Role.NORMALIZE):
            value = next((v for v in node.inputs if v is not None and v.producer()), None)
        else:
            return None
    return None
