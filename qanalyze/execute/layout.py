"""Following the channel, batch and token axes of each tensor through a graph."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import onnx_ir as ir

from qanalyze.graph.operators import Role, is_op, role
from qanalyze.graph.traverse import input_at, name_of
from qanalyze.graph.weights import constant

Shape = tuple[int, ...]


class Mark(NamedTuple):
    """Says that an axis runs over samples or tokens.

    Index i along `axis` belongs to sample n = (i // step) % size, or to token `start` + n.
    """

    axis: int
    size: int
    token: bool
    step: int = 1
    start: int = 0


class Layout(NamedTuple):
    """What is known about the axes of one tensor."""

    shape: Shape
    channel: int | None = None
    marks: tuple[Mark, ...] = ()


def usual_channel(shape: Shape) -> int | None:
    """Guess the channel axis: 1 for a channels-first image, and otherwise the last."""
    if len(shape) < 2:
        return None
    return 1 if len(shape) > 3 and not shape[-1] <= 4 < shape[1] else len(shape) - 1


def follow(node: ir.Node, index: int, shape: Shape, known: Mapping[str, Layout]) -> Layout:
    """The layout of a node's output number `index`, from the `known` layouts of its inputs."""
    inputs = [known.get(name_of(value)) for value in node.inputs]
    if is_op(node, "Shape", "Size") or not any(inputs):
        return Layout(shape)
    rule = _transposed if is_op(node, "Transpose") else _RULES.get(role(node), _leading)
    _, channel, marks = rule(node, inputs, shape)
    if role(node) is Role.RECURRENT and index:  # a final state has no time axis
        marks = tuple(m._replace(axis=1) for m in (inputs[0] or Layout(())).marks if m.axis == 1)
    if is_op(node, "BatchNormalization", "InstanceNormalization", "GroupNormalization"):
        channel = 1
    elif node.op_type.endswith(("LayerNormalization", "RMSNormalization")):
        channel = len(shape) - 1
    fits = (m for m in marks if 0 <= m.axis < len(shape) and shape[m.axis] % (m.size * m.step) == 0)
    if channel is not None and not 0 <= channel < len(shape):
        channel = None
    return Layout(shape, channel, tuple(dict.fromkeys(fits)))


Inputs = list[Layout | None]


def _moved(source: Layout | None, shape: Shape, to: Callable[[int], int | None]) -> Layout:
    """The layout of `source` after each axis has moved to `to(axis)`.

    A mark is dropped if its axis has changed its size.
    """
    if source is None:
        return Layout(shape)
    marks = tuple(
        mark._replace(axis=axis)
        for mark in source.marks
        if (axis := to(mark.axis)) is not None
        and 0 <= axis < len(shape)
        and shape[axis] == source.shape[mark.axis]
    )
    return Layout(shape, None if source.channel is None else to(source.channel), marks)


def _aligned(source: Layout | None, shape: Shape) -> Layout:
    """The layout of `source` after broadcasting, which aligns the last axes."""
    shift = len(shape) - len(source.shape) if source else 0
    return _moved(source, shape, lambda axis: axis + shift)


def _first(node: ir.Node, inputs: Inputs, shape: Shape) -> Layout:
    return _aligned(inputs[0], shape)


def _broadcast(node: ir.Node, inputs: Inputs, shape: Shape) -> Layout:
    sources = sorted(filter(None, inputs), key=lambda source: source.shape != shape)
    moved = [_aligned(source, shape) for source in sources]
    channel = next((layout.channel for layout in moved if layout.channel is not None), None)
    return Layout(shape, channel, tuple(mark for layout in moved for mark in layout.marks))


def _joined(node: ir.Node, inputs: Inputs, shape: Shape) -> Layout:
    joined = _broadcast(node, inputs, shape)
    axis = node.attributes.get_int("axis", 0) % len(shape)
    last = [m for m in (inputs[-1] or Layout(())).marks if m.token and m.axis == axis]
    if last and last[0].step == 1 and last[0].start + last[0].size == shape[axis]:
        # A key-value cache followed by the new tokens covers the whole mask.
        return joined._replace(marks=(*joined.marks, Mark(axis, shape[axis], token=True)))
    return joined


def _transposed(node: ir.Node, inputs: Inputs, shape: Shape) -> Layout:
    order = list(node.attributes.get_ints("perm") or reversed(range(len(shape))))
    return _moved(inputs[0], shape, order.index)


def _reshaped(node: ir.Node, inputs: Inputs, shape: Shape) -> Layout:
    source = inputs[0]
    if source is None or 0 in shape:
        return Layout(shape)
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    marks = []
    for mark in source.marks:
        stride = math.prod(source.shape[mark.axis + 1 :]) * mark.step
        for axis, unit in enumerate(strides):
            if stride % unit == 0 and (unit * shape[axis]) % (stride * mark.size) == 0:
                marks.append(mark._replace(axis=axis, step=stride // unit))
                break
    if source.channel is None:
        return Layout(shape, None, tuple(marks))
    low = math.prod(source.shape[source.channel + 1 :])
    high = low * source.shape[source.channel]
    # If the channel axis was split, take its innermost part if it was the last axis, and
    # otherwise its outermost part.
    over = [a for a, unit in enumerate(strides) if max(unit, low) < min(unit * shape[a], high)]
    over = over or [a for a, unit in enumerate(strides) if (unit, shape[a]) == (low, 1)][-1:]
    return Layout(shape, (over[-1] if low == 1 else over[0]) if over else None, tuple(marks))


def _looked_up(node: ir.Node, inputs: Inputs, shape: Shape) -> Layout:
    table, array = inputs[0], constant(node.inputs[0])
    rank = len(table.shape) if table else 2 if array is None else array.ndim
    at = node.attributes.get_int("axis", 0) % max(rank, 1)
    grown = len(shape) - rank
    of_table = _moved(table, shape, lambda a: None if a == at else a if a < at else a + grown)
    picked = _moved(inputs[1], shape, lambda axis: axis + at)
    channel = of_table.channel if table else len(shape) - 1 if rank > 1 else None
    return Layout(shape, channel, of_table.marks + picked.marks)


def _convolved(node: ir.Node, inputs: Inputs, shape: Shape) -> Layout:
    return _moved(inputs[0], shape, lambda axis: None if axis == 1 else axis)._replace(channel=1)


def _multiplied(node: ir.Node, inputs: Inputs, shape: Shape) -> Layout:
    last = len(shape) - 1
    marks: tuple[Mark, ...] = ()
    for side, source in enumerate(inputs[:2]):
        if source is not None and len(source.shape) > 1:
            flipped = node.attributes.get_int("transB" if side else "transA", 0)
            rank = len(source.shape)
            summed = rank - 2 if bool(side) != bool(flipped) else rank - 1
            to = {axis: axis + len(shape) - rank for axis in range(rank - 2)}
            to[2 * rank - 3 - summed] = last if side else last - 1
            other = inputs[1 - side] or constant(node.inputs[1 - side])
            if other is None or len(other.shape) > 1:  # a vector operand removes an axis
                marks += _moved(source, shape, to.get).marks
    weight_first = inputs[0] is None and last > 0
    return Layout(shape, last - 1 if weight_first else last, marks)


def _reduced(node: ir.Node, inputs: Inputs, shape: Shape) -> Layout:
    source = inputs[0]
    if source is None or not source.shape:
        return Layout(shape)
    given = constant(input_at(node, 1))
    axes = node.attributes.get_ints("axes") if given is None else given.reshape(-1).tolist()
    if is_op(node, "ArgMax", "ArgMin"):
        axes = [node.attributes.get_int("axis", 0)]
    gone = {axis % len(source.shape) for axis in axes or ()}
    kept = [axis for axis in range(len(source.shape)) if axis not in gone]
    if len(shape) == len(source.shape):
        return _moved(source, shape, lambda axis: axis if axis in kept else None)
    places = {axis: at for at, axis in enumerate(kept)} if len(kept) == len(shape) else {}
    return _moved(source, shape, places.get)


def _recurrent(node: ir.Node, inputs: Inputs, shape: Shape) -> Layout:
    return _moved(inputs[0], shape, {0: 0, 1: 2}.get)._replace(channel=len(shape) - 1)


def _leading(node: ir.Node, inputs: Inputs, shape: Shape) -> Layout:
    """For an unknown operator, assume that leading axes of unchanged size keep their meaning."""
    source = inputs[0]
    if source is None:
        return Layout(shape)
    return _moved(source, shape, lambda a: a if source.shape[: a + 1] == shape[: a + 1] else None)


_RULES: dict[Role, Callable[[ir.Node, Inputs, Shape], Layout]] = {
    Role.CONVOLUTION: _convolved,
    Role.POOL: _convolved,
    Role.PRODUCT: _multiplied,
    Role.LOOKUP: _looked_up,
    Role.RESHAPE: _reshaped,
    Role.MOVE: _first,
    Role.NORMALIZE: _first,
    Role.JOIN: _joined,
    Role.ELEMENTWISE: _broadcast,
    Role.REDUCE: _reduced,
    Role.RECURRENT: _recurrent,
}
