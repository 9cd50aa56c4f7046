"""The quantizing rewrite: a float model and a plan give the model that is measured and written."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from qanalyze.execute.embeddings import gather_rows_first
from qanalyze.graph.names import Names
from qanalyze.graph.operators import bias_index, is_op, multiplies, operator
from qanalyze.graph.traverse import all_nodes, drop_unused, input_at, name_of, values_by_name
from qanalyze.graph.types import element_type
from qanalyze.graph.weights import float_constant, tensor_bytes
from qanalyze.memory import note_read
from qanalyze.metrics.figures import Array
from qanalyze.metrics.sums import compare_arrays
from qanalyze.quant import ort_workarounds, weights
from qanalyze.quant.correct import correct_bias
from qanalyze.quant.emit import NodeBuilder, to_storage
from qanalyze.quant.native import (
    DOMAIN,
    NativeWeight,
    has_native_form,
    middle_zero_points,
    packed_codes,
    packed_parameters,
    read_natively,
)
from qanalyze.quant.plan import ActivationQuantizer, NodeQuantConfig, QuantPlan
from qanalyze.quant.qparams import QuantParams, stored_scale
from qanalyze.quant.store import WeightStore
from qanalyze.quant.weights import WeightUse
from qanalyze.recipes.recipe import Recipe, WeightScales
from qanalyze.results.figures import WeightRow
from qanalyze.rewrite.fusion import COPY_OF, clamp_limits, fold_norms

_NATIVE = "native"


@dataclass(frozen=True)
class Quantized:
    """A quantized model. A tensor's name now belongs to the result of its output quantizer."""

    model: ir.Model
    all_qparams: dict[ActivationQuantizer, QuantParams]
    raw: dict[str, str]
    """For each tensor with an output quantizer, the name of the value before that quantizer."""
    weights: list[WeightRow]
    nonfinite: list[str]
    """The weights that stay in float because they hold NaN or infinity."""


@dataclass
class WeightCache:
    """Encoded weights, for a caller that rewrites one float model many times."""

    encoded: dict[Any, tuple[Array, WeightRow]] = field(default_factory=dict)

    def trim(self, model: ir.Model) -> None:
        """Empty the cache if it takes more memory than the float model that it is for."""
        if sum(codes.nbytes for codes, _ in self.encoded.values()) > tensor_bytes(model):
            self.encoded.clear()


def activation_qparams(quantizer: ActivationQuantizer, recipe: Recipe) -> QuantParams:
    """The scale and zero point of a quantizer. For a dynamic one, only the format matters."""
    format = quantizer.format
    if quantizer.fixed is not None:
        scale, zero_point = quantizer.fixed
        return QuantParams(format, np.array(scale, np.float32), np.array(zero_point, np.int32))
    ends = [0.0]
    if format.needs_range:
        for covered in (quantizer.source, *quantizer.covers):
            ends += recipe.ranges[covered].bounds(format) if isinstance(covered, str) else [covered]
    return _wide_enough(
        QuantParams.fit(format, *np.clip([min(ends), max(ends)], *quantizer.clamp)), recipe
    )


def _wide_enough(qparams: QuantParams, recipe: Recipe) -> QuantParams:
    if not (least := recipe.rules.least_range) or not qparams.format.is_static_int:
        return qparams
    step = stored_scale(qparams.format, np.array(least / (2**qparams.format.bits - 2)))
    return replace(qparams, scale=np.asarray(np.maximum(qparams.scale, step)))


def quantize_model(
    model: ir.Model, plan: QuantPlan, recipe: Recipe, cache: WeightCache | None = None
) -> Quantized:
    """Quantize a copy of a prepared model, whose opset must be at least `plan.opset`."""
    return _Rewrite(model.clone(), plan, recipe, cache or WeightCache()).run()


