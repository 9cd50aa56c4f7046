import json
from pathlib import Path

import pytest

import qanalyze
from tests.test_formats import assert_holds

FORMATS = Path(__file__).parent.parent / "formats"


@pytest.fixture
def mlp(samples):
    return samples / "digits_mlp.onnx", "--data", samples / "digits_mlp_test.npz", "--samples", 40


def fits(outcome):
    return outcome.exit_code == 0 and max(map(len, outcome.stdout.splitlines())) <= 80


def test_ranges_shows_the_same_from_its_json(run, mlp, tmp_path):
    first = run("ranges", *mlp, "--json", tmp_path / "r.json")
    assert fits(first)
    assert run("show", tmp_path / "r.json").stdout == first.stdout
    assert (
        "64 channels along axis 1"
        in run("show", tmp_path / "r.json", "--channels", "pixels").stdout
    )
    assert run("show", tmp_path / "r.json", "--sort", "colour").exit_code == 2


def test_dump_then_diff_with_a_gate(run, mlp, tmp_path):
    a, b = tmp_path / "a.npz", tmp_path / "b.npz"
    assert fits(run("dump", *mlp, "-o", a))
    assert fits(run("dump", *mlp, "-o", b, "--scheme", "int8"))
    assert "with no difference" in " ".join(run("diff", a, a).stdout.split())
    assert fits(run("diff", a, b, "--include", "logits", "--axis", 1, "--fail-below", 20))
    failed = run("diff", a, b, "--include", "logits", "--fail-below", 90)
    assert (failed.exit_code, "'logits'" in failed.stderr) == (1, True)


def test_validate_with_a_gate(run, mlp, samples):
    labelled = (*mlp, "--labels", samples / "digits_test_labels.npy", "--max-drop", 0.03, "--plain")
    assert fits(run("validate", *labelled))
    failed = run("validate", *labelled, "--activation-bits", 2, "--weight-bits", 2, "--json", "-")
    assert (failed.exit_code, json.loads(failed.stdout)["target_met"]) == (1, False)


@pytest.mark.parametrize("kind", ["ranges", "dump", "diff", "validate"])
def test_results_of_the_first_schema_still_load(kind):
    path = FORMATS / f"{kind}_result_v1.json"
    result, stored = qanalyze.load_result(path), json.loads(path.read_text())
    assert_holds(result.to_dict(), stored)
    assert "logits" in str(result)
