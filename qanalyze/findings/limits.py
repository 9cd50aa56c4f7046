"""Causes in which a number does not fit its type, or the runtime's kernels."""

import math
from collections.abc import Iterator

from qanalyze.findings.profile import (
    INTEGER_FORMS,
    POOR,
    ErrorProfile,
    Remedy,
    Symptom,
    decibels,
    noise,
    peak,
)
from qanalyze.recipes.formats import FLOAT_TYPES
from qanalyze.results.figures import WeightRow
from qanalyze.results.findings import NO_EDIT, RecipeEdit
from qanalyze.results.stats import NodeRow, QuantizerRow

_GAP, _CHANCE = 3.0, 60.0
"""In dB. Two sound runs round differently: over n values, they may differ by `_CHANCE`/√n more."""
_HARMLESS = 50.0
"""In dB: an optimised run that keeps this much is fine, however good the plain one is."""
_FLUSHED = 0.25
"""The share of a tensor that must round to zero for that to be what harms it."""
_FEW = 8
"""Keeping more layers than this in float is no fix."""
_NARROWEST, _WIDEST = 4, 64
"""In bits: the least for an operand that is worth suggesting, and the most for `--acc-bits`."""
_NOTICEABLE = 0.1
"""Of the noise that the output has anyway."""
_WRAP_NOISE = 4.0
"""A sum that wraps round is off by about twice its own size."""


def float_overflow(profile: ErrorProfile) -> Iterator[Symptom]:
    """A narrow float type gives infinities, or rounds most of a tensor to zero."""
    parts: list[QuantizerRow | WeightRow] = [*profile.quantizers, *profile.result.weights]
    explained = set()
    for part in (part for part in parts if part.format in FLOAT_TYPES):
        kind = FLOAT_TYPES[part.format]
        name = part.tensor if isinstance(part, QuantizerRow) else part.name
        remedy = _wider_float(profile, part.format)
        if part.overflowed and not kind.scaled:
            explained.update(part.nodes)
            if isinstance(part, QuantizerRow):
                name += f" reaches {peak(part.min, part.max):.3g}, and"
            evidence = (
                f"{name} has {part.overflowed:,} values past {kind.largest:.5g}, which "
                f"{part.format} turns into infinities.{_cpu_caveat(profile)}"
            )
            yield Symptom(part.nodes, 1.0, evidence, remedy)
        elif (share := _flush_share(part)) > _FLUSHED and _is_lost(profile, part):
            evidence = f"{part.format} flushes {share:.0%} of {name} to zero.{_cpu_caveat(profile)}"
            added = max(profile.added_by(*part.nodes), noise(part.qsnr))
            yield profile.symptom(part.nodes, added, evidence, remedy)
    for row in profile.rows.values():
        narrow = next((part for part in (row.format or "").split("/") if part in FLOAT_TYPES), None)
        if narrow and row.name not in explained and _breaks_first(profile, row):
            evidence = f"In {narrow}, {row.name} gives {row.nonfinite:,} NaN or infinite values."
            yield Symptom([row.name], 1.0, evidence, _wider_float(profile, narrow))


def bias_saturation(profile: ErrorProfile) -> Iterator[Symptom]:
    """A bias does not fit int32 at the scale s_x·s_w, or fits only at the weight's cost."""
    for weight in profile.result.weights:
        added = profile.added_by(*weight.nodes)
        if weight.bias_saturated and noise(weight.bias_qsnr or 0) > noise(_HARMLESS):
            kept = "" if weight.bias_qsnr is None else f" The bias keeps {weight.bias_qsnr:.1f} dB."
            evidence = (
                f"At the scale that {weight.name} gives it, the bias saturates int32 in "
                f"{weight.bias_saturated:,} of its channels.{kept}"
            )
            remedy = Remedy("use `qanalyze quantize`, which widens such a scale", first=False)
            yield profile.symptom(weight.nodes, added, evidence, [remedy])
        elif weight.widened and noise(weight.qsnr) > noise(_expected_qsnr(weight) - 20):
            added = max(added, _typical_channel(profile, weight))
            if added > noise(POOR):
                evidence = (
                    f"For the bias to fit int32, the scale of {weight.name} had to grow so much "
                    f"that the weight keeps only {weight.qsnr:.1f} dB."
                )
                yield profile.symptom(weight.nodes, added, evidence)


