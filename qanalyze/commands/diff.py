"""`diff`: comparing two saved sets of tensors name by name, or a device's with its model."""

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, cast

from qanalyze.commands.common.device_check import DeviceCheck
from qanalyze.commands.declare import declared, flag_of
from qanalyze.commands.options import DiffOptions, RunOptions
from qanalyze.context.model import ModelContext
from qanalyze.data import LazyArray, open_arrays
from qanalyze.data.arrays import NamedArrays, Tensors, is_archive
from qanalyze.data.dumps.dump import Dump, TensorFile
from qanalyze.data.dumps.opening import has_suffix, is_array_folder, open_vendor_dump
from qanalyze.data.dumps.polygraphy import is_polygraphy, read_iterations
from qanalyze.data.dumps.spelling import partners
from qanalyze.data.fit import is_float
from qanalyze.data.folders import short_name
from qanalyze.errors import OptionError, listing
from qanalyze.evaluate.nodes.tensor_pair import TensorPair, sentinels_in
from qanalyze.execute.litert_dump import run_tflite
from qanalyze.graph.names import as_list, select
from qanalyze.matching.device.without_model import JoinedRuns
from qanalyze.metrics.figures import Array
from qanalyze.progress import track
from qanalyze.results.diff import DiffResult, DiffRow, first_wrong, passes_gate

_BLOCK_ELEMENTS = 1 << 20
_BLOCK_ROWS = 256
_VECTOR_ELEMENTS = 1 << 24


def run(a: Tensors, b: Tensors | None, options: DiffOptions) -> DiffResult:
    """Compare `b` with `a`. With a model, `a` alone is the device's tensors."""
    include, axis, fail_below = options["include"], options["axis"], options["fail_below"]
    if axis is not None and not isinstance(axis, int):
        raise OptionError(f"--axis is {axis!r}. Give a whole number, such as 1 or -1.")
    if any(has_suffix(source, ".onnx") for source in (a, b)):
        raise OptionError(
            "diff compares saved tensors. Give the model as --model, or use `qanalyze compare` "
            "for two models."
        )
    if options["model"] is not None:
        result = _with_model(None, a, options) if b is None else _with_model(a, b, options)
    elif b is None:
        raise OptionError("diff needs two sets of tensors, or one and its --model. Add either.")
    else:
        result = _without_model(a, b, options)
    rows, notes = result.tensors, list(result.notes)
    flat = [row.name for row in rows if row.qsnr is not None and row.slices is None]
    if axis is not None and flat:
        notes.append(f"No slices for {listing(flat, 3)}, which have no axis {axis}.")
    chosen = {"include": as_list(include), "axis": axis, "fail_below": fail_below}
    return replace(
        result,
        first_wrong=first_wrong(rows),
        target_met=passes_gate(rows, fail_below),
        settings=result.settings | chosen,
        notes=notes,
    )


def _with_model(a: Tensors | None, b: Tensors, options: DiffOptions) -> DiffResult:
    model, data = options["model"], options["data"]
    assert model is not None
    read: list[Path] = []
    if isinstance(data, str | os.PathLike) and is_polygraphy(Path(data)):
        read, data = [Path(data)], read_iterations([Path(data)])
    # A device's samples are the first of the data, in their order.
    context = ModelContext(model, data, {**options, "keep_first": True})
    feeds = partial(_feeds_of, context) if context.has_data else None
    *reference, device = _open_dumps([b] if a is None else [a, b], feeds, options["samples"])
    check = DeviceCheck(context, reference[0] if reference else None, device)
    rows = check.rows(options["axis"])
    if include := options["include"]:
        names = [name for row in rows for name in (row.name, row.node) if name]
        wanted = set(select(include, names, "--include", "tensor or node"))
        rows = [row for row in rows if row.name in wanted or row.node in wanted]
    dumps = [*reference, device]
    fields = context.result_fields(
        [*(note for dump in dumps for note in dump.notes), *check.notes],
        [*read, *(file for dump in dumps for file in dump.files)],
        a=context.loaded.name if a is None else _label(a, "A"),
        b=_label(b, "B"),
    )
    skipped = [] if include else check.skipped
    return DiffResult(tensors=rows, samples=check.samples, skipped=skipped, **fields)


def _open_dumps(
    sources: Sequence[Tensors], samples: Callable[[], Dump] | None, limit: int | None
) -> list[Dump]:
    """A .tflite file runs on the `samples`, or else on the inputs that the other side holds."""
    opened = [None if has_suffix(source, ".tflite") else _open_dump(source) for source in sources]
    dumps = []
    for source, dump in zip(sources, opened, strict=True):
        if dump is None:
            inputs = samples() if samples else next(filter(None, opened), Dump({}))
            dumps.append(run_tflite(Path(cast(str, source)), inputs, limit))
        else:
            dumps.append(dump)
    return dumps


def _open_dump(source: Tensors) -> Dump:
    return open_vendor_dump(source) or Dump.of_arrays(open_arrays(source))


