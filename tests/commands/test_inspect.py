from pathlib import Path

import numpy as np
import pytest

import qanalyze
from qanalyze.commands import inspect as inspecting
from tests import kit
from tests.kit import quick_stats


@pytest.fixture(scope="module")
def cnn(samples):
    model, data = kit.sample(samples, "cnn", 3)
    return model, data, quick_stats(model, data)


def test_the_arrays_are_those_of_plain_onnxruntime(cnn):
    model, data, stats = cnn
    result = qanalyze.inspect(model, data, "/Add")
    assert [row.side for row in result.tensors] == ["input", "input", "output"]
    for row in result.tensors:
        x, y = (
            np.concatenate(kit.tensors(m, data, [row.name])[row.name]) for m in (model, stats.model)
        )
        np.testing.assert_allclose(result.arrays(row.name), [x, y], atol=1e-5)
        assert row.qsnr == pytest.approx(kit.qsnr(x, y), abs=0.01)
        assert (row.min, row.max) == pytest.approx((x.min(), x.max()))
        np.testing.assert_allclose(row.chan_max, x.max((0, 2, 3)), atol=1e-5)
        assert sum(row.histogram.counts) + row.histogram.zeros == x.size
        floats, others = np.array(row.points).T
        assert (floats.min(), floats.max()) == (row.min, row.max)
        assert np.abs(floats - others).max() == pytest.approx(row.max_err)
    assert result.reference is result.arrays("/Add")[0]
    assert result.quantized is result.arrays("/Add")[1]
    assert result.qsnr == pytest.approx(stats["/Add"].qsnr)


def test_a_fused_node_or_a_tensor_names_its_row(cnn):
    model, data, stats = cnn
    row = stats.nodes[0]
    for name in (row.fused[0], row.tensor):
        result = qanalyze.inspect(model, data, name)
        assert (result.name, result.tensor) == (row.name, row.tensor)


def test_an_input_is_seen_as_its_quantizer_rounds_it():
    calib = {"x": np.linspace(0, 2.55, 32, dtype=np.float32).reshape(2, 16)}
    x = np.abs(kit.normal(5, 16, scale=2))
    result = qanalyze.inspect(kit.dense(), {"x": x}, "fc0", calib=calib)
    np.testing.assert_allclose(result.arrays("x")[1], np.minimum(x, 2.55).round(2), atol=1e-5)
    assert result["x"].clipped == np.mean(x > 2.555) > 0
    assert (result["x"].quant_min, result["x"].quant_max) == pytest.approx((0, 2.55))


def test_a_dynamic_quantizer_takes_each_batchs_range():
    x = kit.normal(2, 16) * np.float32([[1], [100]])
    result = qanalyze.inspect(kit.dense(), {"x": x}, "fc0", scheme="dynamic")
    errors = np.abs(x - result.arrays("x")[1]).max(1)
    assert (errors > 0).all()
    assert (errors <= np.ptp(x, axis=1) / 255).all()


def test_another_tools_model(cnn):
    model, data, stats = cnn
    result = qanalyze.inspect(model, data, "/MaxPool", other=stats.model)
    assert result.qsnr == pytest.approx(stats["/MaxPool"].qsnr, abs=0.01)
    with pytest.raises(qanalyze.QAnalyzeError, match="--scheme would quantize"):
        qanalyze.inspect(model, data, "/MaxPool", other=stats.model, scheme="w4")


def test_padding_and_sentinels_stay_out_of_the_figures(samples):
    model, data = kit.sample(samples, "transformer", 2)
    result = qanalyze.inspect(model, data, "/block1/Add")
    assert result.reference.min() < -9000 < result["/block1/Add"].min
    assert result.qsnr == pytest.approx(quick_stats(model, data)["/block1/Add"].qsnr)


def test_batches_of_different_shapes_stay_apart():
    model = kit.model(
        [kit.node("MatMul", "x w", "y")], {"x": [1, "t", 4]}, "y", {"w": kit.normal(4, 4)}
    )
    result = qanalyze.inspect(model, [{"x": kit.normal(1, t, 4)} for t in (2, 5)], "y")
    assert [batch.shape for batch in result.quantized] == [(1, 2, 4), (1, 5, 4)]


def test_it_stops_at_its_memory_limit_and_says_so(monkeypatch):
    monkeypatch.setattr(inspecting, "_MOST_BYTES", 500)
    result = qanalyze.inspect(kit.dense(), {"x": kit.normal(9, 16)}, "fc0")
    assert result.samples == len(result.reference) == 2
    assert "only the first 2 samples" in result.notes[-1]


def test_a_wrong_name_gets_near_ones():
    with pytest.raises(qanalyze.QAnalyzeError, match="Did you mean 'fc0'"):
        qanalyze.inspect(kit.dense(), None, "fc")


def test_a_saved_result_has_figures_but_no_arrays(tmp_path):
    result = qanalyze.inspect(kit.dense(), None, "fc0")
    result.to_json(tmp_path / "node.json")
    loaded = qanalyze.load_result(tmp_path / "node.json")
    assert loaded == result
    with pytest.raises(qanalyze.QAnalyzeError, match="no arrays"):
        loaded.arrays()


def test_the_first_saved_form_still_loads():
    saved = qanalyze.load_result(Path(__file__).parents[1] / "formats" / "inspect_result_v1.json")
    assert (saved.name, saved["x"].min, saved["x"].max) == ("fc0", 1, 4)
    assert [x for x, _ in saved["x"].points] == [1, 2, 3, 4]
