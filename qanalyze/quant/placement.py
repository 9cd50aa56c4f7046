"""Deciding which tensors get a quantizer, and in which format."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce

import onnx_ir as ir

from qanalyze.errors import OptionError
from qanalyze.execute.bodies import inner_values
from qanalyze.execute.program import Reference
from qanalyze.graph.joins import final_joins
from qanalyze.graph.operators import Role, data_inputs, is_op, multiplies, operator, role
from qanalyze.graph.traverse import (
    all_nodes,
    inner_nodes,
    input_at,
    labelled_bodies,
    name_of,
    reads,
    writes,
)
from qanalyze.graph.weights import float_constant, is_embedding, is_mask
from qanalyze.quant.float_outputs import with_float_outputs
from qanalyze.quant.native import native_format, suits_half_scales
from qanalyze.quant.overrides import enclosing_names, unit_overrides
from qanalyze.quant.plan import ActivationQuantizer, NodeQuantConfig, QuantPlan
from qanalyze.quant.sharing import Sharing
from qanalyze.quant.trunk import find_trunk
from qanalyze.quant.uneven import joining_format, uneven_joins
from qanalyze.quant.wrapping import Wrapping, weight_format
from qanalyze.recipes.formats import FLOAT, Format
from qanalyze.recipes.recipe import DEFAULT_OPS, Override, Recipe
from qanalyze.recipes.schemes import Scheme
from qanalyze.recipes.targets import Target
from qanalyze.rewrite.fusion import Unit, find_units
from qanalyze.rewrite.unjoining import find_undone


@dataclass(frozen=True)
class _NodeSettings:
    scheme: Scheme
    inputs: list[int] | None
    output: bool | None
    overridden: bool
    is_link: bool = False
    """Whether it only links convolutions, and so runs in integers only if its inputs are
    integers."""


class Placement:
    """Makes plans for one graph. What does not depend on the recipe is worked out once."""

    def __init__(self, reference: Reference, whole: ir.Model | None = None) -> None:
        """With `whole`, the model before its branches were inlined, subgraphs are planned too."""
        self._types, self._graph = reference.types, reference.model.graph
        self._model = reference.model
        nodes = reference.bodies.unfolded(reference.nodes) if whole else reference.nodes
        self.holder = {name_of(n): top for top in reference.nodes for n in inner_nodes(top)}
        """For each node inside a subgraph, the node of the main graph around it."""
        self._bodies = {
            name_of(node): label
            for top in (reference.nodes if whole else ())
            for label, graph in labelled_bodies(top).items()
            for node in graph
        }
        inner = (v for n in nodes if n.name in self.holder for v in (*n.outputs, *n.graph.inputs))  # type: ignore[union-attr]
        self.varying = reference.varying | set(map(name_of, inner)) - {""}
        floats = {reference.values[n] for n in self.varying if reference.is_float(n)}
        self._varies: Callable[[ir.Value], bool] = floats.__contains__
        self.units = find_units(nodes)
        measured = set(map(name_of, nodes))
        rest = [n for n in all_nodes(whole.graph) if n.name not in measured] if whole else []
        self._unmeasured = [unit for unit in find_units(rest) if has_weight(unit.head)]
        self._around = enclosing_names(whole.graph) if whole else {}
        self.sharing = Sharing([*self.units, *self._unmeasured])
        self._trunk = find_trunk(self.units, self._varies)
        self._holders = [unit for unit in self.units if _holds_other_weights(unit.head)]
        held = (inner for node in reference.nodes for inner in inner_nodes(node))
        self._enclosed = [] if whole else [name_of(node) for node in held if multiplies(node)]
        self._last: dict[str, QuantPlan] = {}
        self._unit_of = {node: unit for unit in self.units for node in unit.nodes}

    def plan(self, recipe: Recipe) -> QuantPlan:
        """Place the quantizers that `recipe` asks for. The last plan is remembered."""
        overrides = recipe.op_overrides, recipe.node_overrides
        unranged = recipe.zero_inputs and (recipe.zero_inputs, list(recipe.ranges))
        choices = recipe.scheme, recipe.target, recipe.placement, recipe.storage, recipe.ops
        guarded = recipe.edition > 1 and recipe.ranges
        uneven = uneven_joins(self._packing, recipe.ranges) if guarded else []
        spared = recipe.masks, unranged, recipe.unreached, uneven
        key = repr((choices, overrides, spared, recipe.native, recipe.edition))
        if key not in self._last:
            place = self._wrap if recipe.placement == "everything" else self._plan
            self._last = {key: place(recipe, uneven)}
        return self._last[key]

    @cached_property
    def _packing(self) -> list[ir.Node]:
        """The Concats that only pack tensors together, and the nodes that move their results."""
        nodes = set(final_joins(self._graph))
        for piece in find_undone(self._model)[0].values():
            nodes.update(piece.nodes())
        return [node for node in self._graph if node in nodes]

    def _wrap(self, recipe: Recipe, uneven: Collection[str]) -> QuantPlan:
        spared = {
            *(recipe.masks or ()),
            *self.downstream_of(recipe.zero_inputs) - recipe.ranges.keys(),
        }
        overrides = unit_overrides(self.units, recipe, self._around)
        schemes, joins = [], {}
        for unit in self.units:
            scheme = reduce(lambda base, o: o.over(base), overrides[unit.name], recipe.default)
            if unit.name in uneven:
                wide = joining_format(scheme.activations, recipe.rules)
                if wide != scheme.activations and is_op(unit.head, "Concat"):
                    joins[unit.name] = wide
                scheme = replace(scheme, activations=wide)
            schemes.append((unit, scheme))
        units = Wrapping(recipe.rules, self._types, self._varies).plan(schemes, spared)
        return QuantPlan(units, list(recipe.masks or ()), [], self._enclosed, joins=joins)

    def _plan(self, recipe: Recipe, uneven: Collection[str]) -> QuantPlan:
        choices = self._choices(self.units, recipe)
        for name in choices.keys() & uneven:
            format = choices[name].scheme.activations
            if joining_format(format, recipe.rules) != format:
                del choices[name]
        masks, spared = set(recipe.masks or ()), []
        configs, unranged = {}, self.downstream_of(recipe.zero_inputs) - recipe.ranges.keys()
        already_quantized: set[str] = set()
        for unit in self.units:
            if recipe.unreached and self._bodies.get(unit.name) in recipe.unreached:
                if config := self._weights_alone(unit, choices.get(unit.name), recipe):
                    configs[unit.name] = config
                continue
            sources = {name_of(v) for _, v in data_inputs(unit.head) if self._varies(v)}
            choice = choices.get(unit.name)
            # Between float nodes, the quantizers of a residual Add or a pool would only cost time.
            if choice is None or (choice.is_link and not sources <= already_quantized):
                if operator(unit.head).keeps_scale and sources and sources <= already_quantized:
                    already_quantized.update(map(name_of, unit.outputs))
                continue
            config = self._inputs(unit, choice)
            config = replace(config, outputs=list(self._outputs(unit, choices)))
            if recipe.placement != "plain":
                config = _for_target(unit.head, config, recipe)
            config = _without_ranges(config, unranged) if unranged else config
            if held := [q.tensor for q in config.quantizers if q.tensor in masks]:
                spared += held
                if config.tensor in masks:
                    continue
                inputs = {i: q for i, q in config.inputs.items() if q.tensor not in held}
                config = replace(config, inputs=inputs)
            if config.quantizers or config.weights:
                configs[unit.name] = config
                already_quantized.update(quantizer.tensor for quantizer in config.outputs)
        if recipe.placement == "fused" and recipe.rules.float_outputs:
            overridden = {name for name, choice in choices.items() if choice.overridden}
            configs = with_float_outputs(self.units, configs, overridden)
        outside = self._choices(self._unmeasured, recipe)
        for unit in self._unmeasured:
            if config := self._weights_alone(unit, outside.get(unit.name), recipe, configs):
                configs[unit.name] = config
        if recipe.placement != "plain" and recipe.rules.pairs and recipe.storage != "unsigned":
            configs = self.sharing.with_pairs(configs, depthwise=recipe.edition == 1)
        if recipe.subgraphs:
            configs = self.sharing.with_twins(configs)
        self._refuse_conflicts(choices)
        others = {u.head.op_type for u in self._holders if u.name not in choices}
        units, masked = self._share_ranges(configs), list(dict.fromkeys(spared))
        unmeasured = [configs[unit.name] for unit in self._unmeasured if unit.name in configs]
        return QuantPlan(units, masked, sorted(others), self._enclosed, unmeasured)

    def _weights_alone(
        self,
        unit: Unit,
        choice: _NodeSettings | None,
        recipe: Recipe,
        planned: Mapping[str, NodeQuantConfig] | None = None,
    ) -> NodeQuantConfig | None:
        """Quantize only the weights of a unit that has no ranges.

        A weight that it shares with a `planned` unit gets that unit's format.
        """
        if choice is None:
            return None
        config = self._inputs(unit, replace(choice, scheme=Scheme(choice.scheme.weights, FLOAT)))
        first = self.sharing.first_with(unit.name)
        if planned is not None and first != unit.name and not choice.overridden:
            format = planned[first].formats[0] if first in planned else FLOAT
            config = replace(
                config, weights=dict.fromkeys(config.weights, format) if format != FLOAT else {}
            )
        config = config if recipe.placement == "plain" else _for_target(unit.head, config, recipe)
        return config if config.weights else None

    def downstream_of(self, inputs: Collection[str]) -> set[str]:
        """These inputs, and the tensors that depend on them. A Softmax ends a mask's influence."""
        found: set[str] = set()
        for name in inputs:
            reached = {name}
            for node in self._graph:
                ends = is_op(node, "Shape", "Size") or ("mask" in name and is_op(node, "Softmax"))
                if not (ends or reached.isdisjoint(map(name_of, reads(node)))):
                    reached.update(map(name_of, (*writes(node), *inner_values(node))))
            found |= reached
        return found

    def _choices(self, units: Sequence[Unit], recipe: Recipe) -> dict[str, _NodeSettings]:
        overrides = unit_overrides(units, recipe, self._around)
        return {u.name: c for u in units if (c := self._choose(u, recipe, overrides[u.name]))}

    def _choose(
        self, unit: Unit, recipe: Recipe, overrides: Sequence[Override]
    ) -> _NodeSettings | None:
        """The unit's settings, or None if nothing selects it."""
        head, scheme = unit.head, recipe.default
        inputs, output = None, None
        for override in overrides:
            scheme = override.over(scheme)
            inputs = inputs if override.inputs is None else override.inputs
            output = output if override.output is None else override.output
        weighted = _takes_weights(head)
        in_trunk = unit.name in self._trunk and _is_static(scheme.activations)
        asked = head.op_type in recipe.ops or any(o.inputs is not None for o in overrides)
        if recipe.placement == "fused" and DEFAULT_OPS in recipe.ops and not asked:
            link = in_trunk and not weighted
            # Only onnxruntime decodes a recurrent layer's weights before it builds the layer.
            apart = role(head) is Role.RECURRENT and recipe.rules.runtime != "onnxruntime"
            if (has_weight(head) and not apart) or link:
                scheme, default = _fusing(head, scheme, recipe.rules)
                chosen = default if output is None else output
                return _NodeSettings(
                    scheme, inputs, chosen, bool(overrides), link and not overrides
                )
            if not overrides:
                return None
        if recipe.placement == "inputs" and DEFAULT_OPS in recipe.ops and not asked:
            skips = self._skip_inputs(unit) if in_trunk and head.op_type == "Add" else []
            if has_weight(head) and role(head) is not Role.RECURRENT:
                return _NodeSettings(scheme, inputs, bool(output), bool(overrides))
            return _NodeSettings(scheme, skips, False, bool(overrides)) if skips else None
        by_default = (weighted or in_trunk) and DEFAULT_OPS in recipe.ops
        if not (by_default or overrides or head.op_type in recipe.ops):
            return None
        if output is None and not weighted and unit.name not in self._trunk:
            output = not scheme.activations.dynamic
        return _NodeSettings(scheme, inputs, output, bool(overrides))

    def _skip_inputs(self, add: Unit) -> list[int]:
        """The inputs of a residual Add, except that from a layer which it can be fused into."""

        def is_convolved(value: ir.Value | None) -> bool:
            unit = self._unit_of.get(node) if value and (node := value.producer()) else None
            if value is None or unit is None or len(value.uses()) > 1:
                return False
            varying = [v for _, v in data_inputs(unit.head) if self._varies(v)]
            is_bias = is_op(unit.nodes[-1], "Add") and len(varying) == 1
            return is_convolved(varying[0]) if is_bias else multiplies(unit.head)

        fused = [index for index, value in enumerate(add.head.inputs) if is_convolved(value)]
        return [index for index in (0, 1) if index not in fused[:1]]

    def _inputs(self, unit: Unit, choice: _NodeSettings) -> NodeQuantConfig:
        head = unit.head
        inputs, weights = {}, {}
        positions = [i for i, _ in data_inputs(head)] if choice.inputs is None else choice.inputs
        for index, value in enumerate(head.inputs):
            if value is None or index not in positions or index == operator(head).bias:
                continue
            array, format = float_constant(value), choice.scheme.activations
            if array is None:
                if format != FLOAT and self._varies(value):
                    inputs[index] = self._quantizer(value, format)
                continue
            if _takes_weights(head) or (array.ndim > 1 and _holds_other_weights(head)):
                format = choice.scheme.weights
            if format != FLOAT and not format.dynamic and array.size and not is_mask(array):
                weights[index] = format
        return NodeQuantConfig(unit.name, head.op_type, name_of(unit.outputs[0]), inputs, weights)

    def _outputs(
        self, unit: Unit, choices: dict[str, _NodeSettings]
    ) -> Iterator[ActivationQuantizer]:
        choice = choices[unit.name]
        format = choice.scheme.activations
        if format == FLOAT:
            return
        used = [value for value in unit.outputs if value.uses() or value.is_graph_output()]
        for value in filter(self._varies, used):
            if choice.output or (choice.output is None and self._is_usual(unit, value, choices)):
                yield self._quantizer(value, format)

    def _is_usual(self, unit: Unit, value: ir.Value, choices: dict[str, _NodeSettings]) -> bool:
        """Whether the default placement quantizes this output."""
        format = choices[unit.name].scheme.activations
        users = [self._unit_of.get(node) for node in value.consumers()]
        chosen = [choices[user.name] for user in users if user and user.name in choices]
        # A reader that was given more precision would gain nothing after this quantizer.
        if not _is_static(format) or any(c.scheme.activations != format for c in chosen):
            return False
        if format.float_type is not None and not format.float_type.scaled:
            return multiplies(unit.head) or unit.name in self._trunk
        products = all(user is not None and multiplies(user.head) for user in users)
        feeds_products = multiplies(unit.head) and products and len(chosen) == len(users)
        return not value.is_graph_output() and (feeds_products or unit.name in self._trunk)

    def _quantizer(self, value: ir.Value, format: Format) -> ActivationQuantizer:
        name = name_of(value)
        return ActivationQuantizer(name, format, name, self._types[name])

    def _share_ranges(self, configs: dict[str, NodeQuantConfig]) -> list[NodeQuantConfig]:
        """Let values that are already quantized keep their scale, to avoid a second rounding."""
        already_quantized: dict[str, ActivationQuantizer] = {}

        def shared(
            quantizer: ActivationQuantizer, known: ActivationQuantizer | None
        ) -> ActivationQuantizer:
            if known is None or known.format != quantizer.format or known.format.dynamic:
                return quantizer
            return replace(quantizer, source=known.source)

        units = []
        for unit in self.units:
            config = configs.get(unit.name)
            passed = (
                already_quantized.get(name_of(unit.head.inputs[0])) if unit.head.inputs else None
            )
            if config is not None:
                inputs = {
                    i: shared(q, already_quantized.get(q.tensor)) for i, q in config.inputs.items()
                }
                passed = inputs.get(0, passed)
            passed = passed if operator(unit.head).keeps_scale else None
            if passed is not None:
                already_quantized.update(dict.fromkeys(map(name_of, unit.outputs), passed))
            if config is not None:
                outputs = [shared(quantizer, passed) for quantizer in config.outputs]
                already_quantized.update((quantizer.tensor, quantizer) for quantizer in outputs)
                units.append(replace(config, inputs=inputs, outputs=outputs))
        return units

    def _refuse_conflicts(self, choices: dict[str, _NodeSettings]) -> None:
        first: dict[ir.Value, tuple[str, Format]] = {}
        for unit in self.units:
            choice, head = choices.get(unit.name), unit.head
            if choice is None or not choice.overridden or not _takes_weights(head):
                continue
            format = choice.scheme.weights
            if format == FLOAT:
                continue
            weights = [value for _, value in data_inputs(head) if value.is_initializer()]
            for value in weights:
                other, wanted = first.setdefault(value, (unit.name, format))
                if wanted.label != format.label:
                    raise OptionError(
                        f"the nodes {other!r} and {unit.name!r} share the weight {value.name!r}, "
                        f"but their overrides ask for {wanted.label} and {format.label}. Give both "
                        "the same format."
                    )


