"""Which constants of a model are worth a codebook, and how each multiplies its inputs."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from qanalyze.errors import listing
from qanalyze.graph.fragile import sensitive_constants, uneven_layers
from qanalyze.graph.names import as_list, select
from qanalyze.graph.operators import Role, is_op, multiplies, operator, role
from qanalyze.graph.traverse import name_of, values_by_name
from qanalyze.graph.weight_layout import WeightLayout, matrix_view
from qanalyze.graph.weights import constant, float_constant, is_mask
from qanalyze.metrics.figures import Array
from qanalyze.metrics.sentinels import SENTINEL
from qanalyze.search.compression.request import CompressionRequest

EXCLUDED = "excluded by --exclude"
UNEVEN = "its input channels differ greatly in scale"
_SMALL_SHARE = 0.01
"""A vector with less of the float bytes than this saves too little to be worth its error."""
_MOST_MASK_BIAS = 1000.0  # a mask may carry a position bias, but nothing as large as a sentinel
_FLOAT32_MAX = float(np.finfo(np.float32).max)


class Use(NamedTuple):
    """A node that reads a constant, perhaps through an Identity, a Cast or a matrix Transpose."""

    node: ir.Node
    position: int
    transposed: bool

    @property
    def looks_up(self) -> bool:
        return role(self.node) is Role.LOOKUP

    def view(self, shape: tuple[int, ...]) -> WeightLayout | None:
        return matrix_view(self.node, self.position, shape, self.transposed)


@dataclass(frozen=True)
class Weight:
    """A float constant at any depth, stored once however many nodes read it."""

    name: str
    array: Array
    uses: tuple[Use, ...]
    skipped: str | None
    """Why it stays as it is, if that is known before any fit."""
    is_sensitive: bool = False
    """Whether it feeds Sin, Log or the like."""
    is_uneven: bool = False
    """Whether its small input channels matter as much as its large ones, so a fit must keep
    them."""

    @property
    def layout(self) -> WeightLayout:
        """The layout in which a lookup reads it, or else its first layer.

        By default inputs are last.
        """
        shape = self.array.shape
        for use in sorted(self.uses, key=lambda use: not use.looks_up):
            if view := use.view(shape):
                return view
        if any(role(use.node) is Role.CONVOLUTION for use in self.uses):
            return WeightLayout(shape, 0, 1, convolves=True)
        last = max(len(shape) - 1, 1)
        return WeightLayout(shape, last - 1, last)


def find_weights(
    model: ir.Model,
    include: str | Sequence[str] | None,
    exclude: str | Sequence[str] | None,
    force: bool,
) -> list[Weight]:
    """Every float constant but the scalars, in the order of the graph."""
    found = {
        name: (array, tuple(_uses(value, array.ndim)))
        for name, value in values_by_name(model.graph).items()
        if (array := _floats(value)) is not None and array.size > 1
    }
    owners: dict[str, list[str]] = {name: [name] for name in found}
    for name, (_, uses) in found.items():
        for use in uses:
            owners.setdefault(name_of(use.node), []).append(name)

    def chosen(patterns: str | Sequence[str] | None, flag: str) -> set[str]:
        matched = select(patterns, list(owners), flag, "weight, nor a node that has one")
        return {name for owner in matched for name in owners[owner]}

    included, excluded = chosen(include, "--include"), chosen(exclude, "--exclude")
    small = _SMALL_SHARE * sum(array.nbytes for array, _ in found.values())
    weights = []
    for name, (array, uses) in found.items():
        if name in excluded:
            reason: str | None = EXCLUDED
        elif as_list(include) and name not in included:
            reason = "not chosen by --include"
        else:
            insisted = force or name in as_list(include)
            reason = _unfit(array, uses) or (None if insisted else _too_small(array, uses, small))
        weights.append(Weight(name, array, uses, reason))
    return weights


def protect_fragile(
    model: ir.Model, weights: Sequence[Weight], request: CompressionRequest, include: Sequence[str]
) -> list[Weight]:
    """Mark the weights that the graph shows to be fragile. This is for when there is no data.

    Only the default rule has channel scales that cope with an uneven weight. Under any other it
    stays in float. A weight that `include` names exactly is compressed as the user asks.
    """
    if request.no_guard or request.force:
        return list(weights)
    sensitive = sensitive_constants(model.graph)
    uneven = {name_of(weight) for weight, _ in uneven_layers(model.graph).values()}
    has_scales = request.is_guarded and not (request.auto or request.has_budget)

    def marked(weight: Weight) -> Weight:
        if weight.skipped is not None or weight.name in include:
            return weight
        if weight.name in sensitive:
            return replace(weight, is_sensitive=True, skipped=f"feeds {sensitive[weight.name]}")
        if weight.name in uneven:
            return replace(weight, is_uneven=True, skipped=None if has_scales else UNEVEN)
        return weight

    return list(map(marked, weights))


def fragile_notes(weights: Sequence[Weight], coded: Collection[str]) -> list[str]:
    """A note that names the fragile weights which are not among the `coded` ones."""
    kept = [w.name for w in weights if (w.is_uneven or w.is_sensitive) and w.name not in coded]
    if not kept:
        return []
    return [
        f"Without data, weights in which a small error can ruin the output stay in float: "
        f"{listing(kept, 3)}. Pass samples with --data, which show how many bits they need."
    ]


def _floats(value: ir.Value) -> Array | None:
    array = constant(value)
    return array if array is not None and array.dtype.name == "bfloat16" else float_constant(value)


def _uses(value: ir.Value, rank: int, transposed: bool = False) -> Iterator[Use]:
    for node, position in value.uses():
        swaps = is_op(node, "Transpose") and rank == 2
        if swaps or is_op(node, "Identity", "Cast"):
            swaps &= tuple(node.attributes.get_ints("perm") or (1, 0)) == (1, 0)
            yield from _uses(node.outputs[0], rank, transposed != swaps)
        else:
            yield Use(node, position, transposed)


def _unfit(array: Array, uses: Sequence[Use]) -> str | None:
    """What rules a codebook out, whatever the flags."""
    if array.dtype.name == "bfloat16":
        return "bfloat16 is not supported"
    low, high = float(array.min()), float(array.max())
    biased = high < _MOST_MASK_BIAS and any(map(_masks, uses))
    if low <= SENTINEL and (biased or is_mask(array)):
        return "a mask"
    if (low, high) == (0, 1) and not any(map(_is_weight, uses)) and np.isin(array, (0, 1)).all():
        return "a mask"
    if not -_FLOAT32_MAX <= low <= high <= _FLOAT32_MAX:
        return "holds NaN, infinity or values beyond float32"
    for node, position, _ in uses:
        known = operator(node)
        setting = known.data is not None and position not in (*known.data, known.bias)
        if (setting and known.role is not Role.RECURRENT) or is_op(node, "Range", "OneHot"):
            return f"a parameter of {node.op_type}"
    return None


def _too_small(array: Array, uses: Sequence[Use], small: float) -> str | None:
    is_vector = max(array.shape) == array.size and not any(map(_is_weight, uses))
    return "a bias or scale, too small to matter" if is_vector and array.nbytes < small else None


def _masks(use: Use) -> bool:
    """Whether a sentinel can get from this use to a Softmax unchanged."""
    return not _is_weight(use) and use.position != operator(use.node).bias


def _is_weight(use: Use) -> bool:
    recurrent = role(use.node) is Role.RECURRENT and use.position in (1, 2)
    return recurrent or (multiplies(use.node) and use.position < 2)


@dataclass(frozen=True)
class WeightSite:
    """A weight's place in the model."""

    weight: Weight
    view: WeightLayout
    uses: tuple[Use, ...] = ()
    """The layers whose inputs can be observed. They all see the weight through `view`."""
    is_table: bool = False
    """Whether its rows are looked up. A table has `uses` too if it is tied to a head."""


def site_of(weight: Weight, observable: Collection[str]) -> WeightSite:
    """Describe a weight's site. `observable` names the tensors that a run can return."""
    view = weight.layout
    alike = [use for use in weight.uses if use.view(view.shape) == view]
    layers = [use for use in alike if not use.looks_up] if len(alike) == len(weight.uses) else []
    observed = tuple(use for use in layers if input_name(use) in observable)
    return WeightSite(weight, view, observed, is_table=any(use.looks_up for use in alike))


def input_name(use: Use) -> str:
    """The tensor that the weight is multiplied with."""
    return name_of(use.node.inputs[1 - use.position])
