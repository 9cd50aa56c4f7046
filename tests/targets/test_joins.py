"""Boxes and scores that a Concat packs together keep a scale each."""

import json

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import qanalyze
from qanalyze.recipes.targets import TARGETS
from qanalyze.rewrite.unjoining import bypass_joins
from tests import kit
from tests.kit import node, normal, quick_quantize
from tests.targets.graphs import Qdq

DATA = {"x": normal(12, 3, 8, 8)}
CLASSES = 6


def ints(*values):
    return np.array(values, np.int64)


def levels(box_channels, gain):
    """Two feature maps, each with the convolutions `box0` and `cls0`, or `box1` and `cls1`."""
    weights = {"w0": normal(8, 3, 3, 3) / 4, "w1": normal(8, 8, 1, 1, seed=1) / 2}
    nodes = [node("Conv", "x w0", "c0", pads=[1] * 4), node("Relu", "c0", "f0")]
    nodes += [node("Conv", "f0 w1", "c1", strides=[2, 2]), node("Relu", "c1", "f1")]
    for i in (0, 1):
        weights[f"wb{i}"] = normal(box_channels, 8, 1, 1, seed=i + 2) * gain
        weights[f"wc{i}"] = normal(CLASSES, 8, 1, 1, seed=i + 4) / 3
        nodes += [node("Conv", f"f{i} wb{i}", f"box{i}"), node("Conv", f"f{i} wc{i}", f"cls{i}")]
    return nodes, weights


def nested_head(size=640):
    """As YOLOv5: each level joins its boxes and scores, and then the levels are joined."""
    nodes, weights = levels(4, 0.3)
    weights |= {"size": np.float32(size), "rows": ints(0, 4 + CLASSES, -1)}
    for i in (0, 1):
        nodes += [node("Sigmoid", f"box{i}", f"u{i}"), node("Mul", f"u{i} size", f"pixels{i}")]
        nodes += [node("Sigmoid", f"cls{i}", f"scores{i}")]
        nodes += [node("Concat", f"pixels{i} scores{i}", f"both{i}", axis=1)]
        nodes += [node("Reshape", f"both{i} rows", f"flat{i}")]
    nodes += [node("Concat", "flat0 flat1", "all", axis=2)]
    nodes += [node("Transpose", "all", "y", perm=[0, 2, 1])]
    return kit.model(nodes, {"x": ["n", 3, 8, 8]}, {"y": ["n", 80, 4 + CLASSES]}, weights)


def split_head():
    """As YOLOv8: box and class channels are joined, split, decoded and joined again."""
    nodes, weights = levels(16, 30)
    weights |= {"rows": ints(0, 16 + CLASSES, -1), "sizes": ints(16, CLASSES)}
    weights |= {"decode": normal(4, 16, 1) / 2}
    for i in (0, 1):
        nodes += [node("Concat", f"box{i} cls{i}", f"both{i}", axis=1)]
        nodes += [node("Reshape", f"both{i} rows", f"flat{i}")]
    nodes += [node("Concat", "flat0 flat1", "all", axis=2)]
    nodes += [node("Split", "all sizes", "bins logits", axis=1)]
    nodes += [node("Conv", "bins decode", "pixels"), node("Sigmoid", "logits", "scores")]
    nodes += [node("Concat", "pixels scores", "joined", axis=1)]
    nodes += [node("Transpose", "joined", "y", perm=[0, 2, 1])]
    return kit.model(nodes, {"x": ["n", 3, 8, 8]}, {"y": ["n", 80, 4 + CLASSES]}, weights)


def worst_part(model, quantized, optimized=True):
    """The QSNR of the boxes or of the scores, whichever is lower."""
    x, y = (
        np.concatenate(kit.tensors(one, DATA, ["y"], optimized)["y"]) for one in (model, quantized)
    )
    return min(kit.qsnr(x[..., :4], y[..., :4]), kit.qsnr(x[..., 4:], y[..., 4:]))


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("head", [nested_head, split_head])
def test_boxes_and_scores_both_survive(head, target, plain, tmp_path, without_vendors):
    result = qanalyze.quantize(head(), DATA, target=target, plain=plain, quick=True)
    # Without VNNI, onnxruntime's integer kernels saturate on the weights that other targets allow.
    assert worst_part(head(), result.model, optimized=target == "cpu") > 25
    onnx.checker.check_model(result.model, full_check=True)
    assert plain or qanalyze.check(result.model, target=target).violations == []
    result.recipe.save(tmp_path / "recipe.json")
    assert quick_quantize(head(), recipe=tmp_path / "recipe.json").model == result.model


