"""The steps that improve a quantized model, and what it takes to write one.

Pass steps to any function that quantizes, as in `qanalyze.quantize(model, data, steps=[...])`.
"""

from qanalyze.algorithms.awq import AWQ
from qanalyze.algorithms.bias_correction import BiasCorrection
from qanalyze.algorithms.clipping import Clipping
from qanalyze.algorithms.fallback import Fallback, FreeFallback, FullFallback
from qanalyze.algorithms.fit import LayerFit
from qanalyze.algorithms.float_inputs import FloatInputs
from qanalyze.algorithms.head_scaling import HeadScaling
from qanalyze.algorithms.layers import Layer
from qanalyze.algorithms.reader_ranges import ReaderRanges
from qanalyze.algorithms.rescaling import Equalization, GatedEqualization, SmoothQuant
from qanalyze.algorithms.rounding import GPTQ, Effort
from qanalyze.algorithms.state import ModelState
from qanalyze.algorithms.step import LayerStep, Proposal, Step
from qanalyze.algorithms.sweep import InputNeeds, LayerInputs
from qanalyze.algorithms.widening import Widening
from qanalyze.calibration.ranges import TensorHistogram, TensorRange
from qanalyze.recipes.recipe import Override, Range

__all__ = [
    "AWQ",
    "GPTQ",
    "BiasCorrection",
    "Clipping",
    "Effort",
    "Equalization",
    "Fallback",
    "FloatInputs",
    "FreeFallback",
    "FullFallback",
    "GatedEqualization",
    "HeadScaling",
    "InputNeeds",
    "Layer",
    "LayerFit",
    "LayerInputs",
    "LayerStep",
    "ModelState",
    "Override",
    "Proposal",
    "Range",
    "ReaderRanges",
    "SmoothQuant",
    "Step",
    "TensorHistogram",
    "TensorRange",
    "Widening",
]
