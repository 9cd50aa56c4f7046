"""The quantizing rewrite: a float model and a plan give the model that is measured and written."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from qanalyze.graph.names import Names
from qanalyze.graph.operators import is_op, operator
from qanalyze.graph.save import tensor_bytes
from qanalyze.graph.traverse import (
    all_nodes,
    drop_unused,
    input_at,
    name_of,
    values_by_name,
    writes,
)
from qanalyze.graph.types import element_type
from qanalyze.graph.weights import float_constant
from qanalyze.metrics.figures import Array
from qanalyze.metrics.sums import compare_arrays
from qanalyze.quant import weights
from qanalyze.quant.correct import correct_bias
from qanalyze.quant.emit import NodeBuilder, to_storage
from qanalyze.quant.grid import Grid
from qanalyze.quant.placement import ActivationQuantizer, NodeQuantConfig, QuantPlan
from qanalyze.quant.weights import WeightUse
from qanalyze.recipes.recipe import Recipe
from qanalyze.results.figures import WeightRow
from qanalyze.rewrite.fusion import COPY_OF, fold_norms
from qanalyze.rewrite.opset import opset_of

_TYPED_QUANTIZERS = 21
"""From this opset on, QuantizeLinear has the attribute output_dtype."""


@dataclass(frozen=True)
class Quantized:
    """A quantized model. A tensor with an output quantizer keeps its name behind it."""

    model: ir.Model
    grids: dict[ActivationQuantizer, Grid]
    raw: dict[str, str]
    """For each tensor with an output quantizer, the value ahead of that quantizer."""
    weights: list[WeightRow]
    nonfinite: list[str]
    """The weights that stay in float because they hold NaN or infinity."""


@dataclass
class WeightCache:
    """Encoded weights, for a caller that rewrites one float model many times."""

    encoded: dict[Any, tuple[Array, WeightRow]] = field(default_factory=dict)

    def trim(self, model: ir.Model) -> None:
        """Forget all, once it takes more memory than the float model that it is for."""
        if sum(codes.nbytes for codes, _ in self.encoded.values()) > tensor_bytes(model):
            self.encoded.clear()


def activation_grid(quantizer: ActivationQuantizer, recipe: Recipe) -> Grid:
    """The grid of a quantizer. That of a dynamic one only carries its format."""
    bounds = (
        recipe.ranges[quantizer.source].bounds(quantizer.format)
        if quantizer.format.needs_range
        else (0, 0)
    )
    return Grid.fit(quantizer.format, *bounds)


def quantize_model(
    model: ir.Model, plan: QuantPlan, recipe: Recipe, cache: WeightCache | None = None
) -> Quantized:
    """Quantize a copy of a prepared model, whose opset must be at least `plan.opset`."""
    return _Rewrite(model.clone(), plan, recipe, cache or WeightCache()).run()


class _Rewrite:
    def __init__(
        self, model: ir.Model, plan: QuantPlan, recipe: Recipe, cache: WeightCache
    ) -> None:
        fold_norms(model, {unit.name for unit in plan.units if unit.weights})
        self.model, self.plan, self.recipe, self.cache = model, plan, recipe, cache
        self.signed = recipe.storage == "signed"
        self.names = Names(model.graph)
        self.grids = {
            quantizer: activation_grid(quantizer, recipe) for quantizer in plan.quantizers
        }
        self.raw: dict[str, str] = {}
        self.nonfinite: list[str] = []
        self.rows: dict[Any, WeightRow] = {}
        self.on_grid: dict[ir.Value, ActivationQuantizer] = {}
        self.made: dict[tuple[ir.Graph | None, Any], ir.Value] = {}
        self.stored: dict[Any, list[tuple[Array, ir.Value]]] = {}
        self.heirs: dict[ir.Value, ir.Value] = {}

    def run(self) -> Quantized:
        nodes = {name_of(node): node for node in all_nodes(self.model.graph)}
        values = values_by_name(self.model.graph)
        for unit in self.plan.units:
            # The opset converter may have replaced a node, and an inlined If is not a node here.
            node = nodes.get(unit.name) or values[unit.tensor].producer()
            if node is None or (is_op(node, "If") and unit.op != "If"):
                continue
            rank = _kernel_rank(node)
            values.update((name_of(value), value) for value in self.correct(node, unit))
            for index, quantizer in unit.inputs.items():
                self.quantize_input(node, index, quantizer)
            for index in unit.weights:
                self.quantize_weight(node, index, unit)
            values.update((name_of(value), value) for value in self.move_bias(node, unit, rank))
            for quantizer in unit.outputs:
                self.quantize_output(node, values[quantizer.tensor], quantizer)
        if self.signed and opset_of(self.model) >= _TYPED_QUANTIZERS:
            self.spell_out_grids()
        drop_unused(self.model.graph)
        for weight, heir in self.heirs.items():
            if not weight.is_initializer():
                heir.name = weight.name
        rows = list(self.rows.values())
        return Quantized(self.model, self.grids, self.raw, rows, self.nonfinite)

    def spell_out_grids(self) -> None:
        """Repeat each int8 quantizer after a float node that only moves its values.

        The values stay the same. Else the optimiser adds such a pair itself, and then fails on it.
        """
        for node in all_nodes(self.model.graph):
            source = input_at(node, 0)
            decoder = None if source is None else source.producer()
            if decoder is None or not (
                operator(node).keeps_scale and is_op(decoder, "DequantizeLinear")
            ):
                continue
            codes, *parameters = (value for value in decoder.inputs if value is not None)
            for value in writes(node) if is_op(codes.producer(), "QuantizeLinear") else ():
                if not (
                    value.uses() and all(is_op(n, "QuantizeLinear") for n in value.consumers())
                ):
                    chain = self.chain(node, value)
                    again = chain.node("QuantizeLinear", [value, *parameters])
                    chain.take_over(value, chain.node("DequantizeLinear", [again, *parameters]))

    def chain(self, node: ir.Node, value: ir.Value) -> NodeBuilder:
        assert node.graph is not None
        return NodeBuilder(node.graph, self.names, name_of(value), signed=self.signed)

    def feed(self, node: ir.Node, index: int, chain: NodeBuilder, value: ir.Value) -> None:
        assert node.graph is not None
        node.graph.insert_before(node, chain.nodes)
        node.replace_input_with(index, value)

    def correct(self, node: ir.Node, unit: NodeQuantConfig) -> list[ir.Value]:
        known = self.recipe.bias_corrections.get(unit.name)
        if known is None or not unit.weights or (known.weights, known.activations) != unit.formats:
            return []
        return correct_bias(self.model.graph, node, known, self.names)

    def quantize_input(self, node: ir.Node, index: int, quantizer: ActivationQuantizer) -> None:
        value = input_at(node, index)
        if value is None or self.on_grid.get(value) == quantizer:
            return
        chain, key = self.chain(node, value), (node.graph, (value, quantizer))
        if key not in self.made:
            self.made[key] = chain.round(
                value, element_type(quantizer.dtype), self.grids[quantizer]
            )
        self.feed(node, index, chain, self.made[key])

    def quantize_output(
        self, node: ir.Node, value: ir.Value, quantizer: ActivationQuantizer
    ) -> None:
        chain = self.chain(node, value)
        rounded = chain.round(value, element_type(quantizer.dtype), self.grids[quantizer])
        if chain.nodes:
            chain.take_over(value, rounded)
            self.raw[quantizer.tensor] = name_of(value)
            self.on_grid[rounded] = quantizer

    def quantize_weight(self, node: ir.Node, index: int, unit: NodeQuantConfig) -> None:
        value = input_at(node, index)
        array = float_constant(value)
        if value is None or array is None:
            return
        if not (np.isfinite(array.min()) and np.isfinite(array.max())):
            self.nonfinite.append(name_of(value))
            return
        use = weights.weight_use(node, index, array.shape, unit.weights[index])
        grid = weights.weight_grid(array, use, self.recipe.weight_scales.get(unit.name))
        extra: dict[str, Any] = {}
        if index == 1 and 0 in unit.inputs:
            grid, extra = self.quantize_bias(node, grid, self.grids[unit.inputs[0]])
        key = (value.name, use, grid.scale.tobytes(), grid.zero_point.tobytes())
        # The name of a changed copy depends on which other nodes are quantized.
        known_as = (*key, unit.name) if COPY_OF in value.meta else key
        codes, row = self.encoded(
            known_as, value.meta.get(COPY_OF, name_of(value)), array, use, grid
        )
        known = self.rows.get(key, row)
        self.rows[key] = replace(known, nodes=[*known.nodes, unit.name], **extra)
        chain = self.chain(node, value)
        if (node.graph, key) not in self.made:
            dtype = ir.DataType.from_numpy(array.dtype)
            spelt = replace(grid, axis=-1) if self.loses_when_fused(node, grid, unit) else grid
            decoded = chain.decode(self.store(node, chain, codes, grid), codes.ndim, dtype, spelt)
            if use.shape != array.shape or _breaks_when_fused(node, index, grid, unit):
                shape = chain.constant("shape", np.array(array.shape, np.int64))
                decoded = chain.node("Reshape", [decoded, shape])
            self.made[node.graph, key] = decoded
            self.heirs.setdefault(value, decoded)
        self.feed(node, index, chain, self.made[node.graph, key])

    def loses_when_fused(self, node: ir.Node, grid: Grid, unit: NodeQuantConfig) -> bool:
        """onnxruntime's MatMulNBits would round wide activations to 8 bits. Axis -1 avoids it.

        A scheme that quantizes only the weights is left to fuse, as that is how it gains speed.
        """
        weight = float_constant(input_at(node, 1))
        by_column = weight is not None and (weight.ndim, grid.axis) == (2, 1)
        narrow = (
            grid.format.type == "int" and grid.format.per == "channel" and grid.format.bits <= 8
        )
        wide = self.recipe.default.activations.bits < 32 and unit.formats[1].bits > 8
        return is_op(node, "MatMul") and by_column and narrow and wide

    def encoded(
        self, key: Any, name: str, array: Array, use: WeightUse, grid: Grid
    ) -> tuple[Array, WeightRow]:
        if (key, self.signed) not in self.cache.encoded:
            codes = grid.encode(array.reshape(use.shape))
            decoded = grid.decode(codes).reshape(array.shape).astype(array.dtype, copy=False)
            row = weights.describe_weight(name, [], array, decoded, use.format, use.channel)
            stored = to_storage(codes, grid, signed=self.signed, weight=True)
            self.cache.encoded[key, self.signed] = stored, replace(row, q_format=grid.q_format)
        return self.cache.encoded[key, self.signed]

    def store(self, node: ir.Node, chain: NodeBuilder, codes: Array, grid: Grid) -> ir.Value:
        """The stored codes. Tied weights are stored once, also when one is transposed."""
        key = (node.graph, grid.scale.tobytes(), codes.dtype, *sorted(codes.shape))
        for other, value in self.stored.setdefault(key, []):
            if _same(codes, other):
                return value
            if codes.ndim == 2 and codes.dtype.kind in "iu" and _same(codes, other.T):
                return chain.node("Transpose", [value], perm=[1, 0])
        self.stored[key].append((codes, chain.constant("quantized", codes)))
        return self.stored[key][-1][1]

    def quantize_bias(self, node: ir.Node, weight: Grid, fed: Grid) -> tuple[Grid, dict[str, Any]]:
        """Store the bias as int32 if it can be. Returns the weight's grid, and its row's fields."""
        index = operator(node).bias
        value = input_at(node, index)
        bias = float_constant(value)
        if index is None or value is None or bias is None:
            return weight, {}
        if not weights.takes_integer_bias(node, bias, weight, fed):
            return weight, {}
        weight, widened = weights.widen_for_bias(weight, bias, float(fed.scale))
        codes, scale = weights.integer_bias(bias, weight, float(fed.scale))
        chain = self.chain(node, value)
        parts = {"quantized": codes, "scale": scale, "zero_point": np.zeros(scale.shape, np.int32)}
        inputs = [chain.constant(part, array) for part, array in parts.items()]
        decoded = chain.node("DequantizeLinear", inputs, axis=0 if scale.ndim else None)
        decoded = chain.cast(decoded, ir.DataType.FLOAT, ir.DataType.from_numpy(bias.dtype))
        self.feed(node, index, chain, decoded)
        self.heirs.setdefault(value, decoded)
        return weight, {"widened": widened, "bias_qsnr": compare_arrays(bias, codes * scale).qsnr}

    def move_bias(self, node: ir.Node, unit: NodeQuantConfig, rank: int | None) -> list[ir.Value]:
        """Add a float bias apart from an integer product, or the optimiser would requantize it.

        Returns the value that has taken over the node's output, if any.
        """
        value = input_at(node, operator(node).bias)
        bias = float_constant(value)
        static = 0 in unit.inputs and unit.inputs[0].format.is_static_int
        if value is None or bias is None or not static:
            return []
        if is_op(node, "Gemm"):
            bias = bias * bias.dtype.type(node.attributes.get_float("beta", 1.0))
            node.attributes.pop("beta", None)
        elif rank is not None:
            bias = bias.reshape(-1, *[1] * rank)
        else:
            return []
        node.resize_inputs(2)
        chain = self.chain(node, value)
        biased = chain.node("Add", [node.outputs[0], chain.constant("apart", bias)])
        chain.take_over(node.outputs[0], biased)
        return [biased]


def _breaks_when_fused(node: ir.Node, index: int, grid: Grid, unit: NodeQuantConfig) -> bool:
    """onnxruntime's integer MatMul takes scales by channel only for a matrix on the right.

    Its optimiser fuses other weights even so, and then fails, unless a Reshape is in the way.
    """
    integers = any(quantizer.format.type == "int" for quantizer in unit.inputs.values())
    return (
        is_op(node, "MatMul")
        and integers
        and grid.axis is not None
        and (index, grid.axis) != (1, 1)
    )


def _kernel_rank(node: ir.Node) -> int | None:
    """The number of spatial axes of a convolution, if its attributes or its weight tell."""
    array = float_constant(input_at(node, 1))
    if array is not None:
        return array.ndim - 2
    kernel = node.attributes.get_ints("kernel_shape")
    return len(kernel) if kernel else None


def _same(one: Array, other: Array) -> bool:
    if one.shape != other.shape:
        return False
    return np.array_equal(one.flat[:64], other.flat[:64]) and np.array_equal(one, other)
