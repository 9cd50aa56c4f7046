"""The sentence that a result with a second model opens with."""

from qanalyze.errors import listing
from qanalyze.report.formats import in_decibels, plural
from qanalyze.report.view import Column, Table, Text, Tone
from qanalyze.results.metrics import Score, brief_figure, words_of
from qanalyze.results.verdict import AS_FAST, CONTINUED_TOKENS, DeviceRun, Verdict, VerdictMetric

_TONES: dict[str, Tone] = {"good": "good", "degraded": "warn", "broken": "bad", "unknown": "warn"}
_UNTIMED = {
    "large": "A model of this size is timed only by `qanalyze bench`.",
    "unsteady": "The timings varied too much to give a speed; try again on an idle machine.",
}
_LANGUAGE: dict[str, tuple[str, str]] = {
    "perplexity_float": ("perplexity in float", "{:.4g}"),
    "perplexity": ("perplexity", "{:.4g}"),
    "kl": ("KL divergence, in nats", "{:.3g}"),
    "agreement": ("next-token agreement", "{:.1%}"),
}


def verdict_block(verdict: Verdict, subject: str = "") -> Text:
    """The grade, what it rests on, size and speed. A `subject` names one model of several."""
    grade = f"{subject} is {verdict.grade}" if subject else verdict.grade.capitalize()
    sentences = [f"{grade}: {_evidence(verdict)}"]
    if verdict.samples_needed is not None:
        sentences.append(f"About {verdict.samples_needed:,} samples in all would decide.")
    sentences += _task_sentences(verdict)
    if verdict.loss is not None:
        samples = plural(verdict.labelled_samples, "labelled sample")
        sentences.append(f"On {samples}, {change_phrase(verdict.loss)}.")
    gains = [] if verdict.size_ratio is None else [f"{verdict.size_ratio:.0%} of the size"]
    if verdict.speedup is not None:
        joint = "but " if gains and verdict.speedup < AS_FAST else ""
        gains.append(joint + speed_phrase(verdict.speedup, "float"))
    sentences += [f"{', '.join(gains)}."] if gains else []
    if verdict.untimed is not None:
        sentences.append(_UNTIMED[verdict.untimed])
    if verdict.task is not None:
        sentences.append(task_sentence(verdict))
    if verdict.device and verdict.qsnr is not None:
        sentences.append(_where(verdict.device))
    if verdict.zero_inputs:
        one = len(verdict.zero_inputs) == 1
        sentences.append(
            f"{listing(verdict.zero_inputs, 2)} {'was' if one else 'were'} zero in every sample, "
            f"so the activations that depend on {'it' if one else 'them'} stay in float."
        )
    return Text(" ".join(sentences), _TONES[verdict.grade])


def _task_sentences(verdict: Verdict) -> list[str]:
    named: dict[str, VerdictMetric] = {metric.name: metric for metric in verdict.metrics}
    if {"perplexity", "perplexity_float"} <= named.keys():
        before, after = named["perplexity_float"].value, named["perplexity"].value
        change = f"Perplexity goes from {before:.4g} to {after:.4g} ({after / before - 1:+.1%})."
        return [change, *_continuations(named)]
    if "identical" in named:
        same = round(named["identical"].value * verdict.samples)
        share = brief_figure("identical", named["identical"].value)
        return [f"{same:,} of the {verdict.samples:,} outputs ({share}) are identical."]
    if "boxes_kept" in named:
        kept, lost, new = (int(named[f"boxes_{key}"].value) for key in ("kept", "lost", "new"))
        verb = "is" if new == 1 else "are"
        return [f"{kept:,} of the {kept + lost:,} float boxes are kept, and {new:,} {verb} new."]
    for name in named.keys() & {"psnr", "snr"}:
        return [f"The {name.upper()} against the float output is {in_decibels(named[name].value)}."]
    if "cer" in named and not (verdict.headline and verdict.headline.name == "cer"):
        return [f"{named['cer'].value:.1%} of the transcripts' characters change."]
    pooled = [m.value for m in verdict.metrics if m.pooled and m.name == "cosine"]
    if pooled and verdict.headline is None:
        return [f"The pooled vector has a cosine of {min(pooled):.4f}."]
    return []


def _continuations(named: dict[str, VerdictMetric]) -> list[str]:
    if "continuations_kept" not in named:
        return []
    kept, changed = (int(named[f"continuations_{key}"].value) for key in ("kept", "changed"))
    return [
        f"Of {plural(kept + changed, 'greedy continuation')} of {CONTINUED_TOKENS} tokens, "
        f"{kept} {'stays' if kept == 1 else 'stay'} the same."
    ]


