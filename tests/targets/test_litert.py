"""The .tflite files, on LiteRT's own interpreter. The oracle is onnxruntime on the ONNX form."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import qanalyze
from qanalyze.errors import DataError, ModelError, RefusalError
from qanalyze.graph.load import load_model
from qanalyze.tflite.convert import convert
from qanalyze.tflite.flatbuffer import serialized
from qanalyze.tflite.layout import TensorView
from qanalyze.tflite.tensors import stored
from tests import kit
from tests.kit import node, normal
from tests.targets.graphs import DATA, network
from tests.targets.litert_cases import CASES, IMAGE, ints
from tests.targets.test_joins import nested_head

litert = pytest.importorskip("ai_edge_litert.interpreter")
schema = pytest.importorskip("ai_edge_litert.schema_py_generated")

UNCHECKED = {"name": "unchecked", "like": "full-int8", "operators": None}
"""Gives QDQ around any operator, as another tool would."""
LOWERED = {"name": "lowered", "like": "full-int8"}
"""Gives what full-int8 does, but asks LiteRT nothing."""
KERNELS = litert.OpResolverType.AUTO, litert.OpResolverType.BUILTIN_REF
INVOKE = """
import sys
from ai_edge_litert.interpreter import Interpreter, OpResolverType as Kernels
content = sys.stdin.buffer.read()
print("started", flush=True)
for kernels in Kernels.AUTO, Kernels.BUILTIN_REF:
    interpreter = Interpreter(model_content=content, experimental_op_resolver_type=kernels)
    interpreter.allocate_tensors()
    interpreter.invoke()
"""
TEST = {"x": normal(4, 3, 8, 8, seed=7)}


def qdq(model, x, target=LOWERED):
    return kit.plain_quantize(model, [{"x": x}], target=target).model


def network_of(model, x):
    return convert(load_model(model).model, {"x": x.shape})


def run_file(content, x, axes, kernels=litert.OpResolverType.AUTO):
    """Each output's real values and its scale, by the file's own figures."""
    interpreter = litert.Interpreter(model_content=content, experimental_op_resolver_type=kernels)
    interpreter.allocate_tensors()
    (fed,), found = interpreter.get_input_details(), {}
    scale, zero_point = fed["quantization"]
    codes = np.clip(np.rint(x / np.float32(scale)) + zero_point, -128, 127).astype(np.int8)
    interpreter.set_tensor(fed["index"], codes.transpose(axes["x"]))
    interpreter.invoke()
    for output in interpreter.get_output_details():
        scale, zero_point = output["quantization"]
        y = interpreter.get_tensor(output["index"]).transpose(np.argsort(axes[output["name"]]))
        found[output["name"]] = (y.astype(float) - zero_point) * (scale or 1), scale
    return found


def assert_agrees(model, x, steps=1):
    """Within so many steps of onnxruntime, on the fast kernels and on the reference ones."""
    converted, session = network_of(model, x), kit.session(model)
    axes = {name: view.order for name, view in (converted.inputs | converted.outputs).items()}
    names = [output.name for output in session.get_outputs()]
    for kernels in KERNELS:
        found = run_file(serialized(converted), x, axes, kernels)
        for name, expected in zip(names, session.run(None, {"x": x}), strict=True):
            y, scale = found[name]
            assert y.shape == expected.shape
            assert np.abs(y - expected).max() <= (steps + 0.01) * scale
    return [operation.kernel for operation in converted.operations]


def sample_for(name, shape):
    x = normal(*shape, seed=3, scale=2)
    return np.abs(x) + 0.1 if name.startswith(("Log ", "Sqrt")) else x


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if not case[2]])
def test_what_check_passes_runs_on_litert_with_the_same_values(name):
    make, shape, _ = CASES[name]
    x = sample_for(name, shape)
    model = qdq(make(), x)
    assert qanalyze.check(model, target="full-int8").violations == []
    assert_agrees(model, x)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case[2]])
def test_what_cannot_run_is_refused_by_check_and_before_quantizing(name):
    make, shape, words = CASES[name]
    x = sample_for(name, shape)
    with pytest.raises(ModelError, match=f"would not accept.*{words}.*'n_y0'"):
        qdq(make(), x, "full-int8")
    model = qdq(make(), x, UNCHECKED)
    assert any(words in v.problem for v in qanalyze.check(model, target="full-int8").violations)
    converted = network_of(model, x)
    with pytest.raises(ModelError, match=words):
        serialized(converted)
    if (
        "axes" in words or "int64" in words
    ):  # the file can be made even so, and LiteRT may abort on it
        content = serialized(replace(converted, faults=[]))
        done = subprocess.run([sys.executable, "-c", INVOKE], input=content, capture_output=True)
        assert (done.stdout.strip(), done.returncode != 0) == (b"started", True)


def conv(source, name, weight="w"):
    return node("Conv", f"{source} {weight}", name, pads=[1] * 4)


SHUFFLE = [
    node("Reshape", "c apart", "groups"),
    node("Transpose", "groups", "swapped", perm=[0, 2, 1, 3, 4]),
    node("Reshape", "swapped whole", "shuffled"),
]
HEAD = [node("Transpose", "c", "last", perm=[0, 2, 3, 1]), node("Reshape", "last rows", "r")]


@pytest.mark.parametrize(
    ("nodes", "kernels"),
    [
        ([node("Relu", "c", "r"), node("Add", "r x", "y")], "ADD"),
        ([node("Flatten", "c", "f"), node("Gemm", "f dense", "y")], "RESHAPE FULLY_CONNECTED"),
        ([node("Softmax", "c", "y", axis=1)], "SOFTMAX"),
        ([*HEAD, node("Softmax", "r", "y")], "RESHAPE SOFTMAX"),
        ([*SHUFFLE, conv("shuffled", "y")], "RESHAPE TRANSPOSE RESHAPE CONV_2D"),
    ],
)
def test_data_is_transposed_only_where_the_model_itself_moves_it(nodes, kernels):
    weights = {"w": normal(4, 4, 3, 3), "dense": normal(224, 3), "rows": ints(1, -1, 2)}
    weights |= {"apart": ints(1, 2, 2, 7, 8), "whole": ints(*IMAGE)}
    model, x = kit.model([conv("x", "c"), *nodes], {"x": list(IMAGE)}, "y", weights), normal(*IMAGE)
    assert assert_agrees(qdq(model, x), x) == ["CONV_2D", *kernels.split()]


def test_an_input_with_its_channels_last_stays_so():
    nodes = [node("Transpose", "x", "first", perm=[0, 3, 1, 2]), conv("first", "y")]
    model = kit.model(nodes, {"x": [1, 5, 5, 3]}, "y", {"w": normal(4, 3, 3, 3)})
    x = normal(1, 5, 5, 3)
    assert assert_agrees(qdq(model, x), x) == ["CONV_2D"]


@given(st.permutations(range(4)), st.permutations([1, 1, 2, 2, 3, 3]), st.data())
def test_a_reshape_gives_the_same_value_in_any_order_of_storage(order, factors, data):
    def shape(rank):
        cuts = data.draw(st.lists(st.integers(0, 6), min_size=rank - 1, max_size=rank - 1))
        return [int(part.prod()) for part in np.split(np.array(factors), sorted(cuts))]

    x, new = np.arange(36).reshape(shape(4)), shape(data.draw(st.integers(1, 5)))
    view = TensorView(stored(x.transpose(order)), tuple(order)).reshaped(new)
    assert np.array_equal(view.tensor.data, x.reshape(new).transpose(view.order))


def saved(result, folder):
    """The file that a result saves, and each sample's outputs on it."""
    result.save(folder / "model.tflite")
    content = (folder / "model.tflite").read_bytes()
    axes = {row.name: row.axes for row in result.tflite}
    return content, [run_file(content, feed["x"], axes) for feed in kit.feeds(TEST)]


