"""The first advice of `stats`, run as printed, beside the best whole alternative."""

import json
import os
import tempfile
import time
from pathlib import Path

import qanalyze
from benchmarks import measure, suite

POOR_STARTS = [
    ("mobilenet", "--plain"),
    ("mobilenet_small", "--plain"),
    ("mobilenet_v2", "--plain --scheme int8-per-tensor"),
    ("efficientnet", "--plain"),
    ("fastestdet", "--plain"),
    ("classifier", "--plain --scheme w4a8"),
    ("text_recogniser", "--plain"),
    ("gtcrn", "--plain"),
    ("minilm", "--plain --scheme w4"),
    ("resnet18", "--plain --scheme w4a8"),
]


def _write(args: list[str], path: Path) -> dict:
    """Run a command of the advice, and return the verdict of the model that it writes."""
    done = measure.qanalyze(*args, "-o", path, "--quick", "--json", "-")
    return json.loads(done.stdout)["verdict"]


def _figure(verdict: dict) -> str:
    headline = verdict["headline"]
    own = "" if headline["name"] == "qsnr" else f"{headline['name']} {headline['value']:.3f}, "
    return f"{own}{verdict['qsnr']:.1f} dB"


def _on_unseen(name: str, path: Path) -> tuple[float, float]:
    """The verdict's headline on all the unseen samples, and the raw output's dB on 32 of them."""
    model, data = suite.model(name), suite.data(name, "unseen")
    result = qanalyze.validate(model, path, data, decode=suite.WORKLOADS[name].decode, quick=True)
    return result.verdict.headline.value, suite.unseen_qsnr(name, path)


def _recovered(figures: dict[str, float], *, lower_is_better: bool = False) -> str:
    """The start's figure, the advice's and the best, and the share of the gap that it closes."""
    start, advised = figures["start"], figures["advised"]
    best = (min if lower_is_better else max)(figures.values())
    return f"{start:.3g} → {advised:.3g} of {best:.3g}: {(advised - start) / (best - start):.0%}"


def _row(name: str, flags: str, work: Path) -> list[object]:
    words = [suite.model(name), "--data", suite.data(name, "calib"), *flags.split()]
    if decode := suite.WORKLOADS[name].decode:
        words += ["--decode", f"{os.path.relpath(decode.__code__.co_filename)}:{decode.__name__}"]
    began = time.perf_counter()
    result = json.loads(measure.qanalyze("stats", *words, "--json", "-").stdout)
    seconds, start, advice = time.perf_counter() - began, result["verdict"], result["best_fix"]
    given = _write(advice["args"], work / "advised.onnx")
    _write(["quantize", *words, "--force"], work / "start.onnx")
    others = [each["args"] for each in result["alternatives"] if each["args"] != advice["args"]]
    for at, args in enumerate(others):
        _write(args, work / f"other_{at}.onnx")
    unseen = {path.stem: _on_unseen(name, path) for path in work.glob("*.onnx")}
    is_error_rate = start["headline"]["name"] in ("cer", "wer", "kl")
    speeds = (f"{each['speedup']:.2f}×" if each["speedup"] else "?" for each in (start, advice))
    return [
        f"{name} `{flags}`",
        round(seconds),
        f"{start['grade']}: {_figure(start)}",
        advice["advice"],
        _figure(advice["verdict"]),
        _figure(given),
        " → ".join(speeds),
        _recovered({key: pair[0] for key, pair in unseen.items()}, lower_is_better=is_error_rate),
        _recovered({key: pair[1] for key, pair in unseen.items()}),
    ]


def _rows():
    for name, flags in POOR_STARTS:
        with tempfile.TemporaryDirectory() as work:
            yield _row(name, flags, Path(work))


def main() -> None:
    header = ["start", "s", "its verdict", "first advice", "it states", "it gives", "speed"]
    header += ["headline on other data", "dB on other data"]
    measure.print_table(header, _rows())


if __name__ == "__main__":
    main()
