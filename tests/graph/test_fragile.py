"""Which weights the graph shows to be fragile, and which ordinary ones it leaves alone."""

import numpy as np
import onnx_ir as ir
import pytest

from qanalyze.graph.fragile import sensitive_constants, uneven_layers
from tests import kit
from tests.kit import node, normal

UNITS = np.geomspace(1e-2, 1e3, 32).astype(np.float32)
EVEN = normal(32, 32, seed=1)


def graph_of(steps, **weights):
    """`steps` has the form "MatMul x w > p; Sin p > y"."""
    nodes = []
    for step in steps.split("; "):
        (op, *inputs), output = step.split(" > ")[0].split(), step.split(" > ")[1]
        nodes.append(node(op, inputs, output))
    weights = {"w": EVEN, "v": EVEN, "row": EVEN[0], "one": np.float32(1)} | weights
    inputs = {"x": ["n", 32], "ids": (np.int64, ["n"])}
    return ir.from_proto(kit.model(nodes, inputs, "y", weights)).graph


@pytest.mark.parametrize(
    ("steps", "wanted"),
    [
        ("Mul x row > p; Flatten p > q; Cos q > y", {"row": "Cos"}),
        ("Gather w ids > p; Abs p > q; Log q > y", {"w": "Log"}),
        ("Gather w ids > p; Sin p > s; Cos p > c; Mul s c > y", {"w": "Sin"}),
        ("MatMul x v > h; MatMul h w > p; Add p row > q; Sin q > y", {"w": "Sin", "row": "Sin"}),
        ("Transpose w > t; MatMul x t > p; Exp p > y", {"w": "Exp"}),
        ("Sqrt row > s; Div x s > y", {"row": "Div"}),
        ("MatMul x w > p; Sin p > s; Add s x > y", {"w": "Sin"}),
    ],
)
def test_a_constant_that_feeds_a_sensitive_operator_is_found(steps, wanted):
    assert sensitive_constants(graph_of(steps)) == wanted


@pytest.mark.parametrize(
    "rest",
    [
        "Softmax p > q; Log q > y",
        "Sigmoid p > q; Log q > y",
        "Exp p > e; ReduceSum e > s; Div e s > y",
        "Exp p > e; Add e one > s; Log s > y",
        "Neg p > m; Exp m > e; Add one e > s; Div p s > y",
        "Abs p > a; Add a one > s; Div p s > y",
        "Mul p row > a; Sin a > s; Mul s s > q; Mul q row > r; Add p r > y",
        "Div p one > y",
        "Exp p > y",
    ],
    ids=["softmax", "sigmoid", "spelled", "softplus", "silu", "softsign", "snake", "over", "boxes"],
)
def test_an_ordinary_layer_is_not(rest):
    assert sensitive_constants(graph_of(f"MatMul x v > h; MatMul h w > p; {rest}")).keys() <= {
        "one",
        "row",
    }


def test_a_first_layer_before_a_spelled_out_softmax_is_not():
    assert not sensitive_constants(graph_of("MatMul x w > p; Exp p > e; ReduceSum e > y"))


@pytest.mark.parametrize(
    ("steps", "first", "wanted"),
    [
        ("MatMul x w > y", EVEN, ["n_y"]),
        ("Sub x one > c; Flatten c > f; Gemm f w > y", EVEN, ["n_y"]),
        ("MatMul x v > h; Relu h > r; MatMul r w > y", EVEN * UNITS, ["n_y"]),
        ("MatMul x v > h; Relu h > r; MatMul r w > y", EVEN, []),
    ],
    ids=["raw", "shifted", "made large", "of little use"],
)
def test_small_rows_count_where_their_inputs_may_be_large(steps, first, wanted):
    found = uneven_layers(graph_of(steps, v=first, w=EVEN / UNITS[:, None]))
    assert [layer.name for layer in found] == wanted


@pytest.mark.parametrize(
    "weight", [EVEN * UNITS, EVEN * (UNITS > 1)[:, None] + np.float32(1e-20), EVEN[:, :1]]
)
def test_uneven_outputs_dead_inputs_and_a_single_output_are_ordinary(weight):
    assert not uneven_layers(graph_of("MatMul x w > y", w=weight))
