"""The steps that make the default model, and the steps that each `--repair` name stands for."""

import math

from qanalyze.algorithms.awq import AWQ
from qanalyze.algorithms.bias_correction import BiasCorrection
from qanalyze.algorithms.clipping import Clipping
from qanalyze.algorithms.fallback import BROKEN_DB, Fallback, FreeFallback, FullFallback
from qanalyze.algorithms.fit import LayerFit
from qanalyze.algorithms.float_inputs import FloatInputs
from qanalyze.algorithms.head_scaling import HeadScaling
from qanalyze.algorithms.reader_ranges import ReaderRanges
from qanalyze.algorithms.rescaling import Equalization, GatedEqualization, SmoothQuant
from qanalyze.algorithms.rounding import GPTQ
from qanalyze.algorithms.step import Step
from qanalyze.algorithms.widening import Widening

DEFAULT_STEPS: tuple[Step, ...] = (
    Equalization(),
    SmoothQuant(),
    GatedEqualization(),
    ReaderRanges(),
    Clipping(),
    FreeFallback(),
    Fallback(),
    FullFallback(),
    HeadScaling(),
    AWQ(),
    Widening(),
    FloatInputs(),
    LayerFit(),
    GPTQ(),
    BiasCorrection(),
    # If the model is still nearly broken, speed no longer counts.
    Fallback(below=BROKEN_DB),
    FullFallback(below=BROKEN_DB, min_gain=0.2),
)

FORCED_GPTQ = GPTQ(min_gain=-math.inf, widest=16)
"""The step that `--rounding gptq` runs. Its result is kept whatever it gains."""

_ASKED_GAIN = 0.05
"""The dB that a repair named by the user must gain: just enough to rule out float rounding."""
REPAIRS: dict[str, tuple[Step, ...]] = {
    Equalization.name: (Equalization(min_gain=_ASKED_GAIN, weight_noise=1),),
    SmoothQuant.name: (SmoothQuant(min_gain=_ASKED_GAIN, weight_noise=1, enough=60),),
    Clipping.name: (
        Clipping(min_gain=_ASKED_GAIN, hard_allowance=0, max_extra_work=math.inf),
        Clipping(min_gain=_ASKED_GAIN, hard_allowance=0, max_extra_work=math.inf, outliers=True),
    ),
    BiasCorrection.name: (BiasCorrection(min_gain=_ASKED_GAIN, adds_nodes=True),),
}
"""The steps for each name that `--repair` takes, in the order in which they run."""
