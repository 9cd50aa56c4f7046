"""Coding the weights in the order of the graph, each fitted to the input that it really gets.

Coded alone, the tensors' errors compound. Here each layer makes up what those before it have lost
(`algorithms/regression.py`).
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from qanalyze.algorithms.lockstep import Lockstep, added_to
from qanalyze.algorithms.regression import Regression
from qanalyze.calibration.hessians import InputHessian, InputRequest, WeightInput
from qanalyze.codecs.fitting import Fit
from qanalyze.context.model import ModelContext
from qanalyze.data.split import DataSplit, at_most
from qanalyze.execute.resuming import ResumingExecutor, Stages
from qanalyze.graph.operators import is_op
from qanalyze.graph.traverse import name_of, values_by_name
from qanalyze.metrics.figures import Array
from qanalyze.search.compression.weight_noise import with_fed_weights
from qanalyze.search.compression.weights import WeightSite, input_name

_ROWS, _VALIDATION_ROWS = 16384, 2048
_MOST_SAMPLES = 128
_MOST_INPUTS = 4608
"""Solving for a wider layer takes too long."""


class FittedCoding:
    """Sweeps one model. The sessions serve every sweep."""

    def __init__(
        self, context: ModelContext, source: ir.Model, sites: Sequence[WeightSite], split: DataSplit
    ) -> None:
        self._context, self._sites = context, sites
        self._parts = at_most(split.fit, _MOST_SAMPLES), split.validation
        model, self._originals = with_fed_weights(context, source, (s.weight.name for s in sites))
        self._values = values_by_name(model.graph)
        places = {name_of(v): at for at, node in enumerate(model.graph) for v in node.outputs}
        fitted = (at for at, site in enumerate(sites) if _can_fit(site) and _output(site) in places)
        self.order = sorted(fitted, key=lambda at: places[_output(sites[at])])
        """The positions of the sites that are fitted, in the order of the graph."""
        cuts = []
        for site in (sites[at] for at in self.order):
            # A residual branch that comes later has weights that are not coded yet.
            added = added_to(self._values[_output(site)]) or ""
            is_known = added and places.get(added, -1) < places[_output(site)]
            cuts.append([input_name(site.uses[0]), *([added] if is_known else [])])
        self._executor = ResumingExecutor.with_cuts(model, context.runtime, cuts, [])

    def layers(
        self, coded: Mapping[int, Fit]
    ) -> Iterator[tuple[int, Array | None, InputHessian | None]]:
        """Yield each position in `order` with the values to code and their Hessian, if it has any.

        The caller adds that site to `coded` before it asks for the next. The sites that are not
        fitted are there from the start, unless they stay in float.
        """
        positions = {site.weight.name: at for at, site in enumerate(self._sites)}

        def decoded(name: str) -> Array:
            fit = coded.get(positions[name])
            return self._originals[name] if fit is None else fit.coded.decode()

        exact = self._stages(self._originals.__getitem__, 0, len(self.order))
        lockstep = Lockstep(
            self._context.reference, self._context.padding, self._executor, exact, self._parts
        )
        for stage, at in enumerate(self.order):
            lockstep.advance(stage + 1, partial(self._stages, decoded))
            site = self._sites[at]
            (use,), weight = site.uses, site.weight.array.astype(np.float32)
            request = InputRequest((WeightInput(input_name(use), use.node, 1),), site.view, _ROWS)
            parts = lockstep.vectors(
                request, self._values[_output(site)], (_ROWS, _VALIDATION_ROWS)
            )
            regression = parts and Regression(site.view.matrices(weight), parts, centred=False)
            if not regression or regression.hessian is None:
                yield at, None, None
                continue
            site.view.matrices(weight)[...] += regression.change()
            yield at, weight, regression.hessian

    def _stages(self, weight: Callable[[str], Array], start: int, stop: int) -> Stages:
        """The sessions of some stages, with the weights that they read."""
        return [
            session.with_weights({n: weight(n) for n in session.inputs if n in self._originals})
            if session is not None and start <= at < stop
            else None
            for at, session in enumerate(self._executor.stages)
        ]


def _output(site: WeightSite) -> str:
    return name_of(site.uses[0].node.outputs[0])


def _can_fit(site: WeightSite) -> bool:
    """Whether one MatMul, Gemm or Conv alone reads the weight."""
    groups, inputs, _ = site.view.sizes
    if len(site.uses) != 1 or site.is_table or groups * inputs**2 > _MOST_INPUTS**2:
        return False
    node, position, _ = site.uses[0]
    return position == 1 and is_op(node, "Conv", "Gemm", "MatMul")
