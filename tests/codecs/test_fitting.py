from itertools import combinations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.cluster import KMeans as ReferenceKMeans
from sklearn.metrics import silhouette_score

from qanalyze.codecs.elbow import auto_fit
from qanalyze.codecs.fitting import FitOptions, Fitter
from qanalyze.codecs.kmeans import Bins, KMeans, nearest_level, silhouette
from qanalyze.errors import DataError, OptionError


def qsnr(x, y):
    x, y = x.astype(np.float64), y.astype(np.float64)
    with np.errstate(divide="ignore"):
        return 10 * np.log10((x**2).sum() / ((x - y) ** 2).sum())


def normal(size=20_000, seed=0):
    return np.random.default_rng(seed).standard_normal(size).astype(np.float32)


def pruned(share=0.88):
    values = normal()
    values[np.random.default_rng(1).random(values.size) < share] = 0
    return values


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.integers(-50, 50), min_size=1, max_size=10), st.integers(1, 5))
def test_kmeans_equals_brute_force(raw, count):
    ordered = np.sort(np.array(raw, np.float32))
    best = min(
        sum(part.var() * part.size for part in np.split(ordered.astype(float), cuts))
        for cuts in combinations(range(1, len(raw)), min(count, len(raw)) - 1)
    )
    assert KMeans(Bins.of_sorted(ordered)).inertia(count) == pytest.approx(best, abs=1e-9)


@pytest.mark.parametrize("count", [4, 64, 256])
def test_binning_loses_nothing_on_heavy_tails(count):
    ordered = np.sort(np.random.default_rng(0).standard_t(2, 12_000).astype(np.float32))
    exact = KMeans(Bins.of_sorted(ordered, most=ordered.size)).inertia(count)
    assert 0 <= 10 * np.log10(KMeans(Bins.of_sorted(ordered)).inertia(count) / exact) + 1e-9 < 0.02


def test_never_worse_than_scikit_learn():
    values = normal(5000)
    reference = ReferenceKMeans(16, n_init=2, random_state=0).fit(values[:, None].astype(float))
    assert Fitter(values).at_bits(4).noise <= reference.inertia_


def test_a_huge_outlier_costs_the_rest_no_precision():
    values = normal() / 100
    spoiled = np.append(values, np.float32([-1e12, 1e12]))
    clean = Fitter(values).kmeans.inertia(30)
    assert Fitter(spoiled).kmeans.inertia(32) == pytest.approx(clean, rel=1e-3)


@pytest.mark.parametrize("size", [100, 20_000])
@pytest.mark.parametrize(("centre", "spread"), [(0, 1), (-100, 0.01), (0, 1e-42), (0, 1e36)])
def test_the_nearest_level_equals_brute_force(size, centre, spread):
    values = normal(size) * np.float32(spread) + np.float32(centre)
    levels = np.unique(values[:40])
    distances = np.abs(values[:, None].astype(float) - levels)
    found = nearest_level(values, levels)
    np.testing.assert_array_equal(distances[np.arange(size), found], distances.min(axis=1))


def test_silhouette_equals_scikit_learn():
    ordered = np.sort(np.append(normal(400), np.float32(30)))
    edges = np.array([0, 50, 260, 400, 401])
    labels = np.repeat(np.arange(4), np.diff(edges))
    expected = silhouette_score(ordered[:, None].astype(float), labels)
    assert silhouette(ordered, edges) == pytest.approx(expected, abs=1e-7)


@pytest.mark.parametrize("target", [5, 20.5, 30, 41])
@pytest.mark.parametrize("values", [normal(), pruned(), pruned(0.1)], ids=["dense", "88%", "10%"])
def test_target_takes_the_fewest_bytes_that_reach_it(values, target):
    fitter = Fitter(values)
    every = [fitter.apply(form) for bits in range(1, 9) for form in fitter.forms(bits)]
    reaching = [fit.coded.nbytes for fit in every if qsnr(values, fit.coded.decode()) >= target]
    assert fitter.at_qsnr(target).coded.nbytes == min(reaching)


