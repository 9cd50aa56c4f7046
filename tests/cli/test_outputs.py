"""What a command or a saver may replace, and when."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest

import qanalyze
from qanalyze.errors import OutputError, RefusalError
from qanalyze.graph import save
from qanalyze.graph.load import load_model
from tests import kit

QUANTIZE = "quantize", "m.onnx", "--quick", "--data", "x.npy", "-o"
TUNE = (
    "tune",
    "m.onnx",
    "--data",
    "x.npy",
    "--minimize",
    "size",
    "-o",
    "t.onnx",
    "--min-output-qsnr",
)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(kit.dense(32, 2), "m.onnx")
    np.save("x.npy", kit.normal(16, 32))


def contents():
    return {file.name: file.read_bytes() for file in Path().iterdir() if file.is_file()}


def test_a_failed_gate_writes_its_report_but_no_model_or_recipe(run):
    Path("q.onnx").write_text("earlier")
    before = contents()
    done = run(*QUANTIZE, "q.onnx", "--fail-below", 90, "--save-recipe", "r.json", "--json", "j")
    assert (done.exit_code, "q.onnx was not written" in done.stderr) == (1, True)
    assert json.loads(Path("j").read_text())["target_met"] is False
    assert contents() == before | {"j": Path("j").read_bytes()}


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_report_that_fails_takes_every_other_output_back(run):
    for name in ("q.onnx", "r.json"):
        Path(name).write_text("earlier")
    before = contents()
    done = run(*QUANTIZE, "q.onnx", "--save-recipe", "r.json", "--html", "/dev/full")
    assert (done.exit_code, contents()) == (2, before)


def test_a_failed_rename_puts_the_files_already_replaced_back(run, monkeypatch):
    Path("q.onnx").write_text("earlier")
    before, rename = contents(), os.replace

    def refuse_the_recipe(source, target):
        if Path(target).name == "r.json":
            raise OSError(13, "Permission denied")
        rename(source, target)

    monkeypatch.setattr("os.replace", refuse_the_recipe)
    assert run(*QUANTIZE, "q.onnx", "--save-recipe", "r.json").exit_code == 2
    assert contents() == before


@pytest.mark.parametrize(
    "words",
    [
        (*TUNE, 90, "--allow", "int8"),
        ("compress-weights", "m.onnx", "--max-size", "100B", "--no-guard", "-o", "t.onnx"),
    ],
    ids=["tune", "compress-weights"],
)
def test_a_missed_target_is_written_but_replaces_nothing(run, words):
    assert run(*words).exit_code == 1
    assert kit.output_qsnr("m.onnx", "t.onnx", {"x": np.load("x.npy")}) > 0
    assert run("tune", *TUNE[1:], 20).exit_code == 0
    before = contents()
    done = run(*words)
    assert (done.exit_code, "t.onnx was not written" in done.stderr) == (1, True)
    assert contents() == before


def test_tune_replaces_only_the_recipe_that_it_wrote_for_that_model(run):
    assert run(*TUNE, 20).exit_code == 0
    onnx.save(kit.dense(32, 3), "m.onnx")  # trained anew
    first = contents()
    assert run(*TUNE, 20).exit_code == 0
    assert contents()["t.recipe.json"] != first["t.recipe.json"]
    for text in (
        first["t.recipe.json"].decode(),
        Path("t.recipe.json").read_text().replace("minmax", "mse"),
        "notes",
    ):
        Path("t.recipe.json").write_text(text)
        before = contents()
        done = run(*TUNE, 20)
        assert (done.exit_code, "t.recipe.json is in the way" in done.stderr) == (2, True)
        assert contents() == before
    assert run(*TUNE, 20, "--save-recipe", "t.recipe.json").exit_code == 0


def test_only_the_replaced_models_data_file_goes(monkeypatch):
    large, small = (qanalyze.quantize("m.onnx", scheme=name) for name in ("bf16", "w8"))
    Path("q.onnx.20241229.data").write_text("a backup")
    with monkeypatch.context() as patch:
        patch.setattr(save, "MOST_INLINE_BYTES", 100)
        large.save("q.onnx")
    assert len(list(Path().glob("*.data"))) == 2
    small.save("q.onnx")
    assert [file.name for file in Path().glob("*.data")] == ["q.onnx.20241229.data"]


def test_no_saver_replaces_an_input(monkeypatch):
    Path("r.json").write_text('{"version": 1}')
    result = qanalyze.stats("m.onnx", "x.npy", recipe="r.json")
    before = contents()
    os.mkdir("elsewhere")
    monkeypatch.chdir("elsewhere")
    for saver in (result.save, result.recipe.save, result.to_json, result.to_csv, result.to_html):
        for name in before:
            with pytest.raises(OutputError, match="is an input"):
                saver(f"../{name}")
    monkeypatch.chdir("..")
    assert contents() == before


def test_the_halves_keep_links_and_permissions_and_their_names(run):
    os.mkdir("out")
    Path("kept.onnx").touch(0o600)
    os.symlink("../kept.onnx", "out/head.onnx")
    words = "split", "m.onnx", "--at", "r0", "--codec", "none", "-o", "out"
    assert "two outputs" in run(*words, "--json", "out/tail.onnx").stderr
    assert run(*words).exit_code == 0
    assert os.path.islink("out/head.onnx")
    assert Path("kept.onnx").stat().st_mode & 0o777 == 0o600
    assert kit.op_types(onnx.load("kept.onnx")) == ["Gemm", "Relu"]


@pytest.mark.skipif(os.name != "posix", reason="needs /dev/stdout")
def test_stdout_gets_the_model_alone_and_a_log_keeps_its_start():
    Path("log").write_bytes(b"start")
    with open("log", "ab") as log:
        command = [sys.executable, "-m", "qanalyze", *QUANTIZE, "/dev/stdout"]
        subprocess.run(command, stdout=log, check=True)
    wanted = qanalyze.quantize("m.onnx", "x.npy").model.SerializeToString()
    assert Path("log").read_bytes() == b"start" + wanted


@pytest.mark.parametrize(
    "last", [kit.node("Unheard", "x", "y"), kit.node("MatMul", "x x", "y")], ids=["load", "run"]
)
def test_a_model_that_fails_is_not_written_even_by_force(last):
    result = qanalyze.quantize("m.onnx", scheme="w8")
    faulty = load_model(kit.model([last], {"x": ["n", "k"]}, "y")).model
    file = replace(result._model.file, model=faulty)
    result = replace(result, _model=replace(result._model, file=file))
    Path("q.onnx").write_text("earlier")
    with pytest.raises(RefusalError, match="fails under the default options"):
        result.save("q.onnx", force=True)
    assert Path("q.onnx").read_text() == "earlier"


def test_a_model_whose_original_does_not_load_either_is_written_with_a_warning():
    source = kit.dense(64)
    source.graph.node.append(kit.node("Unheard", "y", "z", domain="other"))
    source.graph.output[0].name = "z"
    source.opset_import.add(domain="other", version=1)
    with pytest.warns(UserWarning, match="could not be checked"):
        qanalyze.compress_weights(source, bits=4, force=True).save("small.onnx")
    assert "Unheard" in kit.op_types(onnx.load("small.onnx"))
