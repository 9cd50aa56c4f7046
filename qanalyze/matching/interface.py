"""Checking that two models take the same inputs, and pairing their outputs."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from qanalyze.errors import ModelError, listing
from qanalyze.graph.inputs import InputSpec, input_specs
from qanalyze.graph.names import Names
from qanalyze.graph.traverse import name_of, values_by_name
from qanalyze.graph.weights import add_constant
from qanalyze.matching.hints import Hints
from qanalyze.matching.integer_io import Parameters, input_qparams
from qanalyze.matching.structure import Alignment


def share_inputs(
    reference: ir.Model, other: ir.Model, hints: Hints, labels: tuple[str, str]
) -> list[InputSpec]:
    """Make `other` take the reference's feeds, and return the inputs that suit both models.

    Only a name that the hints give, or the precision of a float, may differ. Where `other` takes
    integers in place of floats, they are quantized with the scale by which it reads them.
    """
    wanted = {spec.name: spec for spec in input_specs(reference)}
    renamed = {alias: name for name, alias in hints.items() if name in wanted and alias is not None}
    found = {renamed.get(spec.name, spec.name): spec for spec in input_specs(other)}
    unused = {name_of(v) for v in reference.graph.inputs if not (v.uses() or v.is_graph_output())}
    unused |= {name for name, spec in wanted.items() if spec.default is not None}
    found = {name: spec for name, spec in found.items() if name in wanted or spec.default is None}
    if found.keys() - wanted.keys() or wanted.keys() - found.keys() - unused:
        fix = "Compare a model with the one that it was made from"
        if len(wanted) == len(found):
            example = [min(a.keys() - b.keys()) for a, b in ((wanted, found), (found, wanted))]
            fix += ', or pair the inputs in a --match file: {{"{}": "{}"}}'.format(*example)
        raise ModelError(
            f"the models' inputs differ: {labels[0]} takes {listing(wanted)}, but {labels[1]} "
            f"takes {listing(spec.name for spec in found.values())}. {fix}."
        )
    values = values_by_name(other.graph)
    for name, spec in found.items():
        rounds = wanted[name].dtype.kind == "f" and spec.dtype.kind in "iu"
        qparams = input_qparams(values[spec.name]) if rounds else None
        if not _compatible(
            wanted[name], replace(spec, dtype=wanted[name].dtype) if qparams else spec
        ):
            raise ModelError(
                f"the models' inputs differ: {name!r} is {_describe(wanted[name])} in {labels[0]}, "
                f"but {_describe(spec)} in {labels[1]}. Compare a model with the one that it was "
                "made from, and have the quantizer keep its inputs."
            )
        if name != spec.name or wanted[name].dtype != spec.dtype:
            _adapt(
                other.graph,
                values[spec.name],
                name,
                ir.DataType.from_numpy(wanted[name].dtype),
                qparams,
            )
    return [_narrowed(spec, found.get(name, spec)) for name, spec in wanted.items()]


def _compatible(ref: InputSpec, other: InputSpec) -> bool:
    both_float = ref.dtype.kind == other.dtype.kind == "f" and not ref.sequence
    if ref.sequence != other.sequence or not (ref.dtype == other.dtype or both_float):
        return False
    if ref.shape is None or other.shape is None:
        return True
    return len(ref.shape) == len(other.shape) and not any(
        isinstance(a, int) and isinstance(b, int) and a != b
        for a, b in zip(ref.shape, other.shape, strict=True)
    )


def _describe(spec: InputSpec) -> str:
    sizes = "" if spec.shape is None else ", ".join(str(size or "?") for size in spec.shape)
    return f"{'a sequence of ' if spec.sequence else ''}{spec.dtype.name} [{sizes}]"


def _narrowed(ref: InputSpec, other: InputSpec) -> InputSpec:
    """Quantizers often fix the batch that the float model left open."""
    if ref.shape is None or other.shape is None:
        return replace(ref, shape=ref.shape or other.shape)
    sizes = zip(ref.shape, other.shape, strict=True)
    return replace(ref, shape=tuple(b if isinstance(b, int) else a for a, b in sizes))


def _adapt(
    graph: ir.Graph, old: ir.Value, name: str, dtype: ir.DataType, qparams: Parameters | None
) -> None:
    """Put an input with the reference's name and type before `old`."""
    names = Names(graph)
    if (holder := values_by_name(graph).get(name)) is not None:
        holder.name = names.fresh(name)
    new = ir.Value(name=name, type=ir.TensorType(dtype), shape=old.shape)
    passed = ir.Value(name=old.name, type=old.type, shape=old.shape)
    op, attributes = (
        ("QuantizeLinear", {}) if qparams else ("Cast", {"to": int(old.dtype or dtype)})
    )
    if qparams and len(qparams) == 1:
        zero = np.zeros((), (old.dtype or dtype).numpy())
        qparams = [*qparams, add_constant(graph, names.fresh(f"{name}:zero"), zero)]
    label = names.fresh(f"{name}:input")
    node = ir.node(op, [new, *(qparams or ())], attributes, outputs=[passed], name=label)
    old.replace_all_uses_with(passed, replace_graph_outputs=True)
    graph.inputs[graph.inputs.index(old)] = new
    nodes = list(graph)
    graph.insert_before(nodes[0], node) if nodes else graph.append(node)


def pair_outputs(alignment: Alignment, hints: Hints) -> dict[str, ir.Value]:
    """The other model's output for each of the reference's: by name, structure or position."""
    views = alignment.reference, alignment.other
    ref_outputs, other_outputs = (list(view.model.graph.outputs) for view in views)
    by_name = {name_of(value): value for value in other_outputs}
    wanted = {name_of(value): hints.get(name_of(value), value.name) for value in ref_outputs}
    paired = {name: by_name[wish] for name, wish in wanted.items() if wish in by_name}

    tensors = {value: operand.tensor for view in views for value, operand in view.operands.items()}

    def key(value: ir.Value) -> tuple[object, object]:
        tensor = tensors.get(value)
        return (alignment.quantity.get(tensor), tensor.shape) if tensor else (None, None)

    for by_position in (False, True):
        for place, value in enumerate(ref_outputs):
            if value.name in paired or wanted[name_of(value)] is None:
                continue
            quantity, shape = key(value)
            at_place = other_outputs[place : place + 1] * (len(ref_outputs) == len(other_outputs))
            for offer in at_place if by_position else other_outputs:
                offered, offered_shape = key(offer)
                agrees = by_position if offered is None else offered is quantity
                if agrees and shape == offered_shape and offer not in paired.values():
                    paired[name_of(value)] = offer
                    break
    return paired
