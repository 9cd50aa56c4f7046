import numpy as np
import pytest

from qanalyze.algorithms.codebooks import CodebookConfig, CodebookEncoder, WeightMatrix
from qanalyze.algorithms.gptq import CodebookLevels, ErrorFeedback, round_to_codebook
from qanalyze.calibration.hessians import InputHessian
from qanalyze.graph.weight_layout import WeightLayout
from tests.kit import normal, qsnr

FLOAT = np.dtype(np.float32)


def correlated(rows, inputs):
    return normal(rows, inputs, seed=5) @ (
        normal(inputs, inputs, seed=6) / np.arange(1, inputs + 1)[:, None]
    )


def moments_of(x):
    covariance = (x.T @ x)[None].astype(np.float32)
    return InputHessian(np.einsum("gii->gi", covariance), covariance)


def styled(w, x, style, keeps_zeros=False):
    layer = WeightMatrix(w, WeightLayout(w.shape, 1, 0), moments_of(x), 32, keeps_zeros)
    return CodebookEncoder(layer, style, layer.feedback(style.damping))


def product_qsnr(w, x, style, levels=8):
    return qsnr(x @ w, x @ styled(w, x, style).encode(levels, FLOAT).decode())


def test_feedback_equals_refitting_the_later_rows_by_least_squares():
    x, w = correlated(300, 70), normal(70, 9)
    feedback = ErrorFeedback.of(moments_of(x).covariance, 0.0)
    x, w = x[:, feedback.order[0]], w[feedback.order[0]]
    levels = np.linspace(-40, 40, 256, dtype=np.float32)
    ones = np.ones((1, 70), np.float32)
    codebook = CodebookLevels(levels, ones, ones[:, :9], ones * np.inf, False)
    done = round_to_codebook(w[None], feedback, codebook)
    rounded = levels[done.indices[0]]
    for row in (1, 31, 32, 69):
        best = np.linalg.lstsq(x[:, row:], x @ w - x[:, :row] @ rounded[:row], rcond=None)[0][0]
        np.testing.assert_allclose(done.wanted[0, row], best, atol=0.01)
        assert np.abs(rounded[row] - best).max() <= 0.17


def test_feedback_lowers_the_error_of_the_product():
    x, w = correlated(500, 64), normal(64, 48)
    assert product_qsnr(w, x, CodebookConfig(0.03)) > product_qsnr(w, x, CodebookConfig()) + 6


@pytest.mark.parametrize("rows", [0, 1, 3])
def test_a_singular_covariance_does_no_harm(rows):
    x, w = correlated(rows, 40), normal(40, 30)
    x[:, :25] = 0
    assert qsnr(w, styled(w, x, CodebookConfig(0.03)).encode(16, FLOAT).decode()) > 15


def test_the_codebook_follows_the_important_inputs():
    x, w = normal(400, 32), normal(32, 200, seed=1)
    x[:, :4] *= 100
    w[:4] /= 20
    blind = styled(w, normal(400, 32), CodebookConfig()).encode(8, FLOAT).decode()
    assert product_qsnr(w, x, CodebookConfig()) > qsnr(x @ w, x @ blind) + 4


@pytest.mark.parametrize(
    ("style", "spoil"),
    [
        (CodebookConfig(outlier_share=0.004), np.where(normal(64, 96, seed=2) > 2.9, 60, 1)),
        (CodebookConfig(in_scales=True), np.geomspace(0.02, 1, 64)[:, None]),
    ],
    ids=["outliers", "scales"],
)
def test_each_option_pays_on_the_weights_that_it_is_for(style, spoil):
    x, w = normal(400, 64), (normal(64, 96, seed=1) * spoil).astype(np.float32)
    assert product_qsnr(w, x, style) > product_qsnr(w, x, CodebookConfig()) + 2


@pytest.mark.parametrize(
    "style", [CodebookConfig(0.2, 0.004, True, True), CodebookConfig(0.2, uniform=True)]
)
def test_pruned_zeros_stay_exact(style):
    w = normal(64, 48) * (normal(64, 48, seed=1) > 0)
    decoded = styled(w, correlated(200, 64), style, True).encode(8, FLOAT).decode()
    assert not decoded[w == 0].any()
    assert qsnr(w, decoded) > 8


def test_a_trial_on_some_outputs_foretells_the_whole():
    x, w = correlated(400, 128), normal(128, 1500)
    w[:, 7] *= 30
    ready = styled(w, x, CodebookConfig(0.2, 0.001))
    trial, coded = ready.trial(16), ready.encode(16, FLOAT)
    assert trial.error == pytest.approx(((x**2).sum(0) @ (w - coded.decode()) ** 2).sum(), rel=0.05)
    assert trial.other_bytes + w.size / 2 == pytest.approx(coded.nbytes, rel=0.01)