def test_asking_for_every_concat_spares_such_a_one():
    result = qanalyze.quantize(nested_head(), DATA, ops="default,Concat,Reshape", quick=True)
    assert worst_part(nested_head(), result.model) > 25


def test_full_int8_has_floats_only_after_the_last_arithmetic():
    result = qanalyze.quantize(split_head(), DATA, target="full-int8", quick=True)
    file = Qdq(result.model)
    floats = [
        item.name
        for item in file.operators
        if item.output == ["y"] or file.encoder(item).op_type != "QuantizeLinear"
    ]
    assert floats == ["n_joined", "n_y"]
    assert any("joined in float: 'n_joined'" in note for note in result.notes)
    assert "is not quantized" in " ".join(qanalyze.check(result.model, target="qnn").notes)


def test_check_accepts_no_float_arithmetic_after_the_join():
    model = qanalyze.quantize(nested_head(), DATA, target="full-int8", quick=True).model
    model.graph.node.append(node("Abs", "y", "z"))
    model.graph.output[0].name = "z"
    broken = {v.rule: v.nodes for v in qanalyze.check(model, target="full-int8").violations}
    assert {"n_both0", "n_z"} <= set(broken["float"])


def test_operands_of_similar_range_still_share_a_scale():
    file = Qdq(qanalyze.quantize(nested_head(size=2), DATA, target="full-int8", quick=True).model)
    assert (
        len({str(file.qparams(file.encoder(item))) for item in file.of("Concat", "Transpose")}) == 1
    )


@pytest.mark.parametrize("target", ["cpu", "full-int8"])
def test_a_recipe_calibrated_without_the_field_keeps_its_one_scale(target, tmp_path):
    model = split_head()
    made = qanalyze.quantize(model, DATA, target=target, plain=True, quick=True)
    made.recipe.save(tmp_path / "recipe.json")
    stored = json.loads((tmp_path / "recipe.json").read_text())
    del stored["edition"]
    stored["ranges"] = {"x": stored["ranges"]["x"]}
    file = Qdq(qanalyze.quantize(model, DATA, recipe=stored, quick=True).model)
    (first,) = (item for item in file.of("Concat") if item.name == "n_both0")
    assert file.encoder(first).op_type == "QuantizeLinear"


ENDINGS = {
    "a split within an operand": ([node("Split", "t sizes", "y z rest", axis=2)], 0),
    "slices": ([node("Slice", "t zero two two", "y"), node("Slice", "t last end last", "z")], 0),
    "a gather": ([node("Gather", "t last", "y", axis=2), node("Gather", "t two", "z", axis=2)], 0),
    "a split of a split's join": (
        [
            node("Split", "t", "p y", axis=2),
            node("Concat", "y p", "again", axis=2),
            node("Slice", "again last end two", "z"),
        ],
        0,
    ),
    "another axis": ([node("Split", "t", "y z", axis=1)], 1),
    "a slice with steps": ([node("Slice", "t zero end two two", "y"), node("Neg", "a", "z")], 1),
    "a channel shuffle": (
        [
            node("Reshape", "joined groups", "grouped"),
            node("Transpose", "grouped", "mixed", perm=[0, 2, 1, 3]),
            node("Reshape", "mixed rows", "shuffled"),
            node("Split", "shuffled", "y z", axis=1),
        ],
        1,
    ),
}


@pytest.mark.parametrize(("ending", "kept"), ENDINGS.values(), ids=ENDINGS)
def test_bypassing_a_join_changes_no_value(ending, kept):
    nodes = [node("Concat", "a b", "joined", axis=-3), node("Reshape", "joined rows", "flat")]
    nodes += [node("Transpose", "flat", "t", perm=[0, 2, 1]), *ending]
    weights = {"rows": ints(0, 6, -1), "groups": ints(0, 2, 3, 8), "sizes": ints(1, 2, 3)}
    weights |= {"zero": ints(0), "two": ints(2), "last": ints(-1), "end": ints(2**62)}
    model = kit.model(nodes, {name: ["n", 3, 2, 4] for name in "ab"}, "y z", weights)
    changed = ir.from_proto(model).clone()
    bypass_joins(changed)
    assert sum(item.name == "n_joined" for item in changed.graph) == kept
    feed = {"a": normal(2, 3, 2, 4), "b": normal(2, 3, 2, 4, seed=1)}
    before, after = (kit.session(one).run(None, feed) for one in (model, ir.to_proto(changed)))
    for x, y in zip(before, after, strict=True):
        np.testing.assert_array_equal(x, y, strict=True)