def has_weight(node: ir.Node) -> bool:
    """Whether a node has a constant weight: a Conv, MatMul, Gemm, embedding or recurrent layer."""
    stored = any(float_constant(value) is not None for _, value in data_inputs(node))
    return stored and (_takes_weights(node) or role(node) is Role.RECURRENT)


def _fusing(node: ir.Node, scheme: Scheme, target: Target) -> tuple[Scheme, bool]:
    """The formats under which a node gains from its quantizers, and whether its output needs one.

    Without an integer kernel for it, only its weight is quantized.
    """
    activations, weight = scheme.activations, float_constant(input_at(node, 1))
    if not has_weight(node):
        return scheme, activations != FLOAT
    convolves = is_op(node, "Conv") or (
        is_op(node, "ConvTranspose") and target.integer_deconvolution
    )
    if convolves and weight is not None and not activations.dynamic:
        return scheme, activations != FLOAT
    matrix = weight is not None and weight.ndim == 2 and not node.attributes.get_int("transA", 0)
    if is_op(node, "MatMul", "Gemm") and matrix:
        return scheme, False
    return Scheme(scheme.weights, FLOAT), False


def _for_target(node: ir.Node, config: NodeQuantConfig, recipe: Recipe) -> NodeQuantConfig:
    target, weights = recipe.rules, config.weights
    if target.block_sizes is not None or target.per_channel is not None or target.only_qdq:
        weights = {index: weight_format(node, index, f, target) for index, f in weights.items()}
    kernel = float_constant(node.inputs[1]) if is_op(node, "Conv") and config.inputs else None
    is_odd = kernel is not None and kernel.shape[1] % 2 and kernel.shape[1] > 1
    deconvolves = target.integer_deconvolution and is_op(node, "ConvTranspose") and config.inputs
    if target.pairs == "channels" and (is_odd or deconvolves):
        # This kernel pairs other neighbours than `saturation.py` does. In 7 bits, any two weights
        # fit.
        weights = {index: replace(f, bits=min(f.bits, 7)) for index, f in weights.items()}
    if recipe.native and recipe.default.activations == FLOAT and not config.quantizers:
        for index, format in weights.items():
            if (native := native_format(node, index, format)) is not None:
                halved = recipe.edition > 1 and suits_half_scales(node, index, native)
                return replace(config, weights={index: native}, native=True, half_scales=halved)
    return replace(config, weights=weights)


def _without_ranges(config: NodeQuantConfig, tensors: Collection[str]) -> NodeQuantConfig:
    """Drop the quantizers that would need a range for one of these tensors."""

    def stays(quantizer: ActivationQuantizer) -> bool:
        return not (quantizer.format.needs_range and quantizer.tensor in tensors)

    inputs = {index: quantizer for index, quantizer in config.inputs.items() if stays(quantizer)}
    return replace(config, inputs=inputs, outputs=list(filter(stays, config.outputs)))


def _holds_other_weights(node: ir.Node) -> bool:
    """Whether a node reads a matrix of weights, though the default placement leaves it alone."""
    arrays = (float_constant(value) for _, value in data_inputs(node))
    matrices = any(array is not None and array.ndim > 1 for array in arrays)
    return matrices and role(node) in (Role.RECURRENT, Role.OTHER)


def _takes_weights(node: ir.Node) -> bool:
    return multiplies(node) or is_embedding(node)


def _is_static(format: Format) -> bool:
    return format != FLOAT and not format.dynamic
