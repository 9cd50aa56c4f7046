"""Random graphs through the default and through each repair, against plain onnxruntime."""

import numpy as np
import pytest

import qanalyze
from qanalyze.recipes.recipe import Recipe
from tests import kit
from tests.kit import quick_quantize
from tests.quant.random_graphs import PRODUCTS, RandomGraph

SAMPLES = 24
FORMATS = [{}, {"scheme": "w4a8"}, {"activation_bits": 4}, {"scheme": "int8-per-tensor"}]


class SkewedGraph(RandomGraph):
    """A random graph with the faults that the repairs are for."""

    def build(self, samples):
        """Its input has an offset, an outlier channel, or both."""
        model, feeds = super().build(samples)
        offset, gain = self.pick((3, 1), (0, 30), (3, 30))
        for feed in feeds:
            feed["x"] += offset
            feed["x"][..., 1] *= gain
        return model, feeds

    def step(self, x, *tables):
        if tables == (PRODUCTS,):
            tables = [self.pick(PRODUCTS, PRODUCTS, [SkewedGraph.uneven_layers])]
        return super().step(x, *tables)

    def uneven_layers(self, x):
        """Two MatMuls, of which the second undoes the uneven channels of the first."""
        *rest, size = self.shapes[x]
        gains = np.geomspace(0.1, 10, 8)
        first = self.constant(self.normal(size, 8) * gains / size**0.5)
        second = self.constant(self.normal(8, size) / gains[:, None] / 8**0.5)
        hidden = self.add("Relu", self.add("MatMul", x, first, shape=[*rest, 8]))
        return self.add("MatMul", hidden, second, shape=self.shapes[x])


def changes_in(recipe):
    """The kinds of change that a recipe holds."""
    clipped = [r for r in recipe.ranges.values() if r.seen not in (None, (r.low, r.high))]
    kinds = {
        "adjustments": recipe.adjustments,
        "clipped ranges": clipped,
        "weight scales": recipe.weight_scales,
        "bias corrections": recipe.bias_corrections,
    }
    return {kind for kind, found in kinds.items() if found}


def check_file(source, feeds, result, path):
    """The file has the figures reported, and its recipe writes it again without data."""
    result.save(path, force=True)
    assert result.verdict.fault is None
    for row in result.outputs:
        for optimized, found in ((False, row.qsnr), (True, row.qsnr_optimized)):
            assert kit.same_db(found, kit.output_qsnr(source, path, feeds, row.name, optimized))
    assert quick_quantize(source, recipe=result.recipe).model == result.model


def check_adjustments(source, feeds, recipe):
    """Without the quantizers, rescaled channels change the outputs only by float rounding."""
    exact = Recipe(scheme="float", adjustments=recipe.adjustments)
    adjusted = quick_quantize(source, recipe=exact).model
    least = 40 if feeds[0]["x"].dtype == np.float16 else 80
    for output in source.graph.output:
        assert kit.output_qsnr(source, adjusted, feeds, output.name) > least


@pytest.mark.parametrize(
    ("repair", "seeds", "wanted"),
    [
        (
            None,
            range(40, 60),
            {"adjustments", "clipped ranges", "weight scales", "bias corrections"},
        ),
        ("equalization", range(24, 32), {"adjustments"}),
        ("smoothquant", range(16, 24), {"adjustments"}),
        ("clipping", range(32, 40), {"clipped ranges"}),
        ("bias-correction", range(8, 16), {"bias corrections"}),
    ],
    ids=["default", "equalization", "smoothquant", "clipping", "bias-correction"],
)
def test_the_repairs_occur_and_the_file_has_the_figures(repair, seeds, wanted, tmp_path):
    occurred = set()
    for seed in seeds:
        print("seed", seed)  # pytest shows it if the graph fails
        source, feeds = (SkewedGraph if seed % 3 else RandomGraph)(seed).build(SAMPLES)
        result = quick_quantize(source, feeds, repair=repair, **FORMATS[seed % len(FORMATS)])
        check_file(source, feeds, result, tmp_path / "out.onnx")
        if result.recipe.adjustments:
            check_adjustments(source, feeds, result.recipe)
        occurred |= changes_in(result.recipe)
    assert occurred == wanted


@pytest.mark.parametrize("seed", range(60, 63))
def test_the_fix_that_default_stats_finds_has_the_figures_that_it_states(seed, tmp_path):
    source, feeds = SkewedGraph(seed).build(SAMPLES)
    result = qanalyze.stats(source, feeds, weight_bits=3)
    check_file(source, feeds, result, tmp_path / "before.onnx")
    fixed = result.best_fix.apply()
    check_file(source, feeds, fixed, tmp_path / "after.onnx")
    assert kit.same_db(result.best_fix.qsnr, fixed.verdict.qsnr)
    assert fixed.verdict.qsnr > result.verdict.qsnr