def change_phrase(score: Score) -> str:
    """Such as "top-1 accuracy falls from 90.60% to 90.20%, which is within chance"."""
    form = words_of(score.name).form
    before, after = form.format(score.reference), form.format(score.candidate)
    if score.change == 0:
        return f"{score.title} stays at {after}"
    phrase = f"{score.title} {'rises' if score.change > 0 else 'falls'} from {before} to {after}"
    is_chance = score.low is not None and score.high is not None and score.low <= 0 <= score.high
    return f"{phrase}, which is within chance" if is_chance else phrase


def task_sentence(verdict: Verdict) -> str:
    """Which task the model was judged by, and why."""
    if verdict.task_basis is None:
        if verdict.headline is not None and len(verdict.tensors) > 1:
            return f"No task was recognised for {verdict.headline.output!r}."
        return "No task was recognised; --task names one."
    if verdict.presumed:
        return f"The task is presumed to be {verdict.task}, from {verdict.task_basis}."
    return f"The task is {verdict.task}, from {verdict.task_basis}."


def language_table(verdict: Verdict) -> list[Table]:
    """The figures of a language model, with their intervals. Any other model has none."""
    if not (tensors := [m.tensor for m in verdict.metrics if m.name == "perplexity"]):
        return []
    named = {metric.name: metric for metric in verdict.metrics if metric.tensor == tensors[0]}
    rows = [
        (
            title,
            form.format(m.value),
            None if m.low is None else f"{form} to {form}".format(m.low, m.high),
        )
        for name, (title, form) in _LANGUAGE.items()
        if (m := named.get(name)) is not None
    ]
    return [
        Table(
            "", [Column("figure", 0), Column("value", 1, str), Column("95% interval", 2, str)], rows
        )
    ]


def speed_phrase(speedup: float, other: str) -> str:
    """Such as "1.6× as fast". A loss is said in words."""
    if speedup < AS_FAST:
        return f"slower than {other} ({speedup:.2f}× its speed)"
    return f"as fast as {other}" if speedup < 1 / AS_FAST else f"{speedup:.1f}× as fast"


def _where(device: DeviceRun) -> str:
    if device.runtime is None and device.install is None:
        return f"Simulated on the CPU: {device.target} has no runtime here."
    if device.runtime is None:
        return f"Simulated on the CPU: `pip install {device.install}` has {device.target} judge it."
    parting = f", and they first part at {device.parts_at!r}" if device.parts_at else ""
    simulated = in_decibels(device.simulated_qsnr)
    return f"Measured on {device.runtime}; the CPU's simulation gives {simulated}{parting}."


def _evidence(verdict: Verdict) -> str:
    if (figure := _figure(verdict)) is None:
        return verdict.reason or "nothing could be compared."
    noun = "step" if verdict.streams else "sample"
    if verdict.stand_in:
        noun = f"stand-in {noun}"
    elif not verdict.calibration_unknown:
        noun = f"{'unseen' if verdict.unseen else 'calibration'} {noun}"
    samples = plural(verdict.samples, noun)
    samples += f" of {plural(verdict.streams, 'stream')}" if verdict.streams else ""
    return f"{figure} on {samples}" + (f", but {verdict.reason}" if verdict.reason else ".")


def _figure(verdict: Verdict) -> str | None:
    """The headline, with the QSNR. A result of an earlier release has only its metrics."""
    decibels, headline = in_decibels(verdict.qsnr), verdict.headline
    agreements = [metric for metric in verdict.metrics if metric.name == "agreement"]
    if headline is not None:
        figure = headline.phrase
        if len(verdict.tensors) > 1 and headline.name != "box_f1":
            figure += f" in {headline.output!r}"
        return (
            figure if verdict.qsnr is None or headline.name == "qsnr" else f"{figure} ({decibels})"
        )
    if agreements and verdict.task is None:
        kept = _kept(min(agreements, key=lambda metric: metric.value), verdict)
        return kept if verdict.qsnr is None else f"{kept} ({decibels})"
    return None if verdict.qsnr is None else decibels


def _kept(metric: VerdictMetric, verdict: Verdict) -> str:
    """A share under 1 never shows as 100%."""
    share = f"{metric.value:.0%}"
    if share == "100%" and metric.value < 1:
        share = f"{min(metric.value, 0.999):.1%}"
    what = "top-1 answers" if metric.tensor in verdict.tensors else repr(metric.tensor)
    return f"{share} of {what} kept"
