"""A fix as text that can be typed: our flags, and for another tool's model its own terms."""

import json
import re
import shlex
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any

from qanalyze.findings.profile import ErrorProfile, Remedy, Symptom
from qanalyze.findings.ranges import is_mover, origin_of
from qanalyze.recipes.schemes import DEFAULT_SCHEME, SCHEMES, resized
from qanalyze.recipes.targets import CPU, Target, load_target
from qanalyze.results.findings import NO_EDIT, RecipeEdit
from qanalyze.results.stats import NodeRow

KEEP_IN_FLOAT = "keep in float"


def write_fix(
    profile: ErrorProfile, remedies: Sequence[Remedy], names: Sequence[str]
) -> dict[str, Any]:
    """The fields of a finding that say what to do: by `remedies`, or with `names` in float."""
    remedies = suitable(profile, remedies)
    wanted = set(names) if may_be_float(profile) else set()
    if not (wanted or remedies):
        remedies = [Remedy("let `qanalyze tune` widen what the target can", first=False)]
    worst = (row for row in profile.result.nodes if profile.rows[row.name] is row)
    rows = [row for row in worst if row.name in wanted]
    in_float = RecipeEdit(exclude=patterns(profile, [row.name for row in rows]))
    if not profile.is_ours:
        return _for_other_tool(profile, remedies, rows, in_float)
    best, rest = [r for r in remedies if r.first], [r for r in remedies if not r.first]
    if rows and not any(remedy.edit for remedy in best):
        best.append(Remedy(KEEP_IN_FLOAT, in_float))
    edit = next((remedy.edit for remedy in (*best, *rest) if remedy.edit), NO_EDIT)
    return {
        "fix": joined(_line(r.advice, shlex.join(r.edit.flags)) for r in (*best, *rest)),
        "flags": edit.flags,
        "exclude": [row.name for row in rows],
        "_edit": edit,
    }


def _for_other_tool(
    profile: ErrorProfile, remedies: Sequence[Remedy], rows: Sequence[NodeRow], edit: RecipeEdit
) -> dict[str, Any]:
    """The same in the terms of onnxruntime's quantizer. `edit` keeps `rows` in float."""
    # That tool must also be told of the nodes that share a row.
    exclude = [name for row in rows for name in (row.name, *row.fused)]
    # Its dynamic quantizer first turns each Gemm into a MatMul of another name.
    renamed = {row.name for row in rows if row.op == "Gemm" and profile.form == "dynamic"}
    seen = [f"{name}_MatMul" if name in renamed else name for name in exclude]
    best = [remedy for remedy in remedies if remedy.first and remedy.ort_option]
    rest, asides = [remedy for remedy in remedies if remedy not in best], []
    if rows:
        keyword, asides = (
            "nodes_to_exclude",
            [f"With `qanalyze quantize`: {shlex.join(edit.flags)}"],
        )
        if all((row.format or "").startswith(("fp16", "bf16")) for row in rows):
            keyword = "node_block_list"
            asides.append("After onnxruntime's converter, call remove_cascaded_cast_nodes().")
        listed = json.dumps(seen, ensure_ascii=False)
        best.append(Remedy(KEEP_IN_FLOAT, ort_option=f"{keyword}={listed}"))
    first, *others = joined(_line(r.advice, r.ort_option) for r in (*best, *rest)).split("\n")
    return {
        "fix": "\n".join([first, *asides, *others]),
        "flags": edit.flags,
        "exclude": exclude,
        "tool_exclude": seen,
        "_edit": edit,
    }


def joined(options: Iterable[str]) -> str:
    """One on each line."""
    text = "\nOr ".join(options)
    return text[:1].upper() + text[1:]


def suitable(profile: ErrorProfile, remedies: Sequence[Remedy]) -> list[Remedy]:
    """Those that the target takes, or that apply to the form of the other tool's model."""
    if not profile.is_ours:
        return [r for r in remedies if not r.ort_option or profile.form in r.forms]
    target = load_target(profile.settings.get("target"))
    return [remedy for remedy in remedies if _suits(target, profile, remedy.edit)]


def may_be_float(profile: ErrorProfile) -> bool:
    """Whether the target lets a node stay in float."""
    return load_target(profile.settings.get("target")).placement != "everything"


def with_neighbours(
    profile: ErrorProfile, symptoms: Sequence[Symptom], names: Sequence[str]
) -> list[str]:
    """Another tool's static quantizer rounds a tensor while any node at it is quantized."""
    found = dict.fromkeys(names)
    if profile.is_ours or profile.form not in ("QDQ", "QOperator"):
        return list(found)
    for symptom in symptoms:
        if symptom.tensor and not set(names).isdisjoint(symptom.exclude):
            last, origin = profile.producers.get(symptom.tensor), origin_of(profile, symptom.tensor)
            makers = {row.name for row in (last, origin) if row is not None}
            readers = (
                row.name for row in profile.rows.values() if last and last.name in row.inputs
            )
            found |= dict.fromkeys(
                n
                for n in (*sorted(makers), *readers)
                if profile.rows[n].format or is_mover(profile.rows[n])
            )
    return list(found)


def _suits(target: Target, profile: ErrorProfile, edit: RecipeEdit) -> bool:
    """Whether the target would take the model with this edit."""
    if target == CPU:
        return True
    scheme = SCHEMES.get(edit.scheme or profile.settings["scheme"], SCHEMES[DEFAULT_SCHEME])
    scheme = target.nearest(scheme) if scheme.name == DEFAULT_SCHEME else scheme
    scheme = resized(scheme, edit.weight_bits, edit.activation_bits, None)
    return edit.storage is None and target.runs(scheme)


def _line(advice: str, typed: str) -> str:
    return f"{advice}: {typed}" if typed else advice


def patterns(profile: ErrorProfile, names: Sequence[str]) -> tuple[str, ...]:
    """The names, with a glob for those that differ only in a number, if it fits no other node."""
    known = {name for row in profile.result.nodes for name in (row.name, *row.fused)}
    known.update(row.name for row in profile.result.skipped)
    wanted, left = set(names), dict.fromkeys(names)
    found = []
    for name in names:
        if name not in left:
            continue
        best, covered = name, [name]
        for number in () if re.search(r"[*?\[]", name) else re.finditer(r"\d+", name):
            before, after = name[: number.start()], name[number.end() :]
            digits = [d for d in "0123456789" if f"{before}{d}{after}" in wanted]
            for glob in (f"{before}*{after}", f"{before}[{''.join(digits)}]{after}"):
                fits = [other for other in known if fnmatchcase(other, glob)]
                new = [other for other in fits if other in left]
                if name in new and len(new) > len(covered) and wanted.issuperset(fits):
                    best, covered = glob, new
        found.append(best)
        for done in covered:
            del left[done]
    return tuple(found)