def _feeds_of(context: ModelContext) -> Dump:
    runs = {
        f"batch {index}": {name: TensorFile.of(values) for name, values in batch.feed.items()}
        for index, batch in enumerate(context.data)
    }
    return Dump.of_runs(runs)


def _without_model(a: Tensors, b: Tensors, options: DiffOptions) -> DiffResult:
    given: Mapping[str, Any] = options
    has_tflite = any(has_suffix(source, ".tflite") for source in (a, b))
    for key in ("data", *declared(RunOptions)):
        is_used = has_tflite and key in ("data", "samples")
        if not is_used and given[key] is not None and given[key] is not False and key != "seed":
            raise OptionError(f"{flag_of(key)} is for running a model. Name that with --model.")
    if has_tflite:
        samples = None if given["data"] is None else partial(_open_dump, given["data"])
        dumps: list[Dump | None] = [*_open_dumps([a, b], samples, options["samples"])]
    elif is_array_folder(a) and is_array_folder(b):  # their files' names pair as they are
        dumps = [None, None]
    else:
        dumps = [open_vendor_dump(a), open_vendor_dump(b)]
    plain_b = open_arrays(b) if dumps[1] is None else None
    in_a = open_arrays(a) if dumps[0] is None else JoinedRuns(dumps[0], plain_b or {}).arrays()
    joined_b = JoinedRuns(dumps[1] or Dump({}), in_a)
    in_b = joined_b.arrays() if plain_b is None else plain_b
    rows = _rows(in_a, in_b, options, is_unnamed=_is_unnamed(a) or _is_unnamed(b))
    notes = [*in_a.notes, *in_b.notes]
    if respelt := [f"{row.name!r} with {row.name_b!r}" for row in rows if row.name_b]:
        more = f", and {len(respelt) - 1} more in that way" if len(respelt) > 1 else ""
        notes.append(f"Paired {respelt[0]}{more}.")
    return DiffResult(
        tensors=[replace(r, layout=joined_b.layouts.get(r.name_b or r.name)) for r in rows],
        settings={"a": _label(a, "A"), "b": _label(b, "B")},
        notes=notes,
        _inputs=(*in_a.files, *in_b.files),
    )


def _rows(
    in_a: NamedArrays, in_b: NamedArrays, options: DiffOptions, *, is_unnamed: bool
) -> list[DiffRow]:
    """A row for every name of either set."""
    if len(in_a) == len(in_b) == 1 and is_unnamed:
        pairs = dict(zip(in_a, in_b, strict=True))
    else:
        pairs = partners(in_a, in_b)
    taken, include = set(pairs.values()), options["include"]
    names = [*in_a, *(name for name in in_b if name not in taken)]
    names = select(include, names, "--include", "tensor") if include else names
    return [
        _row(name, in_a[name], pairs[name], in_b[pairs[name]], options["axis"])
        if name in pairs
        else _lone(name, in_a[name] if name in in_a else in_b[name], name in in_a)
        for name in track(names, "Comparing")
    ]


def _label(source: Tensors, otherwise: str) -> str:
    return short_name(Path(source)) if isinstance(source, str | os.PathLike) else otherwise


def _is_unnamed(source: Tensors) -> bool:
    if isinstance(source, str | os.PathLike):
        return Path(source).is_file() and not is_archive(Path(source))
    return not isinstance(source, Mapping)


def _lone(name: str, array: LazyArray, in_a: bool) -> DiffRow:
    side: Literal["a", "b"] = "a" if in_a else "b"
    known: dict[str, Any] = {f"shape_{side}": list(array.shape), f"dtype_{side}": array.dtype.name}
    return DiffRow(name=name, only_in=side, not_comparable=f"only in {side.upper()}", **known)


def _row(name: str, x: LazyArray, other: str, y: LazyArray, axis: int | None) -> DiffRow:
    known: dict[str, Any] = {
        "name": name,
        "name_b": None if other == name else other,
        "shape_a": list(x.shape),
        "shape_b": list(y.shape),
        "dtype_a": x.dtype.name,
        "dtype_b": y.dtype.name,
    }
    if x.shape != y.shape:
        reason = f"shapes differ: {list(x.shape)} and {list(y.shape)}"
        return DiffRow(**known, not_comparable=reason)
    if not all(side.dtype.kind in "biu" or is_float(side.dtype) for side in (x, y)):
        return DiffRow(**known, not_comparable="not real numbers")
    pair, sentinels = TensorPair(x.shape, axis), sentinels_in(_blocks(x))
    for block_a, block_b in zip(_blocks(x), _blocks(y), strict=True):
        pair.add(block_a, block_b, sentinels)
    return DiffRow(**known, **pair.fields())


def _blocks(array: LazyArray) -> Iterator[Array]:
    if array.size == 0:
        return iter(())
    if len(array.shape) < 2:
        return array.blocks(_VECTOR_ELEMENTS)
    return array.blocks(min(max(1, _BLOCK_ELEMENTS // math.prod(array.shape[1:])), _BLOCK_ROWS))
