"""Near-duplicates stay on one side of a split, and unrelated samples are not taken for them."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from qanalyze.data.duplicates import duplicate_groups
from qanalyze.data.identity import SampleIndex
from qanalyze.data.split import DataSplit
from qanalyze.metrics.means import RunningMean
from tests.data.helpers import joined, opened, spec
from tests.kit import normal

ORIGINS = np.random.default_rng(0).permutation(np.arange(48) % 8)


def groups_of(samples, **options):
    data = opened(samples, spec(("n", *samples.shape[1:])), **options)
    return duplicate_groups(SampleIndex.of(data), np.arange(len(samples)))


def crops():
    """Each scene is patches of its own few colours."""
    rng = np.random.default_rng(1)
    scenes = [rng.random((6, 3), np.float32)[rng.integers(0, 6, (96, 96))] for _ in range(8)]
    corners = rng.integers(0, 64, (len(ORIGINS), 2))
    return np.stack(
        [scenes[at][y : y + 32, x : x + 32] for at, (y, x) in zip(ORIGINS, corners, strict=True)]
    )


@pytest.mark.parametrize(
    "samples",
    [normal(8, 2)[ORIGINS], normal(8, 400)[ORIGINS] + normal(48, 400, seed=1, scale=0.03), crops()],
    ids=["copies", "noisy copies", "crops"],
)
@pytest.mark.parametrize("batch_size", [1, 5])
def test_copies_of_one_sample_are_one_group(samples, batch_size):
    groups = groups_of(samples, batch_size=batch_size)
    np.testing.assert_array_equal(groups[:, None] == groups, ORIGINS[:, None] == ORIGINS)


@pytest.mark.parametrize("shape", [(1,), (2,), (16,), (900,), (3, 32, 32)])
def test_unrelated_samples_stay_apart(shape):
    assert len(set(groups_of(normal(200, *shape)))) > 180


@given(st.lists(st.integers(0, 9), min_size=2, max_size=40), st.integers(1, 7), st.integers(0, 6))
def test_a_split_has_each_sample_once_and_no_group_twice(groups, batch_size, validation):
    groups, positions = np.array(groups), np.arange(len(groups))
    data = opened(np.float32(positions[:, None]), spec(("n", 1)), batch_size=batch_size)
    split = DataSplit.of(data, positions, groups, len(groups) // 4, validation)
    assert (split.held_out is None) == (len(set(groups)) == 1)
    parts = dict.fromkeys(filter(None, (split.fit, split.validation, split.held_out)))
    found = [joined(part).ravel().astype(int) for part in parts]
    assert sorted(np.concatenate(found)) == positions.tolist()
    assert sum(len(set(groups[rows])) for rows in found) == len(set(groups))
    for part, rows in zip(parts, found, strict=True):
        assert (part.samples, part.sample_positions.tolist()) == (len(rows), rows.tolist())


def test_an_interval_covers_the_truth_though_elements_go_together():
    rng, covered = np.random.default_rng(0), 0
    for _ in range(400):
        mean = RunningMean()
        mean.add(rng.binomial(500, rng.beta(9, 1, 30)), np.full(30, 500))
        low, high = mean.share_interval()
        covered += low <= 0.9 <= high
    assert 0.91 < covered / 400 < 0.99
