import numpy as np
import pytest

from qanalyze.metrics.histogram import Histogram
from qanalyze.quant.calibrators import choose_range
from qanalyze.quant.qparams import QuantParams
from qanalyze.recipes.formats import Format
from qanalyze.recipes.recipe import CALIBRATORS
from tests import kit
from tests.kit import quick_stats

HEAVY = np.random.default_rng(0).standard_t(4, 400_000).astype(np.float32)


def chosen(values, calibrator, format, **options):
    histogram = Histogram()
    for part in np.array_split(values, 5):
        histogram.add(part)
    return choose_range(histogram, format, calibrator, **options)


def score(values, format, bounds):
    return kit.qsnr(values, QuantParams.fit(format, *bounds).round_trip(values))


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("symmetric", [False, True])
def test_mse_beats_minmax_and_nears_a_brute_force_search(bits, symmetric):
    format = Format(bits=bits, symmetric=symmetric)
    found = score(HEAVY, format, chosen(HEAVY, "mse", format))
    assert found > score(HEAVY, format, chosen(HEAVY, "minmax", format)) + 0.1
    cuts = np.geomspace(1, np.abs(HEAVY).max(), 25)
    assert found > max(score(HEAVY, format, (-cut, cut)) for cut in cuts) - 0.05


@pytest.mark.parametrize("values", [HEAVY, np.maximum(HEAVY, 0)], ids=["signed", "one-sided"])
@pytest.mark.parametrize("calibrator", ["entropy", "percentile"])
def test_tails_are_clipped_and_the_bulk_is_not(values, calibrator):
    low, high = chosen(values, calibrator, Format())
    assert high < 0.8 * values.max()
    assert (low == 0) == (values.min() == 0)
    assert 0 < np.mean((values < low) | (values > high)) < 0.011


def test_percentile_equals_numpy():
    found = chosen(HEAVY, "percentile", Format(), percentile=99.5)
    assert found == pytest.approx(np.percentile(HEAVY, [0.5, 99.5]), rel=0.01)


@pytest.mark.parametrize("calibrator", CALIBRATORS)
@pytest.mark.parametrize("values", [[0, 0], [2.5] * 9, [-1e-30], [0] * 99_999 + [3], [-3e38, 3e38]])
@pytest.mark.parametrize("format", [Format(bits=2), Format(), Format(bits=16), Format("fp8-e4m3")])
def test_degenerate_tensors_keep_their_values(calibrator, values, format):
    values = np.float32(values)
    low, high = chosen(values, calibrator, format)
    assert min(values.min(), 0) <= low <= 0 <= high <= max(values.max(), 0)
    assert high - low >= 0.3 * float(np.abs(values).max())


@pytest.mark.parametrize("calibrator", ["percentile", "mse", "entropy"])
def test_stats_reports_what_the_calibrator_clips(calibrator):
    data = HEAVY[:64_000].reshape(-1, 16)
    result = quick_stats(
        kit.dense(), data, calibrator=calibrator, activation_bits=5, batch_size=500
    )
    (quantizer,) = result.quantizers
    outside = (data < quantizer.low - quantizer.scale / 2) | (
        data > quantizer.high + quantizer.scale / 2
    )
    error = (
        data
        - np.clip(np.rint(data / quantizer.scale) * quantizer.scale, quantizer.low, quantizer.high)
    ) ** 2.0
    assert 0 < result["fc0"].clipped == pytest.approx(outside.mean())
    assert quantizer.clip_share == pytest.approx(error[outside].sum() / error.sum(), rel=1e-3)
    assert 0 < result["fc0"].clip_share < quantizer.clip_share
    assert result["fc0"].clip_share + result["fc0"].round_share == pytest.approx(1)
