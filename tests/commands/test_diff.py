import numpy as np
import pytest

import qanalyze
from tests.kit import normal


def expected(x, y):
    x, y = x.astype(np.float64), y.astype(np.float64)
    error = np.abs(x - y)
    qsnr = 10 * np.log10((x**2).sum() / (error**2).sum())
    cos = (x * y).sum() / np.linalg.norm(x) / np.linalg.norm(y)
    return pytest.approx([qsnr, cos, error.mean(), error.max(), error.min()], rel=1e-6)


def found(row):
    return [row.qsnr, row.cos, row.av_err, row.max_err, row.min_err]


@pytest.mark.parametrize("dtype", ["f4", "f8", "i1"])
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_figures_equal_numpy(tmp_path, axis, dtype):
    x, y = (np.clip(60 * normal(300, 4, 5, seed=seed), -127, 127).astype(dtype) for seed in (0, 1))
    np.savez_compressed(tmp_path / "a.npz", t=x)
    row = qanalyze.diff(tmp_path / "a.npz", {"t": y}, axis=axis)["t"]
    assert found(row) == expected(x, y)
    assert row.qsnr_min == pytest.approx(
        min(expected(*p).expected[0] for p in zip(x, y, strict=True))
    )
    assert len(row.slices) == x.shape[axis]
    for index, figures in enumerate(row.slices):
        assert found(figures) == expected(x.take(index, axis), y.take(index, axis))


def test_what_does_not_pair_is_shown_and_never_broadcast():
    a = {"same": np.float32(1), "shape": np.ones((2, 3)), "left": np.ones(2), "text": np.array("a")}
    b = {
        "same": np.float64(1),
        "shape": np.ones((1, 3)),
        "right": np.ones(2),
        "text": np.array("a"),
    }
    result = qanalyze.diff(a, b, axis=1, fail_below=0)
    assert {row.name: row.not_comparable or row.qsnr for row in result.tensors} == {
        "same": np.inf,
        "shape": "shapes differ: [2, 3] and [1, 3]",
        "left": "only in A",
        "text": "not real numbers",
        "right": "only in B",
    }
    assert result.target_met is False
    assert qanalyze.diff(a, b, include="sa*", fail_below=99).target_met


def test_a_folder_pairs_by_file_safe_names(tmp_path):
    x = normal(3, 2)
    np.save(tmp_path / "_block_out_0.npy", x / 2)
    result = qanalyze.diff({"/block/out:0": x}, tmp_path)
    assert [found(row) for row in result.tensors] == [expected(x, x / 2)]
    assert "Paired '/block/out:0' with '_block_out_0'" in result.notes[0]
    assert qanalyze.diff(x, tmp_path / "_block_out_0.npy").tensors[0].qsnr == result.tensors[0].qsnr


@pytest.mark.parametrize("sentinel", [-1e4, -3.4e38])
def test_sentinels_cannot_hide_an_error(sentinel):
    x, y = normal(4, 6), normal(4, 6, seed=1)
    x[:, 4:] = y[:, 4:] = sentinel
    row = qanalyze.diff(x, y, axis=1).tensors[0]
    assert (found(row), row.sentinels) == (expected(x[:, :4], y[:, :4]), 8)
    assert row.slices[5].qsnr is None
    assert qanalyze.diff(1e4 * normal(50), normal(50)).tensors[0].sentinels == 0


def test_nan_ruins_its_own_slice():
    x = normal(3, 2)
    y = x.copy()
    y[0, 1] = np.nan
    row = qanalyze.diff(x, y, axis=1).tensors[0]
    assert (row.qsnr, row.nonfinite, row.chan_qsnr) == (-np.inf, 1, [np.inf, -np.inf])
