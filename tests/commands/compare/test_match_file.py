"""Pairs that the user gives with --match."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from qanalyze.errors import FormatError, OptionError, OutputError, UnknownNameError
from tests.kit import qsnr, quick_compare
from tests.matching.tools import parse

A, B, C = np.random.default_rng(0).normal(size=(3, 8, 8))
X = np.random.default_rng(1).normal(size=(4, 8)).astype(np.float32)
SAVED = Path(__file__).parents[2] / "formats" / "match_v1.json"


def compared(match, source="x"):
    """Two siblings whose weights no longer tell which is which."""
    text = "(float[4, 8] X) => (float[4, 8] y) { Q = MatMul(X, a) K = MatMul(X, b) y = Sub(Q, K) }"
    model = parse(text.translate({ord("X"): "x", ord("Q"): "q", ord("K"): "k"}), a=A, b=B)
    other = parse(text.translate({ord("X"): source, ord("Q"): "s", ord("K"): "t"}), a=C, b=C)
    return quick_compare(model, other, [{"x": X}], match=match)


def test_without_it_rivals_are_listed_and_not_guessed():
    result = compared(None)
    assert result.nodes == []
    assert (result.coverage.products_matched, result.coverage.products) == (0, 2)
    assert {item.name for item in result.skipped if "--match" in item.reason} == {
        "q_node",
        "k_node",
    }


def test_the_structure_carries_on_from_pairs_of_tensors_or_nodes():
    result = compared({"q": "s", "k_node": "t_node"})
    assert [row.match for row in result.nodes] == ["file", "file", "structure"]
    assert result["q"].qsnr == pytest.approx(qsnr(X @ A, X @ C), abs=0.01)
    assert result.weights[0].qsnr == pytest.approx(qsnr(A, C), abs=0.01)


def test_a_saved_file_renames_an_input_and_refuses_a_match(tmp_path):
    path = shutil.copy(SAVED, tmp_path)
    result = compared(path, source="pixels")
    assert [row.tensor for row in result.nodes] == ["q", "k"]
    assert "match file" in next(item.reason for item in result.skipped if item.name == "y_node")
    with pytest.raises(OutputError, match="is an input"):
        result.to_json(path)


@pytest.mark.parametrize(
    ("text", "error", "message"),
    [
        ('{"qq": "s"}', UnknownNameError, "'qq'.*float model.*Did you mean 'q'"),
        ('{"q": "a"}', UnknownNameError, "'a'.*other model"),
        ('{"q": "s", "k": "s"}', OptionError, "another pair"),
        ('{"q": "s", "q": "t"}', FormatError, "twice"),
        ('{"q": 3}', FormatError, "not a name"),
        ('[["q", "s"]]', FormatError, "holds a list"),
        ('{"schema": 2}', FormatError, "Upgrade"),
        ("q,s", FormatError, "not valid JSON"),
    ],
)
def test_a_bad_file_is_explained(text, error, message, tmp_path):
    path = tmp_path / "match.json"
    path.write_text(text)
    with pytest.raises(error, match=message):
        compared(path)


def test_tensors_of_different_shapes_are_refused():
    model = parse("(float[4, 8] x) => (float[8, 4] y) { h = Neg(x)  y = Transpose(h) }")
    with pytest.raises(OptionError, match=r"\[4, 8\] and \[8, 4\]"):
        quick_compare(model, model, match={"h": "y"})
