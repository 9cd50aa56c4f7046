"""Writing the nodes and constants of decoders, and counting their bytes."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from qanalyze.codecs.frame import varints
from qanalyze.graph.traverse import name_of
from qanalyze.metrics.figures import Array

PREFIX = "qz:"
"""Starts the name of every value that only decoding uses."""
SPARSE_OPSET = 11
"""The opset that has CumSum, GatherElements and ScatterND, and also Range and Mod."""

_SLICE_INPUTS_OPSET = 10
_FIELD_BYTES = 2  # protobuf's tag and the first byte of a length


def is_helper(value: ir.Value | None) -> bool:
    """Whether only decoding uses a value."""
    return name_of(value).startswith(PREFIX)


class NodeWriter:
    """Collects the nodes and initializers for any number of tensors, sharing what it can."""

    def __init__(self, opset: int, fresh: Callable[[str], str] = str) -> None:
        self.opset, self._fresh = opset, fresh
        self.nodes: list[ir.Node] = []
        self.initializers: list[ir.Value] = []
        self.unshared_bytes = 0
        """Bytes in the file so far, without the look-up tables that tensors share."""
        self._shared: dict[tuple[Any, ...], ir.Value] = {}

    def op(self, op_type: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        node = ir.node(op_type, inputs, attributes, outputs=[ir.Value(name=self.name())], name="")
        self.nodes.append(node)
        self.unshared_bytes += ir.serde.serialize_node(node).ByteSize() + _FIELD_BYTES
        return node.outputs[0]

    def store(self, array: Any, name: str | None = None) -> ir.Value:
        name = name or self.name()
        tensor = ir.Tensor(np.asarray(array, order="C"), name=name)
        self.initializers.append(ir.val(name, tensor.dtype, tensor.shape, const_value=tensor))
        self.unshared_bytes += stored_bytes(name, tensor.shape.numpy(), tensor.nbytes)
        return self.initializers[-1]

    def name(self) -> str:
        return self._fresh(f"{PREFIX}{len(self.nodes) + len(self.initializers):x}")

    def small(self, array: Any) -> ir.Value:
        """A constant that is stored once, however many nodes read it."""
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._shared:
            self._shared[key] = self.store(array)
        return self._shared[key]

    def shared(self, key: tuple[Any, ...], make: Callable[[], ir.Value]) -> ir.Value:
        """A look-up table that is made once, and counts towards no tensor's bytes."""
        if key not in self._shared:
            before = self.unshared_bytes
            self._shared[key] = make()
            self.unshared_bytes = before
        return self._shared[key]

    def number(self, value: int) -> ir.Value:
        return self.small(np.int32(value))

    def sizes(self, *values: int) -> ir.Value:
        return self.small(np.array(values, np.int64))

    def first(self, value: ir.Value, count: int, axis: int = 0) -> ir.Value:
        if self.opset < _SLICE_INPUTS_OPSET:
            return self.op("Slice", value, starts=[0], ends=[count], axes=[axis])
        axes = [self.sizes(axis)] if axis else []
        return self.op("Slice", value, self.sizes(0), self.sizes(count), *axes)

    def reshape(self, value: ir.Value, shape: Sequence[int]) -> ir.Value:
        return self.op("Reshape", value, self.sizes(*shape))

    def floats(self, array: Array) -> ir.Value:
        stored = self.store(array)
        return stored if array.dtype == np.float32 else self.cast(stored, np.float32)

    def cast(self, value: ir.Value, dtype: Any) -> ir.Value:
        return self.op("Cast", value, to=int(ir.DataType.from_numpy(np.dtype(dtype))))


def stored_bytes(name: str, shape: Sequence[int], nbytes: int) -> int:
    """The bytes that an initializer takes in a model file."""
    dims = sum(1 + len(varints(size)) for size in shape)
    inner = dims + _FIELD_BYTES + _framed(len(name.encode())) + _framed(nbytes)
    return _framed(inner)


def _framed(length: int) -> int:
    return 1 + len(varints(length)) + length
