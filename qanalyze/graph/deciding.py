"""Finding the tensors that decide a model's answers.

They are its outputs, with three corrections:

1. Look through a final Softmax, Sigmoid, ArgMax, TopK or NonMaxSuppression, to the scores and boxes
   before it. The tensors after it hide errors, or change shape and order at the smallest one.
2. Centre logits on each row's mean, which Softmax ignores. It can be most of their energy.
3. Leave out caches and states, which only carry values to the next run. A name alone never makes an
   output one of those: an input must be there to take it back.
"""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from qanalyze.graph.operators import Role, data_inputs, is_op, multiplies, role
from qanalyze.graph.traverse import name_of, reads, writes
from qanalyze.graph.weights import is_embedding

_CACHE = re.compile(r"(?<![a-z])(present|past|cache|kv)", re.IGNORECASE)
_STATE = re.compile(
    r"state|^((new|next|out|output|initial|init|in|input)_?)?[hc]_?([0-9nt]+|new|next|out|in)?$",
    re.IGNORECASE,
)
_HIDDEN = re.compile(r"last_hidden|hidden_states", re.IGNORECASE)
_NMS = "NonMaxSuppression"


@dataclass(frozen=True)
class Deciding:
    """A float tensor that the verdict rests on."""

    name: str
    scores: bool = False
    """Whether it holds a score for each class, of which the highest is an answer."""
    axis: int | None = None
    """The axis of the classes. None stands for the usual channel axis."""
    centred: bool = False
    flattens: bool = False
    """Whether the classes span all the axes from `axis` on, as for a Softmax before opset 13."""


@dataclass(frozen=True)
class Decision:
    """What a verdict looks at."""

    tensors: Sequence[Deciding]
    integers: Sequence[str] = ()
    """The outputs that are not float, and so can only be equal or not."""
    selected: Sequence[str] = ()
    """The outputs whose rows a NonMaxSuppression or a TopK picks, and so have no fixed order."""
    sources: Mapping[str, set[str]] = field(default_factory=dict)
    """For each output that is judged, the names of the tensors that decide it."""
    ordered: Mapping[str, set[str]] = field(default_factory=dict)
    """For each judged tensor that is computed from what TopK nodes pick, those nodes' indices."""

    def decided_with(self, name: str) -> list[str]:
        """The outputs that depend only on the tensor `name`, or on the tensors that decide it."""
        known = {name, *self.sources.get(name, ())}
        return [output for output, sources in self.sources.items() if sources <= known]


def as_given(names: Sequence[str], is_float: Callable[[str], bool]) -> Decision:
    """The tensors that the user picked, without any correction."""
    tensors = [Deciding(name) for name in names if is_float(name)]
    return Decision(tensors, [n for n in names if not is_float(n)], (), {n: {n} for n in names})


def find_decision(
    model: ir.Model,
    outputs: Sequence[ir.Value],
    is_float: Callable[[str], bool],
    carried: Collection[str],
    altered: Collection[str],
) -> Decision:
    """Find the tensors that decide these outputs, from the graph and its names alone.

    The outputs in `carried` are known to be states. The tensors in `altered` differ on purpose from
    those of the user's model, so the outputs after them decide in their place.
    """
    kept = (v for v in outputs if name_of(v) not in carried and not _is_fed_back(v, model.graph))
    answers = list(kept) or outputs
    walk = _Walk(model, is_float)
    found: dict[str, Deciding] = {}
    sources = {}
    for value in answers:
        tensors = list(walk.ahead_of(value))
        is_altered = any(tensor.name in altered for tensor in tensors)
        if (is_altered or not tensors) and is_float(name_of(value)):
            tensors = [Deciding(name_of(value))]
        sources[name_of(value)] = {tensor.name for tensor in tensors}
        for tensor in tensors:
            known = found.get(tensor.name, tensor)
            found[tensor.name] = max(known, tensor, key=lambda t: (t.scores, t.centred))
    integers = [name for name in map(name_of, answers) if not is_float(name)]
    selected = [name_of(value) for value in answers if value in walk.suppressed]
    judged = {*found, *sources}
    ordered = {name_of(v): at for v, at in walk.ordered.items() if name_of(v) in judged}
    return Decision(list(found.values()), integers, selected, sources, ordered)


def is_named_as_cache(name: str) -> bool:
    """Whether a name looks like that of a decoder's cached keys or values."""
    return bool(_CACHE.search(name))


def _is_fed_back(output: ir.Value, graph: ir.Graph) -> bool:
    """Whether an output is named as a cache or a state, and a similar input could take it."""
    name = name_of(output)
    for pattern, growing_axes in ((_CACHE, 1), (_STATE, 0)):
        if pattern.search(name) and not _HIDDEN.search(name):
            named = (value for value in graph.inputs if pattern.search(name_of(value)))
            if any(_could_take(value, output, growing_axes) for value in named):
                return True
    return False