def accumulator_overflow(profile: ErrorProfile) -> Iterator[Symptom]:
    """Integer sums do not fit `--acc-bits`."""
    bits = profile.settings.get("acc_bits")
    rows = [row for row in profile.result.nodes if row.overflow_dot or row.overflow_acc]
    for row in rows:
        amount = max(row.overflow_dot or 0, row.overflow_acc or 0)
        evidence = (
            f"{amount:,} of {max(row.elements, amount):,} sums in {row.name} do not fit {bits} "
            f"bits. It needs {row.acc_bits_needed} on this data, and {row.acc_bits_worst} for any "
            "input. The QSNR shown is onnxruntime's, whose own accumulators have 32 bits."
        )
        harm = min(_WRAP_NOISE * amount / max(row.elements, 1), 1)
        yield Symptom([row.name], harm, evidence, _narrower_sums(profile, rows))


def kernel_saturation(profile: ErrorProfile) -> Iterator[Symptom]:
    """Pairs of signed weights overflow the 16-bit sums of x86 kernels without VNNI."""
    rows = [row for row in profile.rows.values() if noise(row.saturation_qsnr)]
    harms = {
        row.name: noise(row.saturation_qsnr) * profile.gain * profile.surviving([row.name])
        for row in rows
    }
    output, total = noise(profile.result.output_qsnr), sum(harms.values())
    if total < max(noise(_HARMLESS), _NOTICEABLE * output):
        return
    narrow = Remedy(
        "use 7-bit weights", RecipeEdit(weight_bits=7), "reduce_range=True", forms=INTEGER_FORMS
    )
    for row in rows:
        evidence = (
            f"On x86 without VNNI, pairs of products in {row.name} saturate 16 bits, which leaves "
            f"its sums {row.saturation_qsnr:.1f} dB. Such places would bring the output to about "
            f"{decibels(min(total + (0 if _saturates(profile) else output), 1)):.0f} dB there."
        )
        yield Symptom([row.name], harms[row.name], evidence, [_unsigned(profile), narrow])


def _saturates(profile: ErrorProfile) -> bool:
    flags = profile.result.environment.get("cpu_flags") or ()
    return "avx2" in flags and not any("vnni" in flag for flag in flags)


def _unsigned(profile: ErrorProfile) -> Remedy:
    keywords = "weight_type=QuantType.QUInt8"
    keywords += "" if profile.form == "dynamic" else ", activation_type=QuantType.QUInt8"
    return Remedy(
        "store unsigned integers", RecipeEdit(storage="unsigned"), keywords, forms=INTEGER_FORMS
    )


def runtime_gap(profile: ErrorProfile) -> Iterator[Symptom]:
    """The model is much worse, or fails, under onnxruntime's default optimisations."""
    if _saturates(profile) and any(kernel_saturation(profile)):
        return
    rows = [row for row in profile.rows.values() if row.format]
    products = [row for row in rows if row.op in ("Conv", "ConvTranspose", "Gemm", "MatMul")]
    for output in profile.result.outputs:
        plain, fast = output.qsnr, output.qsnr_optimized
        gap = _GAP + _CHANCE / math.sqrt(max(output.elements, 1))
        if plain is None or (fast is not None and not fast < min(plain - gap, _HARMLESS)):
            continue
        outcome = "the model fails" if fast is None else f"it has {fast:.1f} dB"
        evidence = (
            f"{output.name} has {plain:.1f} dB unoptimised, but with onnxruntime's default "
            f"optimisations {outcome}."
        )
        harm = 1.0 if fast is None else (noise(fast) - noise(plain)) / len(profile.result.outputs)
        names = [row.name for row in products or rows]
        remedy = _safer_run(profile, products, fails=fast is None)
        yield Symptom(names, harm, evidence, [remedy], names if len(names) <= _FEW else [])


