"""The first advice of `stats`, run as printed, beside the best whole alternative."""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import measure, suite

POOR_STARTS = [
    ("mobilenet", "--plain"),
    ("mobilenet_small", "--plain"),
    ("mobilenet_v2", "--plain"),
    ("efficientnet", "--plain"),
    ("fastestdet", "--plain"),
    ("classifier", "--plain"),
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
    unseen = {path.stem: suite.unseen_qsnr(name, path) for path in work.glob("*.onnx")}
    before, after, best = unseen["start"], unseen["advised"], max(unseen.values())
    removed = [1 - 10 ** ((before - qsnr) / 20) for qsnr in (after, best)]
    speeds = (f"{each['speedup']:.2f}×" if each["speedup"] else "?" for each in (start, advice))
    return [
        f"{name} `{flags}`",
        round(seconds),
        f"{start['grade']}: {_figure(start)}",
        advice["advice"],
        _figure(advice["verdict"]),
        _figure(given),
        " → ".join(speeds),
        f"{before:.1f} → {after:.1f}",
        f"{best:.1f}",
        f"{(after - before) / (best - before):.0%}, {removed[0] / removed[1]:.0%}",
    ]


def _rows():
    for name, flags in POOR_STARTS:
        with tempfile.TemporaryDirectory() as work:
            row = _row(name, flags, Path(work))
        print(*row, sep=" | ", file=sys.stderr, flush=True)
        yield row


def main() -> None:
    header = ["start", "s", "its verdict", "first advice", "it states", "it gives", "speed"]
    header += ["other data, dB", "best alternative", "share recovered"]
    measure.print_table(header, _rows())


if __name__ == "__main__":
    main()
