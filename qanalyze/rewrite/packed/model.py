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
from qanalyze.graph.traverse import ancestors, name_of, remove_node, values_by_name
from qanalyze.graph.weights import add_constant
from qanalyze.metrics.figures import Array
from qanalyze.progress import track
from qanalyze.rewrite.opset import opset_of
from qanalyze.rewrite.packed.decoder import Decoder
from qanalyze.rewrite.packed.nodes import SPARSE_OPSET, NodeWriter, is_helper
from qanalyze.rewrite.packed.rows import (
    RowDecoder,
    decode_table,
    decoded_rows,
    packed_tables,
    restore_gather,
    stays_packed,
)
from qanalyze.rewrite.packed.staging import stage_gates
from qanalyze.rewrite.prepare import declare_shapes

VERSION_KEY = "qanalyze.packed"
VERSIONS = "1", "2"
"""Each has all the forms of the one before."""
_FREE_INITIALIZERS_IR = 4  # from this version, an initializer need not be an input


def pack_weights(model: ir.Model, coded: Mapping[str, Coded]) -> tuple[ir.Model, dict[str, int]]:
    """A copy in which the named constants are decoded from codebooks, and the bytes of each.

    The model's opset must be high enough (`opset_needed`).
    """
    copy = model.clone()
    if not coded:
        return copy, {}
    values, writer = values_by_name(copy.graph), NodeWriter(opset_of(copy), Names(copy.graph).fresh)
    whole = [name for name in coded if not stays_packed(values[name], coded[name], writer.opset)]
    # The runtime cannot infer the shape of decoded rows, and its fusions need it.
    gathers = (node for name in coded.keys() - set(whole) for node in values[name].consumers())
    declare_shapes(copy, [node.outputs[0] for node in gathers])
    gates = dict(zip(whole, stage_gates(writer, [coded[n].size for n in whole]), strict=True))
    sizes, placed = {}, set()
    for name, tensor in coded.items():
        before = writer.unshared_bytes
        if name in gates:
            decoded = Decoder(writer, tensor, gates[name]).decode()
            before += len(name_of(decoded)) - len(name.encode())
            take_over(copy, values[name], decoded)
        else:
            rows = RowDecoder(writer, tensor, name)
            for gather in values[name].consumers():
                placed.update(rows.replace(gather))
            _remove_constant(copy, values[name])
        sizes[name] = writer.unshared_bytes - before
    for value in writer.initializers:
        copy.graph.register_initializer(value)
    nodes = [node for node in writer.nodes if node not in placed]
    if len(copy.graph):
        copy.graph.insert_before(copy.graph[0], nodes)
    else:
        copy.graph.extend(nodes)
    copy.metadata_props[VERSION_KEY] = VERSIONS[-1]
    return copy, sizes


def take_over(model: ir.Model, old: ir.Value, new: ir.Value) -> None:
    """Remove the constant `old`, at any depth. `new`, of the main graph, gets its name and uses."""
    graph, name = old.graph, name_of(old)
    assert graph is not None
    if old.is_graph_output():
        result = new
        if graph is not model.graph:  # a subgraph cannot return an outer value
            result = ir.Value(name=Names(model.graph).fresh(f"{name}_returned"))
            graph.append(ir.node("Identity", [new], outputs=[result]))
        result.type, result.shape = old.type, old.shape
        for index in [index for index, value in enumerate(graph.outputs) if value is old]:
            graph.outputs[index] = result
    old.replace_all_uses_with(new)
    _remove_constant(model, old)
    new.name = name


def _remove_constant(model: ir.Model, unused: ir.Value) -> None:
    graph, node = unused.graph, unused.producer()
    assert graph is not None
    if model.ir_version < _FREE_INITIALIZERS_IR:
        # Later versions would take the other initializers for inputs, and not fold them.
        model.ir_version = _FREE_INITIALIZERS_IR
        for value in [value for value in model.graph.inputs if value.is_initializer()]:
            model.graph.inputs.remove(value)
    if unused.is_graph_input():
        graph.inputs.remove(unused)
    if unused.is_initializer():
        del graph.initializers[name_of(unused)]
    if node is not None:
        graph.remove(node, safe=True)


def packed_bytes(coded: Coded) -> int:
    """The bytes that `coded` takes in a model, without its name."""
    writer = NodeWriter(SPARSE_OPSET)
    Decoder(writer, coded).decode()
    return writer.unshared_bytes


@cache
def decoder_bytes(bits: int, sparse: bool) -> int:
    """What the nodes that decode a plain codebook add to its arrays."""
    size = 512
    table = Codebook.of(np.zeros(2**bits))
    flags = np.ones(size, bool) if sparse else None
    coded = Coded((size,), np.dtype(np.float32), bits, table, np.zeros(size, np.uint8), flags)
    return packed_bytes(coded) - coded.nbytes


def is_packed(model: ir.Model) -> bool:
    """Whether a model decodes any weight from a codebook."""
    return bool(_whole_weights(model) or packed_tables(model))


def unpack_weights(model: ir.Model, runtime: Runtime) -> tuple[ir.Model, dict[str, Array]]:
    """A copy with float initializers in place of the decoders, and those by name."""
    copy = model.clone()
    arrays: dict[str, Array] = {}
    decoding: set[ir.Node] = set()
    for value in track(_whole_weights(copy), "Decoding weights"):
        decoding.update(ancestors([value]))
        name = name_of(value)
        arrays[name] = compute(copy, value, runtime)
        value.name = f"{name} (packed)"
        stored = add_constant(copy.graph, name, arrays[name])
        value.replace_all_uses_with(stored, replace_graph_outputs=True)
    for name, gathers in packed_tables(copy).items():
        arrays[name] = decode_table(copy, gathers[0], runtime)
        stored = add_constant(copy.graph, name, arrays[name])
        for gather in gathers:
            decoding.update(restore_gather(gather, stored))
    for node in decoding:
        assert node.graph is not None
        remove_node(node.graph, node)
    for name, value in list(copy.graph.initializers.items()):
        if is_helper(value) and not value.uses():
            del copy.graph.initializers[name]
    copy.metadata_props.pop(VERSION_KEY, None)
    return copy, arrays


def _whole_weights(model: ir.Model) -> list[ir.Value]:
    """The weights that a model decodes from constants alone."""
    version = model.metadata_props.get(VERSION_KEY, VERSIONS[-1])
    if version not in VERSIONS:
        raise FormatError(
            f"the model's weights are packed in format {version!r}, and this qanalyze reads "
            f"formats up to {VERSIONS[-1]}. Upgrade qanalyze."
        )
    rows = {decoded_rows(node) for nodes in packed_tables(model).values() for node in nodes}
    ends = (n.outputs[0] for n in model.graph if n.inputs and all(map(is_helper, n.inputs)))
    return [value for value in ends if not is_helper(value) and value not in rows]
