"""Map types, as ZipMap gives. onnx-ir cannot hold them, so they wait in the model's metadata."""

from copy import deepcopy

import onnx

_PREFIX = "qanalyze.type:"


def _is_map(kind: onnx.TypeProto) -> bool:
    while (field := kind.WhichOneof("value")) in ("sequence_type", "optional_type"):
        kind = getattr(kind, field).elem_type
    return bool(field == "map_type")


def hide_maps(proto: onnx.ModelProto) -> onnx.ModelProto:
    """`proto`, or a copy in which the values that are maps have no type."""
    graph = proto.graph
    if not any(_is_map(value.type) for value in (*graph.input, *graph.output, *graph.value_info)):
        return proto
    copy = deepcopy(proto)
    for value in (*copy.graph.input, *copy.graph.output, *copy.graph.value_info):
        if _is_map(value.type):
            copy.metadata_props.add(
                key=_PREFIX + value.name, value=value.type.SerializeToString().hex()
            )
            value.ClearField("type")
    return copy


def restore_maps(proto: onnx.ModelProto) -> None:
    """Undo `hide_maps` in a model that is about to be written."""
    outputs = {_PREFIX + value.name: value for value in proto.graph.output}
    for entry in [entry for entry in proto.metadata_props if entry.key.startswith(_PREFIX)]:
        if entry.key in outputs:
            outputs[entry.key].type.ParseFromString(bytes.fromhex(entry.value))
        proto.metadata_props.remove(entry)
