import json

import numpy as np
import pytest

from qanalyze.codecs import encode


@pytest.fixture
def weights(tmp_path):
    array = np.random.default_rng(0).standard_normal((30, 20), np.float32)
    np.savez(tmp_path / "weights.npz", w=array, b=array[0])
    return tmp_path / "weights.npz", array


def test_the_table_fits_and_a_saved_result_shows_the_same(run, weights, tmp_path):
    saved = tmp_path / "result.json"
    outcome = run("codecs", weights[0], "--min-qsnr", 25, "--json", saved)
    assert outcome.exit_code == 0
    assert "For 25 dB on every tensor, use " in outcome.stdout
    assert max(map(len, outcome.stdout.splitlines())) <= 80
    assert run("show", saved).stdout == outcome.stdout
    assert "b (float32 [20])" in run("show", saved, "--all").stdout


def test_json_and_a_missed_target(run, weights):
    path, array = weights
    outcome = run("codecs", path, "--codec", "png", "--tensor", "w", "--max-size", 9, "--json", "-")
    assert outcome.exit_code == 1
    assert json.loads(outcome.stdout)["totals"][0]["bytes"] == len(encode(array, "png"))


def test_bad_input(run, weights):
    assert run("codecs", weights[0], "--codec", "topk:ratio=2").exit_code == 2
    assert "never overwritten" in run("codecs", weights[0], "--json", weights[0]).stderr
