import array
import doctest

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qanalyze import codecs
from qanalyze.codecs import delta_text
from qanalyze.codecs.delta_text import compress, compress_array, decompress, decompress_array
from qanalyze.errors import QAnalyzeError

quick = settings(max_examples=120, deadline=None, derandomize=True)
pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize(
    ("series", "precision", "text"),
    [
        ([], 3, ""),
        ([12345], 0, "?qbW"),
        ([12365.54524354, 14789.54699, 11367.67845123], 3, "BqmvqVck}rCxizoE"),
        ([145.7834, 127.5989, 135.2569], 4, "Csi~wAhdbJgqtC"),
        ([12365.54524354, 14789.54673, 11367.67845987], 10, "Io{pcifu|_Folwenp}ak@f~itlgxf}@"),
    ],
)
def test_known_texts(series, precision, text):
    assert compress(series, precision) == text
    found = decompress(text)
    assert found == [round(value, precision) for value in series]
    assert all(type(value) is (float if precision else int) for value in found)


def test_docstrings():
    assert [doctest.testmod(module).failed for module in (codecs, delta_text)] == [0, 0]


def test_arrays_carry_their_shape():
    assert compress_array([[1, 2], [3, 4]], 0) == "2*2,?AAAA"
    np.testing.assert_array_equal(decompress_array("2*2,?AAAA"), [[1, 2], [3, 4]], strict=True)
    for values in (np.float64(1.5), np.zeros((0, 3)), (np.arange(24).reshape(2, 3, 4) / 8).T):
        np.testing.assert_array_equal(decompress_array(compress_array(values)), values, strict=True)


def test_any_sequence():
    kinds = [tuple, np.float32, np.uint8, iter, lambda values: array.array("d", values)]
    assert {compress(kind([1, 2, 3])) for kind in kinds} == {compress(range(1, 4))}


def test_halves_round_to_even():
    assert decompress(compress([0.5, 1.5, 2.5, -0.5, -1.5], 0)) == [0, 2, 2, 0, -2]


def test_the_error_does_not_drift():
    series = np.cumsum(np.random.default_rng(0).standard_normal(1_000_000))
    assert np.abs(decompress_array(compress_array(series)) - series).max() <= 0.0005 + 1e-12


@quick
@given(st.lists(st.floats(allow_nan=False, allow_infinity=False)), st.integers(0, 10))
def test_any_floats_are_within_half_a_step(series, precision):
    for value, found in zip(series, decompress(compress(series, precision)), strict=True):
        assert abs(found - value) <= 0.5 * 10.0**-precision + abs(value) * 4e-16


@quick
@given(st.lists(st.integers(-(2**70), 2**70) | st.integers(-(2**59), 2**59)))
def test_any_integers_are_exact(series):
    assert decompress(compress(series, 0)) == series


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (compress, ([1.0, float("nan")],), "NaN, found at position 1"),
        (compress, ([float("-inf")],), "infinity"),
        (compress, (["1"],), "holds something else"),
        (compress, ([1, None],), "holds something else"),
        (compress, ([10**400],), "float64's range"),
        (compress, ("123",), "holds something else"),
        (compress, ([[1], [2]],), "compress_array"),
        (compress, (5,), "one-dimensional"),
        (compress, ([1], 11), "0 to 10"),
        (compress, ([], 2.0), "0 to 10"),
        (decompress, (b"?A",), "is a str"),
        (decompress, ("JA",), "no precision"),
        (decompress, ("2,?AA",), "decompress_array"),
        (decompress, ("?A A",), "' ' at position 2"),
        (decompress, ("?A\n",), "Strip the white space"),
        (decompress, ("?Aé",), "'é' at position 2"),
        (decompress, ("?A\x7f",), "illegal"),
        (decompress, ("?qb",), "cut short"),
        (decompress, ("B",), "cut short"),
        (decompress, ("?" + "~" * 100_000 + "A",), "too large"),
        (decompress_array, ("?AA",), "not with a shape"),
        (decompress_array, ("-1,?AA",), "not with a shape"),
        (decompress_array, ("3,?AA",), "2 values for the shape"),
        (decompress_array, ("99999999999*99999999999*0,",), "past the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_are_value_errors_of_ours(function, arguments, message):
    with pytest.raises(ValueError, match=message) as caught:
        function(*arguments)
    assert isinstance(caught.value, QAnalyzeError)


@quick
@given(
    st.text(max_size=6) | st.text("0123*", max_size=4).map("{},".format) | st.just(""),
    st.text("?@BI", max_size=1),
    st.lists(st.sampled_from(["?", "A", "^", "_", "~", "~" * 11, "~" * 100]), max_size=8),
)
def test_fuzz(head, precision, pieces):
    for read in (decompress, decompress_array):
        try:
            values = read(head + precision + "".join(pieces))
        except QAnalyzeError as error:
            assert isinstance(error, ValueError)  # noqa: PT017
        else:
            assert np.isfinite(np.array(values, float)).all()
