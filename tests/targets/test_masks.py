"""Lowering softens the masks of a Softmax, and no other constant."""

import numpy as np
import onnx_ir as ir
import pytest

import qanalyze
from qanalyze.context.model import ModelContext
from tests import kit
from tests.kit import node, normal

INPUTS = {"x": ["n", 8], "mask": ["n", 8], "distance": ["n", 8]}
KEPT = np.float32([[1] * 8] + [[1] * 5 + [0] * 3] * 11)
DATA = {"x": normal(12, 8), "mask": KEPT, "distance": np.abs(normal(12, 8, seed=2)) / 1e4}
WEIGHTS = {"w": normal(8, 8, seed=1) / 2, "low": np.float32(-1e4), "one": np.float32(1)}
WEIGHTS |= {"zero": np.float32(0), "sixteen": np.float32(16)}
ADDED = [node("Sub", "one mask", "off"), node("Mul", "off low", "m"), node("Add", "h m", "s")]
FILLED = [node("Equal", "mask zero", "off"), node("Where", "off low h", "s")]
SOFTMAX = node("Softmax", "s", "y")


def model_of(nodes, outputs="y"):
    return kit.model([node("MatMul", "x w", "h"), *nodes], INPUTS, outputs, WEIGHTS)


def lowered(model, data=DATA):
    return ModelContext(model, data, {"target": "full-int8"})


@pytest.mark.parametrize(
    "nodes",
    [
        [*ADDED, SOFTMAX],
        [*FILLED, SOFTMAX],
        [*ADDED, node("Max", "s low", "bounded"), node("Softmax", "bounded", "y")],
        [*ADDED, node("Div", "s sixteen", "scaled"), node("Softmax", "scaled", "y")],
    ],
    ids=["added", "filled", "bounded", "scaled afterwards"],
)
def test_a_mask_is_softened_and_still_masks(nodes):
    model = model_of(nodes)
    assert kit.output_qsnr(model, ir.to_proto(lowered(model).nested), DATA) > 100
    result = qanalyze.quantize(model, DATA, target="full-int8", quick=True)
    assert kit.output_qsnr(model, result.model, DATA) > 15


@pytest.mark.parametrize(
    ("nodes", "outputs"),
    [
        ([node("Clip", "h low", "s"), SOFTMAX], "y"),
        ([node("Max", "h low", "s"), SOFTMAX], "y"),
        ([node("Mul", "h low", "s"), SOFTMAX], "y"),
        ([node("Mul", "distance low", "m"), node("Add", "h m", "s"), SOFTMAX], "y"),
        ([*ADDED[:2], node("Sub", "h m", "s"), SOFTMAX], "y"),
        ([node("Equal", "x low", "missing"), node("Where", "missing zero h", "y")], "y"),
        ([*FILLED, node("LogSoftmax", "s", "y")], "y"),
        ([*FILLED, node("MatMul", "s w", "t"), node("Softmax", "t", "y")], "y"),
        ([*FILLED, SOFTMAX], "y s"),
    ],
)
def test_any_other_low_constant_stays(nodes, outputs):
    stored = lowered(model_of(nodes, outputs)).nested.graph.initializers
    assert stored["low"].const_value.numpy() == -1e4
    assert not any((value.const_value.numpy() == -50).any() for value in stored.values())


def test_a_constant_with_two_uses_is_softened_only_as_the_mask():
    model = model_of([*FILLED, SOFTMAX, node("Clip", "x low", "z")], "y z")
    changed, loud = ir.to_proto(lowered(model).nested), DATA | {"x": DATA["x"] * 500}
    assert kit.output_qsnr(model, changed, loud, "z") == np.inf
    assert kit.flat(kit.tensors(changed, DATA, ["s"])["s"]).min() == -50


def test_the_context_names_what_must_be_compared_with_the_users_model():
    model = model_of([*FILLED, SOFTMAX])
    context, loud = lowered(model), DATA | {"x": DATA["x"] * 500}
    assert (context.lowered_tensors, context.softened_tensors) == ({"h", "off", "y"}, {"s"})
    assert kit.output_qsnr(model, ir.to_proto(context.original), loud) == np.inf
    assert ModelContext(model, DATA).lowered_tensors == set()
