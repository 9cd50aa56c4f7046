"""How each weight multiplies its inputs."""

from collections.abc import Collection
from dataclasses import dataclass

from qanalyze.graph.operators import Role, role
from qanalyze.graph.traverse import name_of
from qanalyze.graph.weight_layout import MatrixView, matrix_view
from qanalyze.search.compression.weights import Use, Weight


@dataclass(frozen=True)
class WeightSite:
    """A weight's place in the model."""

    weight: Weight
    view: MatrixView
    uses: tuple[Use, ...] = ()
    """The products whose inputs can be observed. They all see the weight through `view`."""
    is_table: bool = False
    """Its rows are looked up. All are treated alike, as other data will look up other rows."""


def site_of(weight: Weight, observable: Collection[str]) -> WeightSite:
    """Work out a weight's view. `observable` names the tensors that a run can hand out."""
    shape = weight.array.shape
    views = [matrix_view(use.node, use.position, shape, use.transposed) for use in weight.uses]
    for use, view in zip(weight.uses, views, strict=True):
        if view is not None and role(use.node) is Role.LOOKUP:
            return WeightSite(weight, view, is_table=True)
    view = next(filter(None, views), None)
    if view is None:
        return WeightSite(weight, MatrixView(shape, True, leading=max(len(shape) - 1, 1)))
    if any(other != view for other in views):
        return WeightSite(weight, view)
    return WeightSite(
        weight, view, tuple(use for use in weight.uses if input_name(use) in observable)
    )


def input_name(use: Use) -> str:
    """The tensor that the weight is multiplied with."""
    return name_of(use.node.inputs[1 - use.position])
