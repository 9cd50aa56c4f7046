import numpy as np
import pytest

from qanalyze.codecs import Stream, decode, encode
from qanalyze.errors import DataError, OptionError, UnknownNameError
from tests.codecs.wire.specs import SPECS, qsnr


def steps(count, shape=(12, 10), dtype=np.float32):
    return (np.random.default_rng(0).standard_normal((count, *shape)) * 9).astype(dtype)


@pytest.mark.parametrize("spec", SPECS)
@pytest.mark.parametrize(
    ("shape", "dtype"), [((12, 10), "f4"), ((9,), "f2"), ((), "f8"), ((4, 4), "i1"), ((0,), "f4")]
)
def test_decoded_sum_plus_residual_is_the_input_sum(spec, shape, dtype):
    stream, given, received = Stream(spec), np.zeros(shape), np.zeros(shape)
    for step, array in enumerate(steps(8, shape, dtype)):
        before = array.copy()
        data = stream.encode("w", array)
        stream.encode("other", -array)
        np.testing.assert_array_equal(array, before)
        given += array
        if step == 3:
            stream.hand_back("w", data)
        else:
            received += decode(data)
        np.testing.assert_allclose(received + stream.residual("w"), given, rtol=0, atol=1e-12)


def test_entries_that_are_handed_back_are_sent_again():
    stream = Stream("topk:ratio=0.5")
    first = decode(stream.encode("g", [4.0, 0.5, -3.0, 0.25]))
    stream.hand_back("g", np.where([False, False, True, False], first, 0))
    assert decode(stream.encode("g", np.zeros(4))).tolist() == [0, 0.5, -3, 0]


def test_without_feedback_a_step_is_a_plain_encode():
    stream = Stream("topk:ratio=0.1", error_feedback=False)
    for array in steps(3):
        assert stream.encode("g", array) == encode(array, "topk:ratio=0.1")
    assert not stream.residual("g").any()


def test_clear_and_separate_streams():
    array, spec = steps(1)[0], "randomk:ratio=0.1"
    stream = Stream(spec)
    first = stream.encode("a", array)
    assert stream.encode("b", array) == first == Stream(spec).encode("a", array)
    assert stream.encode("a", array) != first
    stream.clear("a")
    assert stream.encode("a", array) == first != stream.encode("b", array)
    stream.clear()
    assert stream.encode("b", array) == first


def test_randomk_reaches_every_entry_in_time():
    stream = Stream("randomk:ratio=0.25")
    assert sum(decode(stream.encode("g", np.ones(20))) for _ in range(40)).all()


def test_a_warm_start_converges_on_the_best_approximation():
    array = steps(1, (30, 40))[0] * np.float32(0.9) ** np.arange(40, dtype=np.float32)
    singular = np.linalg.svd(array.astype(float), compute_uv=False)
    best = 10 * np.log10(np.sum(singular**2) / np.sum(singular[3:] ** 2))
    stream = Stream("power:rank=3", error_feedback=False)
    figures = [qsnr(array, decode(stream.encode("g", array))) for _ in range(60)]
    stream.encode("g", 0 * array)
    assert figures[0] < best - 0.2
    assert qsnr(array, decode(stream.encode("g", array))) == pytest.approx(best, abs=0.005)


def test_a_refused_step_changes_nothing():
    stream, array = Stream("topk:ratio=0.1"), steps(1)[0]
    stream.encode("grad", array)
    residual = stream.residual("grad")
    with pytest.raises(DataError, match="infinity"):
        stream.encode("grad", array + np.inf)
    with pytest.raises(DataError, match=r"clear\('grad'\)"):
        stream.encode("grad", array[0])
    with pytest.raises(DataError, match="shape"):
        stream.hand_back("grad", array[0])
    with pytest.raises(UnknownNameError, match="Did you mean 'grad'"):
        stream.residual("grads")
    with pytest.raises(OptionError, match="name"):
        stream.encode(array, "grad")
    stream.residual("grad")[:] = 0
    np.testing.assert_array_equal(stream.residual("grad"), residual)
