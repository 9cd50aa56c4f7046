"""Write docs/benchmarks.md: all of it, or the sections named, as in `python -m benchmarks tune`."""

import argparse
import os
import platform
import re
import sys
from importlib import metadata
from pathlib import Path

from benchmarks import measure
from benchmarks.cache import ROOT
from qanalyze.execute.runtime import Runtime

PAGE = ROOT / "docs" / "benchmarks.md"
INTRODUCTION = """# Benchmarks

`python -m benchmarks` writes this page, and `python -m benchmarks NAME` one section of it. Run it
on an idle machine, from the root of a clone, after `pip install -e ".[benchmarks]"`. Models are
downloaded or exported once, into `~/.cache/qanalyze-benchmarks` or `$QANALYZE_BENCHMARK_CACHE`. The
peers and the exports need `nncf`, `timm`, `torch` and `transformers`, in the interpreter that
`$QANALYZE_PEER_PYTHON` names if not in this one. Speech inputs need the program `espeak-ng`.

MiniLM is all-MiniLM-L6-v2 on passages padded to 128 tokens, ResNet-18 runs on crops of photographs,
as do MobileNetV3-Large and DINOv2-small. Whisper is the encoder of whisper-tiny on synthetic
speech, and the classifier is PaddleOCR's text-direction model. Calibration and test samples share
no source material. Times and peak memory are those of whole processes, unless a section says
otherwise.
"""

SECTIONS = {
    "int8": (
        "The default model",
        "`quantize` with no flag but `--data`, on 64 samples (Whisper: 16). Each cell has the dB "
        "of the raw output on 32 unseen samples (Whisper: 8), the speed over float and the size, "
        "in plain onnxruntime on one thread. The peers get a constant-folded model and all the "
        "samples. onnxruntime's quantizer has scales per channel, `reduce_range` and uint8 "
        "activations, and is dynamic for transformers; NNCF has its transformer preset for those.",
    ),
    "targets": (
        "Targets",
        "`quantize --target`, with the data of [the default model](#the-default-model), run by "
        "each vendor's runtime under its default options. HTP may not fall back to the CPU. It "
        "needs the extras `openvino` and `qnn`.",
    ),
    "language": (
        "Language and streams",
        "`quantize --data text.txt --scheme w4`, on 12,000 tokens from Python's reference. "
        "Perplexity is from a loop of its own over 4,000 other tokens, in windows of 256. A token "
        "is timed on one thread, after a prompt of 128. onnxruntime's MatMulNBitsQuantizer has "
        "asymmetric blocks of 32, and leaves the tied table in float. The decoders are Optimum's "
        "exports, by `$QANALYZE_OPTIMUM_PYTHON` if the peers' interpreter lacks `optimum-onnx`. "
        "Without `accelerate` there, a tied table is exported twice.",
    ),
    "stats": (
        "Speed of stats",
        "Beside onnxruntime's `quantize_static` and `qdq_loss_debug` in the same run. They do the "
        "work of `--plain --quick`; the default also repairs, rounds and times the model. Ours "
        "are the fastest of three runs.",
    ),
    "analyzer": (
        "Analyzer",
        "Calls on one `Analyzer` with 32 samples, in a fresh process, each as a share of the "
        "first `stats`. `inspect` runs both models up to its node, with their padding.",
    ),
    "schemes": (
        "Schemes",
        "With `--plain`, calibrated on 64 samples and scored on 32 others, and checked by running "
        "the written file in plain onnxruntime.",
    ),
    "kinds": (
        "Kinds of model",
        "`stats --plain` and `compress-weights`, with `--mask none` and 4 real samples. The last "
        "column is the largest distance of any row or output from a float64 calculation on plain "
        "onnxruntime's tensors.",
    ),
    "compare": (
        "Other tools' models",
        "Each file is made with its tool's defaults, and measured on 4 samples with `--mask "
        "none`. The direct run finds tensors by each tool's naming. The costs are on 32 samples, "
        "with `--quick`.",
    ),
    "findings": (
        "Findings",
        "`stats --plain` on the data of [the default model](#the-default-model). The worst node "
        "is that of `sensitivity --exact` on the verdict's tensors, and its place is among the "
        "nodes blamed. The first option is then given to `quantize --plain`.",
    ),
    "sensitivity": (
        "Sensitivity",
        "On MiniLM with `--plain --exact`. Brute force builds a model for each figure from a "
        "calibrated recipe and runs it in plain onnxruntime. Its time is scaled from a few nodes.",
    ),
    "tune": (
        "Tune",
        "With the data and the method of [the default model](#the-default-model). Whisper has "
        "`--time-limit 90`, and MobileNetV3 `--time-limit 120`.",
    ),
    "compress": (
        "Codebooks",
        "`compress-weights --min-qsnr 30`, beside the exact optimum (`kmeans1d`) and the same "
        "search with scikit-learn's KMeans. Load time is over the float model's.",
    ),
    "guard": (
        "The guard",
        "`compress-weights` with its default of 30 dB for each tensor. Each cell has the dB of the "
        "raw output on the unseen samples of [the default model](#the-default-model).",
    ),
    "compress_budget": (
        "Compression budgets",
        "MiniLM is calibrated on 64 passages and scored on 64 others, half of them another kind "
        "of text. Other tools use their defaults. NNCodec uses no data, and its size includes the "
        "graph; `$QANALYZE_NNCODEC_PYTHON` may name its interpreter. "
        "ResNet-18 is scored on other photographs, while "
        "its reported figure is on the crops that were held out.",
    ),
    "compress_language": (
        "A language model's budget",
        "`compress-weights --max-size 80MB`, with the text and the method of "
        "[Language and streams](#language-and-streams).",
    ),
    "overflow": (
        "Overflow",
        "With `--plain`, on 32 samples. Ratios are of `--acc-bits 20` to a run without it.",
    ),
    "codecs": ("Codecs", "In CPU time, within one process."),
    "split": ("Split", "Default codecs, on real inputs."),
    "tensors": (
        "Tensors",
        "`validate` on the 360 test digits beside scikit-learn, and the cost of each command on "
        "ResNet-18 with all tensors. Without `--plain`, 30 samples are enough to repair and round "
        "the model first.",
    ),
    "report": ("Reports", "In headless Chromium. An action's time includes its layout."),
    "scale": (
        "Scale",
        "Generated stacks of MatMul and Tanh with random inputs.",
    ),
}
"""By module: the heading, and the method."""


