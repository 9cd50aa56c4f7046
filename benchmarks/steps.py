"""What each step of the default gains on each model, as `QuantizeResult.steps` reports it."""

import argparse
from collections.abc import Sequence

import qanalyze
from benchmarks import measure, suite

NAMES = ("minilm", "resnet18", "mobilenet", "dinov2", "whisper", "fastestdet", "classifier")
JOBS = [
    *((name, {}) for name in NAMES),
    ("resnet18", {"scheme": "w4a8"}),
    ("minilm", {"scheme": "w4"}),
    ("distilgpt2", {"scheme": "w8"}),
    ("mobilenet", {"target": "full-int8"}),
    ("efficientnet", {"target": "full-int8"}),
]
"""A model, and the keywords of `quantize`."""
_MODELS = list(dict.fromkeys(name for name, _ in JOBS))


def describe(record) -> str:
    """Describe one run of a step. The model before the first step has a QSNR but no gain."""
    if record.name == "start":
        return f"{record.output_qsnr:.2f} dB"
    if not record.changes:
        return "0"
    gain = "not measured" if record.gain is None else f"{record.gain:+.2f}"
    return f"{gain} ({record.changes})" + ("" if record.kept else ", dropped")


def cell(records: Sequence, step: str) -> str:
    """Describe every run of a step on one model."""
    return "; ".join(describe(record) for record in records if record.name == step) or "–"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks steps", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=_MODELS, default=_MODELS)
    chosen, steps, unseen = parser.parse_args().models, {}, {}
    for name, options in JOBS:
        if name in chosen:
            label = ", ".join([name, *(f"`{value}`" for value in options.values())])
            result = qanalyze.quantize(suite.model(name), suite.data(name, "calib"), **options)
            steps[label] = result.steps
            unseen[label] = suite.unseen_qsnr(name, result.model.SerializeToString())
    by_length = sorted(steps.values(), key=len, reverse=True)  # the longest list sets the order
    columns = list(dict.fromkeys(record.name for records in by_length for record in records))
    rows = [
        [label, *(cell(records, step) for step in columns), unseen[label]]
        for label, records in steps.items()
    ]
    gains = [
        [r.gain for run in by_length for r in run if r.name == step and r.kept and r.gain]
        for step in columns
    ]
    rows.append(["*largest gain kept*", *(f"{max(x):+.2f}" if x else "none" for x in gains), ""])
    measure.print_table(["model", *columns, "dB of the model"], rows)


if __name__ == "__main__":
    main()
