import json
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import qanalyze
from qanalyze.recipes.recipe import Range
from tests import kit
from tests.kit import plain_quantize, plain_stats, quick_quantize, quick_stats
from tests.mutation import mutated

VERSION_1 = Path(__file__).parent.parent / "formats" / "recipe_v1.json"
DATA = {"x": kit.normal(6, 16)}


def recipe(**keys):
    return {"version": 1, **keys}


@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"scheme": "w4a8", "calibrator": "mse", "exclude": "/stem/*"},
        {"activation_bits": 6, "storage": "signed"},
    ],
)
def test_a_recipe_reproduces_the_model_without_data(samples, tmp_path, flags):
    source, data = kit.sample(samples, "cnn")
    measured = plain_stats(source, data, **flags)
    measured.recipe.save(tmp_path / "recipe.json")
    again = quick_quantize(source, recipe=tmp_path / "recipe.json")
    assert again.model == measured.model == plain_quantize(source, data, **flags).model
    assert again.samples == 0
    assert not again.settings["random_inputs"]


def test_overrides_resolve_by_name_then_operator_then_default():
    overrides = {"fc0": {"scheme": "float"}, "fc[01]": {"scheme": "w4a8"}}
    given = recipe(
        scheme="fp16", op_overrides={"Gemm": {"scheme": "int16"}}, node_overrides=overrides
    )
    result = quick_stats(kit.dense(depth=3), DATA, recipe=given)
    assert [row.format for row in result.nodes] == [None, "int4/int8", "int16"]


def test_flags_change_a_recipe():
    source = kit.dense(depth=2)
    first = plain_stats(source, DATA, calibrator="percentile", percentile=90).recipe
    wider = quick_stats(source, DATA, recipe=first, scheme="int16")
    assert wider.nodes[0].clipped == 0
    assert quick_stats(source, DATA, recipe=first).nodes[0].clipped > 0.1
    assert quick_stats(source, DATA, recipe=first, calibrator="minmax").nodes[0].clipped == 0


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (recipe(shceme="int8"), "unknown key 'shceme'. Did you mean 'scheme'"),
        (recipe(node_overrides={"fc0": {"bits": 4}}), "node_overrides.fc0, unknown key 'bits'"),
        (recipe(node_overrides={"fc_0": {}}), "'fc_0' matches no node. Did you mean 'fc0'"),
        (recipe(op_overrides={"Conv": {}}), "'Conv' matches no operator"),
        (recipe(ranges={"r9": {"low": 0, "high": 1}}), "the tensor 'r9'"),
        (recipe(ranges={"x": {"low": 1, "high": "-inf"}}), "two finite numbers in order"),
        (recipe(ranges={"x": {"low": 0, "high": 1}}), "no range for 'r0'"),
        (recipe(scheme="int9"), "no scheme 'int9'"),
        (recipe(model="0123"), "for another model"),
        ({"version": 2}, "Upgrade qanalyze"),
        ({}, 'no "version"'),
    ],
)
def test_a_wrong_recipe_is_explained(given, message):
    with pytest.raises(qanalyze.QAnalyzeError, match=message):
        quick_quantize(kit.dense(depth=2), recipe=given)


def test_other_weights_make_another_model():
    source = kit.dense()
    made = plain_quantize(source, DATA).recipe
    source.graph.initializer[0].raw_data = kit.normal(16, 16, seed=7).tobytes()
    with pytest.raises(qanalyze.QAnalyzeError, match="for another model"):
        quick_quantize(source, recipe=made)


def test_a_conflict_on_a_shared_weight_is_refused():
    nodes = [kit.node("MatMul", "x w", "h", "a"), kit.node("MatMul", "h w", "y", "b")]
    source = kit.model(nodes, {"x": [1, 16]}, "y", {"w": kit.normal(16, 16)})
    overrides = {"a": {"scheme": "w4"}, "b": {"scheme": "w8"}}
    with pytest.raises(qanalyze.QAnalyzeError, match="'a' and 'b' share the weight 'w'"):
        quick_quantize(source, recipe=recipe(node_overrides=overrides))


def test_version_1_still_gives_its_model():
    stored = kit.stored(quick_quantize(kit.dense(depth=3), recipe=VERSION_1).model)
    assert stored["x_scale"] == pytest.approx((3.0047159671783445 + 3.74344482421875) / 63)
    assert stored["r1_scale"] == pytest.approx(2.5141794681549072 / 65535)
    assert stored["w0_scale"].tolist() == pytest.approx([0.008] * 16)
    assert stored["w0_zero_point"].tolist() == [129] * 16
    assert stored["y_zero_point"].dtype == "uint16"


@given(st.data())
def test_any_damage_gives_a_model_or_our_own_error(data):
    damaged = data.draw(mutated(json.loads(VERSION_1.read_text())))
    with suppress(qanalyze.QAnalyzeError):
        made = quick_quantize(kit.dense(depth=3), recipe=damaged)
        assert kit.session(made.model).run(None, DATA)[0].shape == (6, 16)


def test_an_analyzer_notices_a_recipe_that_was_edited_in_place():
    analyzer = qanalyze.Analyzer(kit.dense(), DATA, plain=True)
    first = analyzer.stats(quick=True)
    first.recipe.ranges["x"] = Range(-100.0, 100.0)
    fresh = quick_stats(kit.dense(), DATA, recipe=first.recipe)
    assert (
        analyzer.stats(recipe=first.recipe, quick=True).output_qsnr
        == fresh.output_qsnr
        < first.output_qsnr
    )
