"""`diff` on a .tflite file, which LiteRT runs."""

import numpy as np
import onnx_ir as ir
import pytest

import qanalyze
from qanalyze.errors import DataError, ModelError
from tests import kit
from tests.commands import devices
from tests.commands.devices import DATA, quantized_cnn

pytest.importorskip("ai_edge_litert")

MODEL = quantized_cnn()


def write_tflite(path, model):
    from qanalyze.tflite.convert import convert
    from qanalyze.tflite.flatbuffer import serialized

    path.write_bytes(serialized(convert(ir.from_proto(model), {"x": [1, 4, 4, 4]})))
    return path


@pytest.mark.parametrize("fault", [None, "conv_b"])
def test_a_file_with_a_wrong_weight_is_wrong_at_that_node(tmp_path, fault):
    weights = devices.WEIGHTS | ({"wb": devices.WEIGHTS["wb"] // 2} if fault else {})
    path = write_tflite(tmp_path / "model.tflite", quantized_cnn(weights))
    result = qanalyze.diff(path, model=MODEL, data=DATA)
    assert [row.node for row in result.tensors if row.wrong] == ([fault] if fault else [])
    assert (result["conv_b"].layout, result["conv_b"].dtype_b) == ("channels last", "int8")
    assert result.samples == 3
    if fault:
        expected = kit.output_qsnr(MODEL, quantized_cnn(weights), DATA, "/b/Conv:0")
        assert result["conv_b"].qsnr == pytest.approx(expected, abs=0.1)


def test_without_a_model_it_runs_on_the_other_sides_input(tmp_path):
    path = write_tflite(tmp_path / "model.tflite", MODEL)
    ours = {name: np.concatenate(v) for name, v in kit.tensors(MODEL, DATA, ["7", "y"]).items()}
    result = qanalyze.diff(DATA | ours, path)
    assert result["7"].max_err <= 2.01 * devices.SCALES["7"]
    assert result["7"].layout == "channels last"
    with pytest.raises(DataError, match="--data"):
        qanalyze.diff(ours, path)


def test_a_damaged_file_is_named(tmp_path):
    (path := tmp_path / "cut.tflite").write_bytes(b"not a model")
    with pytest.raises(ModelError, match=r"LiteRT cannot run cut\.tflite"):
        qanalyze.diff(DATA, path)
