"""The tasks and their metrics as results name them, and how each metric reads in words."""

import math
from dataclasses import dataclass
from typing import Literal

TaskName = Literal[
    "classification",
    "multilabel",
    "detection",
    "segmentation",
    "embedding",
    "ranking",
    "language",
    "transcription",
    "generation",
    "regression",
    "signal",
]


@dataclass(frozen=True)
class MetricWords:
    """How a metric is shown."""

    title: str
    form: str = "{:.4g}"
    """The format of a value in a table."""
    between_models: bool = False
    """It compares the two models with each other, and so needs no labels."""
    headline: str = ""
    """For a metric that a grade can rest on: how the verdict's sentence gives its value."""
    brief_form: str = ""
    """The format of the value in that sentence."""

    @property
    def is_share(self) -> bool:
        """Whether it is shown as a percentage, so that its changes are in points."""
        return self.form.endswith("%}")


_PERCENT, _FRACTION, _DECIBELS = "{:.2%}", "{:.3f}", "{:z.1f} dB"
_METRICS = {
    "top1": MetricWords("top-1 accuracy", _PERCENT),
    "topk": MetricWords("top-{k} accuracy", _PERCENT),
    "f1": MetricWords("macro F1", _PERCENT),
    "micro_f1": MetricWords("micro F1", _PERCENT),
    "map": MetricWords("mAP", _PERCENT),
    "map50": MetricWords("mAP at IoU 0.5", _PERCENT),
    "miou": MetricWords("mean IoU with the labels", _PERCENT),
    "concordance": MetricWords("share of pairs in the labels' order", _PERCENT),
    "rmse": MetricWords("RMSE"),
    "mae": MetricWords("mean absolute error"),
    "target_psnr": MetricWords("PSNR against the targets", _DECIBELS),
    "target_snr": MetricWords("SNR against the targets", _DECIBELS),
    "perplexity": MetricWords("perplexity"),
    "agreement": MetricWords(
        "top-1 agreement", _PERCENT, True, "{} of top-1 answers kept", "{:.1%}"
    ),
    "label_f1": MetricWords(
        "F1 of the labels", _FRACTION, True, "the labels keep an F1 of {}", _FRACTION
    ),
    "box_f1": MetricWords(
        "F1 of the boxes", _FRACTION, True, "the boxes keep an F1 of {}", _FRACTION
    ),
    "iou": MetricWords(
        "IoU of the masks", _FRACTION, True, "the masks keep an IoU of {}", _FRACTION
    ),
    "centred_cosine": MetricWords(
        "cosine without the common mean",
        "{:.5f}",
        True,
        "the vectors keep a cosine of {} without their common mean",
        "{:.4f}",
    ),
    "pair_order": MetricWords(
        "pairs that keep their order", _PERCENT, True, "{} of pairs keep their order", "{:.1%}"
    ),
    "kl": MetricWords("KL divergence", "{:.4g}", True, "a KL divergence of {} nats", "{:.3g}"),
    "cer": MetricWords(
        "character error rate", _PERCENT, True, "{} of the transcripts' characters change", "{:.1%}"
    ),
    "wer": MetricWords("word error rate", _PERCENT, True, "{} of the words change", "{:.1%}"),
    "identical": MetricWords("identical outputs", _PERCENT, True, brief_form="{:.1%}"),
    "qsnr": MetricWords("QSNR of what varies", _DECIBELS, True, "what varies keeps {}", _DECIBELS),
    "deviation": MetricWords("RMS difference", "{:.4g}", True),
    "cosine": MetricWords("mean cosine", "{:.5f}", True),
    "recall": MetricWords("neighbour recall@{k}", _PERCENT, True),
    "psnr": MetricWords("PSNR", _DECIBELS, True),
    "snr": MetricWords("SNR", _DECIBELS, True),
}


def words_of(name: str) -> MetricWords:
    """The words of a metric. One of the user's own goes by its name."""
    return _METRICS.get(name, MetricWords(name))


def brief_figure(name: str, value: float) -> str:
    """A value as a sentence gives it. One that is short of perfect is never rounded to perfect."""
    words = words_of(name)
    form = words.brief_form or words.form
    text = form.format(value)
    if name not in ("kl", "qsnr") and value < 1 and text == form.format(1.0):
        decimals = int(form[3]) + (2 if form.endswith("%}") else 0)
        text = form.format(1 - 10.0**-decimals)
    return text.replace("inf", "∞").replace("100.0%", "100%")


@dataclass(frozen=True, kw_only=True)
class Score:
    """One metric for both models. One that compares the two has its ideal as the reference."""

    name: str
    reference: float
    candidate: float
    change: float
    """The candidate's figure minus the reference's."""
    low: float | None = None
    high: float | None = None
    """The 95% interval of `change`, paired by sample."""
    higher_is_better: bool = True
    k: int | None = None
    """For `topk` and `recall`."""
    candidate_optimized: float | None = None
    candidate_unoptimized: float | None = None
    """In `validate`: the candidate's figure with onnxruntime's optimisations, and without them."""

    @property
    def title(self) -> str:
        """The metric's name in words."""
        return words_of(self.name).title.replace("{k}", str(self.k))

    @property
    def drop(self) -> float:
        """How much worse the candidate is."""
        return -self.change if self.higher_is_better else self.change

    def within(self, max_drop: float) -> bool:
        """Whether it dropped by at most this much. One sample in 100 is exactly 0.01."""
        return self.drop <= max_drop or math.isclose(self.drop, max_drop, rel_tol=1e-12)
