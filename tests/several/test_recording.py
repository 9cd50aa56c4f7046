"""Commands take a recording as their model and their data."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import qanalyze
from qanalyze.errors import ModelError, OptionError
from qanalyze.programs.recording import SOURCE_SHA256, open_recording
from tests import kit

MODELS = {"first.onnx": kit.dense(16), "second.onnx": kit.dense(16, 2)}
ROWS = kit.normal(16, 1, 16)


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    """Of a program that feeds each model's output to the next. The last is quantized already."""
    folder = tmp_path_factory.mktemp("program")
    small = qanalyze.quantize(kit.dense(16), scheme="w8", plain=True, quick=True).model
    for name, model in (MODELS | {"small.onnx": small}).items():
        onnx.save(model, folder / name)
    with qanalyze.record() as recorded:
        sessions = [ort.InferenceSession(folder / name) for name in (*MODELS, "small.onnx")]
        for x in ROWS:
            for session in sessions:
                (x,) = session.run(None, {"x": x})
    recorded.save(folder / "recording")
    return folder / "recording"


def test_quantize_writes_each_float_model_on_the_feeds_that_it_got(run, recording, tmp_path):
    out, saved = tmp_path / "out", tmp_path / "result.json"
    assert run("quantize", recording, "--quick", "-o", out, "--json", saved).exit_code == 0
    assert sorted(file.name for file in out.iterdir()) == list(MODELS)
    result = qanalyze.load_result(saved)
    assert "already quantized" in result.parts[2].skipped
    inner = np.concatenate(kit.tensors(MODELS["first.onnx"], {"x": ROWS[:, 0]}, ["y"])["y"])
    wanted = kit.output_qsnr(MODELS["second.onnx"], out / "second.onnx", {"x": inner})
    assert kit.same_db(result["second.onnx"].output_qsnr, wanted)
    stamps = {x.key: x.value for x in onnx.load(out / "second.onnx").metadata_props}
    assert stamps[SOURCE_SHA256] == open_recording(recording).models[1].sha256
    checked = qanalyze.validate(recording, out, quick=True)
    assert "calibration samples" in " ".join(str(checked).split())
    assert (checked.verdict.grade, list(checked.results)) == ("good", list(MODELS))


def test_one_model_of_a_recording_is_named_as_a_file_in_it(recording):
    result = qanalyze.stats(recording / "second.onnx", plain=True, quick=True)
    assert (result.kind, result.samples) == ("stats", len(ROWS))
    with pytest.raises(ModelError, match=r"Did you mean 'second.onnx'"):
        qanalyze.stats(recording / "secnd.onnx")
    with pytest.raises(ModelError, match="Name one"):
        qanalyze.split(recording)
    with pytest.raises(OptionError, match="has the data"):
        qanalyze.stats(recording, ROWS)


def test_a_faulty_or_missing_second_model_never_passes_a_gate(run, recording, tmp_path):
    (tmp_path / "out").mkdir()
    onnx.save(MODELS["first.onnx"], tmp_path / "out/first.onnx")
    gate = "validate", recording, tmp_path / "out", "--quick", "--max-drop", 1
    assert "has no second.onnx" in run(*gate).stderr
    (tmp_path / "out/second.onnx").write_text("junk")
    assert run(*gate).exit_code == 2


def test_neither_the_recording_nor_the_programs_own_models_are_written_over(run, recording):
    before = (recording.parent / "first.onnx").read_bytes()
    assert "first.onnx is in the way" in run("quantize", recording, "-o", recording.parent).stderr
    assert (recording.parent / "first.onnx").read_bytes() == before
    assert "is a recording" in run("quantize", recording, "-o", recording).stderr


def test_a_model_with_16_bit_floats_is_not_taken_for_an_earlier_output(run, recording, tmp_path):
    mine = qanalyze.quantize(MODELS["first.onnx"], scheme="fp16", quick=True)
    mine.save(tmp_path / "first.onnx")
    done = run("quantize", recording, "-o", tmp_path)
    assert "it was not made from a recording" in " ".join(done.stderr.split())


def test_a_programs_most_sensitive_weight_gets_16_bits(tmp_path):
    """The small first layer carries nearly all of the error, as it has a huge weight."""
    first = kit.normal(4, 64)
    first[0] = 100
    nodes = [kit.node("MatMul", "x first", "h", "sensitive"), kit.node("MatMul", "h second", "y")]
    weights = {"first": first, "second": kit.normal(64, 64, seed=1)}
    model = kit.model(nodes, {"x": ["n", 4]}, "y", weights)
    rows = kit.normal(32, 1, 4) * np.float32([0, 1, 1, 1])
    onnx.save(model, tmp_path / "model.onnx")
    with qanalyze.record() as recorded:
        session = ort.InferenceSession(tmp_path / "model.onnx")
        for x in rows:
            session.run(None, {"x": x})
    wide, narrow = (kit.quick_quantize(recorded, scheme="w8", weight_bits=x) for x in (None, 8))
    assert [row.format for row in wide.weights] == ["int16", "int8"]
    found, without = (kit.output_qsnr(model, x.model, {"x": rows[:, 0]}) for x in (wide, narrow))
    assert found > without + 10


def test_a_second_run_replaces_models_whose_weights_alone_are_quantized(run, tmp_path):
    weights = {"w": kit.normal(8, 3, 3, 3)}
    model = kit.model([kit.node("Conv", "x w", "y")], {"x": [1, 3, 8, 8]}, "y", weights)
    with qanalyze.record() as recorded:
        session = ort.InferenceSession(model.SerializeToString())
        for x in kit.normal(4, 1, 3, 8, 8):
            session.run(None, {"x": x})
    recorded.save(tmp_path / "recording")
    words = "quantize", tmp_path / "recording", "--scheme", "w8", "--quick", "-o", tmp_path / "out"
    assert run(*words).exit_code == 0
    (written,) = (tmp_path / "out").iterdir()
    assert "DequantizeLinear" not in kit.op_types(onnx.load(written))
    assert run(*words).exit_code == 0
