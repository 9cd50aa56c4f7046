"""The places where scale can move from a layer's input into its weight, and moving it there."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import onnx_ir as ir

from qanalyze.algorithms.layers import WIDEST_REPAIRED, Layer
from qanalyze.algorithms.state import ModelState
from qanalyze.graph.traverse import all_nodes, name_of, values_by_name
from qanalyze.quant import adjust
from qanalyze.quant.gates import Gated
from qanalyze.recipes.recipe import Adjustment, Recipe

Kind = Literal["smooth", "equalize", "gate"]


@dataclass(frozen=True)
class Site:
    """The layers that read one tensor, and so share its scales."""

    layers: Sequence[Layer]
    path: Sequence[str]
    """The upstream tensors that are divided too. Empty unless an upstream node can do the
    dividing."""
    upstream: Layer | None
    """The upstream layer that does the dividing, if its weight is quantized too."""
    gated: Gated | None = None
    """The gated activation on that path, if any."""


Choice = tuple[Site, Adjustment]


def find_sites(state: ModelState, kind: Kind, suits: Callable[[Layer], bool]) -> Iterator[Site]:
    """Yield the sites that allow this kind of adjustment, among the layers that `suits` accepts."""
    placement, plan = state.simulator.placement, state.plan
    nodes = {name_of(node): node for node in all_nodes(state.simulator.model.graph)}
    layers = {
        layer.name: layer
        for layer in state.layers
        # Rescaling a shared weight would store it twice.
        if layer.bits <= WIDEST_REPAIRED and not (layer.is_shared or layer.name in placement.holder)
    }
    unit_of = {name_of(node): unit.name for unit in placement.units for node in unit.nodes}
    unscalable = {unit.name for unit in plan.units if unit.weights} - layers.keys()
    rounded = {quantizer.tensor for unit in plan.units for quantizer in unit.outputs}
    judged = set(state.objective.tensors)
    taken = {name for adjustment in state.recipe.adjustments for name in adjustment.nodes}
    readers: dict[Any, list[Layer]] = defaultdict(list)
    for layer in (layer for layer in layers.values() if layer.name not in taken):
        if suits(layer):
            key = layer.source, layer.layout.activation_axis, nodes[layer.name].graph
            readers[key].append(layer)
    for group in readers.values():
        first, *others = (nodes[layer.name] for layer in group)
        path, quantizer = adjust.folding_path(first, others), group[0].config.inputs.get(0)
        gated = None
        if kind == "gate":
            path, gated = adjust.gated_path(first)
        owner = unit_of.get(name_of(path[0]), "") if path else ""
        divided = [name_of(node.outputs[0]) for node in path]
        # A Mul after a quantizer would only have the same values rounded twice.
        is_rounded = quantizer and (
            quantizer.source != quantizer.tensor or quantizer.tensor in rounded
        )
        is_barred = owner in unscalable or not judged.isdisjoint(divided)
        found = "gate" if gated else adjust.kind_of(path)
        if found == kind and not is_barred and (path or not is_rounded):
            yield Site(group, divided, layers.get(owner), gated)


def with_adjustments(recipe: Recipe, found: Sequence[Choice]) -> Recipe:
    """Add the adjustments to `recipe`, and drop the ranges, scales and biases that they outdate."""
    layers = (x for site, _ in found for x in (*site.layers, site.upstream) if x is not None)
    recipe = _without_refinements(recipe, {layer.name for layer in layers})
    gone = {name for site, _ in found for name in site.path}
    return replace(
        recipe,
        adjustments=[*recipe.adjustments, *(adjustment for _, adjustment in found)],
        ranges={name: bounds for name, bounds in recipe.ranges.items() if name not in gone},
    )


def _without_refinements(recipe: Recipe, nodes: Collection[str]) -> Recipe:
    """`recipe` without the weight scales and bias corrections of nodes whose weights change."""
    scales = {node: kept for node, kept in recipe.weight_scales.items() if node not in nodes}
    biases = {node: kept for node, kept in recipe.bias_corrections.items() if node not in nodes}
    return replace(recipe, weight_scales=scales, bias_corrections=biases)


def without_rescaling(model: ir.Model, recipe: Recipe, nodes: Collection[str]) -> Recipe:
    """Remove these nodes' rescaling from `recipe`, with the ranges of the tensors it added."""
    adjustments = [kept for kept in recipe.adjustments if not set(kept.nodes) <= set(nodes)]
    if len(adjustments) == len(recipe.adjustments):
        return recipe
    known = values_by_name(adjust.apply_adjustments(model, adjustments).model.graph)
    ranges = {name: bounds for name, bounds in recipe.ranges.items() if name in known}
    return replace(recipe, adjustments=adjustments, ranges=ranges)
