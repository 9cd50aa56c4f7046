"""Unrolling an LSTM, a GRU or an RNN whose sequence has a fixed length.

One Gemm applies the input weights to all the time steps. Each step then has a Gemm of its own for
the hidden state, and the nodes of the gates.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from qanalyze.graph.operators import is_op, rearranges
from qanalyze.graph.traverse import input_at
from qanalyze.graph.weights import constant, float_constant
from qanalyze.metrics.figures import Array
from qanalyze.rewrite.replacement import Results
from qanalyze.rewrite.substitutes.formula import Formula

_MOST_STEPS = 128
"""Each step adds over ten nodes, and its own rounding error."""
_BIAS, _LENGTHS, _FIRST_STATE, _PEEPHOLES = 3, 4, 5, 7
"""Positions among the node's inputs."""
_ACTIVATIONS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
_State = list[ir.Value]
"""The hidden state, and for an LSTM the cell state after it."""


@dataclass(frozen=True)
class _RecurrentCell:
    """One direction of the node. Each step takes the state, and the input after its weights."""

    node: ir.Node
    new: Formula
    weight: Array
    bias: Array
    """The recurrent ones, with the gates along axis 0 in ONNX's order."""

    def gates(self, value: ir.Value, first: int, count: int = 1) -> ir.Value:
        size = self.weight.shape[1]
        return self.new("Slice", value, [first * size], [(first + count) * size], [1])

    def layer(self, first: int = 0, stop: int | None = None) -> Callable[[ir.Value], ir.Value]:
        """A Gemm with the weights of these gates. All the steps read one copy of them."""
        size = self.weight.shape[1]
        rows = slice(first * size, stop and stop * size)
        weight = self.new.constant("weight", self.weight[rows])
        bias = self.new.constant("bias", self.bias[rows])
        return lambda hidden: self.new("Gemm", hidden, weight, bias, transB=1)


_Step = Callable[[_State, ir.Value], _State]


def _rnn(cell: _RecurrentCell) -> _Step:
    new, layer = cell.new, cell.layer()
    return lambda state, x: [new("Tanh", new("Add", x, layer(state[0])))]


def _lstm(cell: _RecurrentCell) -> _Step:
    new, layer = cell.new, cell.layer()

    def step(state: _State, x: ir.Value) -> _State:
        hidden, memory = state
        total = new("Add", x, layer(hidden))
        opened = new("Sigmoid", cell.gates(total, 0, 3))
        input_gate, output_gate, forget_gate = (cell.gates(opened, at) for at in range(3))
        update = new("Mul", input_gate, new("Tanh", cell.gates(total, 3)))
        memory = new("Add", new("Mul", forget_gate, memory), update)
        return [new("Mul", output_gate, new("Tanh", memory)), memory]

    return step


def _gru(cell: _RecurrentCell) -> _Step:
    new, gate_layer, candidate_layer = cell.new, cell.layer(0, 2), cell.layer(2)

    def step(state: _State, x: ir.Value) -> _State:
        (hidden,) = state
        opened = new("Sigmoid", new("Add", cell.gates(x, 0, 2), gate_layer(hidden)))
        update_gate, reset_gate = cell.gates(opened, 0), cell.gates(opened, 1)
        if cell.node.attributes.get_int("linear_before_reset", 0):
            recalled = new("Mul", reset_gate, candidate_layer(hidden))
        else:
            recalled = candidate_layer(new("Mul", reset_gate, hidden))
        candidate = new("Tanh", new("Add", cell.gates(x, 2), recalled))
        return [new("Add", candidate, new("Mul", update_gate, new("Sub", hidden, candidate)))]

    return step


_STEPS = {"RNN": _rnn, "GRU": _gru, "LSTM": _lstm}


def _is_plain(node: ir.Node) -> bool:
    """Whether it has the usual activations, and none of the rarely used options."""
    usual = _ACTIVATIONS[node.op_type]
    return (
        list(node.attributes.get_strings("activations", usual)) in (usual, usual * 2)
        and "clip" not in node.attributes
        and not any(node.attributes.get_int(key, 0) for key in ("layout", "input_forget"))
        and not any(input_at(node, index) for index in (_LENGTHS, _PEEPHOLES))
    )


def _is_zero(value: ir.Value | None) -> bool:
    """Exporters make a first state of zeros from the batch size, in several ways."""
    if value is None:
        return True
    if (array := constant(value)) is not None:
        return not array.any()
    node = value.producer()
    if node is not None and is_op(node, "ConstantOfShape"):
        filler = node.attributes.get_tensor("value")
        return filler is None or not filler.numpy().any()
    is_moved = node is not None and rearranges(node) and not is_op(node, "Concat", "Pad")
    return node is not None and is_moved and _is_zero(node.inputs[0])


def _first_state(node: ir.Node, new: Formula, direction: int, weight: Array) -> _State:
    state = []
    for index in range(2 if is_op(node, "LSTM") else 1):
        given = input_at(node, _FIRST_STATE + index)
        if _is_zero(given):  # one row serves for a batch of any size
            state.append(new.constant("zeros", np.zeros_like(weight[:1])))
        else:
            state.append(new("Gather", given, np.array(direction, np.int64)))
    return state


def _joined(new: Formula, values: list[ir.Value], axis: int) -> ir.Value:
    return new("Concat", *values, axis=axis) if len(values) > 1 else values[0]


def _unrolled(node: ir.Node, new: Formula) -> Results:
    x, given_bias = node.inputs[0], input_at(node, _BIAS)
    weights, recurrent = float_constant(node.inputs[1]), float_constant(node.inputs[2])
    steps = shape[0] if (shape := new.shape(x)) else None
    if weights is None or recurrent is None or not _is_plain(node):
        return None
    directions, width, size = recurrent.shape
    zeros = np.zeros((directions, 2 * width), weights.dtype)
    biases = zeros if given_bias is None else float_constant(given_bias)
    if biases is None or not isinstance(steps, int) or not 0 < steps <= _MOST_STEPS:
        return None
    rows, sequences, last_states = new("Reshape", x, [-1, weights.shape[2]]), [], []
    for direction in range(directions):
        input_bias, recurrent_bias = np.split(biases[direction], 2)
        projected = new("Gemm", rows, weights[direction], input_bias, transB=1)
        projected = new("Reshape", projected, [steps, -1, width])
        step = _STEPS[node.op_type](_RecurrentCell(node, new, recurrent[direction], recurrent_bias))
        state, hidden = _first_state(node, new, direction, recurrent[direction]), {}
        is_backward = direction == 1 or node.attributes.get_string("direction") == "reverse"
        for time in reversed(range(steps)) if is_backward else range(steps):
            state = step(state, new("Gather", projected, np.array(time, np.int64)))
            hidden[time] = state[0]
        sequence = _joined(new, [hidden[time] for time in range(steps)], 0)
        sequences.append(new("Reshape", sequence, [steps, 1, -1, size]))
        last_states.append([new("Reshape", part, [1, -1, size]) for part in state])
    ends = (_joined(new, list(parts), 0) for parts in zip(*last_states, strict=True))
    return [_joined(new, sequences, 1), *ends]


SUBSTITUTES = dict.fromkeys(_STEPS, _unrolled)
