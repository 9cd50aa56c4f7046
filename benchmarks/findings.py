"""The first finding of `stats --plain` against brute force, and its first option as typed."""

import json
import tempfile
import time
from pathlib import Path

import qanalyze
from benchmarks import measure, suite

BRUTE = {"mobilenet": 8, "minilm": 4, "whisper": 2}
"""The samples on which every node is measured."""


def _row(name: str) -> list[object]:
    model, calib, test = suite.model(name), suite.data(name, "calib"), suite.data(name, "test")
    began = time.perf_counter()
    words = model, "--data", calib, "--plain", "--json", "-"
    before = json.loads(measure.qanalyze("stats", *words).stdout)
    seconds, finding = time.perf_counter() - began, before["findings"][0]
    blamed = [node for each in before["findings"] for node in each["nodes"]]
    judged = {"output": before["verdict"]["tensors"], "samples": BRUTE[name]}
    brute = qanalyze.sensitivity(model, calib, plain=True, exact=True, **judged)
    worst, option = brute.nodes[0].name, finding["options"][0]
    with tempfile.TemporaryDirectory() as folder:
        unseen = []
        for flags in ([], option["flags"]):
            out = Path(folder) / f"{len(flags)}.onnx"
            done = measure.qanalyze("quantize", *words, *flags, "-o", out, "--force", "--quick")
            unseen.append(qanalyze.validate(model, out, test, quick=True).verdict.qsnr)
    place = blamed.index(worst) + 1 if worst in blamed else "not blamed"
    verdict = json.loads(done.stdout)["verdict"]["qsnr"]
    fix = f"`{option['flags'][0]}`"
    return [name, seconds, f"`{finding['cause']}`", place, fix, option["qsnr"], verdict, *unseen]


def main() -> None:
    header = ["model", "s", "finding", "worst node's place", "first option", "stated dB"]
    header += ["its verdict", "other data, before", "after"]
    measure.print_table(header, map(_row, BRUTE))


if __name__ == "__main__":
    main()
