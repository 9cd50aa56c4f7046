import json

import onnx
import pytest

from tests.matching.tools import peer


@pytest.fixture
def words(samples, tmp_path):
    """The arguments that compare the sample CNN with onnxruntime's QDQ form of it."""
    onnx.save(peer("cnn", "qdq"), tmp_path / "qdq.onnx")
    data = ("--data", samples / "digits_cnn_test.npz", "--samples", 4)
    return "compare", samples / "digits_cnn.onnx", tmp_path / "qdq.onnx", *data


def test_it_states_the_form_and_coverage_and_the_saved_result_shows_the_same(run, words, tmp_path):
    done = run(*words, "--json", tmp_path / "result.json")
    assert done.exit_code == 0
    assert "is QDQ. Matched: 6 of 6 Conv" in done.stdout
    assert "recipe" not in done.stdout
    assert json.loads((tmp_path / "result.json").read_text())["kind"] == "compare"
    assert run("show", tmp_path / "result.json").stdout == done.stdout


def test_stats_starts_from_the_saved_recipe(run, words, tmp_path):
    recipe = tmp_path / "recipe.json"
    done = run(*words, "--save-recipe", recipe, "--json", "-")
    assert "only close" in done.stderr
    again = run("stats", words[1], *words[3:], "--recipe", recipe, "--json", "-")
    found, wanted = (
        {row["tensor"]: row["scale"] for row in json.loads(process.stdout)["quantizers"]}
        for process in (again, done)
    )
    assert len(found) > 5
    assert found == pytest.approx({name: wanted[name] for name in found})


def test_exit_codes(run, words):
    assert run(*words, "--fail-below", 99).exit_code == 1
    refused = run(*words, "--json", words[2])
    assert (refused.exit_code, "is an input" in refused.stderr) == (2, True)
