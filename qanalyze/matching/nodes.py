"""Whether two steps are the same operation, and which of several is the likeliest."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from qanalyze.graph.operators import Role, operator
from qanalyze.matching import stored
from qanalyze.matching.steps import Operand, Operation, Tensor
from qanalyze.matching.view import View
from qanalyze.metrics.figures import Array
from qanalyze.metrics.sentinels import SENTINEL

_COMMUTATIVE = ("Add", "Mul", "Max", "Min", "Sum", "And", "Or", "Equal")
_SIZED = ("Expand", "Tile", "Resize", "Upsample")
"""In these, the inputs after the first only set the output's shape, so that is compared instead."""
_SOFTMAX = ("Softmax", "LogSoftmax")
_SETTLED_BY_SHAPES = {"to", "keepdims", "split", "num_outputs", "kernel_shape", "pads", "auto_pad"}
_ROUNDING_ONLY = {"epsilon", "momentum", "stash_type", "saturate", "is_test", "spatial"}
_COMPARED_CHANNELS = 64


def family(step: Operation) -> str:
    """The step's operator, under one name for those that can replace each other, such as Gemm."""
    return {"Gemm": "MatMul", "Upsample": "Resize"}.get(step.op, step.op)


class NodeMatcher:
    """Compares steps of the other model with steps of the reference."""

    def __init__(self, reference: View, other: View) -> None:
        self._reference, self._other = reference, other
        self._fingerprint = cache(_unit_channels)

    def fits(
        self, ref: Operation, other: Operation, same: Callable[[Tensor, Tensor], bool]
    ) -> bool:
        """Whether `other` does what the reference's `ref` does, to inputs that are the `same`."""
        if family(ref) != family(other) or len(ref.outputs) != len(other.outputs):
            return False
        loose = self._by_rows(ref, other)
        if not all(map(partial(_same_shape, loose=loose), ref.outputs, other.outputs)):
            return False
        wanted, found = _settings(self._reference, ref), _settings(self._other, other)
        if not all(_equal(wanted[name], found[name]) for name in wanted.keys() & found.keys()):
            return False
        count = 1 if ref.op in _SIZED else max(len(ref.inputs), len(other.inputs))
        orders = [range(count)]
        if ref.op in _COMMUTATIVE and count == 2:
            orders.append(range(1, -1, -1))

        def agree(index: int, place: int) -> bool:
            a, b = ref.input(index), other.input(place)
            if a and b and a.tensor and b.tensor:
                return same(a.tensor, b.tensor) and _same_shape(a.tensor, b.tensor, loose)
            if (a and a.tensor) or (b and b.tensor):
                return False
            return not (a and b) or self._constants_fit(ref, index, a, b)

        return any(all(map(agree, range(count), order)) for order in orders)

    def score(self, ref: Operation, other: Operation) -> float:
        """How alike the two steps' weights or constants are, from 0 to 1."""
        a, b = self._fingerprint(self._reference, ref), self._fingerprint(self._other, other)
        if a is None or b is None or a.shape != b.shape:
            return 0.0
        return float(np.abs((a * b).sum(axis=1)).sum() / max((a * a).sum(), 1))

    def same_term(self, ref: Operation, other: Operation) -> bool:
        """Whether both add, multiply or divide by one constant, up to its quantization."""
        a, b = ref.constant_term(ref.op), other.constant_term(ref.op)
        return bool(a and b and self._constants_fit(ref, 1, a, b))

    def _by_rows(self, ref: Operation, other: Operation) -> bool:
        """Whether the leading axes may be joined or split without changing the result."""
        if ref.op in _SOFTMAX:
            return True
        if len(ref.sources) != 1 or not (ref.sources[0].shape and other.sources[0].shape):
            return False
        weighted = family(ref) == "MatMul" and stored.weight_indices(ref) == [1]
        rowwise = weighted or ref.role is Role.ELEMENTWISE
        return rowwise and ref.sources[0].shape[-1] == other.sources[0].shape[-1]

    def _constants_fit(self, step: Operation, index: int, ref: Operand, other: Operand) -> bool:
        # Weights are what quantization changes, and a damaged one must still get its row.
        if stored.weight_indices(step) or step.multiplies:
            return True
        if step.role in (Role.NORMALIZE, Role.REDUCE) or step.op == "Split":
            return True
        a, b = stored.real_constant(self._reference, ref), stored.real_constant(self._other, other)
        if a is None or b is None or a.size != b.size:
            return False
        if a.dtype.kind != "f":
            return bool(np.array_equal(a.ravel(), b.ravel()))
        is_data = index in (operator(step.plain).data or (index,))
        if a.size > 1 and is_data and step.op not in ("Mul", "Div"):
            return True  # tools correct biases
        # A mask's fill value is a different number in every type, and an epsilon may flush to zero.
        x, y = (np.clip(np.nan_to_num(v.astype(np.float64)), SENTINEL, 6e4).ravel() for v in (a, b))
        share = 0.03 if a.size == 1 else 0.3
        return bool(np.linalg.norm(x - y) <= share * np.linalg.norm(x) + 1e-4)


