"""A fix as text that can be typed: our flags, and for another tool's model its own terms."""

import glob
import json
import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any

from qanalyze.findings.profile import ErrorProfile, Remedy, Symptom
from qanalyze.findings.ranges import is_mover, origin_of
from qanalyze.recipes.schemes import DEFAULT_SCHEME, SCHEMES, resized
from qanalyze.recipes.targets import CPU, Target, load_target
from qanalyze.results.findings import NO_EDIT, RecipeEdit, Suggestion
from qanalyze.results.stats import NodeRow
from qanalyze.shell import command_line

KEEP_IN_FLOAT = "keep in float"


def write_fix(
    profile: ErrorProfile,
    remedies: Sequence[Remedy],
    names: Sequence[str],
    simulated: str | None = None,
) -> dict[str, Any]:
    """The fields of a finding that say what to do: by `remedies`, or with `names` in float.

    `simulated` has the figures of another tool's model with `names` in float.
    """
    remedies = suitable(profile, remedies)
    wanted = set(names) if may_be_float(profile) else set()
    if not (wanted or remedies):
        remedies = [Remedy("let `qanalyze tune` widen what the target can", first=False)]
    worst = (row for row in profile.result.nodes if profile.rows[row.name] is row)
    rows = [row for row in worst if row.name in wanted]
    in_float = RecipeEdit(exclude=patterns(profile, [row.name for row in rows]))
    if not profile.is_ours:
        return _for_other_tool(profile, remedies, rows, in_float, simulated)
    best, rest = [r for r in remedies if r.first], [r for r in remedies if not r.first]
    if rows and not any(remedy.edit for remedy in best):
        best.append(Remedy(KEEP_IN_FLOAT, in_float))
    edit = next((remedy.edit for remedy in (*best, *rest) if remedy.edit), NO_EDIT)
    return {
        **fix_fields((remedy.advice, remedy.edit) for remedy in (*best, *rest)),
        "flags": edit.flags,
        "exclude": [row.name for row in rows],
        "_edit": edit,
    }


def _for_other_tool(
    profile: ErrorProfile,
    remedies: Sequence[Remedy],
    rows: Sequence[NodeRow],
    edit: RecipeEdit,
    simulated: str | None,
) -> dict[str, Any]:
    """The same in the terms of onnxruntime's quantizer. `edit` keeps `rows` in float."""
    # That tool must also be told of the nodes that share a row.
    exclude = [name for row in rows for name in (row.name, *row.fused)]
    # Its dynamic quantizer first turns each Gemm into a MatMul of another name.
    renamed = {row.name for row in rows if row.op == "Gemm" and profile.form == "dynamic"}
    seen = [f"{name}_MatMul" if name in renamed else name for name in exclude]
    best = [remedy for remedy in remedies if remedy.first and remedy.ort_option]
    rest = [remedy for remedy in remedies if remedy not in best]
    if rows:
        keyword, remarks = "nodes_to_exclude", ""
        if simulated is not None:
            remarks += f" (in a simulation of that model, {simulated})"
        if all((row.format or "").startswith(("fp16", "bf16")) for row in rows):
            keyword = "node_block_list"
            remarks += ", and then call remove_cascaded_cast_nodes() on the converted model"
        listed = json.dumps(seen, ensure_ascii=False)
        best.append(Remedy(KEEP_IN_FLOAT, ort_option=f"{keyword}={listed}{remarks}"))
    return {
        **fix_fields((_line(r.advice, r.ort_option), NO_EDIT) for r in (*best, *rest)),
        "flags": edit.flags,
        "exclude": exclude,
        "tool_exclude": seen,
        "_edit": edit,
    }


def fix_fields(options: Iterable[tuple[str, RecipeEdit]]) -> dict[str, Any]:
    """A finding's `suggestions` and `fix`, from the words and the edit of each option."""
    suggestions: list[Suggestion] = []
    for advice, edit in options:
        text = f"Or {advice}" if suggestions else capitalized(advice)
        suggestions.append(Suggestion(text=text, flags=edit.flags, _edit=edit))
    lines = (_line(each.text, command_line(each.flags)) for each in suggestions)
    return {"suggestions": suggestions, "fix": "\n".join(lines)}


def capitalized(text: str) -> str:
    """`text` with a capital first letter, and the rest as it is."""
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
            for pattern in (f"{before}*{after}", f"{before}[{''.join(digits)}]{after}"):
                fits = [other for other in known if fnmatchcase(other, pattern)]
                new = [other for other in fits if other in left]
                if name in new and len(new) > len(covered) and wanted.issuperset(fits):
                    best, covered = pattern, new
        if "\0" in best:  # no argument of a program can hold that character
            best = glob.escape(best).replace("\0", "?")
        found.append(best)
        for done in covered:
            del left[done]
    return tuple(found)
