import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

from qanalyze.codecs import Stream, decode, encode
from qanalyze.codecs.frame import Reader
from qanalyze.codecs.wire import select
from qanalyze.codecs.wire.options import FITS, CodecState, Options
from qanalyze.codecs.wire.sparse import read_positions, seeded_positions, write_positions
from qanalyze.codecs.wire.staging import sidco, stage_ratios
from qanalyze.errors import DataError

DRAWS = {
    "gaussian": lambda rng, n: rng.standard_normal(n),
    "laplace": lambda rng, n: rng.laplace(size=n),
    "student": lambda rng, n: rng.standard_t(3, n),
}


def draw(kind="gaussian", n=40_000, seed=0):
    return DRAWS[kind](np.random.default_rng(seed), n).astype(np.float32)


def kept(array, spec):
    """The positions that survive, checked to be exact and to be the largest magnitudes."""
    found = decode(encode(array, spec))
    chosen = found != 0
    np.testing.assert_array_equal(found[chosen], array[chosen])
    assert np.abs(array[chosen]).min() >= np.abs(array[~chosen]).max()
    return np.flatnonzero(chosen)


@pytest.mark.parametrize(
    ("n", "ratio", "k"), [(100, 0.29, 29), (50, 0.001, 1), (999, 0.5, 499), (80_000, 0.05, 4000)]
)
def test_topk_is_exact_even_with_ties(n, ratio, k):
    for array in (draw(n=n), np.round(draw(n=n) * 4), draw(n=n).astype(float) * 1e200):
        expected = np.sort(np.argsort(-np.abs(array), kind="stable")[:k])
        np.testing.assert_array_equal(kept(array, f"topk:ratio={ratio}"), expected)


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.sets(st.integers(0, 300)) | st.sets(st.integers(0, 2**33)))
def test_positions_round_trip_and_never_lose_to_a_bitmap(chosen):
    positions = np.array(sorted(chosen), np.int64)
    size = max(chosen, default=0) + 1
    data = b"".join(write_positions(positions))
    np.testing.assert_array_equal(read_positions(Reader(memoryview(data)), size), positions)
    assert len(data) <= math.ceil(size / 8) + 5


@pytest.mark.parametrize("ratio", [0.002, 0.05, 0.5])
def test_positions_cost_little_more_than_their_entropy(ratio):
    n = 200_000
    spent = len(encode(draw(n=n), f"topk:ratio={ratio}")) - 4 * n * ratio
    assert spent < 1.05 * n * stats.entropy([ratio, 1 - ratio], base=2) / 8 + 30


def test_randomk_stores_a_seed_and_no_indices():
    array = draw(n=10_000)
    data = encode(array, "randomk:ratio=0.1,seed=3")
    found = decode(data)
    assert len(data) < 4 * 1000 + 24
    assert np.count_nonzero(found) == 1000
    np.testing.assert_array_equal(found[found != 0], array[found != 0])
    assert data == encode(array, "randomk:ratio=0.1,seed=3")
    assert not np.array_equal(found, decode(encode(array, "randomk:ratio=0.1,seed=4")))


def test_seeded_positions_are_a_fair_shuffle():
    for size in (1, 2, 17, 64, 1000):
        assert sorted(seeded_positions(2**64 - 1, size, size)) == list(range(size))
    drawn = np.concatenate([seeded_positions(seed, 10, 50) for seed in range(300)])
    assert stats.chisquare(np.bincount(drawn, minlength=50)).pvalue > 0.01


def test_rowsparse():
    array = draw(n=20 * 6).reshape(20, 2, 3)
    array[::2] = 0
    data = encode(array, "rowsparse")
    np.testing.assert_array_equal(decode(data), array)
    assert len(data) < array.nbytes / 2 + 30
    weakest = np.argsort(np.linalg.norm(array.reshape(20, -1), axis=1))[:-5]
    found = decode(encode(array, "rowsparse:ratio=0.25"))
    array[weakest] = 0
    np.testing.assert_array_equal(found, array)


def test_gaussiank_starts_from_the_normal_quantile():
    array = draw().astype(float) + 0.01
    threshold = array.mean() + array.std() * stats.norm.ppf(1 - 0.01 / 2)
    expected = np.flatnonzero(np.abs(array) > threshold)
    np.testing.assert_array_equal(kept(array, "gaussiank:ratio=0.01"), expected)


