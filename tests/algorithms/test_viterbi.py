import itertools

import numpy as np
import pytest
from sklearn.cluster import KMeans

from qanalyze.algorithms.codebooks import CodebookConfig, CodebookEncoder, WeightMatrix
from qanalyze.algorithms.viterbi import trellis_error
from qanalyze.calibration.hessians import InputHessian
from qanalyze.codecs.entropy import encode_coded
from qanalyze.graph.save import to_proto
from qanalyze.graph.weight_layout import WeightLayout
from qanalyze.rewrite.packed.model import pack_weights
from tests import kit
from tests.rewrite.packed.coded_tensors import returning, subsets_along


def encoded(values, levels, view=None, **config):
    view = view or WeightLayout(values.shape, 1, 0)
    layer = WeightMatrix(values, view, InputHessian(np.ones(view.sizes[:2])), 32, False)
    encoder = CodebookEncoder(layer, CodebookConfig(**config), layer.feedback(None))
    return encoder.encode(levels, values.dtype)


@pytest.mark.parametrize("seed", range(6))
def test_the_path_is_the_best_of_all(seed):
    values, levels = kit.normal(12, seed=seed, scale=1.5), np.linspace(-2, 2, 12)
    paths = np.array(list(itertools.product((0, 1), repeat=values.size)))
    errors = np.square(values[:, None] - levels).reshape(-1, 3, 4).min(axis=1)
    totals = errors[np.arange(values.size), subsets_along(paths[:, :, None])[:, :, 0]].sum(axis=1)
    assert trellis_error(values, levels) == pytest.approx(totals.min(), rel=1e-5)


@pytest.mark.parametrize(("spread", "gain"), [("normal", 1.5), ("laplace", 1.5), ("uniform", 0.8)])
def test_a_trellis_beats_kmeans_of_the_same_bits(spread, gain):
    values = getattr(np.random.default_rng(0), spread)(size=(48, 256)).astype(np.float32)
    coded = encoded(values, 8, trellis=True)
    inertia = KMeans(8, random_state=0).fit(values.reshape(-1, 1)).inertia_
    assert coded.bits == 3
    assert 10 * np.log10(inertia / np.square(values - coded.decode()).sum()) > gain


def test_equal_steps_along_a_trellis_come_near_the_rate_distortion_bound():
    values = kit.normal(128, 512)
    coded = encoded(values, 16, uniform=True, trellis=True)
    bound = 6.0206 * 8 * len(encode_coded(coded)) / values.size
    assert 0 < bound - kit.qsnr(values, coded.decode()) < 0.7  # without a trellis, 1.53 dB


@pytest.mark.parametrize("uniform", [False, True])
@pytest.mark.parametrize(
    "view",
    [
        WeightLayout((20, 70), 1, 0),
        WeightLayout((70, 5, 3, 3), 0, 1),
        WeightLayout((72, 5, 3), 0, 1, groups=2),
        WeightLayout((2, 36, 9), 1, 2),
    ],
    ids=str,
)
def test_onnxruntime_decodes_the_paths_of_every_layout(view, uniform):
    values = np.random.default_rng(0).standard_t(3, view.shape).astype(np.float32)
    config = {"outlier_share": 0.004, "out_scales": True, "uniform": uniform, "trellis": True}
    coded = encoded(values, 12, view, **config)
    proto = to_proto(pack_weights(returning(coded).model, {"w": coded})[0])
    np.testing.assert_array_equal(kit.session(proto).run(None, {})[0], coded.decode())
    assert kit.qsnr(values, coded.decode()) > 15
