"""The operators that a chip lacks are replaced by others that compute the same."""

import numpy as np
import onnx_ir as ir
import pytest
from onnx.reference import ReferenceEvaluator

import qanalyze
from qanalyze.context.model import ModelContext
from qanalyze.errors import ModelError
from qanalyze.recipes.targets import TARGETS
from tests import kit
from tests.kit import node, normal
from tests.targets.test_vendors import needs

IMAGE, SEQUENCE = (2, 4, 3, 5), (3, 2, 5)
GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def single(op, *constants, shape=IMAGE, opset=17, outputs="y", **attributes):
    """`op` on the input x and these constants. A string names another input, or leaves one out."""
    names = [c if isinstance(c, str) else f"c{at}" for at, c in enumerate(constants)]
    weights = {n: c for n, c in zip(names, constants, strict=True) if not isinstance(c, str)}
    nodes = [node(op, ["x", *names], outputs, **attributes)]
    return kit.model(nodes, {"x": list(shape)}, outputs, weights, opset, 10)


def recurrent(op, *more, directions=1, **options):
    rows = 4 * GATES[op]
    shapes = (directions, rows, 5), (directions, rows, 4), (directions, 2 * rows)
    weights = (normal(*shape, seed=seed, scale=0.4) for seed, shape in enumerate(shapes))
    options = {"shape": SEQUENCE, "outputs": "y h c" if op == "LSTM" else "y h"} | options
    return single(op, *weights, *more, hidden_size=4, **options)


def of_unknown_rank(op, *constants):
    """ONNX cannot infer the rank after a Squeeze of an open shape."""
    model = single(op, *constants, shape=("n", 4, 3, 5))
    model.graph.node[0].input[0] = "squeezed"
    model.graph.node.insert(0, node("Squeeze", "x", "squeezed"))
    return model


GAMMA, BETA, BOTH_WAYS = normal(4), normal(4, seed=1), {"direction": "bidirectional"}
MODELS = {
    **{op: single(op) for op in ("Neg", "Reciprocal", "Softplus", "Softsign", "Selu")},
    "Mish": single("Mish", opset=18),
    "Swish": single("Swish", alpha=1.7, opset=24),
    "Celu": single("Celu", alpha=0.5),
    "Mean": single("Mean", "x", normal(5)),
    "Sum of one": single("Sum"),
    "cube": single("Pow", np.float32([3])),
    "ReduceL1": single("ReduceL1", axes=[1], keepdims=0),
    "ReduceL2": single("ReduceL2", np.array([-1, 1]), opset=18),
    "ReduceSumSquare": single("ReduceSumSquare", opset=11),
    "LayerNorm": single("LayerNormalization", normal(3, 5), normal(3, 5, seed=1), axis=2),
    "RMSNorm": single("RMSNormalization", normal(5), epsilon=0.1, opset=23),
    "InstanceNorm": single("InstanceNormalization", GAMMA, BETA),
    "InstanceNorm of any rank": of_unknown_rank("InstanceNormalization", GAMMA, BETA),
    "BatchNorm of any rank": of_unknown_rank("BatchNormalization", GAMMA, BETA, BETA, GAMMA**2),
    "GroupNorm": single("GroupNormalization", GAMMA, BETA, num_groups=2, opset=21),
    "old GroupNorm": single("GroupNormalization", GAMMA[:2], BETA[:2], num_groups=2, opset=18),
    "RNN": recurrent("RNN", direction="reverse"),
    "GRU": recurrent("GRU", opset=9),
    "PyTorch's GRU": recurrent("GRU", directions=2, linear_before_reset=1, **BOTH_WAYS),
    "LSTM": recurrent("LSTM", shape=(3, "n", 5), outputs="y"),
    "LSTM with states": recurrent("LSTM", "", *normal(2, 2, 2, 4), directions=2, **BOTH_WAYS),
}


def feed_for(model, seed=0):
    dims = model.graph.input[0].type.tensor_type.shape.dim
    return {"x": normal(*(dim.dim_value or 2 for dim in dims), seed=seed, scale=2)}


@pytest.mark.parametrize("name", MODELS)
def test_the_lowered_model_computes_the_same_with_the_targets_operators(name):
    model, feed = MODELS[name], feed_for(MODELS[name])
    lowered = ir.to_proto(ModelContext(model, None, {"target": "full-int8"}).nested)
    assert set(kit.op_types(lowered)) <= {*TARGETS["full-int8"].operators, "Shape", "Identity"}
    original = ReferenceEvaluator(model) if name == "Swish" else kit.session(model)
    found = kit.session(lowered).run(None, feed)
    for expected, values in zip(original.run(None, feed), found, strict=True):
        assert values.shape == expected.shape
        assert kit.qsnr(expected, values) > 100


@pytest.mark.parametrize(
    ("name", "target"),
    [
        *((name, "full-int8") for name in ("Mish", "LayerNorm", "GroupNorm", "PyTorch's GRU")),
        *(("LSTM", target) for target in ("full-int8", "qnn")),
        ("Mish", "qnn"),
    ],
)
def test_the_vendors_runtime_runs_the_replacement(name, target):
    needs(TARGETS[target].runtime)
    data = [feed_for(MODELS[name], seed) for seed in range(8)]
    options = {"calib": data, "target": target, "plain": True, "quick": True}
    verdict = qanalyze.quantize(MODELS[name], data[:4], **options).verdict
    assert verdict.device.runtime is not None
    assert verdict.qsnr > 20


def test_a_first_state_of_zeros_may_be_made_from_the_batch_size():
    model = recurrent("GRU", "", "first", shape=(3, "n", 5))
    sizes = kit.model([], {}, {}, {"one": np.array([1]), "four": np.array([4])})
    model.graph.initializer.extend(sizes.graph.initializer)
    model.graph.node.insert(0, node("ConstantOfShape", "dims", "first"))
    model.graph.node.insert(0, node("Concat", "one n four", "dims", axis=0))
    model.graph.node.insert(0, node("Shape", "x", "n", start=1, end=2))
    result = kit.plain_quantize(model, [feed_for(model)], target="full-int8")
    assert qanalyze.check(result.model, target="full-int8").passed
    weights = [array for array in kit.stored(result.model).values() if array.shape == (8, 4)]
    assert len(weights) == 1, "the time steps share their weights"


@pytest.mark.parametrize(
    "options",
    [{"shape": ("t", 2, 5)}, {"shape": (129, 2, 5)}, {"clip": 1.0}, {"activations": ["Relu"] * 2}],
)
def test_what_cannot_be_unrolled_is_refused_by_name(options):
    model = recurrent("GRU", **options)
    with pytest.raises(ModelError, match=r"has no GRU \('n_y'\)"):
        kit.plain_quantize(model, [feed_for(model)], target="full-int8")
