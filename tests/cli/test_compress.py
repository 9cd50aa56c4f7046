import json
import shutil

import numpy as np
import pytest

from qanalyze.data.split import evenly_spaced
from tests import kit


@pytest.fixture
def folder(samples, tmp_path, monkeypatch):
    shutil.copy(samples / "digits_mlp.onnx", tmp_path / "mlp.onnx")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def data(samples):
    return ["--data", samples / "digits_mlp_calib.npz", "--samples", 16]


def test_without_an_output_it_only_reports(run, folder):
    done = run("compress-weights", "--min-qsnr", 30, "--auto", "--sort", "qsnr")
    assert done.exit_code == 0
    assert "no elbow" in done.stdout
    assert max(map(len, done.stdout.splitlines())) <= 80
    assert [path.name for path in folder.iterdir()] == ["mlp.onnx"]


@pytest.mark.parametrize("name", ["small.onnx", "small.qnz"])
def test_compress_compare_and_decompress_agree(run, samples, folder, data, name):
    result = json.loads(
        run("compress-weights", "mlp.onnx", *data, "-o", name, "--json", "-").stdout
    )
    assert result["bytes_after"] == (folder / name).stat().st_size
    compared = json.loads(run("compare", "mlp.onnx", name, *data, "--json", "-").stdout)
    assert kit.same_db(compared["outputs"][0]["qsnr"], result["output_qsnr"])
    assert run("validate", "mlp.onnx", name, *data).exit_code == 0
    assert "floats again" in run("decompress", name, "-o", "plain.onnx", "--all").stdout
    pixels = np.load(samples / "digits_mlp_calib.npz")["pixels"]
    feeds = {"pixels": pixels[evenly_spaced(len(pixels), 16)]}
    assert kit.same_db(
        kit.output_qsnr("mlp.onnx", "plain.onnx", feeds, "logits"), result["output_qsnr"]
    )


def test_a_missed_target_exits_1_with_the_nearest_model(run, folder, data):
    done = run(
        "compress-weights", *data, "--max-size", "1kB", "-o", "near.onnx", "--json", "r.json"
    )
    assert done.exit_code == 1
    assert "Target missed" in done.stderr
    assert kit.session("near.onnx")
    assert run("show", "r.json").stdout == done.stdout
    assert max(map(len, done.stdout.splitlines())) <= 80


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("compress-weights mlp.onnx -o mlp.onnx", "is an input"),
        ("compress-weights mlp.onnx --bits 9 -o old.onnx", "1 to 8"),
        ("compress-weights mlp.onnx --include nothing -o old.onnx", "matches no weight"),
        ("compress-weights mlp.onnx --archive -o old.onnx", ".qnz"),
        ("compress-weights mlp.onnx --sort size -o old.onnx", "--sort"),
        ("decompress cut.qnz -o old.onnx", "cut short"),
        ("decompress absent.qnz -o old.onnx", "does not exist"),
    ],
)
def test_bad_input_exits_2_and_leaves_files_whole(run, folder, words, cause):
    (folder / "old.onnx").write_bytes(b"earlier")
    (folder / "cut.qnz").write_bytes(b"\x89QNZ\r\n")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    done = run(*words.split())
    assert (done.exit_code, done.stdout) == (2, "")
    assert cause in done.stderr
    assert {path: path.read_bytes() for path in folder.iterdir()} == before
