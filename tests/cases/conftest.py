import numpy as np
import pytest

from tests import kit
from tests.kit import quick_compare, quick_compress, quick_stats


@pytest.fixture
def check(tmp_path):
    """Put a model through the main commands, and check each against plain onnxruntime."""

    def run(source, data, output="y", **flags):
        result = quick_stats(source, data, **flags)
        result.save(tmp_path / "quantized.onnx")
        (row,) = (row for row in result.outputs if row.name == output)
        for optimized, found in ((False, row.qsnr), (True, row.qsnr_optimized)):
            wanted = kit.output_qsnr(source, tmp_path / "quantized.onnx", data, output, optimized)
            assert kit.same_db(found, wanted)
        assert 15 < row.qsnr < np.inf
        compared = quick_compare(source, tmp_path / "quantized.onnx", data)
        assert kit.same_db(compared.output_qsnr, result.output_qsnr)
        assert compared.coverage.products_matched == compared.coverage.products
        packed = quick_compress(source, data, bits=5, force=True)
        (row,) = (row for row in packed.outputs if row.name == output)
        assert kit.same_db(row.qsnr, kit.output_qsnr(source, packed.model, data, output))
        assert 15 < row.qsnr < np.inf
        return result

    return run
