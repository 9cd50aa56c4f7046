"""What full-int8 does for LiteRT without having it: lowering, the ONNX form, and the refusals."""

from collections import Counter

import numpy as np
import pytest

import qanalyze
from qanalyze.errors import ModelError, OptionError
from tests import kit
from tests.kit import node, normal

pytestmark = pytest.mark.usefixtures("without_vendors")
DATA = {"x": normal(4, 2, 4, 4)}


def quantized(nodes, weights, opset=17):
    model = kit.model(nodes, {"x": [1, 2, 4, 4]}, "y", weights, opset)
    result = kit.plain_quantize(model, DATA, target="full-int8")
    assert kit.output_qsnr(model, result.model, DATA) > 25
    return model, result


def computing(result):
    return [n.op_type for n in result.model.graph.node if not n.op_type.endswith("Linear")]


def test_a_norm_is_folded_through_an_add_or_else_becomes_a_conv():
    nodes = [
        node("ConvTranspose", "x w", "up", strides=[2, 2]),
        node("Add", "up b", "biased"),
        node("BatchNormalization", "biased g g g v", "folded"),
        node("Tanh", "folded", "bent"),
        node("BatchNormalization", "bent g g g v", "y"),
    ]
    weights = {"w": normal(2, 3, 2, 2), "b": normal(1, 3, 1, 1), "g": normal(3)}
    _, result = quantized(nodes, weights | {"v": np.array([1, 2, 3], np.float32)})
    assert computing(result) == ["ConvTranspose", "Tanh", "Conv"]


def test_an_old_softmax_over_several_axes_is_wrapped_whole():
    _, result = quantized([node("Softmax", "x", "y", axis=2)], {}, opset=11)
    assert qanalyze.check(result.model, target="full-int8").passed


def test_the_pairs_are_plain_but_an_older_recipe_gives_what_it_gave():
    nodes = [node("Conv", "x w", "c"), node("Relu", "c", "r"), node("Add", "r x", "y")]
    model, result = quantized(nodes, {"w": normal(2, 2, 1, 1)})
    older = kit.quick_quantize(model, recipe=result.to_dict()["recipe"] | {"edition": 2})
    assert (computing(result), computing(older)) == (["Conv", "Add"], ["Conv", "Relu", "Add"])
    graph = result.model.graph
    readers = Counter(name for item in graph.node for name in item.input)
    assert max(readers[item.output[0]] for item in graph.node) == 1
    outputs = (kit.tensors(made.model, DATA, ["y"])["y"] for made in (result, older))
    assert np.array_equal(*outputs)


def test_a_hard_sigmoid_is_spelt_out_with_the_same_integers():
    model, result = quantized([node("HardSigmoid", "x", "y", alpha=0.37, beta=0.4)], {})
    older = kit.quick_quantize(model, recipe=result.to_dict()["recipe"] | {"edition": 2})
    assert (computing(result), computing(older)) == (["Add", "Mul"], ["HardSigmoid"])
    assert np.array_equal(*(kit.tensors(r.model, DATA, ["y"])["y"] for r in (result, older)))


def test_what_tflite_micro_lacks_is_named():
    _, result = quantized([node("Tanh", "x", "t"), node("Exp", "t", "y")], {})
    for notes in (result.notes, qanalyze.check(result.model, target="full-int8").notes):
        (note,) = (note for note in notes if "TFLite Micro" in note)
        assert note.endswith("Exp ('n_y').")


def test_tflite_micro_slices_at_most_four_axes():
    limits = {name: np.array([at]) for name, at in (("start", 1), ("end", 2), ("axis", 2))}
    for shape, is_named in (([1, 2, 2, 2, 2], False), ([2, 2, 2, 2, 2], True)):
        model = kit.model([node("Slice", "x start end axis", "y")], {"x": shape}, "y", limits)
        notes = qanalyze.check(model, target="full-int8").notes
        assert any("TFLite Micro" in note for note in notes) == is_named


@pytest.mark.parametrize(("target", "fix"), [("full-int8", "[litert]"), ("cpu", "full-int8")])
def test_a_tflite_file_needs_the_extra_and_the_target(target, fix, run, samples, tmp_path):
    out = tmp_path / "model.tflite"
    # The data is not there, so this error must come before any is read.
    words = samples / "digits_mlp.onnx", "--data", tmp_path / "absent.npz", "--target", target
    outcome = run("quantize", *words, "-o", out)
    assert (outcome.exit_code, fix in outcome.stderr) == (2, True)
    with pytest.raises(OptionError, match="LiteRT"):
        kit.plain_quantize(kit.dense(), normal(4, 16), target=target).save(out)
    assert not out.exists()


def test_a_shape_is_computed_in_the_models_own_opset():
    """`x.view(x.size(0), -1)`. An Unsqueeze has its axes as an attribute only before opset 13."""
    nodes = [
        node("Shape", "x", "dims"),
        node("Gather", "dims zero", "batch"),
        node("Unsqueeze", "batch", "first", axes=[0]),
        node("Concat", "first rest", "flat", axis=0),
        node("Reshape", "x flat", "y"),
    ]
    _, result = quantized(nodes, {"zero": np.array(0), "rest": np.array([-1])}, opset=11)
    assert [row.shape for row in result.tflite] == [[1, 2, 4, 4], [1, 32]]


def squeeze_if_one(axis):
    """PyTorch's export of `x.squeeze(axis)`, on an input whose batch is open."""
    branches = {
        "then_branch": kit.graph([node("Squeeze", "x axes", "fewer")], {}, "fewer"),
        "else_branch": kit.graph([node("Identity", "x", "same")], {}, "same"),
    }
    nodes = [
        node("Shape", "x", "dims"),
        node("Gather", "dims axes", "size"),
        node("Equal", "size one", "is_one"),
        node("If", "is_one", "squeezed", **branches),
        node("Tanh", "squeezed", "y"),
    ]
    weights = {"axes": np.array([axis]), "one": np.array([1])}
    return kit.model(nodes, {"x": ["n", 1, 4]}, "y", weights)


@pytest.mark.parametrize("axis", [1, -2])
def test_an_if_on_a_fixed_size_is_replaced_by_its_branch(axis):
    result = kit.plain_quantize(squeeze_if_one(axis), normal(4, 1, 4), target="full-int8")
    assert result.tflite[-1].shape == [1, 4]


def test_an_if_on_an_open_size_is_refused():
    with pytest.raises(ModelError, match="has no If"):
        kit.plain_quantize(squeeze_if_one(0), normal(4, 1, 4), target="full-int8")
