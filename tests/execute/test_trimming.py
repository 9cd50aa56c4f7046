"""Padding is cut off where that changes nothing, and only there."""

import numpy as np
import pytest

import qanalyze
from qanalyze.execute import embeddings, paired
from qanalyze.graph.load import load_model
from qanalyze.graph.save import to_proto
from tests import kit, padded
from tests.kit import node, normal, plain_quantize, plain_stats


def assert_close(found, wanted, path=""):
    if isinstance(wanted, dict):
        for key in wanted:
            assert_close(found[key], wanted[key], f"{path}.{key}")
    elif isinstance(wanted, list):
        for pair in zip(found, wanted, strict=True):
            assert_close(*pair, path)
    elif isinstance(wanted, float):
        assert found == pytest.approx(wanted, rel=1e-9, abs=1e-12), path
    else:
        assert found == wanted, path


def batches_trimmed(monkeypatch, command, model, **options):
    """Run a command with and without trimming, require the same result, and count."""
    cut, trimmed = [], paired.trimmed
    monkeypatch.setattr(paired, "trimmed", lambda f, n: cut.append(n) or trimmed(f, n))
    found = command(model, padded.text(), **options).to_dict()
    monkeypatch.setattr(paired, "trimmed_length", lambda frame: None)
    assert_close(found, command(model, padded.text(), **options).to_dict())
    return len(cut)


@pytest.mark.parametrize(
    ("command", "options", "count"),
    [
        (plain_stats, {}, 11 + 15),
        (plain_stats, {"calibrator": "mse", "ops": "default,Add,Softmax"}, 11 + 15),
        (plain_stats, {"threads": 1, "scheme": "w4"}, 15),
        (plain_quantize, {}, 11 + 15),
        (qanalyze.ranges, {}, 15),
    ],
)
def test_every_short_sample_is_trimmed_and_no_figure_changes(monkeypatch, command, options, count):
    """Of the 15 short samples, 11 calibrate and all are measured."""
    assert batches_trimmed(monkeypatch, command, padded.attention(), **options) == count


def test_a_batch_keeps_the_length_of_its_longest_sample(monkeypatch):
    assert (
        batches_trimmed(
            monkeypatch, plain_stats, padded.attention(), batch_size=4, calib=padded.text()
        )
        == 3 * 2
    )


READERS_OF_PADDING = {
    "a mean over all positions": [node("ReduceMean", "hidden", "y", axes=[1])],
    "a maximum": [node("ReduceMax", "hidden", "y", axes=[1])],
    "the best position": [node("ArgMax", "hidden", "at", axis=1), node("Cast", "at", "y", to=1)],
    "the last position": [node("Gather", "hidden last", "y", axis=1)],
    "a convolution": [
        node("Transpose", "hidden", "turned", perm=[0, 2, 1]),
        node("Conv", "turned filters", "y", pads=[2, 2]),
    ],
    "a fixed length": [node("Reshape", "hidden fixed", "y")],
    "the length itself": [node("Cast", "length", "count", to=1), node("Div", "hidden count", "y")],
}


@pytest.mark.parametrize("tail", READERS_OF_PADDING.values(), ids=list(READERS_OF_PADDING))
def test_a_model_that_reads_its_padding_runs_whole(monkeypatch, tail):
    weights = {"last": np.array(-1), "filters": normal(4, 16, 5), "fixed": np.array([1, 40, 16])}
    model = padded.attention(tail, "y", **weights)
    trimmed_in_calibration = 15  # which stops ahead of the tail, where it can
    assert batches_trimmed(monkeypatch, plain_stats, model) <= trimmed_in_calibration + 1


def test_dynamic_ranges_include_the_padding(monkeypatch):
    assert batches_trimmed(monkeypatch, plain_stats, padded.attention(), scheme="dynamic") <= 15


@pytest.mark.parametrize("options", [{}, {"storage": "signed"}, {"scheme": "int16"}])
@pytest.mark.parametrize("optimized", [False, True])
def test_rows_gathered_first_are_the_same_bits(monkeypatch, options, optimized):
    monkeypatch.setattr(embeddings, "_LEAST_ELEMENTS", 1)
    data = padded.text()
    result = plain_stats(padded.attention(), data, **options)
    changed = to_proto(embeddings.gather_first(load_model(result.model).model, ()))
    tables = kit.op_types(result.model).count("DequantizeLinear") - 2
    assert kit.op_types(changed).count("DequantizeLinear") == tables
    found, wanted = (kit.tensors(m, data, ["scores"], optimized) for m in (changed, result.model))
    np.testing.assert_array_equal(found["scores"], wanted["scores"])
    monkeypatch.undo()
    assert_close(result.to_dict(), plain_stats(padded.attention(), data, **options).to_dict())