def _could_take(value: ir.Value, output: ir.Value, growing_axes: int) -> bool:
    if value.shape is None or output.shape is None:
        return True
    if len(value.shape) != len(output.shape):
        return False
    sizes = zip(value.shape, output.shape, strict=True)
    differing = sum(isinstance(a, int) and isinstance(b, int) and a != b for a, b in sizes)
    return differing <= (growing_axes if len(value.shape) > 2 else 0)


def last_step(output: ir.Value, is_float: Callable[[str], bool]) -> tuple[ir.Node | None, bool]:
    """The last node that computes an output's values, and whether their axes change after it."""
    node, moved = output.producer(), False
    while node is not None and (source := node.inputs[0] if node.inputs else None) is not None:
        keeps_kind = is_op(node, "Cast") and is_float(name_of(source)) == is_float(name_of(output))
        if not (keeps_kind or role(node) is Role.RESHAPE or is_op(node, "Transpose")):
            break
        node, moved = source.producer(), moved or not is_op(node, "Identity", "Cast")
    return node, moved


class _Walk:
    """Traces which tensors depend on picks and suppression, and walks back from an output."""

    def __init__(self, model: ir.Model, is_float: Callable[[str], bool]) -> None:
        self._is_float, self._opset = is_float, model.opset_imports.get("", 0)
        self._computed: set[ir.Value] = set()
        """The values downstream of a layer, or of a float input if the model has no layers."""
        self.suppressed: set[ir.Value] = set()
        self._picked: set[ir.Value] = set()
        """The values that a TopK, an ArgMax or the like has picked, with no further layer since."""
        self.ordered: dict[ir.Value, set[str]] = {}
        """The values that depend on what TopK nodes picked, with the names of those nodes'
        indices."""
        if not any(map(multiplies, model.graph)):
            self._computed.update(v for v in model.graph.inputs if is_float(name_of(v)))
        for node in (node for node in model.graph if not is_op(node, "Shape", "Size")):
            read = reads(node)
            computed = [value for value in read if value in self._computed]
            is_layer = multiplies(node) or role(node) is Role.RECURRENT or is_embedding(node)
            self._computed.update(writes(node) if computed or is_layer else ())
            if is_op(node, _NMS) or not self.suppressed.isdisjoint(read):
                self.suppressed.update(writes(node))
            picks = bool(computed) and is_op(
                node, "TopK", "NonZero", "Compress", "ArgMax", "ArgMin"
            )
            if picks or not (self._picked.isdisjoint(read) or self._mixes(node)):
                self._picked.update(writes(node))
            orders = {name for value in read for name in self.ordered.get(value, ())}
            if computed and is_op(node, "TopK"):
                orders.add(name_of(node.outputs[1]))
            if orders:
                self.ordered |= dict.fromkeys(writes(node), orders)

    def ahead_of(self, output: ir.Value) -> Iterator[Deciding]:
        """The tensors that decide one output."""
        pending: list[tuple[ir.Value, ir.Node | None]] = [(output, None)]
        done: set[ir.Value] = set()
        while pending:
            value, reader = pending.pop(0)
            node = value.producer()
            if value in done or (reader is not None and value not in self._computed):
                continue
            done.add(value)
            is_open = value in self._picked or value in self.suppressed
            if self._is_float(name_of(value)) and not is_open:
                plain = output in self.suppressed
                yield Deciding(name_of(value)) if plain else self._scores(value, reader)
            elif node is not None and not is_op(node, "Shape", "Size"):
                pending += [(source, node) for source in reads(node)]

    def _mixes(self, node: ir.Node) -> bool:
        """Whether a node computes with what was picked, as the experts after a router do."""
        operands = [value for _, value in data_inputs(node) if value in self._computed]
        floats = [value for value in operands if self._is_float(name_of(value))]
        return multiplies(node) or (len(floats) > 1 and role(node) is not Role.JOIN)

    def _scores(self, value: ir.Value, reader: ir.Node | None) -> Deciding:
        """Describe `value` as a deciding tensor, or the logits before its Softmax or Sigmoid."""
        found = Deciding(name_of(value))
        if reader is not None and is_op(reader, "ArgMax", "TopK"):
            axis = reader.attributes.get_int("axis", 0 if is_op(reader, "ArgMax") else -1)
            keeps = is_op(reader, "TopK") and _is_used(reader.outputs[0])
            highest = bool(reader.attributes.get_int("largest", 1))
            found = Deciding(found.name, highest, axis, centred=not keeps)
        elif re.search("logit|ctc", found.name, re.IGNORECASE):
            found = Deciding(found.name, scores=True, centred=True)
        node, moved = last_step(value, self._is_float)
        if node is None or not is_op(node, "Softmax", "LogSoftmax", "Sigmoid"):
            return found
        logits = name_of(node.inputs[0])
        if is_op(node, "Sigmoid"):
            return Deciding(logits) if moved else replace(found, name=logits, centred=False)
        axis = node.attributes.get_int("axis", -1 if self._opset >= 13 else 1)
        return Deciding(logits, True, axis, centred=True, flattens=self._opset < 13)


def _is_used(value: ir.Value) -> bool:
    return value.is_graph_output() or bool(value.uses())