def test_the_file_has_our_integers_and_the_verdict_is_its_own(tmp_path):
    result = qanalyze.quantize(network(), TEST, calib=DATA, target="full-int8", output="y")
    content, outputs = saved(result, tmp_path)
    expected = kit.tensors(network(), TEST, ["y"])["y"]
    assert kit.same_db(result.verdict.qsnr, kit.qsnr(expected, [y["y"][0] for y in outputs]))
    assert "Measured on LiteRT" in " ".join(str(result).split())
    file, ours = schema.Model.GetRootAs(content), kit.stored(result.model)
    graph = schema.ModelT.InitFromObj(file).subgraphs[0]
    tensors = {tensor.name.decode(): tensor for tensor in graph.tensors}
    assert {t.type for t in graph.tensors} == {schema.TensorType.INT8, schema.TensorType.INT32}
    decoders = [n for n in result.model.graph.node if n.op_type == "DequantizeLinear"]
    named = [n for n in decoders if n.output[0] in tensors]
    assert len(named) > len(decoders) / 2
    for decoder in named:
        tensor, (codes, scale, zero_point) = (
            tensors[decoder.output[0]],
            map(ours.get, decoder.input),
        )
        assert np.array_equal(tensor.quantization.scale, scale.ravel())
        assert np.array_equal(tensor.quantization.zeroPoint, zero_point.ravel())
        if codes is not None:
            data = file.Buffers(tensor.buffer).DataAsNumpy()
            assert sorted(data.view(codes.dtype)) == sorted(codes.ravel())
            assert (data.ctypes.data - np.frombuffer(content, np.uint8).ctypes.data) % 16 == 0
    for row in result.tflite:
        tensor = tensors[row.name]
        found = tensor.shape.tolist(), *tensor.quantization.scale, *tensor.quantization.zeroPoint
        assert (row.shape, row.scale, row.zero_point) == found


