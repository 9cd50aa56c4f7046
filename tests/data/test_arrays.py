import io
import tracemalloc
import zipfile
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.lib import format as npy_format

from qanalyze.data import open_arrays, read_labels
from qanalyze.errors import DataError, QAnalyzeError
from tests.data.helpers import opened, spec
from tests.kit import normal


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("axis", range(3))
def test_slices_equal_numpy(tmp_path, save, order, axis):
    values = np.asarray(normal(5, 6, 7), order=order)
    save(tmp_path / "a.npz", x=values)
    with open_arrays(tmp_path / "a.npz")["x"].slicer(axis) as take:
        for start, stop in ((3, 5), (0, 1), (1, 4)):
            np.testing.assert_array_equal(take(start, stop), values.take(range(start, stop), axis))


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_file_is_never_held_whole(tmp_path, save):
    values = np.ones((64, 1 << 16), np.float32)
    save(tmp_path / "a.npz", x=values)
    tracemalloc.start()
    total = sum(batch.feed["x"].sum() for batch in opened(tmp_path / "a.npz", spec(("n", None))))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert total == values.size
    assert peak < values.nbytes / 4


def test_pickles_are_refused_unread(tmp_path):
    np.save(tmp_path / "a.npy", np.array([{"x": 1}]), allow_pickle=True)
    with pytest.raises(DataError, match="pickled Python objects, which are never loaded"):
        open_arrays(tmp_path / "a.npy")


def test_a_header_that_lies_is_refused(tmp_path):
    header = io.BytesIO()
    claim = {"descr": "<f4", "fortran_order": False, "shape": (10**6, 10**6)}
    npy_format.write_array_header_1_0(header, claim)
    (tmp_path / "a.npy").write_bytes(header.getvalue() + bytes(16))
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.write(tmp_path / "a.npy", "a.npy")
    for name in ("a.npy", "a.npz"):
        with pytest.raises(DataError, match=r"4,000,000,000,000 bytes, but holds 16\b"):
            open_arrays(tmp_path / name)["a"]


@given(st.sampled_from([np.save, np.savez, np.savez_compressed]), st.data())
def test_an_altered_file_gives_data_or_our_error(tmp_path_factory, save, draws):
    file = io.BytesIO()
    save(file, normal(3, 2))
    content = bytearray(file.getvalue())
    for _ in range(2):
        content[draws.draw(st.integers(0, len(content) - 1))] = draws.draw(st.integers(0, 255))
    path = tmp_path_factory.getbasetemp() / "altered.npz"
    path.write_bytes(content)
    with suppress(QAnalyzeError):
        assert all(batch.feed["x"].shape == (1, 2) for batch in opened(path, spec(("n", 2))))


@given(
    st.lists(st.sampled_from([*'01,,;\t.\n\n\n" -#', "label", "id", "nan", "sep="]), max_size=24)
)
def test_any_text_gives_data_or_our_error(tmp_path_factory, pieces):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    path.write_text("".join(pieces))
    for width in (1, 2, None):
        with suppress(QAnalyzeError):
            assert all(batch.size == 1 for batch in opened(path, spec(("n", width))))
    with suppress(QAnalyzeError):
        assert len(read_labels(path, opened(normal(2, 1), spec(("n", 1)))).values) == 2
