"""`compare`: where does a model that is already quantized go wrong?"""

from dataclasses import replace

from qanalyze.commands.common.advice import advised
from qanalyze.commands.common.quantizing import Repaired
from qanalyze.commands.common.two_quantized import compare_quantized
from qanalyze.commands.common.variants import compare_variants
from qanalyze.commands.options import CompareOptions
from qanalyze.context.model import ModelContext
from qanalyze.evaluate.nodes.measure import measure_nodes
from qanalyze.evaluate.nodes.settings import MeasureSettings
from qanalyze.graph.load import ModelSource
from qanalyze.graph.weights import quantized_nodes
from qanalyze.matching.external.candidate import match_candidate
from qanalyze.matching.external.cuts import with_read_ranges
from qanalyze.matching.external.pairing import pair_models
from qanalyze.matching.hints import read_hints
from qanalyze.results.diff import DiffResult
from qanalyze.results.stats import StatsResult
from qanalyze.results.variants import VariantsResult


def run(
    context: ModelContext, options: CompareOptions, other: ModelSource | None
) -> StatsResult | VariantsResult | DiffResult:
    """Match `other` to the float model, and measure it. Without it, judge a folder's variants."""
    if other is None:
        return compare_variants(context, options)
    settings, match = MeasureSettings.of(options), options["match"]
    hints = read_hints(match)
    pairing = pair_models(context, other, hints, both_quantized=True)
    if quantized_nodes(context.nested.graph):
        return compare_quantized(context, pairing, hints, options)
    found = match_candidate(context, pairing, context.outputs(settings.output))
    named = {"other": pairing.loaded.name, "match": hints or None}
    candidate = with_read_ranges(context.reference, found.candidate)
    result = measure_nodes(context, candidate, settings, None, **named)
    result = replace(
        result,
        kind="compare",
        coverage=found.coverage,
        recipe=found.recipe,
        _inputs=(*result._inputs, *pairing.loaded.files),
    )
    repaired = Repaired(found.recipe, [])
    return advised(context, {**options, "recipe": found.recipe}, result, pairing.nested, repaired)
