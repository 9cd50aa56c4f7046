"""Stable, unique names, and selecting by name."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

import onnx_ir as ir

from qanalyze.errors import UnknownNameError, suggest
from qanalyze.graph.traverse import all_graphs, all_nodes, name_of, values_by_name, written


class Names:
    """Hands out names that no node or value of a graph has, in any scope."""

    def __init__(self, graph: ir.Graph) -> None:
        self._taken = {name_of(node) for node in all_nodes(graph)} | set(values_by_name(graph))
        self._suffix: dict[str, int] = {}

    def fresh(self, wish: str) -> str:
        """`wish` itself if it is free, else `wish` with a number."""
        name = wish
        while name in self._taken:
            self._suffix[wish] = self._suffix.get(wish, 0) + 1
            name = f"{wish}_{self._suffix[wish]}"
        self._taken.add(name)
        return name


def make_names_unique(graph: ir.Graph) -> None:
    """Name unnamed nodes, and rename repeats. The outermost, earliest holder keeps a name."""
    names = Names(graph)
    nodes: set[str] = set()
    values: set[str] = set()
    position = 0
    for inner in all_graphs(graph):
        for value in dict.fromkeys((*inner.inputs, *inner.initializers.values(), *written(inner))):
            if name_of(value) in values:
                value.name = names.fresh(name_of(value))
            values.add(name_of(value))
        for node in inner:
            if not node.name or node.name in nodes:
                node.name = names.fresh(node.name or f"{node.op_type}_{position}")
            nodes.add(node.name)
            position += 1


def as_list(patterns: str | Iterable[str] | None) -> list[str]:
    """One name, several or none, as a list."""
    if patterns is None:
        return []
    return [patterns] if isinstance(patterns, str) else list(patterns)


def comma_separated(given: str | Sequence[str] | None) -> list[str]:
    """The names in an option that may be repeated, and may list several at once."""
    return [part.strip() for item in as_list(given) for part in str(item).split(",")]


def select(
    patterns: str | Iterable[str] | None, names: Sequence[str], flag: str, what: str = "node"
) -> list[str]:
    """The names that equal a pattern or match it as a glob. Every pattern must match."""
    known = set(names)
    chosen: set[str] = set()
    for pattern in as_list(patterns):
        found = [pattern] if pattern in known else [n for n in names if fnmatchcase(n, pattern)]
        if not found:
            raise UnknownNameError(
                f"{flag} {pattern!r} matches no {what}. {suggest(pattern, names)}"
            )
        chosen.update(found)
    return [name for name in dict.fromkeys(names) if name in chosen]


def select_tensors(include: str | Sequence[str] | None, values: Iterable[ir.Value]) -> list[str]:
    """The values whose name, or whose node's, matches. Without patterns: all of them."""
    makers = {name_of(value): name_of(value.producer()) for value in values}
    if not include:
        return list(makers)
    known = [*makers, *filter(None, makers.values())]
    chosen = set(select(include, known, "--include", "tensor or node"))
    return [name for name, node in makers.items() if name in chosen or node in chosen]
