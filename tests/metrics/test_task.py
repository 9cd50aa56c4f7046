import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest
from sklearn import metrics

from qanalyze.metrics.task import (
    bootstrap,
    in_top_k,
    macro_f1,
    paired_interval,
    predictions,
    share_interval,
    variance_over_pairs,
)


@given(st.integers(0, 999), st.integers(1, 5))
def test_ties_and_missing_classes_fall_as_in_scikit_learn(seed, k):
    random = np.random.default_rng(seed)
    scores, truth = random.integers(0, 3, (9, 6)).astype("f4"), random.integers(0, 6, 9)
    weights, chosen = random.integers(1, 4, 9), predictions(scores)
    top_k = metrics.top_k_accuracy_score(truth, scores, k=k, labels=range(6))
    f1 = metrics.f1_score(truth, chosen, average="macro", sample_weight=weights)
    assert in_top_k(scores, truth, k).mean() == pytest.approx(top_k)
    assert macro_f1(truth, chosen, weights) == pytest.approx(f1)


@pytest.mark.parametrize("hits", [0, 7, 40])
def test_share_interval_is_wilsons(hits):
    assert share_interval(hits, 40) == pytest.approx(
        binomtest(hits, 40).proportion_ci(0.95, "wilson")
    )


def test_paired_interval_covers_the_true_change():
    draws = np.random.default_rng(0).multinomial(300, [0.02, 0.05, 0.93], 2000)
    intervals = np.array([paired_interval(gained, lost, 300) for gained, lost, _ in draws])
    assert 0.94 < ((intervals[:, 0] <= -0.03) & (intervals[:, 1] >= -0.03)).mean() < 0.97


def test_bootstrap_of_a_mean_is_near_the_normal_interval():
    values = np.random.default_rng(0).standard_normal(400)
    half = 1.96 * values.std() / 20
    interval = bootstrap(lambda weights: weights @ values / 400, 400, 1000, seed=0)
    assert interval == pytest.approx((values.mean() - half, values.mean() + half), abs=0.015)


@pytest.mark.parametrize("lists", [False, True], ids=["across samples", "within samples"])
def test_the_variance_over_pairs_is_that_between_draws_of_the_data(lists):
    random = np.random.default_rng(0)
    rows = np.array(np.triu_indices(64, 1))
    if lists:
        rows = rows[:, rows[0] // 4 == rows[1] // 4]
    samples = rows // 4 if lists else rows
    shares, variances = [], []
    for _ in range(1000):
        before = random.normal(size=64)
        after = before + random.normal(0, 0.05, 64)
        kept = 1.0 * ((before[rows[0]] > before[rows[1]]) == (after[rows[0]] > after[rows[1]]))
        shares.append(kept.mean())
        variances.append(variance_over_pairs(kept, samples))
    assert np.mean(variances) == pytest.approx(np.var(shares), rel=0.2)
