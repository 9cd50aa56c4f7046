"""Coding the weights in the order of the graph, each fitted to the input that it really gets.

Coded alone, the tensors' errors compound. Here each layer makes up what earlier ones have lost:

1. Fit its weight to its input in the model as coded so far (`algorithms/regression.py`).
2. Code that, with the Hessian of the same input.
3. Restore each output channel's mean through its bias, and its standard deviation through the
   channel's scale. At a bit or two, each layer would otherwise shrink the signal, and the
   activation functions after it would pass less and less.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from qanalyze.algorithms.lockstep import Lockstep, added_to
from qanalyze.algorithms.regression import LayerRegression, is_solvable
from qanalyze.calibration.hessians import InputHessian, InputRequest, WeightInput
from qanalyze.codecs.coded import Coded, signal_and_noise
from qanalyze.codecs.fitting import Fit
from qanalyze.context.model import ModelContext
from qanalyze.data.split import DataSplit, at_most
from qanalyze.execute.resuming import ResumingExecutor, Stages
from qanalyze.graph.operators import is_op
from qanalyze.graph.traverse import name_of, values_by_name
from qanalyze.metrics.figures import Array
from qanalyze.progress import track
from qanalyze.search.compression.biases import Bias, bias_of
from qanalyze.search.compression.weight_noise import with_fed_weights
from qanalyze.search.compression.weights import WeightSite, input_name

_ROWS = 16384  # input vectors that a layer is fitted to
_VALIDATION_ROWS = 2048  # input vectors that its ridge is chosen on
_MOST_SAMPLES = 128  # the samples that the former are taken from
_RIDGES = (2.0, 16.0)
"""The ridges are stronger than for integers, as a weaker one lost accuracy at one bit a weight."""
_LEAST_GAIN = 0.03
"""A tensor without channel scales gets them if its channels would change by this share."""

Coder = Callable[[int, Array | None, InputHessian | None], Fit | None]
"""Codes the site at an index. If fitted values and their Hessian are given, it uses those."""


def find_biases(sites: Sequence[WeightSite], excluded: Collection[str]) -> dict[int, Bias]:
    """The biases of the sites that can be fitted, by index.

    `excluded` constants must not change.
    """
    coded = {*excluded, *(site.weight.name for site in sites)}
    found = {at: bias_of(site, coded) for at, site in enumerate(sites) if _can_fit(site)}
    return {at: bias for at, bias in found.items() if bias is not None}


class FittedCoding:
    """Codes the weights of one model layer by layer. Its sessions are reused for every sweep."""

    def __init__(
        self,
        context: ModelContext,
        source: ir.Model,
        sites: Sequence[WeightSite],
        biases: Mapping[int, Bias],
        split: DataSplit,
    ) -> None:
        self._context, self._sites, self._biases = context, sites, biases
        self._parts = at_most(split.fit, _MOST_SAMPLES), split.validation
        names = [site.weight.name for site in sites] + [b.name for b in self._biases.values()]
        model, self._originals = with_fed_weights(context, source, names)
        self._values = values_by_name(model.graph)
        places = {name_of(v): at for at, node in enumerate(model.graph) for v in node.outputs}
        fitted = (at for at, site in enumerate(sites) if _can_fit(site) and _output(site) in places)
        self.order = sorted(fitted, key=lambda at: places[_output(sites[at])])
        """The positions of the sites that are fitted, in the order of the graph."""
        cuts, self._added = [], dict[int, str | None]()
        for at in self.order:
            # A residual branch that comes later has weights that are not coded yet.
            output = _output(sites[at])
            added = added_to(self._values[output], self._originals)
            self._added[at] = added if added and places.get(added, -1) < places[output] else None
            cuts.append(list(filter(None, [input_name(sites[at].uses[0]), self._added[at]])))
        self._executor = ResumingExecutor.with_cuts(model, context.runtime, cuts, [])

    def run(
        self, others: Mapping[int, Fit], code: Coder
    ) -> tuple[dict[int, Fit], dict[str, Array]]:
        """Code the fitted sites.

        Return their fits together with `others`, and the changed biases.
        """
        context, fits, biases = self._context, dict(others), dict[str, Array]()
        positions = {site.weight.name: at for at, site in enumerate(self._sites)}

        def as_coded(name: str) -> Array:
            fit = fits.get(positions.get(name, -1))
            return biases.get(name, self._originals[name]) if fit is None else fit.coded.decode()

        exact = self._stages(self._originals.__getitem__, 0, len(self.order))
        lockstep = Lockstep(context.reference, context.padding, self._executor, exact, self._parts)
        for stage, at in track(enumerate(self.order), "Fitting layers", len(self.order)):
            lockstep.advance(stage + 1, lambda start, stop: self._stages(as_coded, start, stop))
            site, bias = self._sites[at], self._biases.get(at)
            (use,), view, values = site.uses, site.view, site.weight.array.astype(np.float32)
            request = InputRequest((WeightInput(input_name(use), use.node, 1),), view, _ROWS)
            parts = lockstep.vectors(request, self._added[at], (_ROWS, _VALIDATION_ROWS))
            weight = view.matrices(values).copy()
            regression = parts and LayerRegression(weight, parts, centred=bias is not None)
            if not regression or regression.hessian is None:
                fit = code(at, None, None)
            else:
                view.matrices(values)[...] += regression.change(_RIDGES)
                fit = code(at, values, regression.hessian)
                if fit is not None and bias is not None:
                    change = view.matrices(fit.coded.decode().astype(np.float32)) - weight
                    coded = _scaled(fit.coded, site, regression.lost_spread(weight, change))
                    decoded = coded.decode()
                    fit = Fit(coded, *signal_and_noise(site.weight.array, decoded))
                    change = view.matrices(decoded.astype(np.float32)) - weight
                    biases[bias.name] = bias.shifted(regression.shift(change))
            fits |= {} if fit is None else {at: fit}
        return fits, biases

    def _stages(self, weight: Callable[[str], Array], start: int, stop: int) -> Stages:
        """The sessions of some stages, with the weights that they read."""
        return [
            session.with_weights({n: weight(n) for n in session.inputs if n in self._originals})
            if session is not None and start <= at < stop
            else None
            for at, session in enumerate(self._executor.stages)
        ]


def _scaled(coded: Coded, site: WeightSite, gains: Array) -> Coded:
    """Multiply each output channel by its gain, through its existing scale or a new one."""
    factor = site.view.broadcast(gains, of_outputs=True)
    others = [scale for scale in coded.scales if scale.shape != factor.shape]
    if len(others) == len(coded.scales) and np.abs(np.log(gains)).mean() < _LEAST_GAIN:
        return coded
    for scale in (scale for scale in coded.scales if scale.shape == factor.shape):
        factor = factor * scale
    return replace(coded, scales=(*others, factor.astype(np.float16)))


def _output(site: WeightSite) -> str:
    return name_of(site.uses[0].node.outputs[0])


def _can_fit(site: WeightSite) -> bool:
    """Whether one MatMul, Gemm or Conv alone reads the weight."""
    if len(site.uses) != 1 or site.is_table or not is_solvable(site.view):
        return False
    node, position, _ = site.uses[0]
    return position == 1 and is_op(node, "Conv", "Gemm", "MatMul")