def test_257_levels_are_tried_before_giving_up():
    values = np.tile(np.arange(1, 258, dtype=np.float32), 20)
    fit = Fitter(values).at_qsnr(200)
    assert (fit.coded.bits, fit.coded.sparse, fit.qsnr) == (8, True, np.inf)
    assert Fitter(normal()).at_qsnr(200).qsnr < 50


@pytest.mark.parametrize("table_bits", [8, 16, 32])
@pytest.mark.parametrize("sparse", ["auto", "always", "never"])
def test_pruned_zeros_stay_exact(sparse, table_bits):
    values = pruned()
    coded = Fitter(values, FitOptions(sparse, table_bits)).at_bits(3).coded
    assert coded.sparse == (sparse != "never")
    assert not coded.decode()[values == 0].any()


def test_sparse_costs_what_the_formula_says_and_the_special_value_need_not_be_zero():
    values = pruned() + np.float32(2.5)
    fit = Fitter(values).at_bits(4)
    assert fit.coded.special == pytest.approx(2.5, abs=0.01)
    assert fit.coded.nbytes == values.size // 8 + (fit.coded.indices.size + 1) // 2 + 17 * 4
    assert fit.coded.indices.size <= np.count_nonzero(values != 2.5)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    st.lists(st.floats(-1e4, 1e4, width=32) | st.just(0.0), min_size=1, max_size=40),
    st.sampled_from([np.float16, np.float32, np.float64]),
    st.builds(
        FitOptions,
        st.sampled_from(["auto", "always", "never"]),
        st.sampled_from([8, 16, 32]),
        st.sampled_from([0.0, 1.0]),
    ),
    st.integers(0, 8),
)
def test_the_reported_error_is_that_of_the_decoded_values(raw, dtype, options, bits):
    values = np.array(raw, dtype)
    fitter = Fitter(values, options)
    fit = fitter.at_bits(bits) if bits else auto_fit(fitter)[0]
    decoded = fit.coded.decode()
    assert decoded.dtype == dtype
    assert fit.noise == pytest.approx(((values.astype(float) - decoded) ** 2).sum())
    assert fit.coded.indices.max(initial=0) < 2**fit.coded.bits
    assert not decoded[np.abs(values) < options.threshold].any()


@pytest.mark.parametrize("noise", [0, 1e-4])
@pytest.mark.parametrize("count", [2, 4, 5, 16, 64, 256])
def test_auto_finds_planted_levels(count, noise):
    rng = np.random.default_rng(count)
    levels = np.linspace(-1, 1, count) + rng.uniform(-0.3, 0.3, count) / count
    values = (rng.choice(levels, 20_000) + noise * normal()).astype(np.float32)
    fit, search = auto_fit(Fitter(values))
    assert search.clusters == count
    assert qsnr(values, fit.coded.decode()) > 60
    assert (fit.coded.bits, fit.coded.sparse) == (
        (2, True) if count == 5 else (search.elbow, False)
    )


def test_auto_falls_back_to_the_target():
    fit, search = auto_fit(Fitter(normal()))
    assert search.elbow is None
    assert "no elbow" in search.reason
    assert 30 <= fit.qsnr < 36
    blurred = np.sign(normal(seed=1)) + normal() / 10
    fit, search = auto_fit(Fitter(blurred))
    assert search.elbow == 1
    assert fit.qsnr >= 30


def test_bad_input_is_refused():
    with pytest.raises(DataError, match="NaN"):
        Fitter(np.float32([1, np.nan]))
    with pytest.raises(OptionError, match="1 to 8"):
        Fitter(normal(10)).at_bits(9)
    with pytest.raises(OptionError, match="threshold"):
        FitOptions(threshold=float("nan"))
