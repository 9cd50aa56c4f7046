"""`compress_weights`: replace a model's weights by codebooks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Unpack

import onnx_ir as ir

from qanalyze.analysis.compress.build import Build
from qanalyze.analysis.compress.choice import NO_SHRINK, Choice, choose_by_rule, tensor_row
from qanalyze.analysis.compress.plan import Plan
from qanalyze.analysis.compress.request import Request
from qanalyze.analysis.compress.result import CompressResult
from qanalyze.analysis.compress.weights import Weight, find_weights
from qanalyze.analysis.compress.workers import each
from qanalyze.analysis.conversion import check_conversion
from qanalyze.analysis.outputs import worst_qsnr
from qanalyze.analysis.subject import RunOptions, Subject
from qanalyze.codecs.fitting import FitOptions, Sparse
from qanalyze.data import DataSource
from qanalyze.errors import ModelError, OptionError
from qanalyze.graph.external import release
from qanalyze.graph.load import ModelSource
from qanalyze.graph.names import as_list
from qanalyze.rewrite.opset import opset_of
from qanalyze.rewrite.packed.model import packed_values
from qanalyze.rewrite.prepare import inline_functions

_FIT_BYTES = 6  # of scratch memory for each element: the sorted copy, the indices and the flags


def compress_weights(
    model: ModelSource,
    data: DataSource = None,
    *,
    bits: int | None = None,
    min_qsnr: float | None = None,
    auto: bool = False,
    max_size: int | float | str | None = None,
    min_output_qsnr: float | None = None,
    force: bool = False,
    sparse: Sparse = "auto",
    threshold: float = 0.0,
    table_bits: int | None = None,
    include: str | Sequence[str] | None = None,
    exclude: str | Sequence[str] | None = None,
    output: str | Sequence[str] | None = None,
    archive: bool = False,
    **options: Unpack[RunOptions],
) -> CompressResult:
    """Store a model's weights as k-means codebooks, in standard ONNX or in a .qnz archive.

    Each tensor gets `bits` bits, the fewest bytes that reach `min_qsnr` (the default, at 30 dB),
    or the levels that `auto` finds. Or give a budget for the whole model, `max_size` or
    `min_output_qsnr`, and the bits go where `data` shows that they matter. With `archive`, sizes
    are those of the .qnz file. Nothing is written until `.save(path)`.
    """
    request = Request(
        bits=bits,
        min_qsnr=min_qsnr,
        auto=auto,
        force=force,
        max_size=max_size,
        min_output_qsnr=min_output_qsnr,
        archive=archive,
        fit=FitOptions(sparse, 32 if table_bits is None else table_bits, threshold),
        free_tables=table_bits is None,
    )
    if data is None and (min_output_qsnr is not None or output):
        flag = "--output" if min_output_qsnr is None else "--min-output-qsnr"
        raise OptionError(f"{flag} measures the model's output, so it needs samples. Pass --data.")
    subject = Subject(model, data, options)
    source = _source(subject)
    weights = find_weights(source, include, exclude, force)
    outputs = subject.outputs(output) if subject.has_data else []
    open_weights = [weight for weight in weights if weight.skipped is None]
    if request.has_budget:
        from qanalyze.analysis.compress.budget.search import plan_budget

        plan = plan_budget(subject, source, open_weights, request, outputs)
    else:
        plan = _plan_by_rule(subject, source, open_weights, request, outputs)
    build = plan.build
    rows = [
        tensor_row(w, plan.choices.get(w.name, Choice(skipped=w.skipped)), build.sizes.get(w.name))
        for w in weights
    ]
    return CompressResult(
        bytes_before=subject.loaded.size,
        bytes_after=build.size,
        format="qnz" if archive else "onnx",
        samples=plan.samples,
        search_samples=plan.search_samples,
        output_qsnr=worst_qsnr(plan.outputs),
        missed=plan.missed,
        outputs=plan.outputs,
        tensors=rows,
        curve=plan.curve,
        curve_of=plan.curve_of,
        _model=build.model,
        _archive=build.archive,
        **subject.common(
            [*plan.notes, *_notes(subject, build, weights)],
            bits=bits,
            min_qsnr=request.floor,
            auto=auto,
            max_size=plan.max_size,
            min_output_qsnr=min_output_qsnr,
            force=force,
            sparse=sparse,
            threshold=threshold,
            table_bits=table_bits if request.has_budget else request.fit.table_bits,
            include=as_list(include),
            exclude=as_list(exclude),
            output=as_list(output),
            archive=archive,
        ),
    )


def _source(subject: Subject) -> ir.Model:
    """The user's graph, changed as little as reaching all its weights allows."""
    if packed_values(subject.loaded.model):
        raise ModelError(
            f"{subject.loaded.name} is already compressed. Pass the original model, or run "
            "`qanalyze decompress` first."
        )
    source = subject.loaded.model.clone()
    inline_functions(source)
    subject.require_float(source)
    return source


def _plan_by_rule(
    subject: Subject,
    source: ir.Model,
    weights: Sequence[Weight],
    request: Request,
    outputs: Sequence[str],
) -> Plan:
    samples = subject.data.samples if outputs else 0

    def choose(weight: Weight) -> Choice:
        choice = choose_by_rule(weight, request)
        release(weight.array)
        return choice

    chosen = each(
        choose,
        weights,
        "Fitting codebooks",
        subject.runtime.workers,
        [_FIT_BYTES * weight.array.size for weight in weights],
    )
    choices = {weight.name: choice for weight, choice in zip(weights, chosen, strict=True)}
    coded = {name: choice.fit.coded for name, choice in choices.items() if choice.fit}
    build = Build(source, coded, request.archive)
    if coded and not request.force and build.size >= subject.loaded.size:
        # The look-up tables that all decoders share can outweigh what tiny tensors save.
        untouched = Build(source, {}, request.archive)
        if untouched.size <= build.size:
            build = untouched
            choices |= {n: replace(choices[n], fit=None, skipped=NO_SHRINK) for n in coded}
    rows, notes = build.measure(subject, outputs, subject.data) if outputs else ([], [])
    return Plan(choices=choices, build=build, outputs=rows, samples=samples, notes=notes)


def _notes(subject: Subject, build: Build, weights: Sequence[Weight]) -> list[str]:
    notes = []
    if not weights:
        notes.append("There is nothing to compress: the model has no float weights.")
    elif not build.coded:
        notes.append("There is nothing to compress: every tensor stays as it is.")
    if build.opset != opset_of(build.source):
        note = check_conversion(subject, build.source, build.converted)
        notes += [] if build.as_archive else [note]
    return notes
