"""Checking that two models take the same inputs, and pairing their outputs."""

from __future__ import annotations

from dataclasses import replace

import onnx_ir as ir

from qanalyze.errors import ModelError, listing
from qanalyze.graph.inputs import InputSpec, input_specs
from qanalyze.graph.names import Names
from qanalyze.graph.traverse import name_of, values_by_name
from qanalyze.matching.hints import Hints
from qanalyze.matching.structure import Alignment


def share_inputs(
    reference: ir.Model, other: ir.Model, hints: Hints, labels: tuple[str, str]
) -> list[InputSpec]:
    """Make `other` take the reference's feeds, and return the inputs that suit both models.

    Only a name that the hints give, or the precision of a float, may differ.
    """
    own = {spec.name: spec for spec in input_specs(reference)}
    renamed = {its: name for name, its in hints.items() if name in own and its is not None}
    found = {renamed.get(spec.name, spec.name): spec for spec in input_specs(other)}
    unused = {name_of(v) for v in reference.graph.inputs if not (v.uses() or v.is_graph_output())}
    if found.keys() - own.keys() or own.keys() - found.keys() - unused:
        fix = "Compare a model with the one that it was made from"
        if len(own) == len(found):
            example = [min(a.keys() - b.keys()) for a, b in ((own, found), (found, own))]
            fix += ', or pair the inputs in a --match file: {{"{}": "{}"}}'.format(*example)
        raise ModelError(
            f"the models' inputs differ: {labels[0]} takes {listing(own)}, but {labels[1]} takes "
            f"{listing(spec.name for spec in found.values())}. {fix}."
        )
    values = values_by_name(other.graph)
    for name, its in found.items():
        if not _compatible(own[name], its):
            raise ModelError(
                f"the models' inputs differ: {name!r} is {_describe(own[name])} in {labels[0]}, "
                f"but {_describe(its)} in {labels[1]}. Compare a model with the one that it was "
                "made from, and have the quantizer keep its inputs."
            )
        if name != its.name or own[name].dtype != its.dtype:
            _adapt(other.graph, values[its.name], name, ir.DataType.from_numpy(own[name].dtype))
    return [_narrowed(spec, found.get(name, spec)) for name, spec in own.items()]


def _compatible(own: InputSpec, its: InputSpec) -> bool:
    both_float = own.dtype.kind == its.dtype.kind == "f" and not own.sequence
    if own.sequence != its.sequence or not (own.dtype == its.dtype or both_float):
        return False
    if own.shape is None or its.shape is None:
        return True
    return len(own.shape) == len(its.shape) and not any(
        isinstance(a, int) and isinstance(b, int) and a != b
        for a, b in zip(own.shape, its.shape, strict=True)
    )


def _describe(spec: InputSpec) -> str:
    sizes = "" if spec.shape is None else ", ".join(str(size or "?") for size in spec.shape)
    return f"{'a sequence of ' if spec.sequence else ''}{spec.dtype.name} [{sizes}]"


def _narrowed(own: InputSpec, its: InputSpec) -> InputSpec:
    """Quantizers often fix the batch that the float model left open."""
    if own.shape is None or its.shape is None:
        return replace(own, shape=own.shape or its.shape)
    sizes = zip(own.shape, its.shape, strict=True)
    return replace(own, shape=tuple(b if isinstance(b, int) else a for a, b in sizes))


def _adapt(graph: ir.Graph, old: ir.Value, name: str, dtype: ir.DataType) -> None:
    """Put an input with the reference's name and type ahead of `old`."""
    names = Names(graph)
    if (holder := values_by_name(graph).get(name)) is not None:
        holder.name = names.fresh(name)
    new = ir.Value(name=name, type=ir.TensorType(dtype), shape=old.shape)
    passed = ir.Value(name=old.name, type=old.type, shape=old.shape)
    cast = {"to": int(old.dtype or dtype)}
    node = ir.node("Cast", [new], cast, outputs=[passed], name=names.fresh(f"{name}:input"))
    old.replace_all_uses_with(passed, replace_graph_outputs=True)
    graph.inputs[graph.inputs.index(old)] = new
    nodes = list(graph)
    graph.insert_before(nodes[0], node) if nodes else graph.append(node)


def pair_outputs(alignment: Alignment, hints: Hints) -> dict[str, ir.Value]:
    """The other model's output for each of the reference's: by name, structure or position."""
    own, its = (list(view.model.graph.outputs) for view in (alignment.reference, alignment.other))
    by_name = {name_of(value): value for value in its}
    wanted = {name_of(value): hints.get(name_of(value), value.name) for value in own}
    paired = {name: by_name[wish] for name, wish in wanted.items() if wish in by_name}

    def key(value: ir.Value, is_own: bool) -> tuple[object, object]:
        operand = (alignment.reference if is_own else alignment.other).operands.get(value)
        tensor = operand and operand.tensor
        return (alignment.quantity.get(tensor), tensor.shape) if tensor else (None, None)

    for by_position in (False, True):
        for place, value in enumerate(own):
            if value.name in paired or wanted[name_of(value)] is None:
                continue
            quantity, shape = key(value, True)
            offers = its[place : place + 1] * (len(own) == len(its)) if by_position else its
            for offer in offers:
                its_quantity, its_shape = key(offer, False)
                agrees = by_position if its_quantity is None else its_quantity is quantity
                if agrees and shape == its_shape and offer not in paired.values():
                    paired[name_of(value)] = offer
                    break
    return paired
