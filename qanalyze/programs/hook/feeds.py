"""Writing a feed to the spool, in whichever form the program gave its values.

A spooled feed is a line of JSON with each input's name, type, shape and length, and then the
values' bytes. Most such files are pruned again, so only those that stay are made into .npz files.
"""

from __future__ import annotations

import ctypes
import json
import math
from typing import Any, NamedTuple

import numpy as np

from .sources import UnrecordableError

_BUFFER_BYTES = 1 << 13
"""Naming it saves a system call for each file."""
_NUMPY_NAMES = {"float": "float32", "double": "float64", "string": "str"}


class BoundPointer(NamedTuple):
    """The arguments of `IOBinding.bind_input`, after the name."""

    device_type: str
    device_id: int
    element_type: Any
    shape: Any
    buffer_ptr: int


def write_feed(file: str, feed: Any, types: dict[str, str]) -> int:
    """Write the feed of a session whose inputs have these types. Give the size of its values."""
    arrays = {
        name: _as_array(name, value, types.get(name, ""))
        for name, value in feed.items()
        if value is not None  # an optional input that is left out
    }
    header = [[name, a.dtype.str, a.shape, a.nbytes] for name, a in arrays.items()]
    with open(file, "wb", _BUFFER_BYTES) as stream:
        stream.write(json.dumps(header).encode() + b"\n")
        for array in arrays.values():
            stream.write(array.ravel().view(np.uint8).data)
    return sum(array.nbytes for array in arrays.values())


def _as_array(name: str, value: Any, onnx_type: str) -> Any:
    if "seq(" in onnx_type or "map(" in onnx_type:
        raise UnrecordableError(f"its input {name!r} is a {onnx_type}, and not a tensor")
    element = onnx_type.rpartition("(")[2].rstrip(")")
    dtype = _NUMPY_NAMES.get(element, element)
    if isinstance(value, BoundPointer):
        return _at_pointer(name, value, np.dtype(dtype))
    if not isinstance(value, np.ndarray):
        value = value.numpy() if hasattr(value, "numpy") else np.array(value, dtype)
    if value.dtype.kind in "OS":  # numpy would pickle objects
        texts = [item.decode() if isinstance(item, bytes) else str(item) for item in value.flat]
        return np.array(texts, str).reshape(value.shape)
    return value


def _at_pointer(name: str, pointer: BoundPointer, dtype: Any) -> Any:
    if pointer.device_type != "cpu":
        raise UnrecordableError(
            f"its input {name!r} is bound to a pointer on {pointer.device_type}. Record the "
            "program while it runs on the CPU"
        )
    shape = tuple(map(int, pointer.shape))
    content = ctypes.string_at(pointer.buffer_ptr, math.prod(shape) * dtype.itemsize)
    return np.frombuffer(content, dtype).reshape(shape)
