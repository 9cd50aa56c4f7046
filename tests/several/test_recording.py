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
    assert not checked.verdict.unseen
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
    assert "not a quantized model" in run("quantize", recording, "-o", recording.parent).stderr
    assert (recording.parent / "first.onnx").read_bytes() == before
    assert "is a recording" in run("quantize", recording, "-o", recording).stderr
