"""Our own quantized model, described in terms of the float model's nodes."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from functools import partial

from qanalyze.context.model import ModelContext
from qanalyze.execute.resuming import NodeSession
from qanalyze.graph.operators import is_op, operator
from qanalyze.graph.save import saved_size
from qanalyze.graph.traverse import ancestors, name_of, reads, values_by_name
from qanalyze.matching.candidate import Candidate, RowSpec, TensorQuantizer, row_limits
from qanalyze.metrics.figures import Array
from qanalyze.quant.adjust import rescale_borrowed, restore_rescaled
from qanalyze.quant.plan import ActivationQuantizer, NodeQuantConfig
from qanalyze.quant.qparams import QuantParams
from qanalyze.quant.simulate import Simulation
from qanalyze.results.base import Skipped
from qanalyze.rewrite.branches import inline_branches
from qanalyze.rewrite.fusion import Unit, find_units, float_units
from qanalyze.rewrite.local import add_local_path


def simulated_candidate(context: ModelContext, simulation: Simulation) -> Candidate:
    """Our own quantized model as a candidate. Its tensors have the reference's names."""
    reference, quantized = context.reference, simulation.quantized
    flat = restore_rescaled(
        inline_branches(simulation.loaded, context.branches), simulation.rescaled
    )
    values = values_by_name(flat.graph)
    inner, read = simulation.recipe.subgraphs, simulation.recipe.read_ranges
    known = reference.stage.keys() | (reference.bodies.holder.keys() if inner else set())
    nodes = reference.bodies.unfolded(reference.nodes) if inner else reference.nodes
    ends = (name_of(value) for unit in find_units(nodes) for value in unit.outputs)
    rescaled = simulation.rescaled
    held = {n: rescaled[n].name if n in rescaled else n for n in ends if n in known}
    entries = {quantized.raw.get(alias, alias): name for name, alias in held.items()}

    def alone(tensor: str) -> tuple[NodeSession, dict[str, str]]:
        steps = ancestors([values[tensor]], lambda v: entries.get(name_of(v), tensor) != tensor)
        types = reference.types | {value: reference.types[name] for value, name in entries.items()}
        session = NodeSession.of_nodes(flat, steps, [tensor], types, context.runtime)
        return session, {name: entries.get(name, name) for name in session.inputs}

    origins = {
        q: simulation.divided.get(q.tensor, (q.tensor, None)) for q in simulation.plan.quantizers
    }
    quantizers = [q for q, (tensor, _) in origins.items() if tensor in known]
    position = {quantizer: index for index, quantizer in enumerate(quantizers)}
    placed = {unit.name: unit for unit in simulation.plan.units}
    all_qparams: dict[str, QuantParams] = {}
    rounded = {q.tensor: q for planned in simulation.plan.units for q in planned.outputs}
    rows, skipped = [], list(simulation.skipped)
    for unit in float_units(reference, inner=inner):
        config = placed.get(unit.name)
        # An old Dropout's mask is a float tensor of nothing in particular, and later a bool one.
        outputs = unit.outputs[:1] if is_op(unit.head, "Dropout") else unit.outputs
        tensors = [name for name in map(name_of, outputs) if reference.is_float(name)]
        if operator(unit.head).keeps_scale and name_of(unit.head.inputs[0]) in all_qparams:
            all_qparams.update(dict.fromkeys(tensors, all_qparams[name_of(unit.head.inputs[0])]))
        if config:
            all_qparams |= {
                q.tensor: quantized.all_qparams[q] for q in config.outputs if not q.format.dynamic
            }
        used = dict.fromkeys(config.quantizers if config else ())
        for tensor in tensors:
            if tensor not in values:
                skipped.append(Skipped(name=unit.name, reason="replaced by the opset conversion"))
                continue
            rows.append(
                RowSpec(
                    unit,
                    tensor,
                    tensor,
                    exact=config is None,
                    format=config.label if config else None,
                    quantizers=[position[q] for q in used if q in position],
                    qparams=all_qparams.get(tensor),
                    read=_read_range(simulation, tensor),
                    local_key=_local_key(unit, config, simulation, rounded),
                    alone=None if tensor in reference.stage else partial(alone, tensor),
                )
            )
    return Candidate(
        model=flat,
        whole=simulation.loaded,
        outputs={name: name for name in values if name not in rescaled},
        rows=rows,
        local=lambda targets: rescale_borrowed(add_local_path(flat, targets, entries), rescaled),
        size=partial(saved_size, simulation.model),
        quantizers=[
            TensorQuantizer(
                origins[q][0], quantized.all_qparams[q], origins[q][1], read.get(q.tensor)
            )
            for q in quantizers
        ],
        weights=quantized.weights,
        skipped=skipped,
        notes=simulation.notes,
        may_saturate=simulation.recipe.placement == "plain"
        and simulation.recipe.storage != "unsigned",
        shared_key=replace(simulation.recipe, node_overrides={}, op_overrides={}, ranges={}),
    )


def _read_range(simulation: Simulation, tensor: str) -> tuple[Array | None, Array | None] | None:
    """The recipe's read range for a tensor, in the units of the float model's tensor."""
    rescaled = simulation.rescaled.get(tensor)
    limits = simulation.recipe.read_ranges.get(rescaled.name if rescaled else tensor)
    return row_limits(limits, rescaled.divisor if rescaled else None)


def _local_key(
    unit: Unit,
    config: NodeQuantConfig | None,
    simulation: Simulation,
    rounded: Mapping[str, ActivationQuantizer],
) -> Hashable:
    """A cache key for a unit's local error: its formats and scales, and those of its inputs."""
    if config is None:
        return None
    upstream = [rounded[name] for name in map(name_of, reads(unit.head)) if name in rounded]
    all_qparams = [simulation.quantized.all_qparams[q].key for q in (*config.quantizers, *upstream)]
    return repr((config, upstream)), simulation.plan.opset, *all_qparams
