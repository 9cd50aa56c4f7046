"""Some samples out of many stand for all, whether the data is sorted or cycles."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from qanalyze.data import read_labels
from qanalyze.data.split import DataSplit, evenly_spaced, thinned
from tests.data.helpers import joined, opened, spec

NUMBERS = np.arange(240, dtype=np.float32)[:, None]
"""Each sample holds its own position."""
INPUT = spec(("n", 1))


def positions_in(data):
    return joined(data).ravel().astype(int)


@given(st.integers(0, 500), st.integers(0, 500), st.integers(0, 2**70))
def test_one_number_comes_from_each_stratum(count, wanted, seed):
    drawn = evenly_spaced(count, wanted, seed)
    assert len(drawn) == min(count, wanted)
    for at, number in enumerate(drawn):
        assert at * count // len(drawn) <= number < (at + 1) * count // len(drawn)


@pytest.mark.parametrize("period", [2, 3, 4, 5, 6, 8])
def test_every_choice_meets_every_kind_of_sorted_and_of_cyclic_data(period):
    data, every = opened(NUMBERS, INPUT), np.arange(240)
    split = DataSplit.of(data, every, every, 60, 60)
    drawn = opened(NUMBERS, INPUT, samples=60)
    for part in (drawn, thinned(data, 60), split.held_out, split.validation, split.fit):
        found = positions_in(part)
        for kinds in (found % period, found * period // 240):
            assert np.bincount(kinds, minlength=period).min() >= len(found) / period / 3


def test_the_seed_alone_decides_the_draw():
    one, batched, other = (
        opened(NUMBERS, INPUT, samples=20, **more) for more in ({}, {"batch_size": 7}, {"seed": 1})
    )
    assert positions_in(one).tolist() == positions_in(batched).tolist()
    assert positions_in(one).tolist() != positions_in(other).tolist()
    assert one.fingerprint() != other.fingerprint()


def test_a_fixed_batch_is_filled_with_drawn_samples():
    data = opened(NUMBERS, spec((8, 1)), samples=20)
    assert (positions_in(data) // 15).tolist() == list(range(16))
    assert "16 samples were used, not 20" in data.notes[-1]


def test_a_table_draws_as_an_array_does(tmp_path):
    (tmp_path / "x.csv").write_text("size\n" + "".join(f"{n}.5\n" for n in range(240)))
    data = opened(tmp_path / "x.csv", INPUT, samples=20, batch_size=3)
    assert positions_in(data).tolist() == positions_in(opened(NUMBERS, INPUT, samples=20)).tolist()


def test_feeds_of_several_samples_are_drawn_whole_and_keep_their_labels():
    feeds = np.split(NUMBERS, np.cumsum([3, 5] * 30)[:-1])
    data = opened(feeds, INPUT, samples=42)
    found = positions_in(data)
    assert 32 <= len(found) <= 42
    assert set(found // 60) == {0, 1, 2, 3}
    assert read_labels(np.arange(240), data).values.tolist() == found.tolist()


def test_a_dataset_with_indices_is_asked_only_for_what_is_drawn():
    class Indexed:
        def __len__(self):
            return len(NUMBERS)

        def __getitem__(self, index):
            asked.add(index)
            return NUMBERS[index]

    asked = set()
    found = positions_in(opened(Indexed(), INPUT, samples=6))
    assert (found // 40).tolist() == list(range(6))
    assert asked == set(found)
