import csv
import json
import shutil

import numpy as np
import onnx
import pytest

from qanalyze.cli.main import COMMANDS
from tests import kit


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The current folder, with one model and its data."""
    monkeypatch.chdir(tmp_path)
    onnx.save(kit.dense(depth=3), "model.onnx")
    np.save("data.npy", kit.normal(5, 16))
    return tmp_path


@pytest.mark.parametrize(
    "flags",
    [
        [],
        ["--all"],
        ["--scheme", "pow2-8"],
        ["--scheme", "fp16", "--scheme", "w4"],
        ["--acc-bits", 16],
    ],
)
def test_tables_fit_80_columns(run, samples, flags):
    outcome = run("stats", samples / "digits_transformer.onnx", "--samples", 2, *flags)
    assert outcome.exit_code == 0
    assert max(map(len, outcome.stdout.splitlines())) <= 80
    assert "random" in outcome.stdout
    assert "\x1b" not in outcome.stdout


@pytest.mark.parametrize("command", COMMANDS)
def test_help_fits_80_columns(run, command):
    outcome = run(command, "--help")
    assert outcome.exit_code == 0
    assert max(map(len, outcome.stdout.splitlines())) <= 80


def listed(text):
    return [line.split()[1] for line in text.splitlines() if " Gemm " in line]


def test_rows_are_chosen_and_ordered(run, folder):
    nodes = json.loads(run("stats", "--json", "-").stdout)["nodes"]

    def by(key, **options):
        return [row["name"] for row in sorted(nodes, key=lambda row: row[key], **options)]

    plain = run("stats").stdout
    assert plain.index("\ny ") < plain.index("fc")
    assert listed(plain) == by("local_qsnr")
    assert listed(run("stats", "--all").stdout) == by("step")
    assert (
        listed(run("stats", "--sort", "max_err", "--top", 2).stdout)
        == by("max_err", reverse=True)[:2]
    )
    channels = run("stats", "--channels", "relu1").stdout
    assert f"15  {float(nodes[1]['chan_qsnr'][15]):7.1f}" in channels


def test_saved_files_agree_and_show_needs_no_model(run, folder):
    first = run("stats", "--data", "data.npy", "--json", "r.json", "--csv", "r.csv")
    saved = json.loads((folder / "r.json").read_text())
    with open("r.csv", newline="") as file:
        assert [float(row["qsnr"]) for row in csv.DictReader(file)] == [
            n["qsnr"] for n in saved["nodes"]
        ]
    assert saved["command"] == "qanalyze stats --data data.npy --json r.json --csv r.csv"
    (folder / "model.onnx").unlink()
    assert run("show", "r.json").stdout == first.stdout
    assert json.loads(run("show", "r.json", "--json", "-").stdout) == saved


def test_quantize_and_a_recipe_write_the_same_file(run, folder):
    run("stats", "--data", "data.npy", "--save-recipe", "recipe.json")
    assert run("quantize", "model.onnx", "--data", "data.npy", "-o", "a.out").exit_code == 0
    assert run("quantize", "model.onnx", "--recipe", "recipe.json", "-o", "b.out").exit_code == 0
    assert (folder / "a.out").read_bytes() == (folder / "b.out").read_bytes()


def test_shards_from_the_command_line(run, folder):
    for index in (1, 2):
        run("stats", "--data", "data.npy", "--shard", f"{index}/2", "--json", f"{index}.json")
    whole = run("stats", "--data", "data.npy", "--quick")  # as a shard is never timed
    assert run("merge", "1.json", "2.json").stdout == whole.stdout


def test_the_gate(run, folder):
    stats = "stats", "--data", "data.npy", "--quick"
    saved = json.loads(run(*stats, "--json", "-").stdout)
    figure = min(
        saved["output_qsnr"], saved["outputs"][0]["qsnr_optimized"], saved["verdict"]["qsnr"]
    )
    assert run(*stats, "--fail-below", figure).exit_code == 0
    failed = run(*stats, "--fail-below", figure + 1e-6, "--json", "r.json")
    assert failed.exit_code == run("show", "r.json", "--fail-below", 99).exit_code == 1
    assert "--fail-below" in failed.stderr
    assert run(*stats, "--fail-below", 0, "--limit", 0).exit_code == 1
    assert run(*stats, "--fail-below", 30, "--scheme", "w8", "--scheme", "w4").exit_code == 1
    assert "random inputs grade nothing" in run("stats", "--fail-below", 0).stderr
    few = run(*stats, "--samples", 4, "--fail-below", 0)
    assert (few.exit_code, "only on the samples that set the ranges" in few.stderr) == (0, True)


def test_names_are_text(run, folder):
    source = kit.dense()
    source.graph.node[0].name = "=[red]\x1b[2J\n" + "long" * 50
    onnx.save(source, "model.onnx")
    text = run("stats", "--csv", "r.csv").stdout
    assert "=[red]\\x1b[2J\\n" + "long" * 50 + "\n" in text
    with open("r.csv", newline="") as file:
        assert next(csv.DictReader(file))["name"].startswith("'=")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("quantize absent.onnx -o out", "absent.onnx does not exist"),
        ("quantize data.npy -o out", "not an ONNX model"),
        ("quantize -o out --data absent.npy", "absent.npy' does not exist"),
        ("quantize -o out --data wide.npy", "input 'x' wants float32"),
        ("quantize -o out --data named.npz", "'x'"),
        ("quantize -o out --data pickled.npy", "pickle"),
        ("quantize -o out --samples 0", "--samples"),
        ("quantize -o out --fail-below nan", "not a number"),
        ("quantize -o out --exclude conv*", "matches no node"),
        ("quantize -o out --scheme w4 --scheme w8", "only `stats` takes several"),
        ("quantize -o out --recipe data.npy", "not valid JSON"),
        ("quantize -o ./model.onnx", "is an input"),
        ("quantize -o data.npy --data data.npy", "is an input"),
        ("quantize -o absent/out", "does not exist"),
        ("quantize -o out --json out", "two outputs"),
        ("stats --json out --sort size", "--sort 'size' is not a field"),
        ("stats --json out --channels fc7", "Did you mean 'fc"),
        ("stats --json - --csv -", "cannot share stdout"),
        ("show model.onnx", "not valid JSON"),
        ("stat", "Did you mean 'stats'"),
    ],
)
def test_bad_input_exits_2_and_touches_nothing(run, folder, words, message):
    np.save("wide.npy", kit.normal(5, 17))
    np.savez("named.npz", a=kit.normal(5, 16), b=kit.normal(5, 16))
    np.save("pickled.npy", np.array([{}], object))
    (folder / "out").write_text("earlier")
    before = {file: file.read_bytes() for file in folder.iterdir()}
    outcome = run(*words.split())
    assert (outcome.exit_code, outcome.stdout) == (2, "")
    assert message in outcome.stderr
    assert {file: file.read_bytes() for file in folder.iterdir()} == before


def test_the_model_may_be_left_out_only_if_there_is_one(run, folder):
    shutil.copy("model.onnx", "second.onnx")
    assert "'model.onnx', 'second.onnx'" in run("stats").stderr
    for file in folder.glob("*.onnx"):
        file.unlink()
    assert "no .onnx file" in run("stats").stderr