class _Rewrite:
    def __init__(
        self, model: ir.Model, plan: QuantPlan, recipe: Recipe, cache: WeightCache
    ) -> None:
        self.units = [*plan.units, *plan.unmeasured]
        fold_norms(model, {unit.name for unit in self.units if unit.weights})
        self.model, self.plan, self.recipe, self.cache = model, plan, recipe, cache
        self.storage, self.fused = recipe.storage, recipe.placement == "fused"
        self.qdq = recipe.placement in ("inputs", "everything")
        """Whether to write plain QDQ for another runtime, without the workarounds for
        onnxruntime."""
        self.names, self.target = Names(model.graph), recipe.rules
        self.all_qparams = {q: activation_qparams(q, recipe) for q in plan.quantizers}
        self.raw: dict[str, str] = {}
        self.nonfinite: list[str] = []
        self.rounded: list[ir.Value] = []
        self.product_scales: dict[ir.Node, float] = {}
        self.rows: dict[Any, WeightRow] = {}
        self.already_rounded: dict[ir.Value, ActivationQuantizer] = {}
        self.made: dict[tuple[ir.Graph | None, Any], ir.Value] = {}
        self.store = WeightStore(model.graph, across=recipe.subgraphs, turning=not self.qdq)
        self.replacements: dict[ir.Value, ir.Value] = {}

    def run(self) -> Quantized:
        nodes = {name_of(node): node for node in all_nodes(self.model.graph)}
        values = values_by_name(self.model.graph)
        for unit in self.units:
            # The opset converter may have replaced a node, and an inlined If is not a node here.
            node = nodes.get(unit.name) or values[unit.tensor].producer()
            if node is None or (is_op(node, "If") and unit.op != "If"):
                continue
            rank = ort_workarounds.kernel_rank(node)
            values.update((name_of(value), value) for value in self.correct(node, unit))
            for index, quantizer in unit.inputs.items():
                self.quantize_input(node, index, quantizer)
            for index in unit.weights:
                self.quantize_weight(node, index, unit)
            for index in unit.operands:
                self.quantize_operand(node, index, unit)
            biased = (
                None if self.qdq else ort_workarounds.split_off_bias(node, unit, rank, self.names)
            )
            if biased is not None:
                values[name_of(biased)] = biased
            for quantizer in unit.outputs:
                self.quantize_output(node, values[quantizer.tensor], quantizer)
        if not self.qdq:
            self.suit_onnxruntime()
        drop_unused(self.model.graph)
        for weight, replacement in self.replacements.items():
            if not weight.is_initializer():
                replacement.name = weight.name
        rows = list(self.rows.values())
        return Quantized(self.model, self.all_qparams, self.raw, rows, self.nonfinite)

    def suit_onnxruntime(self) -> None:
        for value in self.rounded:
            ort_workarounds.keep_apart(value, self.names, fused=self.fused)
        typed = ort_workarounds.has_typed_quantizers(self.model, signed=self.storage == "signed")
        for node, scale in self.product_scales.items():
            ort_workarounds.keep_bias_apart(node, scale, self.names, typed=typed)
        ort_workarounds.repeat_quantizers(self.model, self.names, typed=typed)
        ort_workarounds.shield_outputs(self.model, self.names)
        if self.fused:
            gather_rows_first(self.model.graph)

    def builder(self, node: ir.Node, value: ir.Value, storage: str | None = None) -> NodeBuilder:
        return NodeBuilder(node, self.names, name_of(value), storage or self.storage, qdq=self.qdq)

    def correct(self, node: ir.Node, unit: NodeQuantConfig) -> list[ir.Value]:
        known = self.recipe.bias_corrections.get(unit.name)
        if known is None or not unit.weights or (known.weights, known.activations) != unit.formats:
            return []
        return correct_bias(self.model.graph, node, known, self.names)

    def round(
        self, builder: NodeBuilder, value: ir.Value, quantizer: ActivationQuantizer
    ) -> ir.Value:
        rounded = builder.round(value, element_type(quantizer.dtype), self.all_qparams[quantizer])
        if builder.nodes:
            self.rounded.append(rounded)
        return rounded

    def quantize_input(self, node: ir.Node, index: int, quantizer: ActivationQuantizer) -> None:
        value = input_at(node, index)
        if value is None:
            return
        # No kernel fuses with a quantizer that lies in an outer graph.
        is_apart = self.recipe.subgraphs and value.graph is not node.graph
        if self.already_rounded.get(value) == quantizer and not is_apart:
            return
        builder, key = self.builder(node, value), (node.graph, (value, quantizer))
        if key not in self.made:
            self.made[key] = self.round(builder, value, quantizer)
        builder.feed(index, self.made[key])

    def quantize_output(
        self, node: ir.Node, value: ir.Value, quantizer: ActivationQuantizer
    ) -> None:
        last, qparams = value.producer(), self.all_qparams[quantizer]
        wrapped = self.recipe.placement == "everything"
        if wrapped and last is not None and last is not node and is_op(last, "Relu", "Clip"):
            limits = clamp_limits(last)
            # Unless the quantizer already clamps to the same limits, the clamp needs an input
            # quantizer.
            if limits[0] or qparams.encode(np.array(limits)).tolist() != list(
                qparams.format.limits
            ):
                self.quantize_input(last, 0, quantizer)
        builder = self.builder(node, value)
        rounded = self.round(builder, value, quantizer)
        if builder.nodes:
            builder.take_over(value, rounded)
            self.raw[quantizer.tensor] = name_of(value)
            self.already_rounded[rounded] = quantizer

    def quantize_operand(self, node: ir.Node, index: int, unit: NodeQuantConfig) -> None:
        value, format = node.inputs[index], unit.operands[index]
        assert value is not None
        array = np.asarray(float_constant(value))
        qparams = _wide_enough(QuantParams.of_weight(format, array, None), self.recipe)
        if unit.outputs and node.op_type in self.target.shared_grid:
            qparams = self.all_qparams[unit.outputs[0]]
        storage, codes = "signed" if self.storage == "signed" else "unsigned", qparams.encode(array)
        builder, key = self.builder(node, value, storage), (value.name, qparams.key)
        if (node.graph, key) not in self.made:
            stored = builder.constant("quantized", to_storage(codes, qparams, storage, weight=True))
            dtype = ir.DataType.from_numpy(array.dtype)
            self.made[node.graph, key] = builder.decode(stored, array.ndim, dtype, qparams)
            self.replacements.setdefault(value, self.made[node.graph, key])
        builder.feed(index, self.made[node.graph, key])
        if array.size > 1:
            decoded = qparams.decode(codes).astype(array.dtype)
            row = weights.describe_weight(name_of(value), [], array, decoded, format, None)
            known = self.rows.get(key, row)
            self.rows[key] = replace(known, nodes=[*known.nodes, unit.name])

    def quantize_weight(self, node: ir.Node, index: int, unit: NodeQuantConfig) -> None:
        value = input_at(node, index)
        array = float_constant(value)
        if value is None or array is None:
            return
        note_read(array.nbytes)
        if not (np.isfinite(array.min()) and np.isfinite(array.max())):
            self.nonfinite.append(name_of(value))
            return
        use = weights.weight_use(
            node,
            index,
            array.shape,
            unit.weights[index],
            paired=unit.paired,
            half_scales=unit.half_scales,
        )
        given = unit.scales_in(self.recipe)
        given = (
            given if given is None or index == min(unit.weights) else replace(given, rounding="")
        )
        qparams = _wide_enough(weights.weight_qparams(array, use, given), self.recipe)
        extra: dict[str, Any] = {}
        if index == 1 and 0 in unit.inputs and not (self.qdq and self.target.bias == "float"):
            activation = self.all_qparams[unit.inputs[0]]
            qparams, extra = self.quantize_bias(node, qparams, activation)
            if (
                is_op(node, "MatMul")
                and qparams.format.is_static_int
                and activation.format.is_static_int
            ):
                self.product_scales[node] = float(np.abs(qparams.scale).min() * activation.scale)
        key: tuple[Any, ...] = (
            value.name,
            use,
            qparams.key,
            given and given.rounding,
        )
        # The name of a changed copy depends on which other nodes are quantized.
        known_as = (*key, unit.name) if COPY_OF in value.meta else key
        name = value.meta.get(COPY_OF, name_of(value))
        is_factor = self.qdq and self.storage == "mixed" and not multiplies(node)
        # A normalisation's factor is stored like its input.
        storage: str = "unsigned" if is_factor else self.storage
        storage = _NATIVE if unit.native and has_native_form(use.format) else storage
        if storage == _NATIVE:  # in float16, the scales are rounded too
            qparams = replace(
                qparams,
                scale=np.maximum(qparams.scale, np.finfo(array.dtype).smallest_subnormal)
                .astype(array.dtype)
                .astype(np.float32),
            )
        codes, row = self.encoded((known_as, storage), name, array, use, qparams, given)
        known = self.rows.get(key, row)
        self.rows[key] = replace(known, nodes=[*known.nodes, unit.name], **extra)
        builder = self.builder(node, value, storage)
        if storage == _NATIVE:
            parts = {"quantized": codes, **packed_parameters(qparams, array.dtype)}
            values = [self.store.constant(builder, part, x) for part, x in parts.items()]
            if is_op(node, "Gather") and qparams.format.symmetric and self.recipe.edition > 1:
                values.append(middle_zero_points(qparams, builder))
            length = array.size // len(codes)
            read_natively(node, NativeWeight(values, use.format, len(codes), length), builder)
            self.model.opset_imports.setdefault(DOMAIN, 1)
            return
        at_load = self.storage == "mixed" and qparams.format.type == "int" and not unit.inputs
        at_load &= self.target.runtime == "onnxruntime" or not (
            self.qdq or qparams.format.bits <= 4
        )
        at_load &= not (is_op(node, "Gather") and _has_row_scales(node, qparams))
        if self.stores_as_matrix(node, unit, codes):
            codes = codes[:, :, 0, 0]
        key = (*key, at_load, codes.shape)
        if (node.graph, key) not in self.made:
            dtype = ir.DataType.from_numpy(array.dtype)
            lossy = not self.qdq and ort_workarounds.loses_when_fused(
                node, qparams, unit, self.recipe
            )
            breaks = not self.qdq and ort_workarounds.breaks_when_fused(node, index, qparams, unit)
            emitted = replace(qparams, axis=-1) if lossy else qparams
            keep = partial(self.store.matrix, builder, qparams)
            stored = keep("quantized", codes)
            if at_load:
                decoded = builder.decode_at_load(stored, codes.shape, dtype, qparams, keep)
            else:
                decoded = builder.decode(stored, codes.ndim, dtype, emitted)
            if breaks or codes.shape != array.shape:
                shape = builder.constant("shape", np.array(array.shape, np.int64))
                decoded = builder.node("Reshape", [decoded, shape])
            self.made[node.graph, key] = decoded
            self.replacements.setdefault(value, decoded)
        builder.feed(index, self.made[node.graph, key])

    def stores_as_matrix(self, node: ir.Node, unit: NodeQuantConfig, codes: Array) -> bool:
        """Whether to store a 1×1 Conv's weight with two axes, and reshape it after dequantizing.

        If such a Conv has a float input and an integer weight of four axes, OpenVINO 2026.5 fuses
        it with a neighbouring Transpose into a MatMul. It assumes that the Transpose only moves the
        channels, so any other permutation gives wrong numbers. The Reshape prevents that fusion.
        """
        is_for_openvino = self.target.runtime == "openvino" and self.recipe.edition > 2
        is_pointwise = is_op(node, "Conv") and codes.shape[2:] == (1, 1)
        return is_for_openvino and is_pointwise and 0 not in unit.inputs

    def encoded(
        self,
        key: tuple[Any, str],
        name: str,
        array: Array,
        use: WeightUse,
        qparams: QuantParams,
        given: WeightScales | None,
    ) -> tuple[Array, WeightRow]:
        """A weight's stored integers and its result row, cached. `key` ends with the storage."""
        storage, known_as = key[1], (key, self.target.narrow_weights)
        if known_as not in self.cache.encoded:
            codes = weights.weight_codes(array, use, qparams, given)
            if self.target.narrow_weights and qparams.format.type == "int":
                codes = np.maximum(codes, -qparams.format.limits[1])
            decoded = qparams.decode(codes).reshape(array.shape).astype(array.dtype, copy=False)
            row = weights.describe_weight(name, [], array, decoded, use.format, use.channel)
            is_native = storage == _NATIVE
            stored = (
                packed_codes(codes, qparams)
                if is_native
                else to_storage(codes, qparams, storage, weight=True)
            )
            self.cache.encoded[known_as] = stored, replace(row, q_format=qparams.q_format)
        return self.cache.encoded[known_as]

    def quantize_bias(
        self, node: ir.Node, weight: QuantParams, activation: QuantParams
    ) -> tuple[QuantParams, dict[str, Any]]:
        """Store the bias as int32 if possible.

        Returns the weight's scales, which may have been widened, and further fields for its row.
        """
        index = bias_index(node) if self.qdq else operator(node).bias
        value = input_at(node, index)
        bias = float_constant(value)
        if index is None or value is None or bias is None:
            return weight, {}
        if not weights.takes_integer_bias(node, bias, weight, activation, 16 if self.qdq else 8):
            return weight, {}
        weight, widened = weights.widen_for_bias(weight, bias, float(activation.scale))
        codes, scale = weights.integer_bias(bias, weight, float(activation.scale))
        builder = self.builder(node, value)
        parts = {"quantized": codes, "scale": scale, "zero_point": np.zeros(scale.shape, np.int32)}
        inputs = [builder.constant(part, array) for part, array in parts.items()]
        decoded = builder.node("DequantizeLinear", inputs, axis=0 if scale.ndim else None)
        decoded = builder.cast(decoded, ir.DataType.FLOAT, ir.DataType.from_numpy(bias.dtype))
        builder.feed(index, decoded)
        self.replacements.setdefault(value, decoded)
        return weight, {"widened": widened, "bias_qsnr": compare_arrays(bias, codes * scale).qsnr}


def _has_row_scales(gather: ir.Node, qparams: QuantParams) -> bool:
    """Whether a table's rows can be gathered as integers, and decoded after that."""
    by_row = (
        qparams.axis == gather.attributes.get_int("axis", 0) == 0
        and qparams.format.per == "channel"
    )
    return by_row and qparams.format.container_bits(weight=True) > 4