def machine() -> str:
    """The CPU, and the versions that decide the figures."""
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
    flags = Runtime().describe()["cpu_flags"]
    vnni = "with" if any("vnni" in flag for flag in flags) else "without"
    return (
        f"{os.cpu_count()} cores of {found[1] if found else platform.processor()} "
        f"({', '.join(flags)}; {vnni} VNNI), Python {platform.python_version()}, "
        f"onnxruntime {metadata.version('onnxruntime')}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(SECTIONS))
    names = parser.parse_args().names or list(SECTIONS)
    if unknown := set(names) - SECTIONS.keys():
        parser.error(f"there is no benchmark {unknown.pop()!r}. Choose from {', '.join(SECTIONS)}.")
    for name in names:
        print(f"Running {name}", file=sys.stderr)
        title, method = SECTIONS[name]
        tables = measure.run(sys.executable, "-m", f"benchmarks.{name}").stdout
        tables = re.sub(r"(?m)^ # .*\n", "", tables).strip()  # what a vendor's library prints
        page = PAGE.read_text("utf-8") if PAGE.exists() else ""
        bodies = dict(part.split("\n", 1) for part in page.split("\n## ")[1:])
        bodies[title] = (
            f"\n{method}\n\n{tables}\n\n`python -m benchmarks {name}`, on {machine()}.\n"
        )
        titles = (title for title, _ in SECTIONS.values() if title in bodies)
        PAGE.write_text(INTRODUCTION + "".join(f"\n## {t}\n{bodies[t]}" for t in titles), "utf-8")


if __name__ == "__main__":
    main()
