"""Finding the convolutional trunk: the nodes that can run in integers from end to end."""

from collections.abc import Callable, Sequence

import onnx_ir as ir

from qanalyze.graph.operators import Role, data_inputs, is_op, operator, role
from qanalyze.rewrite.fusion import Unit

_FORMULA_STEPS = (Role.ELEMENTWISE, Role.REDUCE, Role.RESHAPE, Role.MOVE)


def find_trunk(units: Sequence[Unit], varies: Callable[[ir.Value], bool]) -> set[str]:
    """The convolutions, residual Adds, Concats and pools that lie between convolutions.

    A product that only such nodes and changes of layout lead to, as a classifier's last layer,
    also ends such a stretch. `varies` is true for the float activations.
    """
    links = _links(units, varies)
    behind: set[ir.Value] = set()
    for unit in units:
        kind = role(unit.head)
        passes = kind is not Role.PRODUCT and not behind.isdisjoint(unit.head.inputs)
        if kind is Role.CONVOLUTION or passes:
            behind.update(filter(varies, unit.outputs))
    convolved: set[ir.Value | None] = set()
    multiplied: set[ir.Value | None] = set()
    trunk = set()
    for unit in reversed(units):
        kind, outputs = role(unit.head), [value for value in unit.outputs if varies(value)]
        to_convolution = not convolved.isdisjoint(outputs)
        to_product = not multiplied.isdisjoint(outputs)
        if kind is Role.CONVOLUTION or to_convolution:
            convolved.update(unit.head.inputs)
        passes = unit.name in links or operator(unit.head).keeps_scale
        if kind is Role.PRODUCT or (passes and to_product):
            multiplied.update(unit.head.inputs)
        member = kind is Role.CONVOLUTION or (unit.name in links and behind.intersection(outputs))
        if member and (to_convolution or to_product):
            trunk.add(unit.name)
    return trunk


def _links(units: Sequence[Unit], varies: Callable[[ir.Value], bool]) -> set[str]:
    """Pools, and the Adds and Concats that join activations.

    An Add whose sides both derive from one tensor is a step of a formula, as in a decomposed GELU
    or normalisation.
    """
    origin: dict[ir.Value, ir.Value] = {}
    links = set()
    for unit in units:
        kind = role(unit.head)
        sources = [value for _, value in data_inputs(unit.head)]
        origins = {origin.get(value, value) for value in sources if varies(value)}
        if kind in _FORMULA_STEPS and len(origins) == 1:
            origin.update(dict.fromkeys(unit.outputs, origins.pop()))
        elif all(map(varies, sources)) and (
            kind in (Role.POOL, Role.JOIN) or is_op(unit.head, "Add")
        ):
            links.add(unit.name)
    return links
