import numpy as np
import onnx

from qanalyze.execute.resuming import ResumingExecutor
from qanalyze.execute.runtime import Runtime
from qanalyze.graph.load import load_model


def test_an_input_that_is_also_an_output_outlives_its_feed():
    text = """<ir_version: 8, opset_import: ["": 17]>
        g (int64[n] kept, float[n] x) => (int64[n] kept, float[n] y) { y = Neg(x) }"""
    executor = ResumingExecutor.uncut(load_model(onnx.parser.parse_model(text)).model, Runtime())
    feed = {"kept": np.arange(4), "x": np.ones(4, np.float32)}
    assert executor.run(feed)["kept"] is feed["kept"]
