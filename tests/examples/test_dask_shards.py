import subprocess
import sys

import pytest

import qanalyze
from tests.kit import quick_stats


@pytest.mark.examples
def test_a_local_cluster_gives_the_figures_of_one_process(samples, tmp_path):
    model, data = samples / "digits_mlp.onnx", samples / "digits_mlp_calib.npz"
    script, saved = samples.parent / "examples" / "dask_shards.py", tmp_path / "merged.json"
    words = [sys.executable, script, model, data, "--shards", "2", "--json", saved]
    subprocess.run(words, check=True, capture_output=True, timeout=200)
    merged, whole = qanalyze.load_result(saved), quick_stats(model, data)
    assert merged.samples == whole.samples
    assert merged.output_qsnr == pytest.approx(whole.output_qsnr, abs=1e-6)
    for found, wanted in zip(merged.nodes, whole.nodes, strict=True):
        assert found.qsnr == pytest.approx(wanted.qsnr, abs=1e-6)
        assert found.local_qsnr == pytest.approx(wanted.local_qsnr, abs=1e-6)
