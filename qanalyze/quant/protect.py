"""Protecting fragile weights in a recipe that is made without data."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from qanalyze.errors import listing
from qanalyze.graph.fragile import sensitive_constants, uneven_layers
from qanalyze.graph.traverse import all_nodes, name_of
from qanalyze.graph.weights import float_constant
from qanalyze.metrics.figures import Array
from qanalyze.quant.adjust import folding_path, kind_of, scalable_layout
from qanalyze.quant.placement import has_weight
from qanalyze.recipes.recipe import KEEP_FLOAT, Adjustment, Recipe


def protected(model: ir.Model, recipe: Recipe) -> tuple[Recipe, list[str]]:
    """Return `recipe` with the changes that the prepared `model` calls for, and notes on them.

    A weight that feeds Sin, Log or the like stays in float. A layer whose input channels differ
    greatly in scale gets them evened out, or stays in float if that is not possible.
    """
    layers = [node for node in all_nodes(model.graph) if has_weight(node)]
    layers = [node for node in layers if recipe.node_overrides.get(name_of(node)) != KEEP_FLOAT]
    sensitive = sensitive_constants(model.graph)
    uneven = uneven_layers(model.graph) if recipe.default.weights.float_type is None else {}
    feeding: dict[str, str] = {}
    adjustments, unscalable = [], []
    for node in layers:
        name = name_of(node)
        if fed := [sensitive[name_of(v)] for v in node.inputs[:2] if name_of(v) in sensitive]:
            feeding[name] = fed[0]
        elif node in uneven and _can_be_evened(node):
            scales = _evening_scales(uneven[node][1])
            adjustments.append(Adjustment(kind_of(folding_path(node)), name, scales))
        elif node in uneven:
            unscalable.append(name)
    notes = []
    if feeding:
        notes.append(
            f"Without data, layers that feed {' or '.join(sorted(set(feeding.values())))} stay in "
            f"float, as a small error there can ruin the output: {listing(feeding, 3)}."
        )
    if adjustments:
        notes.append(
            "Input channels of very different scale were evened out in "
            f"{listing((adjustment.node for adjustment in adjustments), 3)}."
        )
    if unscalable:
        notes.append(
            "Without data, layers whose input channels differ greatly in scale stay in float: "
            f"{listing(unscalable, 3)}."
        )
    overrides = recipe.node_overrides | dict.fromkeys([*feeding, *unscalable], KEEP_FLOAT)
    return replace(recipe, node_overrides=overrides, adjustments=adjustments), notes


def _can_be_evened(node: ir.Node) -> bool:
    """Whether a layer's input can be rescaled.

    In float16 that might overflow, unseen without data.
    """
    weight = float_constant(node.inputs[1])
    return weight is not None and weight.dtype != np.float16 and scalable_layout(node) is not None


def _evening_scales(peaks: Array) -> list[float]:
    """Factors that give each input channel's weights the same peak.

    The inputs are divided by them, so each then has the size of its effect on the layer's output.
    The factors are centred on 1. A dead channel gets the largest, so that its input vanishes.
    """
    live = peaks[peaks > 0]
    middle = np.sqrt(live.min() * live.max())
    return list((middle / np.where(peaks > 0, peaks, live.min())).tolist())
