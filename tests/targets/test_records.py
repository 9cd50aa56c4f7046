"""What the records of the vendors say, where no compiler is needed to tell."""

import dataclasses

import ml_dtypes
import numpy as np
import pytest

import qanalyze
from qanalyze.errors import ModelError, OptionError, UnknownNameError
from qanalyze.quant import limits
from qanalyze.recipes.targets.record import PROPERTIES
from tests import kit
from tests.kit import node, normal
from tests.targets.graphs import Qdq
from tests.targets.sweep import IMAGE, ROWS, Stored, case


def problems(model, target):
    return [violation.problem for violation in qanalyze.check(model, target=target).violations]


@pytest.mark.parametrize(
    ("key", "value", "meant"),
    [
        ("shared_grid", ["maxpool"], "MaxPool"),
        ("operators", ["Conv", "Sofmax"], "Softmax"),
        ("fixed_grids", {"Sigmod": {"int8": [0.5, 0]}}, "Sigmoid"),
        ("limits", [{"operators": ["MaxPool"], "allows": {"dilation": [1]}}], "dilations"),
    ],
)
def test_a_misspelt_name_is_refused(key, value, meant):
    with pytest.raises(UnknownNameError, match=f'"{key}".*Did you mean.*{meant}'):
        qanalyze.check(kit.dense(), target={"name": "npu", key: value})


def test_a_record_can_have_custom_operators_and_limits():
    limit = {"operators": ["Gemm"], "allows": {"transB": [1]}, "where": {"rank": [2]}}
    chip = {"name": "npu", "placement": "inputs", "operators": ["Gemm", "Warp"], "limits": [limit]}
    assert problems(kit.dense(), chip) == [
        "the target's Gemm with rank 2 does not take transB 0, but only 1"
    ]
    assert set(PROPERTIES) == set(limits._PROPERTIES)


def test_a_limit_is_named_before_any_work():
    model, feed = case("MaxPool", IMAGE, kernel_shape=[2, 2], dilations=[2, 2], type=None).build()
    with pytest.raises(ModelError, match=r"dilations 2.*qanalyze split"):
        qanalyze.quantize(model, feed, target="qnn")


def test_tensorrt_takes_int4_only_in_blocks():
    def with_weight(**scales):
        return case("MatMul", (1, 64), Stored((64, 4), "int4", **scales), type=None).build()[0]

    assert problems(with_weight(axis=0, block=64), "tensorrt") == []
    for scales in ({}, {"axis": 1}, {"axis": 0, "block": 16}):
        (problem,) = problems(with_weight(**scales), "tensorrt")
        assert "needs blocks of 64 or blocks of 128" in problem
    with pytest.raises(OptionError, match="--scheme w4"):
        qanalyze.quantize(kit.dense(), scheme="w8", weight_bits=4, target="tensorrt")


@pytest.mark.parametrize("block", [16, 32])
def test_tensorrt_takes_nvfp4_as_its_model_optimizer_writes_it(block):
    weights = {"q": normal(64, 4).astype(ml_dtypes.float4_e2m1fn), "g": np.float32(0.1)}
    weights["s8"] = np.ones((64 // block, 4), ml_dtypes.float8_e4m3fn)
    nodes = [
        node("TRT_FP4DynamicQuantize", "x g", "xq xs8", domain="trt", axis=-1, block_size=16),
        node("DequantizeLinear", "xs8 g", "xs"),
        node("DequantizeLinear", "xq xs", "xd", axis=-1, block_size=16),
        node("DequantizeLinear", "s8 g", "s"),
        node("DequantizeLinear", "q s", "w", axis=0, block_size=block),
        node("MatMul", "xd w", "y"),
    ]
    model = kit.model(nodes, {"x": [1, 64]}, "y", weights, 23, 11)
    expected = [] if block == 16 else ["a weight of fp4-e2m1 needs blocks of 16"]
    assert problems(model, "tensorrt") == expected


def test_tensorrt_has_the_operators_of_ordinary_models(samples):
    for name in kit.SAMPLE_NAMES:
        assert problems(kit.sample(samples, name, 1)[0], "tensorrt") == []
    assert problems(case("Slice", IMAGE, [1], [4], [2], type=None).build()[0], "tensorrt") == []


@pytest.mark.parametrize("op", ["Gelu", "QuickGelu"])
def test_tensorrt_lacks_onnxruntimes_operators(op):
    model = kit.model([node(op, "x", "y", domain="com.microsoft")], {"x": [1, 4]}, "y")
    (problem,) = problems(model, "tensorrt")
    assert op in problem


def written_in_each_edition(model, feed, target):
    """The model of today, and the one that its recipe gives without an edition, as released."""
    made = kit.plain_quantize(model, feed, target=target)
    old = kit.plain_quantize(model, feed, recipe=dataclasses.replace(made.recipe, edition=1))
    assert old.recipe.target == target
    return Qdq(made.model), Qdq(old.model)


def test_htp_gets_a_scale_for_each_column_of_a_matmul(without_vendors):
    model, feed = case("MatMul", ROWS, normal(32, 8), type=None).build()
    files = written_in_each_edition(model, feed, "qnn")
    assert [f.qparams(f.decoder(f.of("MatMul")[0].input[1]))[0].size for f in files] == [8, 1]


def test_openvino_gets_no_quantizer_between_a_conv_and_its_activation(without_vendors):
    later = case("HardSwish"), case("ConvTranspose", normal(4, 4, 2, 2)), case("Sigmoid")
    model, feed = case("Conv", IMAGE, normal(4, 4, 3, 3), type=None, then=later).build()
    for file, is_new in zip(
        written_in_each_edition(model, feed, "openvino"), (True, False), strict=True
    ):
        assert (file.decoder(file.of("HardSwish")[0].input[0]) is None) == is_new
        assert (file.decoder(file.of("ConvTranspose")[0].input[0]) is not None) == is_new
