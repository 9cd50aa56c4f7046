import numpy as np

from qanalyze.calibration.calibration import Calibration
from qanalyze.calibration.collector import HessianCollector
from qanalyze.calibration.hessians import InputRequest, WeightInput
from qanalyze.calibration.ranges import ChannelSample, TensorHistogram, TensorRange
from qanalyze.context.model import ModelContext
from qanalyze.graph.weight_layout import weight_layout
from tests import kit, padded


class Counted(list):
    passes = 0

    def __iter__(self):
        self.passes += 1
        return super().__iter__()


def test_one_pass_gathers_every_kind_of_statistic_without_the_padding():
    model, data = padded.attention(), padded.text()
    context = ModelContext(model, data)
    batches = Counted(context.data)
    calibration = Calibration(context.reference, batches, context.padding)
    extremes, histogram = TensorRange("x"), TensorHistogram("x")
    channels = ChannelSample("x", -1, len(batches))
    sums = calibration.gather([extremes, histogram, channels])
    assert calibration.gather([TensorRange("x")])[extremes] is sums[extremes]
    assert batches.passes == 1

    x, real = np.concatenate(kit.tensors(model, data, ["x"])["x"]), data["attention_mask"] == 1
    rows = x[real].astype(np.float64)
    assert (sums[extremes].low, sums[extremes].high) == (rows.min(), rows.max())
    assert sums[histogram].total == rows.size
    np.testing.assert_array_equal(sums[channels].extremes, [-rows.min(0), rows.max(0)])
    assert set(map(bytes, sums[channels].rows)) <= set(map(bytes, x[real]))


def test_the_sampled_vectors_do_not_grow_with_the_data_and_cover_all_of_it():
    def sampled(count):
        x = np.repeat(np.arange(count, dtype=np.float32)[:, None], 16, axis=1)
        context = ModelContext(kit.dense(), x, {"batch_size": 1})
        statistic = ChannelSample("x", -1, 16)
        sums = Calibration(context.reference, context.data, None).gather([statistic])[statistic]
        assert sums.extremes[1, 0] == count - 1
        return sums.rows[:, 0]

    few, many = sampled(150), sampled(600)
    assert len(few) == len(many)
    assert np.diff([0, *many, 600]).max() < 3 * 600 / len(many)


def test_a_hessian_leaves_the_padding_out():
    model, data = padded.attention(), padded.text()
    context = ModelContext(model, data)
    node = context.reference.values["q"].producer()
    request = InputRequest((WeightInput("x", node, 1),), weight_layout(node), rows=10**6)
    collector = HessianCollector(context, context.reference, (context.data,) * 2, 1 << 20, (0, 8))
    assert list(collector.gather([request])) == [[request]]
    x = np.concatenate(kit.tensors(model, data, ["x"])["x"])
    rows = x[data["attention_mask"] == 1].astype(np.float64)
    products = rows.T @ rows
    found = collector[request].covariance[0]
    np.testing.assert_allclose(found, products / np.diag(products).mean(), atol=1e-5)
