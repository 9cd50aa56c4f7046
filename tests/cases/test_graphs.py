"""Graphs as exporters really write them."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import qanalyze
from qanalyze.graph.operators import OPERATORS
from tests import kit
from tests.kit import (
    node,
    plain_stats,
    quick_compare,
    quick_compress,
    quick_quantize,
    quick_stats,
    quick_validate,
)

W = kit.normal(32, 32, seed=1, scale=0.2)
DATA = {"x": kit.normal(6, 32)}
X = {"x": ["n", 32]}


def constant(name, array):
    return node("Constant", "", name, value=numpy_helper.from_array(np.asarray(array)))


@pytest.mark.parametrize(
    ("nodes", "weights"),
    [
        ([constant("w", W)], {}),
        ([node("Identity", "v", "w")], {"v": W}),
        ([node("Cast", "v", "w", to=TensorProto.FLOAT)], {"v": W.astype(np.float16)}),
        ([constant("v", W), node("Transpose", "v", "w")], {}),
    ],
    ids=["Constant", "Identity", "Cast", "Transpose"],
)
def test_weights_behind_other_nodes(check, nodes, weights):
    result = check(kit.model([*nodes, node("MatMul", "x w", "y")], X, "y", weights), DATA)
    assert [row.shape for row in result.weights] == [[32, 32]]
    assert result.bytes_after < 2000


def test_initializers_listed_as_inputs(check):
    source = kit.model([node("MatMul", "x w", "y")], {**X, "w": [32, 32]}, "y", {"w": W}, 8, 3)
    assert [value.name for value in check(source, DATA).model.graph.input] == ["x"]


def test_tied_embeddings_are_stored_once(check):
    nodes = [
        node("Gather", "table ids", "h"),
        node("Transpose", "table", "t"),
        node("MatMul", "h t", "y"),
    ]
    source = kit.model(nodes, {"ids": (np.int64, [1, 5])}, "y", {"table": kit.normal(200, 32)})
    result = check(source, {"ids": np.arange(20).reshape(4, 5)})
    assert [a.dtype for a in kit.stored(result.model).values() if a.size == 6400] == [np.int8]


def test_a_shared_weight_and_bias_are_quantized_for_each_use(check):
    weights = {"w": W * np.geomspace(0.01, 1, 32, dtype=np.float32), "b": kit.normal(32)}
    nodes = [
        node("Gemm", "x w b", "h"),
        node("Gemm", "h w b", "g", transB=1),
        node("Gemm", "g w b", "y"),
    ]
    result = check(kit.model(nodes, X, "y", weights), DATA)
    assert [row.nodes for row in result.weights] == [["n_h", "n_y"], ["n_g"]]


def test_unnamed_repeated_and_colliding_names(check):
    nodes = [
        node("MatMul", "x w", "x_scale", ""),
        node("Clip", ["x_scale", "", "top"], ["w_quantized"], "twin"),
        node("Tanh", "w_quantized", "x_QuantizeLinear_output", "twin"),
        node("MatMul", "x_QuantizeLinear_output w", "y", "MatMul_0"),
    ]
    source = kit.model(nodes, X, "y", {"w": W, "top": np.float32(1)})
    result = quick_stats(source, DATA)
    assert [(row.name, row.fused) for row in result.nodes] == [
        ("MatMul_0_1", ["twin"]),
        ("twin_1", []),
        ("MatMul_0", []),
    ]
    source.graph.node[2].name = "other"  # onnxruntime itself refuses repeated node names
    kit.check_rows(source, result, DATA)


def branching(condition):
    def branch(weight, name):
        nodes = [node("MatMul", f"x {name}_w", f"{name}_h"), node("Tanh", f"{name}_h", f"{name}_y")]
        return kit.graph(nodes, {}, f"{name}_y", {f"{name}_w": weight})

    choice = node(
        "If", "c", "y", then_branch=branch(W, "then"), else_branch=branch(W.T * 2, "else")
    )
    return kit.model([*condition, choice], X, "y", {"limit": np.float32(0)})


def test_an_if_that_all_samples_take_alike_gets_rows(check, tmp_path):
    test = [node("ReduceL2", "x", "size", keepdims=0), node("Greater", "size limit", "c")]
    source = branching(test)
    result = check(source, DATA)
    assert result["n_then_h"].local_qsnr < 50
    assert {"n_else_h", "n_else_y"} <= {row.name for row in result.skipped}
    zeros = {"x": np.zeros((1, 32), np.float32)}
    assert kit.output_qsnr(source, result.model, zeros) == np.inf
    assert quick_quantize(source, recipe=result.recipe).model == result.model
    inner = quick_stats(source, DATA, output="then_h")
    assert inner.output_qsnr == pytest.approx(result["n_then_h"].qsnr)


def test_an_if_that_varies_is_one_row_and_says_so():
    source = branching(
        [node("ReduceSum", "x", "sum", keepdims=0), node("Greater", "sum limit", "c")]
    )
    result = plain_stats(source, DATA)
    assert [row.op for row in result.nodes] == ["ReduceSum", "If"]
    assert sum("inside the If" in row.reason for row in result.skipped) == 4
    assert "stay in float: 'n_else_h', 'n_then_h'" in result.notes[-1]
    assert quick_compress(source, DATA, bits=4).bytes_after < 4000


def test_a_loop_body_is_listed_and_reads_quantized_values(check):
    body = kit.graph(
        [
            node("Identity", "go", "again"),
            node("MatMul", "state w", "step"),
            node("Add", "step h", "next"),
        ],
        {"i": (np.int64, []), "go": (bool, []), "state": None},
        {"again": (bool, []), "next": None},
    )
    nodes = [node("MatMul", "x w", "h"), node("Loop", ["trips", "", "h"], ["y"], body=body)]
    source = kit.model(nodes, X, "y", {"w": W, "trips": np.array(3)})
    result = plain_stats(source, DATA)
    kit.check_rows(source, result, DATA)
    assert "inside the Loop" in {row.name: row.reason for row in result.skipped}["n_step"]


def test_local_functions_are_inlined(check):
    body = [node("MatMul", "a b", "m"), node("Tanh", "m", "c")]
    layer = helper.make_function(
        "own", "Layer", ["a", "b"], ["c"], body, [helper.make_opsetid("", 17)]
    )
    calls = [node("Layer", "x w", "h", domain="own"), node("Layer", "h w", "y", domain="own")]
    result = check(kit.model(calls, X, "y", {"w": W}, functions=[layer]), DATA)
    assert [row.op for row in result.nodes] == ["MatMul", "Tanh"] * 2
    assert len({row.name for row in result.nodes}) == 4


def test_other_kinds_of_value_pass_through(check):
    nodes = [
        node("MatMul", "x w", "h"),
        node("SplitToSequence", "h", "parts", axis=1),
        node("ConcatFromSequence", "parts", "joined", axis=1),
        node("Greater", "joined zero", "positive"),
        node("ArgMax", "joined", "best", axis=1),
        node("Cast", "best", "text", to=TensorProto.STRING),
        node("Slice", "joined start start", "empty"),
        node("MatMul", "empty w", "nothing"),
        node("Concat", "joined nothing", "y", axis=0),
    ]
    outputs = {"y": None, "positive": (bool, None), "text": (object, None)}
    source = kit.model(nodes, X, outputs, {"w": W, "zero": np.float32(0), "start": np.array([0])})
    source.graph.output.append(
        helper.make_tensor_sequence_value_info("parts", TensorProto.FLOAT, None)
    )
    result = check(source, DATA)
    assert result["nothing"].qsnr is None
    assert result["nothing"].elements == 0
    y, positive, text, parts = result.outputs
    signs = [
        kit.flat(kit.tensors(m, DATA, ["positive"])["positive"]) for m in (source, result.model)
    ]
    assert positive.agreement == np.mean(signs[0] == signs[1])
    assert text.qsnr is None
    assert result.output_qsnr == pytest.approx(y.qsnr) == pytest.approx(parts.qsnr)


def test_shapes_that_differ_between_the_paths_are_not_comparable():
    nodes = [
        node("MatMul", "x w", "h"),
        node("Reshape", "h line", "l"),
        node("Greater", "l zero", "keep"),
        node("Compress", "l keep", "y"),
    ]
    source = kit.model(nodes, X, "y", {"w": W, "zero": np.float32(0), "line": np.array([-1])})
    result = quick_stats(source, DATA, weight_bits=2)
    assert "shapes differ" in result["y"].not_comparable
    assert result.output_qsnr is None
    assert quick_stats(source, DATA, weight_bits=2, output="h").output_qsnr == result["h"].qsnr


def test_shapes_that_differ_between_samples(check):
    source = kit.model([node("MatMul", "x w", "y")], {"x": [1, "time", 32]}, "y", {"w": W})
    result = check(source, [{"x": kit.normal(1, length, 32)} for length in (3, 9, 1)])
    assert len(result["y"].chan_qsnr) == 32


@pytest.mark.parametrize("op", ["RandomNormalLike", "RandomUniformLike"])
def test_both_paths_see_the_same_random_draws(op):
    nodes = [node(op, "x", "noise"), node("Add", "x noise", "h"), node("MatMul", "h w", "y")]
    source = kit.model(nodes, X, "y", {"w": W})
    result = quick_stats(source, DATA)
    assert result["noise"].qsnr == np.inf
    assert min(result.output_qsnr, result.outputs[0].qsnr_optimized, result["y"].local_qsnr) > 35
    assert not next(n for n in result.model.graph.node if n.op_type == op).attribute
    assert quick_compare(source, result.model, DATA).output_qsnr > 35


@pytest.mark.parametrize("batch", [-1, "?", "batch", None, 3])
def test_ways_to_write_a_dimension_and_a_scalar_input(batch):
    nodes = [node("Mul", "x gain", "h"), node("MatMul", "h w", "y")]
    source = kit.model(nodes, {"x": [batch, 32], "gain": []}, "y", {"w": W})
    result = quick_stats(source, {**DATA, "gain": np.float32(2)})
    assert (result.samples, result["y"].elements) == (6, 6 * 32)
    assert quick_stats(source).output_qsnr > 30


@pytest.mark.parametrize(
    ("scheme", "opset"),
    [("int8-per-tensor", 11), ("int8", 13), ("fp8-e4m3", 19), ("int16", 21), ("w4", 21)],
)
@pytest.mark.parametrize("old", [7, 9, 10, 11])
def test_an_old_opset_is_converted_upward(old, scheme, opset):
    weights = {"w": kit.normal(4, 4, 3, 3, scale=0.2), "scales": np.float32([1, 1, 2, 2])}
    resize = {
        7: node("Upsample", "c", "big", mode="linear", scales=[1.0, 1.0, 2.0, 2.0]),
        9: node("Upsample", "c scales", "big", mode="nearest"),
        10: node("Resize", "c scales", "big", mode="linear"),
        11: node("Resize", "c scales scales", "big", mode="linear"),
    }
    nodes = [node("Conv", "x w", "c"), resize[old], node("Softmax", "big", "y", axis=1)]
    source = kit.model(nodes, {"x": [1, 4, 6, 6]}, "y", weights, old, 4)
    data = {"x": kit.normal(3, 4, 6, 6)}
    result = quick_stats(source, data, scheme=scheme, ops="default,Softmax")
    kit.check_rows(source, result, data)
    assert result["big"].qsnr > 15
    assert (result["y"].name, result["y"].op) == ("n_y", "Softmax")
    written = result.model
    assert written.opset_import[0].version == opset
    assert written.ir_version >= (
        4 if old == opset else helper.find_min_ir_version_for(written.opset_import)
    )


def test_a_conversion_that_changes_the_model_is_refused(monkeypatch):
    def forget_how_pixels_are_placed(main, resize, may_shrink):
        resize.attributes.pop("coordinate_transformation_mode", None)

    monkeypatch.setattr("qanalyze.rewrite.opset._keep_old_resize", forget_how_pixels_are_placed)
    nodes = [node("Conv", "x w", "c"), node("Resize", "c scales", "y", mode="linear")]
    weights = {"w": kit.normal(4, 4, 1, 1), "scales": np.float32([1, 1, 2, 2])}
    with pytest.raises(qanalyze.QAnalyzeError, match="changes its output 'y'"):
        quick_stats(kit.model(nodes, {"x": [1, 4, 6, 6]}, "y", weights, 10, 5))


def test_contrib_operators(check):
    nodes = [
        node("MatMul", "x w", "h"),
        node("BiasGelu", "h b", "g", domain="com.microsoft"),
        node("MatMul", "g w", "y"),
    ]
    source = kit.model(nodes, X, "y", {"w": W, "b": kit.normal(32)})
    kit.check_rows(source, check(source, DATA), DATA)


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
@pytest.mark.parametrize("scheme", ["int8", "w4", "bf16", "fp16", "dynamic"])
def test_half_and_double_models(check, dtype, scheme):
    nodes = [node("Gemm", "x w b", "h"), node("Tanh", "h", "t"), node("MatMul", "t w", "y")]
    weights = {"w": W.astype(dtype), "b": kit.normal(32).astype(dtype)}
    source = kit.model(nodes, {"x": (dtype, ["n", 32])}, {"y": (dtype, None)}, weights)
    data = {"x": DATA["x"].astype(dtype)}
    if (dtype, scheme) == (np.float16, "fp16"):
        assert quick_stats(source, data, scheme=scheme).output_qsnr > 60
    elif dtype == np.float16 and scheme in ("int8", "dynamic"):  # it then computes in float32
        made = check(source, data, scheme=scheme)
        assert kit.same_db(made.output_qsnr, kit.output_qsnr(source, made.model, data), 0.1)
    else:
        # Tapping a float16 tensor makes onnxruntime round it, and so changes the output.
        kit.check_rows(source, check(source, data, scheme=scheme), data, outputs=False)


def test_recurrent_weights_are_mentioned_and_can_be_asked_for(check):
    weights = {"w": kit.normal(1, 64, 32, scale=0.2), "r": kit.normal(1, 64, 16, scale=0.2)}
    source = kit.model(
        [node("LSTM", "x w r", "y", hidden_size=16)], {"x": [1, 3, 32]}, "y", weights
    )
    assert "--ops default,LSTM" in plain_stats(source).notes[-1]
    result = check(source, {"x": kit.normal(4, 3, 32)}, ops="default,LSTM", plain=True)
    assert [row.name for row in result.weights] == ["w", "r"]


def test_a_classifier_that_ends_in_a_map():
    zipped = node("ZipMap", "y", "scores", domain="ai.onnx.ml", classlabels_int64s=range(32))
    source = kit.model([node("MatMul", "x w", "y"), zipped], X, "", {"w": W}, opset=11)
    score = helper.make_tensor_type_proto(TensorProto.FLOAT, None)
    kind = helper.make_sequence_type_proto(helper.make_map_type_proto(TensorProto.INT64, score))
    source.graph.output.add(name="scores", type=kind)
    for function in (quick_stats, quick_compress):
        result = function(source, DATA)
        assert list(result.model.graph.output) == list(source.graph.output)
        assert not [entry for entry in result.model.metadata_props if "type" in entry.key]
        assert kit.same_db(result.outputs[0].qsnr, kit.output_qsnr(source, result.model, DATA))
    assert quick_validate(source, DATA).samples == 6


def test_an_old_dropouts_mask_has_no_row():
    source = kit.model(
        [node("MatMul", "x w", "h"), node("Dropout", "h", "y m")], X, "y", {"w": W}, 9
    )
    assert [row.tensor for row in quick_stats(source).nodes] == ["h", "y"]


def test_a_time_first_feed_is_one_sample():
    weights = {"w": kit.normal(1, 16, 32), "r": kit.normal(1, 16, 4)}
    last = node("LSTM", ["x", "w", "r"], ["", "y"], "lstm", hidden_size=4)
    source = kit.model([last], {"x": ["T", 1, 32]}, "y", weights)
    assert quick_validate(source, [{"x": kit.normal(n, 1, 32)} for n in (3, 5)]).samples == 2


def test_an_optional_input_may_be_left_out(check):
    nodes = [node("OptionalHasElement", "o", "has"), node("Where", "has x one", "h")]
    source = kit.model([*nodes, node("MatMul", "h w", "y")], X, "y", {"w": W, "one": DATA["x"][:1]})
    source.graph.input.add(name="o", type=helper.make_optional_type_proto(kit.info("o", [2]).type))
    assert check(source, DATA, plain=True).quantizers[0].max == DATA["x"][0].max()
    feeds = [{"x": DATA["x"]}, {"x": DATA["x"], "o": None}, {"x": DATA["x"], "o": np.ones(2, "f")}]
    assert plain_stats(source, feeds).quantizers[0].max == DATA["x"].max()


@pytest.mark.parametrize("op", ["LayerNormalization", "SimplifiedLayerNormalization"])
def test_onnxruntimes_own_operators_in_the_standard_domain_survive_conversion(check, op):
    nodes = [node(op, "x g", "h"), node("MatMul", "h w", "y")]
    check(kit.model(nodes, X, "y", {"w": W, "g": kit.normal(32)}, opset=12), DATA, scheme="w8a16")


def test_inputs_and_constants_as_outputs():
    source = kit.model([node("MatMul", "x w", "y"), node("Neg", "w", "c")], X, "y x w c", {"w": W})
    result = quick_stats(source, DATA)
    assert [row.qsnr for row in result.outputs[1:]] == [np.inf] * 3
    kit.check_rows(source, result, DATA)


def test_nothing_to_quantize_is_a_result():
    result = quick_stats(kit.model([node("Neg", "x", "y")], X, "y"))
    assert result.output_qsnr == np.inf
    assert "nothing to quantize" in " ".join(str(result).split())


def test_the_operator_table_fits_onnx():
    for name, row in OPERATORS.items():
        if onnx.defs.has(name):
            inputs = onnx.defs.get_schema(name).inputs
            assert all(index < len(inputs) for index in row.data or ())
            assert row.bias is None or inputs[row.bias].name in ("B", "C")
