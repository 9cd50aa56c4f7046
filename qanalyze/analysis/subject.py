"""A model with its data and runtime: where every analysis that runs a model starts."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import fields
from functools import cached_property
from pathlib import Path
from typing import Any, TypedDict

import onnx_ir as ir

from qanalyze.analysis.result import Skipped
from qanalyze.data import DataOptions, Dataset, DataSource, open_data
from qanalyze.errors import DataError, ModelError, OptionError, suggest
from qanalyze.execute.frame import choose_mask
from qanalyze.execute.program import Reference
from qanalyze.execute.runtime import CPU, Runtime
from qanalyze.execute.segment import Segment
from qanalyze.files import PathLike
from qanalyze.graph.inputs import Feed, input_specs
from qanalyze.graph.load import LoadedModel, ModelSource, load_model
from qanalyze.graph.names import select
from qanalyze.graph.traverse import all_nodes, name_of
from qanalyze.graph.weights import quantized_nodes
from qanalyze.records import python_number, to_plain
from qanalyze.rewrite.branches import find_branches, inline_branches
from qanalyze.rewrite.packed.archive import is_archive, load_archive
from qanalyze.rewrite.prepare import prepare

RANDOM_NOTE = (
    "The inputs are seeded random numbers, so the figures are only a rough guide. "
    "Pass real samples with --data."
)


class RunOptions(TypedDict, total=False):
    """The keywords of every function that runs a model on data."""

    samples: int | None
    batch_size: int | None
    seed: int
    shape: Mapping[str, Sequence[int] | str] | str | Sequence[str] | None
    resize: str | None
    pixel_scale: float | None
    mean: float | Sequence[float] | str | None
    std: float | Sequence[float] | str | None
    bgr: bool
    mask: str | None
    provider: str | None
    threads: int | None
    custom_ops: PathLike | Sequence[PathLike] | None


def check_keywords(given: Mapping[str, Any], *known: type) -> None:
    """Refuse a keyword that none of the `known` TypedDicts has."""
    names = [name for kind in known for name in kind.__annotations__]
    for key in given:
        if key not in names:
            raise OptionError(f"there is no option {key!r}. {suggest(key, names)}")


def read_model(source: ModelSource) -> LoadedModel:
    """Read a model in any form that the commands take."""
    return load_archive(source)[0] if is_archive(source) else load_model(source)


def tensor_of(output: ir.Value) -> str:
    """An output's name; for a classifier's map of scores, that of the tensor behind it."""
    node = output.producer()
    return name_of(node.inputs[0] if node is not None and node.op_type == "ZipMap" else output)


class Subject:
    """The float model under study. Each part is made when it is first asked for."""

    def __init__(
        self,
        model: ModelSource,
        data: DataSource = None,
        options: RunOptions | None = None,
        *,
        calib: DataSource = None,
    ) -> None:
        given = {key: python_number(item) for key, item in (options or {}).items()}
        check_keywords(given, RunOptions)
        libraries = given.get("custom_ops") or ()
        libraries = [libraries] if isinstance(libraries, str | os.PathLike) else libraries
        self.runtime = Runtime(
            given.get("provider") or CPU, given.get("threads"), tuple(map(os.fspath, libraries))
        )
        names = {field.name for field in fields(DataOptions)}
        self.options = DataOptions(**{key: given[key] for key in given if key in names})
        self.loaded = read_model(model)
        self.inputs = input_specs(self.loaded.model)
        self.mask = choose_mask(given.get("mask"), self.inputs)
        """The input that marks padding."""
        self.has_data = data is not None or calib is not None
        self._sources = (calib if data is None else data, None if data is None else calib)

    def require_float(self, model: ir.Model | None = None) -> None:
        """Refuse a model that is quantized already, judging by `nested` or the form given."""
        if found := quantized_nodes((model or self.nested).graph):
            raise ModelError(
                f"{self.loaded.name} is already quantized: it has the node {found[0]!r}. Pass the "
                f"float model, or run `qanalyze compare FLOAT.onnx {self.loaded.name}`."
            )

    @cached_property
    def data(self) -> Dataset:
        """What is measured."""
        return self._open(self._sources[0])

    @cached_property
    def calib(self) -> Dataset:
        """What sets ranges; the very same object as `data` unless it was given apart."""
        source = self._sources[1]
        if source is None or source is self._sources[0]:
            return self.data
        return self._open(source)

    @cached_property
    def nested(self) -> ir.Model:
        """The prepared model, with its control flow. Written models derive from this one."""
        return prepare(self.loaded.model, self.runtime)

    def probe(self) -> Feed:
        """One feed to try a model on. Without data it is random, and no result mentions that."""
        data = self.calib if self.has_data else self._open(None)
        return next(iter(data)).feed

    @property
    def has_branches(self) -> bool:
        """Whether the data decides which nodes run."""
        return any(node.op_type == "If" for node in self.nested.graph)

    @cached_property
    def branches(self) -> dict[str, bool]:
        """The Ifs that take one branch on all the data."""
        if not self.has_branches:
            return {}
        datasets = dict.fromkeys([self.data, self.calib])
        return find_branches(self.nested, list(datasets), self.runtime)

    @cached_property
    def flat(self) -> ir.Model:
        """`nested` with those branches inlined. Its nodes are the ones that get rows."""
        return inline_branches(self.nested, self.branches)

    @cached_property
    def reference(self) -> Reference:
        """`flat`, cut into segments for a walk."""
        return Reference(self.flat, self.runtime)

    def outputs(self, patterns: str | Sequence[str] | None = None) -> list[str]:
        """The tensors that stand for the model: its outputs, or those that `--output` picks."""
        if not patterns:
            return list(dict.fromkeys(map(tensor_of, self.nested.graph.outputs)))
        known = list(self.reference.stage)
        own = self.outputs()
        return select(patterns, [*own, *known], "--output", "output or tensor")

    def unreached(self) -> list[Skipped]:
        """The nodes in loop bodies and in branches that were not inlined."""
        top = {name_of(node) for node in self.flat.graph}
        held = {
            name_of(inner): f"inside the {node.op_type} {node.name!r}, which is measured as a whole"
            for node in self.flat.graph
            for inner in all_nodes([node])
        }
        untaken = "not needed by the branches that this data takes"
        return [
            Skipped(name=name, reason=held.get(name, untaken))
            for name in map(name_of, all_nodes(self.nested.graph))
            if name not in top and name not in self.branches
        ]

    def common(self, notes: Sequence[str] = (), **settings: Any) -> dict[str, Any]:
        """The fields that every result has, for its constructor. Call it after the work."""
        used = list(dict.fromkeys(vars(self)[k] for k in ("data", "calib") if k in vars(self)))
        told = [RANDOM_NOTE] if any(dataset.random for dataset in used) else []
        told += [note for dataset in used for note in dataset.notes]
        own = {
            "model": self.loaded.name,
            "data": used[0].description if used else None,
            "calib": used[1].description if len(used) > 1 else None,
            "random_inputs": any(dataset.random for dataset in used),
            **to_plain(self.options),
            "mask": self.mask,
            "provider": self.runtime.provider,
            "threads": self.runtime.threads,
            "custom_ops": [Path(library).name for library in self.runtime.custom_ops],
        }
        return {
            "settings": to_plain(own | settings),
            "environment": self.runtime.describe(),
            "notes": list(dict.fromkeys([*told, *notes])),
            "_inputs": (*self.loaded.files, *(file for d in used for file in d.files)),
        }

    def _open(self, source: DataSource) -> Dataset:
        return open_data(source, self.inputs, self.options, self._accepts)

    def _accepts(self, feed: Feed) -> str | None:
        try:
            self._whole.run(feed)
        except DataError as error:
            return str(error)
        return None

    @cached_property
    def _whole(self) -> Segment:
        return Segment.of_model(self.nested, self.runtime)
