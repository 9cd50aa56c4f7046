"""Replacing a model's weights by their decoders, and the decoders by weights again."""

from collections.abc import Mapping
from functools import cache

import numpy as np
import onnx_ir as ir

from qanalyze.codecs.coded import Codebook, Coded
from qanalyze.errors import FormatError
from qanalyze.execute.resuming import compute
from qanalyze.execute.runtime import Runtime
from qanalyze.graph.names import Names
from qanalyze.graph.traverse import ancestors, name_of, values_by_name
from qanalyze.graph.weights import add_constant
from qanalyze.metrics.figures import Array
from qanalyze.progress import track
from qanalyze.rewrite.opset import opset_of
from qanalyze.rewrite.packed.decoder import PREFIX, SPARSE_OPSET, Decoder

VERSION_KEY = "qanalyze.packed"
VERSION = "1"
_FREE_INITIALIZERS_IR = 4  # from this version, an initializer need not be an input


def pack_weights(model: ir.Model, coded: Mapping[str, Coded]) -> tuple[ir.Model, dict[str, int]]:
    """A copy in which the named constants are decoded from codebooks, and the bytes of each.

    The model's opset must be high enough (`opset_needed`).
    """
    copy = model.clone()
    if not coded:
        return copy, {}
    values = values_by_name(copy.graph)
    decoder = Decoder(opset_of(copy), Names(copy.graph).fresh)
    sizes = {}
    for name, tensor in coded.items():
        before = decoder.unshared_bytes
        decoded = decoder.decode(tensor)
        sizes[name] = decoder.unshared_bytes - before + len(name.encode()) - len(name_of(decoded))
        take_over(copy, values[name], decoded)
    for value in decoder.initializers:
        copy.graph.register_initializer(value)
    if len(copy.graph):
        copy.graph.insert_before(copy.graph[0], decoder.nodes)
    else:
        copy.graph.extend(decoder.nodes)
    copy.metadata_props[VERSION_KEY] = VERSION
    return copy, sizes


def take_over(model: ir.Model, old: ir.Value, new: ir.Value) -> None:
    """Remove the constant `old`, at any depth. `new`, of the main graph, gets its name and uses."""
    graph, node, name = old.graph, old.producer(), name_of(old)
    assert graph is not None
    if model.ir_version < _FREE_INITIALIZERS_IR:
        # Later versions would take the other initializers for inputs, and not fold them.
        model.ir_version = _FREE_INITIALIZERS_IR
        for value in [value for value in model.graph.inputs if value.is_initializer()]:
            model.graph.inputs.remove(value)
    if old.is_graph_input():
        graph.inputs.remove(old)
    if old.is_initializer():
        del graph.initializers[name]
    if old.is_graph_output():
        result = new
        if graph is not model.graph:  # a subgraph cannot return an outer value
            result = ir.Value(name=Names(model.graph).fresh(f"{name}_returned"))
            graph.append(ir.node("Identity", [new], outputs=[result]))
        result.type, result.shape = old.type, old.shape
        for index in [index for index, value in enumerate(graph.outputs) if value is old]:
            graph.outputs[index] = result
    old.replace_all_uses_with(new)
    if node is not None:
        graph.remove(node, safe=True)
    new.name = name


def packed_bytes(coded: Coded) -> int:
    """The bytes that `coded` takes in a model, without its name."""
    decoder = Decoder(SPARSE_OPSET)
    decoder.decode(coded)
    return decoder.unshared_bytes


@cache
def decoder_bytes(bits: int, sparse: bool) -> int:
    """What the nodes that decode a plain codebook add to its arrays."""
    size = 512
    table = Codebook.of(np.zeros(2**bits))
    flags = np.ones(size, bool) if sparse else None
    coded = Coded((size,), np.dtype(np.float32), bits, table, np.zeros(size, np.uint8), flags)
    return packed_bytes(coded) - coded.nbytes


def packed_values(model: ir.Model) -> list[ir.Value]:
    """The weights that a model decodes from codebooks."""
    version = model.metadata_props.get(VERSION_KEY, VERSION)
    if version != VERSION:
        raise FormatError(
            f"the model's weights are packed in format {version!r}, and this qanalyze reads "
            f"format {VERSION}. Upgrade qanalyze."
        )
    return [
        node.outputs[0]
        for node in model.graph
        if node.inputs and all(map(_is_helper, node.inputs)) and not _is_helper(node.outputs[0])
    ]


def unpack_weights(model: ir.Model, runtime: Runtime) -> tuple[ir.Model, dict[str, Array]]:
    """A copy with float initializers in place of the decoders, and those by name."""
    copy = model.clone()
    arrays: dict[str, Array] = {}
    decoding: dict[ir.Node, None] = {}
    packed = packed_values(copy)
    for value in track(packed, "Decoding weights"):
        decoding.update(dict.fromkeys(ancestors([value])))
        arrays[name_of(value)] = compute(copy, value, runtime)
    for value in packed:
        name = name_of(value)
        value.name = f"{name} (packed)"
        stored = add_constant(copy.graph, name, arrays[name])
        value.replace_all_uses_with(stored, replace_graph_outputs=True)
    copy.graph.remove(decoding, safe=True)
    for name, value in list(copy.graph.initializers.items()):
        if _is_helper(value) and not value.uses():
            del copy.graph.initializers[name]
    copy.metadata_props.pop(VERSION_KEY, None)
    return copy, arrays


def _is_helper(value: ir.Value | None) -> bool:
    return name_of(value).startswith(PREFIX)
