import numpy as np
import pytest

from qanalyze.graph.load import load_model
from qanalyze.graph.weight_layout import weight_layout
from tests import kit
from tests.kit import node, normal


@pytest.mark.parametrize(
    ("op", "x", "w", "attributes"),
    [
        ("MatMul", (2, 5, 6), (6, 4), {}),
        ("Gemm", (5, 6), (4, 6), {"transB": 1}),
        ("Conv", (1, 6, 5), (4, 6, 3), {}),
        ("Conv", (1, 6, 5, 5), (4, 3, 3, 3), {"group": 2}),
        ("ConvTranspose", (1, 6, 5, 5), (6, 2, 2, 2), {"group": 2}),
    ],
)
def test_scaling_a_weights_channels_scales_the_nodes(op, x, w, attributes):
    x, w = normal(*x), normal(*w, seed=1)

    def model(weight):
        return kit.model([node(op, "x w", "y", **attributes)], {"x": None}, "y", {"w": weight})

    def run(weight, values):
        return kit.session(model(weight)).run(None, {"x": values})[0]

    layout = weight_layout(load_model(model(w)).model.graph[0])
    assert (layout.inputs, layout.outputs) == (6, 4)
    ahead, behind = np.arange(1, 7, dtype="f"), np.arange(2, 6, dtype="f")
    along = (-1, *[1] * (-1 - layout.activation_axis))
    heavier, louder = layout.scale_inputs(w, ahead), layout.scale_outputs(w, behind)
    np.testing.assert_allclose(run(heavier, x), run(w, x * ahead.reshape(along)), atol=1e-4)
    np.testing.assert_allclose(run(louder, x), run(w, x) * behind.reshape(along), atol=1e-4)
    np.testing.assert_allclose(layout.input_peaks(heavier), layout.input_peaks(w) * ahead)
    np.testing.assert_allclose(layout.output_peaks(louder), layout.output_peaks(w) * behind)
