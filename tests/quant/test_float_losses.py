import numpy as np
import pytest

from qanalyze.metrics.region import whole
from qanalyze.metrics.sentinels import NO_SENTINELS
from qanalyze.quant.losses import FLUSHED, NOISE, Losses
from qanalyze.quant.qparams import QuantParams
from qanalyze.recipes.formats import FLOAT_TYPES, Format


@pytest.mark.parametrize("decades", [3, 20])
@pytest.mark.parametrize("name", FLOAT_TYPES)
def test_the_kernel_rounds_as_a_cast_does(name, decades):
    random = np.random.default_rng(0)
    x = (random.normal(size=5000) * 10 ** random.uniform(-20, decades, 5000)).astype(np.float32)
    qparams, losses = QuantParams.fit(Format(name), -300, 300), Losses()
    losses.add(x, whole(x.shape, None), qparams, NO_SENTINELS)
    rounded = qparams.round_trip(x)
    assert losses.sums[NOISE] == pytest.approx(np.sum((x.astype(np.float64) - rounded) ** 2))
    assert losses.sums[FLUSHED] == np.count_nonzero(rounded == 0)
