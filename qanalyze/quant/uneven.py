"""Finding the Concats whose operands differ too much in range to share an 8-bit scale.

Joined with boxes of up to 640 pixels, a score from 0 to 1 would have less than one step.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import onnx_ir as ir

from qanalyze.graph.operators import data_inputs
from qanalyze.graph.traverse import name_of
from qanalyze.graph.weights import float_constant
from qanalyze.recipes.formats import FLOAT, Format
from qanalyze.recipes.recipe import Range
from qanalyze.recipes.targets import Target

_MOST_RATIO = 4.0
"""The limit on the joined range over the narrowest operand's. At 4, that loses two of eight
bits."""

_Bounds = tuple[float, float]


def uneven_joins(nodes: Sequence[ir.Node], ranges: Mapping[str, Range]) -> list[str]:
    """The names of the nodes whose result holds operands of very different ranges.

    `nodes` must be in graph order, and only join or move values. Nested Concats are judged by the
    operands of the innermost ones.
    """
    parts: dict[ir.Value, set[_Bounds]] = {}
    found = []
    for node in nodes:
        held = {
            bounds
            for _, value in data_inputs(node)
            for bounds in parts.get(value) or _bounds(value, ranges)
        }
        parts.update(dict.fromkeys(node.outputs, held))
        if held:
            lows, highs = zip(*held, strict=True)
            if max(highs) - min(lows) > _MOST_RATIO * min(high - low for low, high in held):
                found.append(name_of(node))
    return found


def _bounds(value: ir.Value, ranges: Mapping[str, Range]) -> list[_Bounds]:
    """A tensor's unclipped range, including zero.

    It is empty for all zeros, which fit any scale.
    """
    low = high = 0.0
    if (array := float_constant(value)) is not None and array.size:
        low, high = float(array.min()), float(array.max())
    elif (known := ranges.get(name_of(value))) is not None:
        low, high = known.seen or (known.low, known.high)
    return [(min(low, 0), max(high, 0))] if low or high else []


def joining_format(format: Format, target: Target) -> Format:
    """The format for an uneven Concat where other nodes have `format`: 16 bits, or float."""
    if not format.is_static_int or format.bits > 8:
        return format
    return replace(format, bits=16) if target.joins_in_16_bits else FLOAT