def _safer_run(profile: ErrorProfile, products: list[NodeRow], *, fails: bool) -> Remedy:
    if products and all((row.format or "").endswith("/float") for row in products) and not fails:
        setting = 'add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")'
        return Remedy(f"stop MatMulNBits from rounding the activations, with {setting}")
    may_saturate = _saturates(profile) and not profile.is_ours and not fails
    if may_saturate or profile.settings.get("storage") == "signed":
        return _unsigned(profile)
    return Remedy("run it with graph_optimization_level = ORT_DISABLE_ALL")


def _narrower_sums(profile: ErrorProfile, rows: list[NodeRow]) -> list[Remedy]:
    """A wider accumulator, and the operand widths that would fit this one."""
    needed = max(row.acc_bits_needed or 0 for row in rows)
    first, settings = len(rows) > _FEW, profile.settings
    wider = RecipeEdit(acc_bits=needed) if needed <= _WIDEST else NO_EDIT
    remedies = [Remedy(f"use {needed}-bit accumulators", wider, first=first)]
    if not profile.is_ours or settings.get("from_recipe") or settings.get("scheme") == "dynamic":
        return remedies
    # One bit to spare, as rounding moves the sums. A product of two activations needs half each.
    excess = needed + 1 - settings["acc_bits"]
    both = settings["weight_bits"] + settings["activation_bits"] - excess
    least = max(both // 2, both - settings["weight_bits"])
    activations = min(settings["activation_bits"] - (excess + 1) // 2, least)
    weights = min(settings["weight_bits"], both - activations)
    if min(weights, activations) < _NARROWEST:
        return remedies
    narrower = RecipeEdit(weight_bits=weights, activation_bits=activations)
    return [*remedies, Remedy("narrow the operands", narrower, first=first)]


def _wider_float(profile: ErrorProfile, format: str) -> list[Remedy]:
    wider = {"fp16": "bf16", "fp8-e4m3": "fp8-e5m2", "fp8-e5m2": "bf16"}.get(format)
    if wider is None or profile.settings.get("from_recipe"):
        return []
    return [Remedy(f"use {wider}, which has more range", RecipeEdit(scheme=wider), first=False)]


def _cpu_caveat(profile: ErrorProfile) -> str:
    if profile.is_ours or noise(profile.result.output_qsnr) > noise(POOR):
        return ""
    return " The output may not show it here, as onnxruntime's CPU computes float16 in float32."


def _flush_share(part: QuantizerRow | WeightRow) -> float:
    if isinstance(part, QuantizerRow):
        return part.flush_share or 0.0
    return (part.flushed or 0) / max(math.prod(part.shape), 1)


def _is_lost(profile: ErrorProfile, part: QuantizerRow | WeightRow) -> bool:
    """Whether a node does far worse than the type's own rounding would make it."""
    sound = POOR if not FLOAT_TYPES[part.format].scaled else 15.0
    return decibels(profile.added_by(*part.nodes)) < sound


def _breaks_first(profile: ErrorProfile, row: NodeRow) -> bool:
    """Whether a node makes NaN or infinity from finite inputs."""
    fed_well = all(source.qsnr != -math.inf for source in profile.inputs(row))
    is_first = row.local_qsnr == -math.inf or (row.qsnr == -math.inf and fed_well)
    return bool(row.nonfinite) and is_first


def _expected_qsnr(weight: WeightRow) -> float:
    """The QSNR that a bell-shaped weight has at this width."""
    return 6.0 * int(weight.format.removeprefix("int")) - 8


def _typical_channel(profile: ErrorProfile, weight: WeightRow) -> float:
    """The noise in the median output channel, which one huge bias would hide in the whole."""
    rows = (profile.rows[name] for name in weight.nodes if name in profile.rows)
    noises = sorted(noise(qsnr) for row in rows for qsnr in row.chan_qsnr or ())
    return min(noises[len(noises) // 2], noise(weight.qsnr)) if noises else 0.0
