"""`check`: does a target accept this model?"""

from qanalyze.commands.options import TargetOptions
from qanalyze.context.model import ModelContext
from qanalyze.errors import listing
from qanalyze.graph.traverse import name_of
from qanalyze.graph.weights import quantized_nodes
from qanalyze.quant.litert import litert_network, micro_notes
from qanalyze.quant.qdq import QdqGraph
from qanalyze.quant.rules import saturating, violations
from qanalyze.recipes.targets import stored_target
from qanalyze.records import to_plain
from qanalyze.results.check import CheckResult


def run(context: ModelContext, options: TargetOptions) -> CheckResult:
    """Read the model as it is. Nothing runs."""
    loaded, target = context.loaded, context.target
    graph, notes = QdqGraph(loaded.model), []
    broken = violations(graph, target)
    found = [violation for violation in broken if violation.rule not in target.advisory]
    notes += [
        f"At {listing(violation.nodes, 2)}, {violation.problem}. That alone does not stop the "
        "compiler, but it may cost speed or accuracy."
        for violation in broken
        if violation.rule in target.advisory
    ]
    if not quantized_nodes(graph.model.graph):
        notes.append("The model has no quantizer.")
    risky = [name_of(node) for node, _ in saturating(graph, target)]
    if risky and not any(violation.rule == "saturation" for violation in found):
        notes.append(
            f"On x86 without VNNI, signed weights may saturate the kernels of {listing(risky, 2)}."
        )
    if target.runtime == "litert":
        notes += micro_notes(litert_network(graph.model))
    settings = to_plain({"model": loaded.name, "target": stored_target(target)})
    inputs = (*loaded.files, *context.named_files)
    return CheckResult(settings=settings, notes=notes, violations=found, _inputs=inputs)
