"""One onnxruntime session over some nodes of a graph, or over all of it."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
from onnx_ir.passes.common import LiftSubgraphInitializersToMainGraphPass

from qanalyze.errors import DataError
from qanalyze.execute.draws import with_fixed_draws
from qanalyze.execute.ranks import declare_ranks
from qanalyze.execute.runtime import Runtime, as_inputs, brief
from qanalyze.graph.defaults import defaults, overridable
from qanalyze.graph.traverse import all_nodes, name_of, reads, values_by_name, written
from qanalyze.graph.types import parse_type
from qanalyze.graph.weights import is_large
from qanalyze.memory import note_read

_PORTABLE = re.compile(
    r"(optional\()?(seq\()?tensor\((float|float16|double|bool|string|u?int(8|16|32|64))\)+"
)
_LEAST_SHARED_BYTES = 4096


def is_portable(kind: str) -> bool:
    """Whether numpy can hold a value of this type: not int4, float8, bfloat16 or a map."""
    return bool(_PORTABLE.fullmatch(kind))


def with_outputs(model: ir.Model, names: Iterable[str]) -> ir.Model:
    """A copy that also gives these tensors."""
    copy = model.clone()
    values = values_by_name(copy.graph)
    for name in names:
        if not values[name].is_graph_output():
            copy.graph.outputs.append(values[name])
    return copy


class Segment:
    """An onnxruntime session, with the names of its inputs and outputs."""

    def __init__(
        self,
        proto: onnx.ModelProto,
        weights: dict[str, Any],
        runtime: Runtime,
        *,
        nodes: Sequence[ir.Node],
        optimized: bool = False,
        prepack: bool = True,
        defaults: Mapping[str, Any] | None = None,
    ) -> None:
        self.nodes, self._defaults = nodes, defaults or {}
        # Without prepacked weights, MatMulNBits is slow and computes other values.
        packing = [node for node in all_nodes(nodes) if node.op_type == "MatMulNBits"]
        packed = {name_of(value) for node in packing for value in node.inputs}
        # A session briefly copies its initializers as it opens. Weights that need no prepacking
        # are therefore fed as inputs, which are never copied.
        unpacked = {name: value for name, value in weights.items() if name not in packed}
        self._weights = {} if prepack or optimized else _as_inputs(proto.graph, unpacked)
        prepack = prepack or bool(packing)
        self._bytes = (
            sum(x.tensor_size_in_bytes() for x in weights.values()) if runtime.low_memory else 0
        )
        weights = {name: value for name, value in weights.items() if name not in self._weights}
        content = proto.SerializeToString()
        self._session = runtime.session(content, weights, optimized=optimized, prepack=prepack)
        self.inputs: list[str] = [
            v.name for v in self._session.get_inputs() if v.name not in self._weights
        ]
        self._overridable = [v.name for v in self._session.get_overridable_initializers()]
        self.types: dict[str, str] = {v.name: v.type for v in self._session.get_outputs()}
        """The type of every output asked for, as onnxruntime inferred it."""
        self.outputs = [name for name, kind in self.types.items() if is_portable(kind)]

    @classmethod
    def of_nodes(
        cls,
        model: ir.Model,
        nodes: Sequence[ir.Node],
        outputs: Iterable[str],
        types: Mapping[str, str],
        runtime: Runtime,
        *,
        prepack: bool = True,
    ) -> Self:
        """A session of these nodes, without graph optimisations.

        `types` must have the type of every tensor that they read, except for initializers.
        """
        proto = onnx.ModelProto(ir_version=max(model.ir_version, 4))
        for domain, version in model.opset_imports.items():
            proto.opset_import.add(domain=domain, version=version)
        graph = proto.graph
        graph.name = "segment"
        made = set(written(nodes))
        weights: dict[str, Any] = {}
        for value in dict.fromkeys(v for node in nodes for v in reads(node) if v not in made):
            name = name_of(value)
            if value.is_initializer() and value.const_value is not None:
                stored = graph.initializer.add()
                ir.serde.serialize_tensor_into(stored, _share(name, value.const_value, weights))
                stored.name = name
            else:
                ir.serde.serialize_type_into(
                    graph.input.add(name=name).type, parse_type(types[name])
                )
        for node in nodes:
            ir.serde.serialize_node_into(graph.node.add(), node)
        for name in dict.fromkeys(outputs):
            graph.output.add(name=name)
        declare_ranks(graph, model, nodes)
        proto = with_fixed_draws(proto, model.graph, nodes)
        return cls(proto, weights, runtime, nodes=nodes, prepack=prepack)

    @classmethod
    def of_model(
        cls,
        model: ir.Model,
        runtime: Runtime,
        outputs: Iterable[str] = (),
        *,
        optimized: bool = False,
        once: bool = False,
    ) -> Self:
        """A session of a whole model, which also returns the inner tensors in `outputs`.

        For a model that runs only `once`, onnxruntime's prepacking of weights is not worth its
        time.
        """
        copy = with_outputs(model, outputs)
        weights: dict[str, Any] = {}
        large, optional = is_large(model), overridable(copy)
        if large:
            LiftSubgraphInitializersToMainGraphPass()(copy)
        for name, value in copy.graph.initializers.items():
            used = value.uses() or value.is_graph_output()
            if value.const_value is not None and used and value not in optional:
                value.const_value = _share(name, value.const_value, weights)
        return cls(
            with_fixed_draws(ir.serde.serialize_model(copy), copy.graph, list(copy.graph)),
            weights,
            runtime,
            nodes=list(model.graph),
            optimized=optimized,
            prepack=not (large or once),
            defaults=defaults(model.graph),
        )

    def run(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Run on the inputs found in `values`. May be called from several threads at once."""
        if not self.outputs:
            return {}
        feed = {name: (values if name in values else self._defaults)[name] for name in self.inputs}
        feed |= {name: values[name] for name in self._overridable if name in values}
        try:
            results = self._session.run(self.outputs, as_inputs(feed) | self._weights)
        except Exception as error:
            raise DataError(
                f"the model does not run on this data: {brief(error)} Check the inputs' shapes "
                "and values (--data, --shape)."
            ) from error
        note_read(self._bytes)
        # onnxruntime 1.24 returns an input that is also an output as a view, which would dangle.
        return {name: feed.get(name, x) for name, x in zip(self.outputs, results, strict=True)}


