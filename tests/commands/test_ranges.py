import numpy as np
import onnx
import pytest

import qanalyze
from qanalyze.metrics.moments import integer_bits
from tests.commands.validate.models import parsed, scaled
from tests.kit import normal


@pytest.mark.parametrize("batch_size", [1, 7])
def test_figures_equal_numpy(batch_size):
    x, w = normal(30, 40), normal(40, 5, seed=1)
    x[3, 2] = 90
    text = "(float[n, 40] x) => (float[n, 5] y) { [product] p = MatMul(x, w) \n y = Relu(p) }"
    result = qanalyze.ranges(parsed(text, w=w), x, batch_size=batch_size)
    for name, values in {"x": x, "w": w, "product": x @ w, "y": np.maximum(x @ w, 0)}.items():
        row, values = result[name], values.astype(np.float64)
        peaks = np.abs(values).max(0)
        expected = [values.min(), values.max(), values.mean(), values.std(), (values == 0).mean()]
        assert [row.min, row.max, row.mean, row.std, row.zeros] == pytest.approx(expected, 1e-5)
        assert row.outliers == (np.abs(values - values.mean()) > 6 * values.std()).sum()
        assert row.chan_max == pytest.approx(values.max(0), 1e-5)
        assert row.chan_spread == pytest.approx(peaks.max() / np.median(peaks), 1e-5)
        bins = row.histogram
        edges = bins.start + bins.width * np.arange(len(bins.counts) + 1)
        assert bins.counts == np.histogram(values[values != 0], edges)[0].tolist()
    assert (result["x"].outliers, result["x"].int_bits, result["w"].role) == (1, 8, "weight")


@pytest.mark.parametrize(
    ("low", "high", "bits"), [(0, 0, 1), (-1, 0.99, 1), (0, 1, 2), (-128, 127.9, 8), (-128.1, 0, 9)]
)
def test_integer_bits(low, high, bits):
    assert integer_bits(low, high) == bits


def test_padding_and_sentinels_stay_out(samples):
    model = onnx.load(samples / "digits_transformer.onnx")
    data = {k: v[:6] for k, v in np.load(samples / "digits_transformer_test.npz").items()}
    table = next(t for t in model.graph.initializer if t.name == "embed.weight")
    lookup = next(node for node in model.graph.node if table.name in node.input)
    real = onnx.numpy_helper.to_array(table)[data["input_ids"][data["attention_mask"] == 1]]
    row = qanalyze.ranges(model, data, batch_size=4)[lookup.name]
    assert (row.elements, row.masked, row.std) == (real.size, True, pytest.approx(real.std()))
    rows = qanalyze.ranges(model, data, mask="none").activations
    assert any(row.sentinels for row in rows)
    assert min(row.min for row in rows) > -9000


def test_nan_is_counted_and_an_offset_costs_no_precision():
    x = 1e9 + normal(6, 3).astype(np.float64)
    x[0, 0] = np.nan
    row = qanalyze.ranges(parsed("(double[n, 3] x) => (double[n, 3] y) { y = Abs(x) }"), x)["y"]
    assert (row.nonfinite, row.std) == (1, pytest.approx(np.nanstd(x)))
    assert row.chan_min == np.nanmin(x, 0).tolist()


def test_the_quantizer_range_follows_the_calibrator():
    x = normal(4, 5000)
    whole = qanalyze.ranges(scaled("n, 5000"), x, include="y")
    row = qanalyze.ranges(scaled("n, 5000"), x, calibrator="percentile", percentile=99)["y"]
    assert (len(whole.activations), whole.weights, whole["y"].clipped) == (1, [], 0)
    assert [row.quant_min, row.quant_max] == pytest.approx(np.percentile(x, [1, 99]), abs=0.02)
    assert row.clipped == pytest.approx(0.02, abs=0.002)