@pytest.mark.parametrize("ratio", [0.3, 0.01, 0.001])
@pytest.mark.parametrize("spec", ["gaussiank:", *(f"sidco:fit={fit}," for fit in FITS)])
def test_the_count_stays_near_k(spec, ratio):
    rng = np.random.default_rng(1)
    hard = [rng.uniform(-1, 1, 40_000), draw() + 50, np.sign(draw()), draw() ** 9, draw() * 1e-42]
    for array in [*map(draw, DRAWS), *hard, draw().astype(float) * 1e200]:
        assert 2 / 3 <= kept(array, f"{spec}ratio={ratio}").size / (40_000 * ratio) <= 4 / 3


@pytest.mark.parametrize("spec", ["topk", "gaussiank", "sidco", "sidco:stages=3"])
def test_a_fit_to_a_sample(spec, monkeypatch):
    monkeypatch.setattr(select, "_MOST_FITTED_WHOLE", 1000)
    monkeypatch.setattr(select, "_FITTED_SAMPLE", 1000)
    array = draw("laplace", 400_000)
    assert 2 / 3 <= kept(array, spec).size / 4000 <= 4 / 3
    for bad in (np.nan, np.inf):
        for at in (0, 1):  # inside the sample, and outside it
            spoilt = array.copy()
            spoilt[at] = bad
            with pytest.raises(DataError, match="not finite"):
                encode(spoilt, spec)


def reference_cut(a, fit, ratio):
    m, v = a.mean(), a.var()
    if fit == "gaussian":
        return np.sqrt(m**2 + v) * stats.norm.ppf(1 - ratio / 2)
    if fit == "exponential":
        return -m * np.log(ratio)
    if fit == "pareto":
        c, alpha = (m**2 / v - 1) / 2, m * (m**2 / v + 1) / 2
        return alpha * (1 - ratio**c) / c
    s = np.log(m) - np.log(a).mean()
    alpha = (3 - s + np.sqrt((s - 3) ** 2 + 24 * s)) / (12 * s)
    return m / alpha * special.gammaincinv(alpha, 1 - ratio)


@pytest.mark.parametrize("fit", FITS)
@pytest.mark.parametrize(
    ("option", "ratios"),
    [
        ("stages=1", [0.01]),
        ("stages=3", [0.25, 0.2, 0.2]),
        ("stage_ratio=0.25", [0.25, 0.25, 0.25, 0.64]),
    ],
)
def test_sidco_follows_the_formulas(fit, option, ratios):
    array = draw("student").astype(float)
    magnitudes, threshold = np.abs(array), 0.0
    for ratio in ratios:
        threshold += reference_cut(magnitudes[magnitudes > threshold] - threshold, fit, ratio)
    found = kept(array, f"sidco:ratio=0.01,fit={fit},{option}")
    np.testing.assert_array_equal(found, np.flatnonzero(magnitudes > threshold))


def test_stage_ratios():
    assert stage_ratios(0.3, 5) == [0.3]
    assert stage_ratios(0.0625, None, 0.5) == pytest.approx([0.25, 0.5, 0.5])


def test_gamma_is_fitted_to_the_nonzero_magnitudes():
    array = draw("laplace")
    array[::2] = 0
    assert kept(array, "sidco:ratio=0.01,fit=gamma,stages=1").size == pytest.approx(400, rel=0.15)


def test_the_stage_count_is_reviewed_every_five_steps():
    memory, counts = CodecState(), []
    for step in range(15):
        array = draw("laplace" if step < 5 else "student", 100_000, step)
        sidco(select.keys(array), Options(ratio=0.002), memory)
        counts.append(memory.stages)
    assert counts[:9] == [1] * 9
    assert 1 < counts[9] <= math.ceil(math.log2(500))
    # The stages alone, with no correction, now land near k.
    alone = kept(array, f"sidco:ratio=0.002,stages={memory.stages}").size
    assert 2 / 3 <= alone / 200 <= 4 / 3


@pytest.mark.parametrize("kind", DRAWS)
def test_a_stream_of_sidco_stays_near_k(kind):
    stream = Stream("sidco:ratio=0.01,stages=auto")
    for step in range(12):
        count = np.count_nonzero(decode(stream.encode("g", draw(kind, 20_000, step))))
        assert 2 / 3 <= count / 200 <= 4 / 3
