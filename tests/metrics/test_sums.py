import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

from qanalyze.metrics.histogram import Histogram
from qanalyze.metrics.region import whole
from qanalyze.metrics.sums import ErrorSums, compare_arrays
from tests import kit


@given(array_shapes(max_dims=4, max_side=7), st.sampled_from("efd"), st.integers(0, 99))
def test_figures_equal_float64_numpy(shape, dtype, seed):
    x = kit.normal(*shape, seed=seed).astype(dtype)
    y = (x + kit.normal(*shape, seed=seed + 1, scale=0.3)).astype(dtype)
    axis = seed % len(shape)
    figures = compare_arrays(x, y, axis)
    a, b = x.astype(np.float64), y.astype(np.float64)
    others = tuple(other for other in range(len(shape)) if other != axis)
    assert figures.qsnr == pytest.approx(kit.qsnr(a, b))
    assert figures.cos == pytest.approx((a * b).sum() / np.linalg.norm(a) / np.linalg.norm(b))
    assert figures.av_err == pytest.approx(np.abs(a - b).mean())
    assert figures.max_err == pytest.approx(np.abs(a - b).max())
    assert figures.min_err == pytest.approx(np.abs(a - b).min())
    assert figures.chan_err == pytest.approx((a - b).mean(others))
    slices = zip(np.moveaxis(a, axis, 0), np.moveaxis(b, axis, 0), strict=True)
    assert figures.chan_qsnr == pytest.approx([kit.qsnr(*pair) for pair in slices])


@pytest.mark.parametrize(
    ("x", "y", "qsnr", "cos", "nonfinite"),
    [
        ([0, 0], [0, 0], math.inf, 1, 0),
        ([0, 0], [0, 1], -math.inf, 0, 0),
        ([1, 0], [0, 0], 0, 0, 0),
        ([1, 2], [1, math.nan], -math.inf, 1, 1),
        ([1, math.inf], [1, 2], math.inf, 1, 1),
        ([3e38, 3e38], [-3e38, -3e38], -6.0206, -1, 0),
    ],
)
def test_edge_definitions(x, y, qsnr, cos, nonfinite):
    figures = compare_arrays(np.float32(x), np.float32(y))
    assert (figures.qsnr, figures.cos) == pytest.approx((qsnr, cos), abs=1e-4)
    assert figures.nonfinite == nonfinite


def test_shapes_are_never_broadcast():
    figures = compare_arrays(np.ones((2, 3)), np.ones(3))
    assert figures.qsnr is None
    assert "shapes differ" in figures.not_comparable


def test_merged_sums_equal_one_pass():
    pairs = [(kit.normal(4, 5, seed=i), kit.normal(4, 5, seed=i + 9)) for i in range(4)]
    one, parts = ErrorSums(), [ErrorSums(), ErrorSums()]
    for index, (x, y) in enumerate(pairs):
        for sums in (one, parts[index % 2]):
            sums.add(x, y, whole(x.shape, 1))
    parts[0].merge(parts[1])
    for key, value in vars(one.figures()).items():
        assert getattr(parts[0].figures(), key) == pytest.approx(value)
    assert one.figures().qsnr_min == pytest.approx(min(kit.qsnr(*pair) for pair in pairs))


@given(st.lists(st.tuples(st.floats(-30, 30), st.floats(-3, 3)), min_size=1, max_size=4))
def test_a_growing_histogram_equals_numpy_on_its_own_edges(batches):
    arrays = [
        (kit.normal(200, seed=i) + np.float32(shift)) * np.float32(2.0**power)
        for i, (power, shift) in enumerate(batches)
    ]
    histogram = Histogram()
    for array in arrays:
        part = Histogram()
        part.add(array)
        histogram.merge(part)
    values = kit.flat(arrays)
    edges, counts = histogram.bins()
    assert np.array_equal(counts, np.histogram(values[values != 0], edges)[0])
    assert (max(values.max(), 0) - min(values.min(), 0)) / histogram.width >= 2048
