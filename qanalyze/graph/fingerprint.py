"""Telling whether two files hold the same model."""

import hashlib

import numpy as np
import onnx_ir as ir

from qanalyze.graph.traverse import all_graphs, all_nodes, name_of
from qanalyze.graph.weights import constant

_SAMPLED_VALUES = 256


def fingerprint(model: ir.Model) -> str:
    """Identify a loaded model by its nodes and a sample of each weight, however it is stored.

    Saved recipes hold this value, so what goes into it must never change.
    """
    digest = hashlib.sha256()
    values = [value for graph in all_graphs(model.graph) for value in graph.initializers.values()]
    for node in all_nodes(model.graph):
        digest.update(ascii([node.op_type, *map(name_of, (*node.inputs, *node.outputs))]).encode())
        values += node.outputs if node.op_type == "Constant" else ()
    for value in sorted(values, key=name_of):
        array = constant(value)
        if array is not None and array.dtype.kind in "fiu":
            sample = array.reshape(-1)[:: array.size // _SAMPLED_VALUES + 1]
            digest.update(repr(array.shape).encode() + np.asarray(sample, "<f8").tobytes())
    return digest.hexdigest()[:16]
