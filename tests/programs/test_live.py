"""The hook, inside this process: what `with qanalyze.record()` keeps of each way to run a model."""

import ast
import hashlib
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import TensorProto, helper

import qanalyze
from qanalyze.errors import ModelError, OptionError, OutputError
from qanalyze.programs import hook
from qanalyze.programs.recording import open_recording
from tests import kit


def opened(source, kind=ort.InferenceSession, threads=1):
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    return kind(source.SerializeToString() if hasattr(source, "graph") else source, options)


def feed(value, rows=1):
    return {"x": np.full((rows, 4), value, np.float32)}


def values(model):
    """The number that fills each recorded feed."""
    return [float(np.load(file)["x"].flat[0]) for file in sorted(model.data.iterdir())]


def test_every_way_to_run_is_recorded_with_the_values_of_its_time():
    class Subclass(ort.InferenceSession):
        pass

    session, done = opened(kit.dense(4), Subclass, threads=2), threading.Event()
    buffer = np.zeros((1, 4), np.float32)
    shared = ort.OrtValue.ortvalue_from_numpy(buffer)
    run = ort.InferenceSession.run
    with qanalyze.record() as recording:
        binding = session.io_binding()
        binding.bind_output("y")

        def run_async():
            session.run_async(None, {"x": buffer}, lambda *_: done.set(), None)
            assert done.wait(30)

        def run_in_place():
            binding.bind_output("y", "cpu", 0, np.float32, [1, 4], buffer.ctypes.data)
            session.run_with_iobinding(iobinding=binding)

        def bound(bind):
            return lambda: (bind(), session.run_with_iobinding(binding))

        ways = [
            lambda: session.run(None, {"x": buffer}),
            lambda: session.run(input_feed={"x": buffer.tolist()}, output_names=["y"]),
            lambda: session.run(None, {"x": np.repeat(buffer, 2, 1)[:, ::2]}),
            lambda: session.run(None, {"x": shared}),
            lambda: session.run_with_ort_values(None, input_dict_ort_values={"x": shared}),
            run_async,
            bound(lambda: binding.bind_cpu_input("x", buffer)),
            bound(lambda: None),
            bound(lambda: binding.bind_ortvalue_input(name="x", ortvalue=shared)),
            bound(lambda: binding.bind_input("x", "cpu", 0, np.float32, [1, 4], shared.data_ptr())),
            run_in_place,
        ]
        for number, way in enumerate(ways):
            buffer[:] = number + np.arange(4)
            way()
    (model,) = recording.models
    kept = np.concatenate([np.load(file)["x"] for file in sorted(model.data.iterdir())])
    assert kept.dtype == np.float32
    assert kept.tolist() == (np.arange(len(ways))[:, None] + np.arange(4)).tolist()
    assert ort.InferenceSession.run is run


def test_strings_scalars_and_empty_tensors_are_stored_without_pickles():
    inputs = {"file": (object, ["n"]), "flag": (bool, []), "a/b:0": ["n", "m"]}
    nodes = [kit.node("Identity", [name], [f"{name}_"]) for name in inputs]
    session = opened(kit.model(nodes, inputs, {f"{k}_": v for k, v in inputs.items()}))
    given = {"flag": np.array(True), "a/b:0": np.zeros((2, 0), np.float32)}
    with qanalyze.record() as recording:
        session.run(None, {**given, "file": np.array(["né", ""], object)})
    stored = np.load(recording.models[0].data / "000000.npz", allow_pickle=False)
    assert stored["file"].tolist() == ["né", ""]
    assert (stored["flag"].tolist(), stored["a/b:0"].shape) == (True, (2, 0))


def test_the_sample_is_even_and_does_not_lock_onto_a_period():
    session = opened(kit.dense(4))
    with qanalyze.record(samples=64) as recording:
        for call in range(4096):
            session.run(None, feed(call))
    kept = np.array(values(recording.models[0]), int)
    assert (recording.models[0].calls, len(kept), kept[0]) == (4096, 64, 0)
    assert (np.diff(kept) > 0).all()
    assert set(kept // 128) == set(range(32))
    for period in (2, 3, 4, 8):
        assert set(kept % period) == set(range(period))


def test_threads_share_one_sample():
    session = opened(kit.dense(4))
    with qanalyze.record() as recording, ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda call: session.run(None, feed(call)), range(100)))
    assert sorted(values(recording.models[0])) == list(range(100))


def test_the_sample_is_bounded_in_bytes():
    session = opened(kit.dense(4))

    def program():
        with qanalyze.record(max_size="8kB") as recording:
            for call in range(64):
                session.run(None, feed(call, rows=100))
        return recording

    with pytest.warns(UserWarning, match="only 5 of them were kept. A larger --max-size"):
        kept = values(program().models[0])
    assert len(kept) == 5
    assert kept[-1] >= 32


