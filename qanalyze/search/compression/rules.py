"""Giving each weight the codebook that a rule asks for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from qanalyze.context.model import ModelContext
from qanalyze.graph.external import release
from qanalyze.search.compression.choice import NO_SHRINK, TensorChoice, choose_by_rule
from qanalyze.search.compression.model import CompressedModel
from qanalyze.search.compression.plan import CompressionPlan
from qanalyze.search.compression.request import CompressionRequest
from qanalyze.search.compression.weights import Weight
from qanalyze.search.compression.workers import each

_FIT_BYTES = 6  # of scratch memory for each element: the sorted copy, the indices and the flags


def plan_by_rule(
    context: ModelContext,
    source: ir.Model,
    weights: Sequence[Weight],
    request: CompressionRequest,
    outputs: Sequence[str],
) -> CompressionPlan:
    samples = context.data.samples if outputs else 0

    def choose(weight: Weight) -> TensorChoice:
        choice = choose_by_rule(weight, request)
        release(weight.array)
        return choice

    chosen = each(
        choose,
        weights,
        "Fitting codebooks",
        context.runtime.workers,
        [_FIT_BYTES * weight.array.size for weight in weights],
    )
    choices = {weight.name: choice for weight, choice in zip(weights, chosen, strict=True)}
    coded = {name: choice.fit.coded for name, choice in choices.items() if choice.fit}
    compressed = CompressedModel(source, coded, request.archive)
    if coded and not request.force and compressed.size >= context.loaded.size:
        # The look-up tables that all decoders share can outweigh what tiny tensors save.
        untouched = CompressedModel(source, {}, request.archive)
        if untouched.size <= compressed.size:
            compressed = untouched
            choices |= {n: replace(choices[n], fit=None, skipped=NO_SHRINK) for n in coded}
    evaluation = compressed.measure(context, outputs, context.data) if outputs else None
    return CompressionPlan(
        choices=choices, compressed=compressed, evaluation=evaluation, samples=samples
    )
