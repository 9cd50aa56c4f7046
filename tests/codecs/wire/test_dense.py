import io

import numpy as np
import pytest
from PIL import Image

from qanalyze.codecs import decode, describe, encode
from qanalyze.codecs.wire import lowrank
from tests.codecs.wire.specs import qsnr


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@pytest.mark.parametrize("bits", [1, 3, 8, 12, 16])
def test_uniform_is_within_half_a_step_and_keeps_zero(bits):
    array = normal(5000).astype(float)
    array[7] = 0
    data = encode(array, f"uniform:bits={bits}")
    found = decode(data)
    assert np.abs(found - array).max() <= np.ptp(array) / (2**bits - 1) * 0.500001
    assert found[7] == 0
    assert 0 < len(data) - 5000 * bits / 8 < 36


@pytest.mark.parametrize("codec", ["uniform", "codebook"])
@pytest.mark.parametrize("target", [8, 20, 35])
def test_min_qsnr_takes_the_fewest_bits_that_reach_it(codec, target):
    array = normal(6000)
    data = encode(array, f"{codec}:min_qsnr={target}")
    assert qsnr(array, decode(data)) >= target
    fixed = [encode(array, f"{codec}:bits={bits}") for bits in range(1, 9)]
    assert len(data) <= min(len(d) for d in fixed if qsnr(array, decode(d)) >= target)


@pytest.mark.parametrize("codec", ["uniform", "codebook"])
def test_a_target_out_of_reach_is_stored_raw(codec):
    data = encode(normal(3000), f"{codec}:min_qsnr=150")
    assert describe(data).codec == "none"


def test_codebook_sizes():
    array = normal(8000)
    assert 0 < len(encode(array, "codebook:bits=4")) - (4000 + 16 * 4) < 24
    array[np.abs(array) < 1.5] = 0
    data = encode(array, "codebook:bits=4")
    assert 0 < len(data) - (1000 + np.count_nonzero(array) / 2 + 17 * 4) < 24
    np.testing.assert_array_equal(decode(data) == 0, array == 0)


@pytest.mark.parametrize("shape", [(30, 50), (50, 30), (12, 3, 4, 5)])
@pytest.mark.parametrize("rank", [1, 5])
def test_svd_has_the_error_that_the_singular_values_predict(shape, rank):
    array = normal(*shape) + 3
    matrix = array.reshape(shape[0], -1).astype(float)
    singular = np.linalg.svd(matrix - matrix.mean(), compute_uv=False)
    data = encode(array, f"svd:rank={rank}")
    error = np.sum((decode(data).astype(float) - array) ** 2)
    assert error == pytest.approx(np.sum(singular[rank:] ** 2), rel=1e-5)
    assert 0 < len(data) - 4 * rank * sum(matrix.shape) < 8 * rank + 32


def test_the_randomized_svd_of_a_large_matrix_is_as_good(monkeypatch):
    array = normal(90, 120)
    exact = qsnr(array, decode(encode(array, "svd:rank=4")))
    monkeypatch.setattr(lowrank, "_MOST_EXACT_SIDE", 10)
    assert qsnr(array, decode(encode(array, "svd:rank=4"))) == pytest.approx(exact, abs=1e-3)


@pytest.mark.parametrize("codec", ["svd", "power"])
def test_low_rank_edges(codec):
    assert describe(encode(normal(40), f"{codec}:rank=2")).codec == "none"
    small = normal(3, 7)
    assert qsnr(small, decode(encode(small, f"{codec}:rank=50"))) > 120
    thin = normal(40, 2) @ normal(2, 30, seed=1)
    assert qsnr(thin, decode(encode(thin, f"{codec}:rank=3"))) > 100


def test_delta_is_within_half_a_step():
    array = np.cumsum(normal(40, 50).astype(float)).reshape(40, 50)
    assert np.abs(decode(encode(array, "delta:precision=2")) - array).max() <= 0.005 + 1e-12


@pytest.mark.parametrize("shape", [(1, 7, 9, 11), (2, 70_000), (1, 512, 1, 1), (100,), (20, 30)])
def test_png_is_eight_bits_without_further_loss(shape):
    array = normal(*shape)
    expected = decode(encode(array, "uniform:bits=8"))
    np.testing.assert_array_equal(decode(encode(array, "png")), expected)


def test_png_of_bytes_is_lossless_with_channels_side_by_side():
    array = np.arange(256, dtype=np.uint8).reshape(1, 4, 8, 8)
    data = encode(array, "png")
    np.testing.assert_array_equal(decode(data), array)
    picture = np.asarray(Image.open(io.BytesIO(data[data.index(b"\x89PNG") : -4])))
    a, b, c, d = array[0]
    np.testing.assert_array_equal(picture, np.block([[a, b], [c, d]]))


def test_jpeg_trades_bytes_for_quality():
    array = np.cumsum(np.cumsum(normal(1, 6, 32, 32), axis=2), axis=3)
    coded = [encode(array, f"jpeg:quality={quality}") for quality in (20, 60, 100)]
    figures = [qsnr(array, decode(data)) for data in coded]
    assert len(coded[0]) < len(coded[1]) < len(coded[2])
    assert 12 < figures[0] < figures[1] < figures[2]


@pytest.mark.parametrize("quality", [94, 100])
def test_jpeg_of_pure_noise(quality):
    array = np.sign(normal(700, 700))
    assert qsnr(array, decode(encode(array, f"jpeg:quality={quality}"))) > 25
