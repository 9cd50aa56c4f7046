"""The match file: pairs of tensors that the user gives by hand."""

import os
from collections.abc import Mapping

from qanalyze.errors import FormatError, OptionError, UnknownNameError, suggest
from qanalyze.files import PathLike
from qanalyze.graph.traverse import name_of
from qanalyze.matching.steps import Tensor
from qanalyze.matching.view import View
from qanalyze.records import read_json

SCHEMA = 1
Hints = dict[str, str | None]
"""Names in the float model, each with a name in the other model, or None for "has no match"."""


def read_hints(source: PathLike | Mapping[str, str | None] | None) -> Hints:
    """The pairs in a match file or a mapping."""
    if source is None:
        return {}
    is_file = isinstance(source, str | os.PathLike)
    where = f"the match file {source}" if is_file else "match"
    found = read_json(source, "match file") if isinstance(source, str | os.PathLike) else source
    example = 'Write {"name in the float model": "name in the other model", ...}.'
    if not isinstance(found, Mapping):
        raise FormatError(f"{where} holds a {type(found).__name__}, not pairs. {example}")
    pairs = dict(found)
    schema = pairs.get("schema")
    if schema in (SCHEMA, str(SCHEMA)):
        del pairs["schema"]
    elif isinstance(schema, int | float):
        raise FormatError(
            f"{where} has schema {schema}, but this qanalyze reads {SCHEMA}. Upgrade qanalyze."
        )
    for ref, other in pairs.items():
        if not isinstance(ref, str) or not isinstance(other, str | None):
            raise FormatError(
                f"{where} pairs {ref!r} with {other!r}, which is not a name. {example}"
            )
    return pairs


def resolve(hints: Hints, reference: View, other: View) -> dict[Tensor, Tensor | None]:
    """The tensors that the hints name. A node's name stands for its first output."""
    pairs: dict[Tensor, Tensor | None] = {}
    known = _names(reference), _names(other)
    for ref_name, other_name in hints.items():
        ref = _find(ref_name, known[0], "float")
        match = None if other_name is None else _find(other_name, known[1], "other")
        subject = f"--match pairs {ref_name!r} with {other_name!r}"
        if pairs.get(ref, match) is not match or (
            match and ref not in pairs and match in pairs.values()
        ):
            raise OptionError(
                f"{subject}, but one of them is in another pair. Keep one of the two."
            )
        if match is not None and ref.shape != match.shape:
            raise OptionError(
                f"{subject}, but their shapes are {list(ref.shape or ())} and "
                f"{list(match.shape or ())}. Name tensors of one shape."
            )
        if match is not None and ref.is_real != match.is_real:
            raise OptionError(
                f"{subject}, but only one of them holds floats or has a scale. Name the tensor "
                "after it is dequantized."
            )
        pairs[ref] = match
    return pairs


def _names(view: View) -> dict[str, Tensor]:
    tensors = {value: operand.tensor for value, operand in view.operands.items() if operand.tensor}
    return {
        **{name_of(value.producer()): t for value, t in tensors.items() if value.index() == 0},
        **{step.name: step.outputs[0] for step in view.steps if step.outputs},
        **{name_of(value): tensor for value, tensor in tensors.items()},
    }


def _find(name: str, known: Mapping[str, Tensor], side: str) -> Tensor:
    if name not in known:
        raise UnknownNameError(
            f"--match names {name!r}, which is no node or computed tensor of the {side} model. "
            f"{suggest(name, known)}"
        )
    return known[name]
