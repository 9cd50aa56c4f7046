"""Pairs of a float and a quantized model, good and bad, for the benchmark of the grade.

`python -m benchmarks.pairs` fills the cache, and prints what the labels say of each pair. The
quantized models stay in the cache: delete its folder `pairs` to have qanalyze make its own again.
"""

import json
import sys
from dataclasses import dataclass
from pathlib import Path

from benchmarks import measure, models, peers, suite
from benchmarks.cache import cached
from benchmarks.scores import FIGURES

OURS = {
    "default": (),
    "plain": ("--plain",),
    "per-tensor": ("--plain", "--scheme", "int8-per-tensor"),
    "w8": ("--plain", "--scheme", "w8"),
    "w4a8": ("--plain", "--scheme", "w4a8"),
    "full-int8": ("--target", "full-int8"),
}
"""The flags of `quantize` for each of our own forms."""
FORMS = {
    "resnet18": ("default", "nncf", "w4a8"),
    "mobilenet": ("default", "onnxruntime", "nncf", "w8", "w4a8"),
    "sentiment": ("onnxruntime", "per-tensor"),
    "fastestdet": ("default", "onnxruntime", "nncf", "w8", "full-int8", "w4a8"),
    "ultraface": ("default", "onnxruntime", "nncf", "w4a8"),
    "yolov8_face": ("onnxruntime",),
    "minilm": ("default", "published", "nncf", "w4a8"),
    "reranker": ("default", "onnxruntime", "w4a8"),
    "distilgpt2": ("w8", "onnxruntime"),
    "text_recogniser": ("default", "onnxruntime", "w4a8"),
    "text_detector": ("default", "onnxruntime", "nncf", "w4a8"),
    "gtcrn": ("default", "w8", "plain", "w4a8"),
}


@dataclass(frozen=True)
class Pair:
    """A workload of the suite, and one of its FORMS."""

    name: str
    form: str

    def quantized(self) -> Path:
        """The quantized model, which is written even if it is broken."""
        if self.form == "published":
            return models.minilm_int8()
        if self.form not in OURS:
            return peers.advised(self.name, self.form)

        def make(path: Path) -> None:
            source = suite.model(self.name), "--data", suite.data(self.name, "calib")
            measure.qanalyze("quantize", *source, *OURS[self.form], "--force", "-o", path)

        return cached(f"pairs/{self.name}_{self.form}.onnx", make)

    def figures(self) -> tuple[float, float]:
        """The task's figure from the labels, for the float model and for the quantized one."""
        before = self._figure("float", suite.model(self.name))
        return before, self._figure(self.form, self.quantized())

    def _figure(self, form: str, model: Path) -> float:
        def make(path: Path) -> None:
            path.write_text(json.dumps(FIGURES[self.name].of(suite.outputs(self.name, model))))

        return json.loads(cached(f"pairs/{self.name}_{form}.json", make).read_text())


def pairs(names: list[str]) -> list[Pair]:
    """Those of the workloads named, or of them all."""
    return [Pair(name, form) for name in names or FORMS for form in FORMS[name]]


if __name__ == "__main__":
    for pair in pairs(sys.argv[1:]):
        print(pair.quantized(), *(pair.figures() if pair.name in FIGURES else ()), flush=True)
