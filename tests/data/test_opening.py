import numpy as np
import pytest
from onnx import numpy_helper

from qanalyze.data import DataOptions, open_data
from qanalyze.errors import DataError, OptionError, UnknownNameError
from qanalyze.graph.lookups import Lookup
from tests.data.helpers import joined, opened, spec
from tests.kit import normal

X = normal(12, 3, 2)
INPUT = spec(("batch", 3, 2))


class Reader:
    def __init__(self):
        self.feeds = ({"x": sample[None]} for sample in X)

    def get_next(self):
        return next(self.feeds, None)


@pytest.fixture
def forms(tmp_path):
    np.save(tmp_path / "a.npy", X)
    np.save(tmp_path / "fortran.npy", np.asfortranarray(X.astype(">f4")))
    np.savez(tmp_path / "a.npz", x=X, extra=X)
    np.savez_compressed(tmp_path / "unnamed.npz", X)
    (tmp_path / "feeds").mkdir()
    for number, sample in enumerate(X):
        np.save(tmp_path / "feeds" / f"{number}.npy", sample)
        folder = tmp_path / "zoo" / f"test_data_set_{number}"
        folder.mkdir(parents=True)
        tensor = numpy_helper.from_array(sample[None])
        (folder / "input_0.pb").write_bytes(tensor.SerializeToString())
    python = [X, {"x": X}, list(X), ({"x": sample} for sample in X), Reader()]
    return [*sorted(tmp_path.iterdir()), *python]


def test_every_form_gives_the_same_samples_on_every_pass(forms):
    for form in forms:
        data = opened(form, INPUT)
        assert [batch.first for batch in data] == list(range(12))
        np.testing.assert_array_equal(joined(data), X)
        np.testing.assert_array_equal(joined(data.subset([7, 2])), X[[7, 2]])


def test_every_form_of_a_known_length_draws_the_same_samples(forms):
    *known, iterator, reader = forms
    drawn = opened(X, INPUT, samples=4).original_positions
    assert (drawn // 3).tolist() == [0, 1, 2, 3]
    for form in known:
        data = opened(form, INPUT, samples=4)
        np.testing.assert_array_equal(joined(data), X[drawn])
        assert (data.original_positions.tolist(), data.available) == (drawn.tolist(), 12)
        np.testing.assert_array_equal(
            joined(opened(form, INPUT, samples=4, keep_first=True)), X[:4]
        )
    for form in (iterator, reader):
        data = opened(form, INPUT, samples=4)
        np.testing.assert_array_equal(joined(data), X[:4])
        assert "took its first samples" in data.notes[0]


def test_batches():
    assert opened(X, INPUT, batch_size=5).sizes.tolist() == [5, 5, 2]
    assert opened(X[0], INPUT).samples == 1
    fixed = opened(X, spec((5, 3, 2)))
    assert fixed.sizes.tolist() == [5, 5]
    assert "last 2 of 12 samples were left out" in fixed.notes[0]
    with pytest.raises(OptionError, match="fixed at 5"):
        opened(X, spec((5, 3, 2)), batch_size=2)


def test_feeds_run_as_they_are():
    data = opened([normal(2, 3), normal(1, 5)], spec(("batch", "tokens")))
    assert [(batch.size, batch.feed["x"].shape) for batch in data] == [(2, (2, 3)), (1, (1, 5))]


def test_scalars_text_and_sequences():
    inputs = INPUT, spec((), np.int64, "rate"), spec(("batch",), object, "word")
    batch = list(opened({"x": X, "rate": 8, "word": list("abcdefghijkl")}, *inputs))[3]
    assert (batch.feed["rate"].shape, batch.feed["word"].tolist()) == ((), ["d"])
    items = next(iter(opened(iter([{"x": [X[0], X[1]]}]), spec((3, 2), sequence=True)))).feed["x"]
    np.testing.assert_array_equal(items, X[:2])


def test_casts_that_lose_only_precision_are_made_and_told():
    data = opened(X.astype(np.float64), INPUT)
    assert joined(data).dtype == np.float32
    assert data.notes == ["Input 'x' was cast from float64 to float32."]
    assert joined(opened(np.array([[7]]), spec(("n", 1), np.int32))).dtype == np.int32


@pytest.mark.parametrize(
    ("source", "wanted", "message"),
    [
        (X, spec(("n", 3, 2), np.int64), "could change the values"),
        (np.array([[2**40]]), spec(("n", 1), np.int32), "cannot hold"),
        (np.array([[1e6]]), spec(("n", 1), np.float16), "cannot hold"),
        (np.array([[9]]), spec(("n", 1), np.int64, lookups=(Lookup(9),)), "table of 9 rows"),
        (normal(2, 9, 9, 3), spec(("n", 3, 9, 9)), "Transpose it to channels first"),
        (X.reshape(12, 6), INPUT, r"Reshape it to \[12, 3, 2\]"),
        ({"y": X}, INPUT, "no data for the input 'x'"),
        (X[:0], INPUT, "no samples"),
        (iter([]), INPUT, "no feeds"),
        ("missing.npy", INPUT, "does not exist"),
    ],
)
def test_data_that_does_not_fit_is_refused(source, wanted, message):
    with pytest.raises(DataError, match=message):
        list(opened(source, wanted))


@pytest.mark.parametrize(
    ("values", "note"),
    [
        ([0, 255], "not divided by 255"),
        ([-1e7, 1], "unusually large"),
        ([np.nan, 1], "1 NaN value, first in sample 0"),
    ],
)
def test_doubtful_values_are_told_once(values, note):
    data = opened(np.array([values], np.float32), spec(("n", 2)))
    assert len([*data, *data]) == 2
    assert [note in told for told in data.notes] == [True]


def test_fingerprints_tell_data_apart():
    assert opened(X, INPUT).fingerprint() == opened(X.copy(), INPUT).subset([1]).fingerprint()
    assert opened(X, INPUT).fingerprint() != opened(X + 1, INPUT).fingerprint()


def test_random_inputs_are_seeded_and_valid():
    inputs = (
        spec(("batch", "tokens"), np.int64, "input_ids", lookups=(Lookup(5),)),
        spec(("batch", "tokens"), np.int64, "attention_mask"),
    )
    ids = joined(opened(None, *inputs), "input_ids")
    assert (ids.shape, ids.min(), ids.max()) == ((8, 128), 0, 4)
    assert joined(opened(None, *inputs), "attention_mask").all()
    np.testing.assert_array_equal(joined(opened(None, *inputs, batch_size=3), "input_ids"), ids)
    assert (joined(opened(None, *inputs, seed=1), "input_ids") != ids).any()
    assert joined(opened(None, *inputs, shape="input_ids:1x7"), "attention_mask").shape == (8, 7)
    with pytest.raises(UnknownNameError, match="Did you mean 'input_ids'"):
        opened(None, *inputs, shape="input_id:[1,7]")


def test_random_inputs_try_other_sizes():
    inputs = [spec(("n", 3, "h", "w"))]

    def only_224(feed):
        return None if feed["x"].shape[-1] == 224 else "wrong size"

    assert "x:1x3x224x224" in open_data(None, inputs, DataOptions(), only_224).notes[0]
    with pytest.raises(DataError, match=r"--shape .* --data"):
        open_data(None, inputs, DataOptions(), lambda feed: "never")
