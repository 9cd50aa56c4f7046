"""A result, indexed for the rules that look for causes, and what such a rule reports."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from qanalyze.metrics.figures import qsnr_of
from qanalyze.results.findings import NO_EDIT, RecipeEdit
from qanalyze.results.stats import NodeRow, QuantizerRow, StatsResult

POOR = 35.0
"""In dB. A sound 8-bit node stays above this, so only a worse one needs explaining."""


def noise(qsnr: float | None) -> float:
    """The error's power over the signal's. At 1 all is lost, and more error is no worse."""
    return 0.0 if qsnr is None or math.isnan(qsnr) else 10 ** (-max(qsnr, 0) / 10)


def decibels(share: float) -> float:
    """The QSNR of this much noise."""
    return qsnr_of(1, share)


def peak(low: float | None, high: float | None) -> float:
    """The largest magnitude in a range."""
    return max(abs(low or 0), abs(high or 0))


@dataclass(frozen=True)
class Remedy:
    """What helps, besides keeping nodes in float."""

    advice: str
    """An instruction, without its full stop."""
    edit: RecipeEdit = NO_EDIT
    """The change to our own recipe that carries it out."""
    ort_option: str = ""
    """The same in onnxruntime's quantizer."""
    first: bool = True
    """List it before the fix that keeps the nodes in float."""
    forms: Sequence[str] = ("QDQ", "QOperator")
    """Those of another tool's model to which `ort_option` applies."""
    keeps_scheme: bool = False
    """For a whole alternative: it reaches the same formats in another way."""


INTEGER_FORMS = ("QDQ", "QOperator", "dynamic")
WIDE_ACTIVATIONS = Remedy(
    "use 16-bit activations",
    RecipeEdit(activation_bits=16),
    "activation_type=QuantType.QUInt16",
    first=False,
    forms=["QDQ"],
)


@dataclass(frozen=True)
class Symptom:
    """One place where a cause shows."""

    nodes: Sequence[str]
    harm: float
    """An estimate of the noise that it brings to the output."""
    evidence: str
    remedies: Sequence[Remedy] = ()
    sources: Sequence[str] | None = None
    """The nodes to keep in float, if they are not `nodes`."""
    tensor: str | None = None
    """The one whose quantizer is at fault."""

    @property
    def exclude(self) -> Sequence[str]:
        """The nodes to keep in float."""
        return self.nodes if self.sources is None else self.sources


class ErrorProfile:
    """The figures of one `stats` or `compare`."""

    def __init__(self, result: StatsResult, data: str | None = None) -> None:
        """`data` is the path that the user gave for it."""
        self.result, self.settings, self.data = result, result.settings, data
        forms = result.coverage.form.split(" and ") if result.coverage else ["QDQ"]
        self.form = forms[0]
        self.is_measured = result.has_harm
        self.is_ours = "other" not in result.settings
        worst_last = sorted(result.nodes, key=lambda row: noise(row.qsnr))
        self.rows = {row.name: row for row in worst_last}
        """By name. A node with several outputs has the row of its worst."""
        self.producers = {row.tensor: row for row in result.nodes}

    @cached_property
    def quantizers(self) -> list[QuantizerRow]:
        """The quantizers that saw values. Those that round the same values count as one."""
        found: dict[tuple[object, ...], QuantizerRow] = {}
        for row in self.result.quantizers:
            if row.qsnr is not None and row.nodes:
                key = (row.format, row.scale, row.min, row.max, f"{row.rms:.6g}")
                first = found.get(key, row)
                found[key] = replace(first, nodes=list(dict.fromkeys(first.nodes + row.nodes)))
        return list(found.values())

    def inputs(self, row: NodeRow) -> list[NodeRow]:
        """The nearest rows that feed one."""
        return [self.rows[name] for name in row.inputs if name in self.rows]

    def ancestors(self, row: NodeRow, depth: float = math.inf) -> list[NodeRow]:
        """The rows that feed one, at most `depth` steps back."""
        found: dict[str, NodeRow] = {}
        layer = [row]
        while layer and depth > 0:
            new = {r.name: r for last in layer for r in self.inputs(last) if r.name not in found}
            found |= new
            layer, depth = list(new.values()), depth - 1
        return list(found.values())

    def received(self, row: NodeRow, depth: int = 1) -> float:
        """The most noise in a row that feeds this one, at most `depth` steps back."""
        return max((noise(source.qsnr) for source in self.ancestors(row, depth)), default=0)

    def added_by(self, *names: str) -> float:
        """The most noise that one of these nodes adds itself."""
        return max((self._added_by(self.rows[n]) for n in names if n in self.rows), default=0)

    def _added_by(self, row: NodeRow) -> float:
        if row.local_qsnr is not None or row.format is None:
            return noise(row.local_qsnr)
        return max(noise(row.qsnr) - self.received(row), 0)

    def harm(self, name: str) -> float:
        """The noise that a node brings to the output: as measured, or else as the rows suggest."""
        if name not in self.rows:
            return 0.0
        if self.is_measured:
            qsnr = self.rows[name].harm_qsnr
            return 0.0 if qsnr is None else 10 ** (-max(qsnr, -10) / 10)
        return self.added_by(name) * self.gain * self.surviving([name])

    def by_harm(self, names: Iterable[str]) -> list[str]:
        """Each once, the most harmful first."""
        return sorted(dict.fromkeys(names), key=lambda name: -self.harm(name))

    def symptom(
        self, nodes: Sequence[str], added: float, evidence: str, remedies: Sequence[Remedy] = ()
    ) -> Symptom:
        """A symptom whose harm is the part of the noise `added` there that reaches the output."""
        return Symptom(nodes, added * self.gain * self.surviving(nodes), evidence, remedies)

    def surviving(self, names: Iterable[str]) -> float:
        """The share of these nodes' error that later nodes do not damp."""
        return max((self._survival.get(name, 1.0) for name in names), default=1.0)

    @cached_property
    def gain(self) -> float:
        """How many times the output's noise exceeds the undamped noise of all nodes. At least 1."""
        total = sum(self.added_by(name) * self.surviving([name]) for name in self.rows)
        return max(noise(self.result.output_qsnr) / total, 1) if total else 1.0

    @cached_property
    def _survival(self) -> dict[str, float]:
        """No more of a node's error reaches the output than passes the cleanest row on the way."""
        outputs = {row.name for row in self.result.outputs}
        passed: dict[str, float] = {}
        shares = {}
        for row in sorted(self.result.nodes, key=lambda row: -row.step):
            error = 1.0 if row.qsnr is None else noise(row.qsnr)
            left = error if row.tensor in outputs else min(error, passed.get(row.name, error))
            if row is self.rows[row.name]:
                shares[row.name] = left / error if error else 1.0
            for name in row.inputs:
                passed[name] = max(passed.get(name, 0), left)
        return shares