def test_the_operands_of_a_final_concat_become_outputs(tmp_path):
    result = qanalyze.quantize(nested_head(), TEST, calib=DATA, target="full-int8", quick=True)
    first, *_ = saved(result, tmp_path)[1]
    (note,) = (note for note in result.notes if "separate outputs" in note)
    assert len({scale for _, scale in first.values()}) > 1
    assert all(repr(name) in note for name in first)
    assert result.verdict.qsnr == pytest.approx(result.verdict.device.simulated_qsnr, abs=1)


def test_a_shape_that_the_ending_computes_is_no_output(tmp_path):
    """An exporter takes the batch size of the last Reshape from an earlier tensor."""
    model = nested_head()
    model.graph.node[-1].output[0] = "turned"
    model.graph.node.extend([node("Shape", "turned", "dims"), node("Reshape", "turned dims", "y")])
    result = kit.plain_quantize(model, DATA, target="full-int8")
    outputs = [row.name for row in result.tflite if row.role == "output"]
    assert outputs == ["pixels0", "scores0", "pixels1", "scores1"]
    assert not any("the Shape" in note for note in result.notes)
    assert result.verdict.qsnr == pytest.approx(result.verdict.device.simulated_qsnr, abs=1)


def test_a_divisor_that_rounds_to_zero_does_not_stop_litert():
    nodes = [node("Abs", "x", "size"), node("Add", "size tiny", "d"), node("Div", "x d", "y")]
    model = kit.model(nodes, {"x": [1, 4]}, "y", {"tiny": np.float32(1e-6)})
    converted = network_of(qdq(model, x := np.float32([[-2, -1, 1, 3]])), x)
    axes = {"x": (0, 1), "y": (0, 1)}
    y, _ = run_file(serialized(converted), np.float32([[0, -1, 0, 3]]), axes)["y"]
    assert y[0] == pytest.approx([0, -1, 0, 1], abs=0.03)


def test_a_concat_has_no_more_inputs_than_tflite_micro_takes():
    model = kit.model([node("Concat", ["x"] * 23, "y", axis=1)], {"x": [1, 2]}, "y")
    converted = network_of(qdq(model, x := normal(1, 2)), x)
    assert [len(operation.inputs) for operation in converted.operations] == [10, 10, 3, 3]


def test_a_tflite_file_in_place_of_a_model_is_named_as_one(tmp_path):
    kit.plain_quantize(kit.dense(), normal(4, 16), target="full-int8").save(tmp_path / "m.tflite")
    with pytest.raises(ModelError, match=r"is a \.tflite file.*qanalyze diff"):
        qanalyze.check(tmp_path / "m.tflite", target="full-int8")


def test_each_length_is_judged_and_a_recipe_alone_needs_a_shape(tmp_path):
    model = kit.model([node("Conv", "x w", "y")], {"x": [1, 2, "t"]}, "y", {"w": normal(3, 2, 3)})
    data = [{"x": normal(1, 2, length)} for length in (30, 20, 40)]
    result = kit.plain_quantize(model, data, target="full-int8")
    assert (result.verdict.qsnr > 30, result.tflite[0].shape) == (True, [1, 30, 2])
    with pytest.raises(DataError, match="--shape x:"):
        qanalyze.quantize(model, recipe=result.recipe).save(tmp_path / "model.tflite")
    qanalyze.quantize(model, recipe=result.recipe, shape="x:1x2x9").save(tmp_path / "model.tflite")
    interpreter = litert.Interpreter(str(tmp_path / "model.tflite"))
    assert interpreter.get_output_details()[0]["shape"].tolist() == [1, 7, 3]


def test_bytes_stay_an_input_and_a_default_that_is_not_fed_becomes_a_constant(tmp_path):
    nodes = [node("Cast", "x", "f", to=1), node("Mul", "f gain", "g"), conv("g", "y")]
    weights = {"w": normal(2, 3, 3, 3), "gain": np.array([0.01], np.float32)}
    model = kit.model(nodes, {"x": (np.uint8, [1, 3, 5, 5]), "gain": [1]}, "y", weights)
    pictures = np.random.default_rng(0).integers(0, 256, (4, 3, 5, 5), np.uint8)
    result = kit.plain_quantize(model, {"x": pictures}, target="full-int8")
    assert result.verdict.qsnr > 30
    result.save(tmp_path / "model.tflite")
    (fed,) = litert.Interpreter(str(tmp_path / "model.tflite")).get_input_details()
    assert (fed["dtype"], fed["shape"].tolist()) == (np.uint8, [1, 5, 5, 3])


def test_a_file_that_does_not_run_replaces_nothing(tmp_path, monkeypatch):
    result = qanalyze.quantize(network(), DATA, target="full-int8", plain=True)
    (path := tmp_path / "model.tflite").write_bytes(b"earlier")
    monkeypatch.setattr("qanalyze.execute.litert.serialized", lambda network: b"not a model")
    with pytest.raises(RefusalError, match="LiteRT refuses"):
        result.save(path)
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], b"earlier")