def _as_inputs(graph: onnx.GraphProto, weights: Mapping[str, Any]) -> dict[str, Any]:
    """Turn the shared initializers into inputs, and give their values."""
    listed = {value.name for value in (*graph.input, *graph.output)}
    fed = {name: value for name, value in weights.items() if name not in listed}
    for at in reversed(range(len(graph.initializer))):
        if (stored := graph.initializer[at]).name in fed:
            info = onnx.helper.make_tensor_value_info(stored.name, stored.data_type, stored.dims)
            graph.input.append(info)
            del graph.initializer[at]
    return fed


def _share(name: str, tensor: ir.TensorProtocol, weights: dict[str, Any]) -> ir.TensorProtocol:
    """Put a large tensor in `weights`, which the session reads in place, without a copy.

    The result is what to serialize in the graph: a placeholder, or a small tensor itself.
    """
    dtype = tensor.dtype
    if dtype == ir.DataType.STRING or tensor.nbytes < _LEAST_SHARED_BYTES or dtype.bitwidth < 8:
        return tensor
    array = np.ascontiguousarray(tensor.numpy())
    if array.dtype.isbuiltin == 1:
        weights[name] = ort.OrtValue.ortvalue_from_numpy(array)
    else:
        raw = array.view(f"u{array.itemsize}")
        weights[name] = ort.OrtValue.ortvalue_from_numpy_with_onnx_type(raw, int(dtype))
    shape = ir.Shape(array.shape)
    return ir.ExternalTensor("in-memory", 0, tensor.nbytes, dtype, shape=shape, name=name)
