"""Types under the names that onnxruntime gives them, such as "seq(tensor(float))"."""

import onnx_ir as ir

FLOAT_TYPE_NAMES = ("tensor(float)", "tensor(float16)", "tensor(double)")
"""onnxruntime's names for the types that are measured."""


def type_name(kind: ir.TypeProtocol | None) -> str:
    """A type as onnxruntime writes it, such as "seq(tensor(float))"."""
    if isinstance(kind, ir.SequenceType | ir.OptionalType):
        wrapper = "seq" if isinstance(kind, ir.SequenceType) else "optional"
        return f"{wrapper}({type_name(kind.elem_type)})"
    return "unknown" if kind is None or kind.dtype is None else f"tensor({kind.dtype.name.lower()})"


def parse_type(name: str) -> ir.TypeProtocol:
    """The inverse of `type_name`."""
    wrapper, inner = name[:-1].split("(", 1)
    if wrapper == "tensor":
        return ir.TensorType(element_type(name))
    return (ir.SequenceType if wrapper == "seq" else ir.OptionalType)(parse_type(inner))


def element_type(name: str) -> ir.DataType:
    """The type of the elements in a type so named."""
    return ir.DataType[name.rpartition("(")[2].rstrip(")").upper()]
