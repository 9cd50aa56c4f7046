"""What a release stored opens whole in every later one. Never rewrite a file in formats/."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import qanalyze
from qanalyze.errors import FormatError
from qanalyze.programs.recording import MANIFEST, open_recording
from qanalyze.results.load import KINDS
from tests.mutation import mutated

FOLDER = Path(__file__).parent / "formats"
RESULTS = sorted(FOLDER.glob("*_result_v*.json"))


def assert_holds(found, stored):
    """Everything stored is there, whatever has been added since."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert_holds(found[key], value)
    elif isinstance(stored, list):
        for pair in zip(found, stored, strict=True):
            assert_holds(*pair)
    else:
        assert found == stored


def test_every_kind_has_a_stored_result():
    assert {json.loads(file.read_text())["kind"] for file in RESULTS} == set(KINDS)


@pytest.mark.parametrize("file", RESULTS, ids=lambda file: file.stem)
def test_a_stored_result_opens_whole(run, file):
    assert_holds(qanalyze.load_result(file).to_dict(), json.loads(file.read_text()))
    assert run("show", file, "--all").exit_code == 0


@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(file=st.sampled_from(RESULTS), data=st.data())
def test_a_damaged_result_is_shown_or_refused(run, tmp_path, file, data):
    damaged = tmp_path / "result.json"
    damaged.write_text(json.dumps(data.draw(mutated(json.loads(file.read_text())))))
    outcome = run("show", damaged, "--all", "--csv", tmp_path / "rows.csv")
    assert outcome.stdout if outcome.exit_code == 0 else outcome.stderr.startswith("error: ")


def test_stored_shards_still_merge():
    merged = qanalyze.merge(FOLDER / "shard1_result_v1.json", FOLDER / "shard2_result_v1.json")
    whole = qanalyze.load_result(FOLDER / "stats_result_v1.json")
    assert merged.output_qsnr == pytest.approx(whole.output_qsnr, abs=1e-6)
    assert merged.nodes[0].overflow_acc == whole.nodes[0].overflow_acc > 0


def test_shards_with_a_verdict_but_no_task_merge_without_a_grade():
    merged = qanalyze.merge(sorted(FOLDER.glob("shard?_result_v1_verdict.json"))).verdict
    whole = qanalyze.load_result(FOLDER / "stats_result_v1_verdict.json").verdict
    assert (merged.grade, merged.qsnr) == ("unknown", pytest.approx(whole.qsnr))
    assert merged.metrics[0] == whole.metrics[0]


def test_a_stored_verdict_reads_as_it_did(run):
    shown = run("show", FOLDER / "validate_result_v1_verdict.json").stdout
    assert shown.startswith("Degraded: 100% of top-1 answers kept (13.8 dB) on 2 unseen samples.")
    assert run("show", FOLDER / "stats_result_v1_verdict.json", "--fail-below", 10).exit_code == 0


def test_a_stored_recording_opens_whole():
    (model,) = open_recording(FOLDER / "recording_v1").models
    assert (model.name, model.calls) == ("a.onnx", 2)
    assert model.sha256 == hashlib.sha256(model.file.read_bytes()).hexdigest()
    assert [np.load(file)["x"].tolist() for file in sorted(model.data.iterdir())] == [[1], [2]]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "Upgrade qanalyze"),
        ('"a.onnx"', '"../1/a.onnx"', "is not the name of an .onnx file"),
        ('"a.onnx"', '"b.onnx"', "does not hold models/1/b.onnx"),
        ('"a.onnx"', '"link.onnx"', "does not hold models/1/link.onnx"),
        ('"calls": 2', '"calls": "2"', "must be a whole number"),
    ],
)
def test_a_damaged_recording_is_refused(tmp_path, old, new, message):
    copy = shutil.copytree(FOLDER / "recording_v1", tmp_path / "copy")
    (copy / "models/1/link.onnx").symlink_to(FOLDER / "recording_v1/models/1/a.onnx")
    (copy / MANIFEST).write_text((copy / MANIFEST).read_text().replace(old, new))
    with pytest.raises(FormatError, match=message):
        open_recording(copy)