def test_a_feed_that_the_model_refuses_is_not_kept():
    session = opened(kit.dense(4))
    with qanalyze.record() as recording:
        with pytest.raises(Exception, match="INVALID_ARGUMENT"):
            session.run(None, {"x": np.ones((1, 5), np.float32)})
        session.run(None, feed(2))
    assert values(recording.models[0]) == [2]


def test_models_are_known_by_content_and_outlive_their_files(tmp_path):
    """The two files have the same name and bytes, and differ only in their external data."""
    outputs = []
    with qanalyze.record() as recording:
        for scale, name in enumerate(["det", "rec"], 1):
            weights = {"w": np.eye(4, dtype=np.float32) * scale}
            model = kit.model([kit.node("MatMul", "x w", "y")], {"x": ["n", 4]}, "y", weights)
            helper.set_model_props(model, {"location": "Oslo"})
            (tmp_path / name).mkdir()
            file = tmp_path / name / "model.onnx"
            onnx.save(model, file, save_as_external_data=True, size_threshold=0, location="w" * 150)
            sessions = [opened(file), opened(str(file))]
            shutil.rmtree(tmp_path / name)
            outputs += [session.run(None, feed(1)) for session in sessions]
        opened(kit.dense(4)).run(None, feed(1))
    recording.save(tmp_path / "saved")
    *files, from_bytes = open_recording((tmp_path / "saved").rename(tmp_path / "moved")).models
    assert [(row.name, row.calls) for row in files] == [
        ("det-model.onnx", 2),
        ("rec-model.onnx", 2),
    ]
    assert np.array_equal([opened(row.file).run(None, feed(1)) for row in files], outputs[::2])
    digest = hashlib.sha256(kit.dense(4).SerializeToString()).hexdigest()
    assert (from_bytes.sha256, from_bytes.name) == (digest, f"model-{digest[:8]}.onnx")


def test_commands_read_the_feeds_and_are_not_recorded_themselves():
    with qanalyze.record() as recording:
        kit.plain_quantize(kit.dense(8), {"x": kit.normal(4, 8)})
        session = opened(kit.dense(4))
        for call in range(3):
            session.run(None, feed(call))
    (model,) = recording.models
    assert qanalyze.ranges(model.file, model.data)["x"].max == 2


def sequence_model(_):
    model = kit.model([kit.node("ConcatFromSequence", "x", "y", axis=0)], {}, "y")
    model.graph.input.append(helper.make_tensor_sequence_value_info("x", TensorProto.FLOAT, None))
    return model, {"x": [feed(1)["x"]]}


def ort_model(folder):
    options = ort.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(folder / "m.ort"), 4
    ort.InferenceSession(kit.dense(4).SerializeToString(), options)
    return folder / "m.ort", feed(1)


@pytest.mark.parametrize(
    ("make", "note"),
    [(sequence_model, "input 'x' is a seq"), (ort_model, "m.ort was left out: it is in the .ort")],
)
def test_what_cannot_be_recorded_still_runs_and_is_reported(tmp_path, recwarn, make, note):
    source, given = make(tmp_path)
    with qanalyze.record() as recording:
        assert opened(source).run(None, given)[0].shape == (1, 4)
    assert note in str(recwarn[0].message)
    with pytest.raises(ModelError, match=note):
        os.fspath(recording)


def test_a_fault_of_the_hook_does_not_reach_the_program(monkeypatch, recwarn):
    session = opened(kit.dense(4))
    expected = session.run(None, feed(2))
    with qanalyze.record() as recording:
        session.run(None, feed(1))
        monkeypatch.setattr(hook.recorder, "write_feed", lambda *_: 1 / 0)
        assert np.array_equal(session.run(None, feed(2)), expected)
    assert values(recording.models[0]) == [1]
    assert "not recorded: ZeroDivisionError" in str(recwarn[0].message)


def test_saving_replaces_only_a_recording(tmp_path):
    session, recordings = opened(kit.dense(4)), []
    for calls in (3, 1):
        with qanalyze.record() as recording:
            for _ in range(calls):
                session.run(None, feed(calls))
        recording.save(tmp_path / "saved")
        recordings.append(values(open_recording(tmp_path / "saved").models[0]))
    assert recordings == [[3, 3, 3], [1]]
    assert "YOUR DATA" in (tmp_path / "saved/README.txt").read_text()
    with pytest.raises(OutputError, match="holds 'saved', and is not a recording"):
        recording.save(tmp_path)


@pytest.mark.parametrize("options", [{"samples": 0}, {"max_size": "10%"}, {"max_size": "much"}])
def test_a_bad_limit_is_refused(options):
    with pytest.raises(OptionError, match=r"--samples is 0|--max-size is"):
        qanalyze.record(**options)


def test_the_hook_needs_only_python_3_8_and_numpy():
    for file in Path(hook.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(file.read_text("utf-8"), feature_version=(3, 8))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert "qanalyze" not in ast.unparse(node)
                assert "onnx" not in ast.unparse(node)
