"""The public names are a promise: add to these lists, and never take from them."""

import subprocess
import sys
from importlib import resources

import qanalyze

FUNCTIONS = """bench check
compare compare_codecs compress_weights decompress diff dump inspect
load_result merge quantize ranges record replay sensitivity split stats tune validate"""


def test_public_names():
    assert set(qanalyze.__all__) == {"Analyzer", "QAnalyzeError", "__version__", *FUNCTIONS.split()}
    assert all(getattr(qanalyze, name).__doc__ for name in FUNCTIONS.split())
    assert set(qanalyze.codecs.__all__) == {
        "Stream",
        "decode",
        "decode_all",
        "delta_text",
        "describe",
        "encode",
    }
    assert not hasattr(qanalyze, "ModelContext")


def test_types_are_shipped():
    assert (resources.files("qanalyze") / "py.typed").is_file()


def test_help_loads_nothing_heavy():
    words = [sys.executable, "-X", "importtime", "-m", "qanalyze", "--help"]
    done = subprocess.run(words, capture_output=True, text=True, check=True)
    loaded = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "click" in loaded
    assert not loaded & {"numpy", "onnx", "onnxruntime", "matplotlib", "numba"}
