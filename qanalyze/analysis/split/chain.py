"""A model as one session between each two cuts, so that a run can start at any cut."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx_ir as ir

from qanalyze.execute.program import Program
from qanalyze.execute.runtime import CPU, Runtime
from qanalyze.rewrite.cut import Cut

Values = dict[str, Any]


def clock_for(runtime: Runtime) -> Callable[[], float]:
    """Where a session runs on the calling thread, that thread's time, which load does not blur."""
    on_this_thread = runtime.provider == CPU and runtime.threads in (None, 1)
    return time.thread_time if on_this_thread else time.perf_counter


class Chain:
    """Link i leads up to cut i, and the last link to the outputs."""

    def __init__(
        self, model: ir.Model, runtime: Runtime, cuts: Sequence[Cut], outputs: Sequence[str]
    ) -> None:
        program = Program(model, runtime)
        program.fold(outputs)
        ends = [
            *(cut.crossing for cut in cuts),
            [value.name or "" for value in model.graph.outputs],
        ]
        self._links = [program.extend(names, outputs) for names in ends]
        self._constants = program.constants
        self.random = any(link.random for link in self._links if link is not None)
        self._needed: list[set[str]] = []
        needed = set(outputs)
        for link, names in zip(reversed(self._links), reversed(ends), strict=True):
            self._needed.insert(0, needed | set(names))
            needed = self._needed[0] | set(link.inputs if link else ())

    def __len__(self) -> int:
        return len(self._links)

    def start(self, feed: Mapping[str, Any]) -> Values:
        """The values ahead of the first link."""
        return {**self._constants, **feed}

    def advance(self, index: int, values: Values) -> Values:
        """Run link `index`, and keep only what is still needed."""
        link = self._links[index]
        if link is not None:
            link.rewind()  # every run from every cut then sees the same random draws
            values = values | link.run(values)
        return {name: value for name, value in values.items() if name in self._needed[index]}

    def finish(self, cut: int, values: Values) -> Values:
        """Run all that lies behind a cut."""
        for index in range(cut + 1, len(self)):
            values = self.advance(index, values)
        return values