def _unit_channels(view: View, step: Operation) -> Array | None:
    """Some channels of a step's main constant, each normalized to unit length."""
    if indices := stored.weight_indices(step):
        if (array := stored.weight(view, step, indices[0])) is not None:
            array = stored.channels_first(step, indices[0], np.atleast_1d(array))
            array = array[:: -(-len(array) // _COMPARED_CHANNELS) or 1]
            array = array.reshape(len(array), -1)
    else:
        fixed = (stored.real_constant(view, o) for o in step.inputs if o and not o.tensor)
        parts = [part.ravel() for part in fixed if part is not None and part.size > 1]
        array = np.concatenate(parts)[None] if parts else None
    if array is None or array.dtype.kind != "f":
        return None
    rows = np.nan_to_num(array).astype(np.float64)
    lengths = np.linalg.norm(rows, axis=1, keepdims=True)
    return np.asarray(rows / np.where(lengths > 0, lengths, 1))


def _same_shape(ref: Tensor, other: Tensor, loose: bool) -> bool:
    return ref.shape == other.shape or (loose and ref.size == other.size)


def _settings(view: View, step: Operation) -> dict[str, Any]:
    """A step's attributes, in a form that does not depend on the opset or the exporter."""
    shape = step.sources[0].shape if step.sources else None
    if step.op in _SOFTMAX and shape:
        is_old = step.attribute("opset", view.model.opset_imports.get("", 13)) < 13
        axis = step.attribute("axis", 1 if is_old else -1) % len(shape)
        inner = math.prod(shape[axis + 1 :])
        return {"span": (shape[axis] * inner, 1) if is_old else (shape[axis], inner)}
    if family(step) == "MatMul":
        varying = {"transA": step.input(0), "transB": step.input(1)}
        return {key: step.attribute(key, 0) for key, o in varying.items() if o and o.tensor}
    if step.op == "Clip":
        return {"bounds": clip_bounds(view, step)}
    found = dict(_defaults(step.op))
    for name, attribute in step.plain.attributes.items():
        if name not in _SETTLED_BY_SHAPES | _ROUNDING_ONLY:
            is_tensor = attribute.type == ir.AttributeType.TENSOR
            found[name] = attribute.value.numpy() if is_tensor else attribute.value
    if step.role is Role.REDUCE and (axes := stored.real_constant(view, step.input(1))) is not None:
        found["axes"] = axes
    for name in ("axis", "axes"):
        if name in found and shape and step.role is not Role.LOOKUP:
            found[name] = np.sort(np.ravel(found[name]) % len(shape))
    return found


def clip_bounds(view: View, step: Operation) -> tuple[float, float]:
    """The limits of a Relu or Clip."""
    if step.op == "Relu":
        return 0.0, math.inf
    low, high = (stored.real_constant(view, step.input(at)) for at in (1, 2))
    return (
        step.attribute("min", -math.inf) if low is None else float(low.item()),
        step.attribute("max", math.inf) if high is None else float(high.item()),
    )


@cache
def _defaults(op: str) -> dict[str, Any]:
    attributes = onnx.defs.get_schema(op).attributes if onnx.defs.has(op) else {}
    return {
        name: ir.serde.deserialize_attribute(attribute.default_value).value
        for name, attribute in attributes.items()
        if attribute.default_value.type and name not in _SETTLED_BY_SHAPES | _ROUNDING_ONLY
    }


def _equal(ref: Any, other: Any) -> bool:
    a, b = np.ravel(ref), np.ravel(other)
    if a.shape == b.shape and a.dtype.kind == b.dtype.kind == "f":
        a, b = (np.clip(v.astype(np.float64), SENTINEL, 6e4) for v in (a, b))
        return bool(np.allclose(a, b, rtol=0.01, atol=1e-6))
    return bool(np.array_equal(a, b))
