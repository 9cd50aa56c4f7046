"""Gathering nodes for `--group`."""

import re
from collections.abc import Sequence

from qanalyze.errors import UnknownNameError, suggest
from qanalyze.quant.placement import NodeQuantConfig

_PART = re.compile(r"[/.]*[^/.]+")
_DEPTH = re.compile(r"(?:prefix[:=])?([1-9]\d{0,3})")


def group_nodes(
    units: Sequence[NodeQuantConfig], rules: Sequence[str]
) -> dict[str, list[NodeQuantConfig]]:
    """The units by group. Without a rule, or outside the prefixes given, each stands alone."""
    names = [unit.name for unit in units]
    rule = rules[0] if len(rules) == 1 else ""
    if rule in ("op", "type"):
        keys = [unit.op for unit in units]
    elif rule == "prefix":
        keys = [_block(name) for name in names]
    elif depth := _DEPTH.fullmatch(rule):
        keys = ["".join(_PART.findall(name)[: int(depth[1])]) or name for name in names]
    else:
        prefixes = sorted((given.rstrip("*") for given in rules), key=len, reverse=True)
        for prefix in prefixes:
            if not any(_starts(name, prefix) for name in names):
                raise UnknownNameError(
                    f"--group {prefix!r} is not op, prefix or prefix:N, and no quantized node's "
                    f"name starts with it. {suggest(prefix, map(_block, names))}"
                )
        keys = [next((p for p in prefixes if _starts(name, p)), name) for name in names]
    groups: dict[str, list[NodeQuantConfig]] = {}
    for key, unit in zip(keys, units, strict=True):
        groups.setdefault(key, []).append(unit)
    return groups


def _starts(name: str, prefix: str) -> bool:
    """layer.1 is no prefix of layer.10."""
    joint = name[len(prefix) - 1 : len(prefix) + 1]
    return name.startswith(prefix) and not (len(joint) == 2 and joint.isdigit())


def _block(name: str) -> str:
    """A name up to its first numbered part, as /encoder/layer.0, or else its first part."""
    parts = _PART.findall(name) or [name]
    numbered = (at for at, part in enumerate(parts[:-1]) if any(map(str.isdigit, part)))
    return "".join(parts[: next(numbered, 0) + 1])
