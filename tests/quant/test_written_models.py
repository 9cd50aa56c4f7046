"""Random graphs under every scheme: each is written, loads, and has the figures reported."""

import pytest

from qanalyze.recipes.schemes import SCHEMES
from tests import kit
from tests.kit import quick_quantize
from tests.quant.random_graphs import RandomGraph

CHOICES = [{"scheme": name} for name in SCHEMES] + [{"storage": "signed"}, {"activation_bits": 6}]


@pytest.mark.parametrize("at", range(len(CHOICES)), ids=[str(*c.values()) for c in CHOICES])
def test_the_file_has_the_figures_under_default_options(at, tmp_path):
    for seed in range(8 * at, 8 * at + 4):
        source, feeds = RandomGraph(seed).build()
        every = sorted(set(kit.op_types(source)) - {"If", "Loop"}) if seed % 4 == 0 else []
        result = quick_quantize(source, feeds, ops=["default", *every], **CHOICES[at])
        if "GemmTransposeFusion" in (result.verdict.reason or ""):
            with pytest.raises(Exception, match="GemmTransposeFusion"):  # as onnxruntime 1.24 does
                kit.session(source, optimized=True).run(None, feeds[0])
            continue
        result.save(written := tmp_path / "out.onnx", force=True)
        assert result.verdict.fault is None, seed
        for row in result.outputs:
            plain, fast = (
                kit.output_qsnr(source, written, feeds, row.name, on) for on in (False, True)
            )
            assert kit.same_db(row.qsnr, plain), seed
            assert kit.same_db(row.qsnr_optimized, fast), seed
