import numpy as np
import onnx_ir as ir
import pytest

import qanalyze
from qanalyze.execute.resuming import ResumingExecutor
from qanalyze.execute.runtime import Runtime
from tests import kit
from tests.kit import node

ROWS = 20_000


def drawn(source, feed, **options):
    """The outputs, which must be the same in a second run and in a second session."""
    model = ir.from_proto(source)
    first, other = (ResumingExecutor.uncut(model, Runtime(), **options) for _ in range(2))
    made = first.run(feed)
    for again in (first.run(feed), other.run(feed)):
        assert all(np.array_equal(made[name], again[name]) for name in made)
    return made


@pytest.mark.parametrize("optimized", [False, True])
@pytest.mark.parametrize("opset", [7, 13, 21])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_draws_have_the_distribution_and_type_of_their_operator(opset, dtype, optimized):
    nodes = [
        node("RandomNormal", "", "a", shape=[ROWS, 4], mean=2.0, scale=3.0),
        node("RandomUniform", "", "b", shape=[ROWS, 4], low=-1.0, high=5.0),
        node("RandomNormalLike", "x", "c"),
        node("Add", "x x", "untyped"),
        node("RandomNormalLike", "untyped", "d"),
        node("RandomUniformLike", "x", "e", dtype=1),
    ]
    outputs = {"a": None, "b": None, "c": (dtype, None), "d": (dtype, None), "e": None}
    source = kit.model(nodes, {"x": (dtype, ["n", 4])}, outputs, opset=opset)
    made = drawn(source, {"x": np.zeros((ROWS, 4), dtype)}, optimized=optimized)
    expected = {"a": (2, 3), "b": (2, 3**0.5), "c": (0, 1), "d": (0, 1), "e": (0.5, 12**-0.5)}
    for name, moments in expected.items():
        assert made[name].shape == (ROWS, 4)
        assert (made[name].mean(), made[name].std()) == pytest.approx(moments, abs=0.04)
    assert (made["c"].dtype, made["e"].dtype) == (dtype, np.float32)
    assert abs(np.mean(made["c"] * made["d"])) < 0.02


@pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3)])
def test_scalars_and_empty_tensors(shape):
    source = kit.model([node("RandomUniformLike", "x", "y")], {"x": None}, "y")
    assert drawn(source, {"x": np.zeros(shape, np.float32)})["y"].shape == shape


def test_bernoulli_and_multinomial_follow_their_probabilities():
    nodes = [node("Bernoulli", "p", "coin"), node("Log", "p", "logits")]
    nodes.append(node("Multinomial", "logits", "pick", sample_size=2))
    source = kit.model(nodes, {"p": ["n", 3]}, {"coin": None, "pick": (np.int32, None)})
    made = drawn(source, {"p": np.tile(np.float32([0.1, 0.3, 0.6]), (ROWS, 1))})
    assert made["coin"].mean(0) == pytest.approx([0.1, 0.3, 0.6], abs=0.02)
    assert made["pick"].shape == (ROWS, 2)
    assert np.bincount(made["pick"].ravel()) / 2 / ROWS == pytest.approx([0.1, 0.3, 0.6], abs=0.02)


@pytest.mark.parametrize(("training", "kept"), [(True, 0.75), (False, 1)])
def test_dropout_drops_only_in_training(training, kept):
    inputs, outputs = {"x": ["n"], "on": (bool, [])}, {"y": None, "mask": (bool, None)}
    nodes = [node("Dropout", "x ratio on", "y mask")]
    source = kit.model(nodes, inputs, outputs, {"ratio": np.float32(0.25)}, opset=12)
    x = kit.normal(ROWS)
    made = drawn(source, {"x": x, "on": np.array(training)})
    assert made["mask"].mean() == pytest.approx(kept, abs=0.02)
    np.testing.assert_allclose(made["y"], x * made["mask"] / kept, rtol=1e-6)


def noisy_loop():
    inner = [
        node("Identity", "go", "on"),
        node("RandomNormalLike", "state", "noise"),
        node("Add", "state noise", "h"),
        node("MatMul", "h w", "next"),
    ]
    inputs = {"i": (np.int64, []), "go": (bool, []), "state": None}
    body = kit.graph(inner, inputs, {"on": (bool, []), "next": None, "noise": None})
    weights = {"w": kit.normal(32, 32, scale=0.2), "steps": np.int64(3), "yes": np.array(True)}
    nodes = [node("Loop", "steps yes x", "y noises", body=body)]
    return kit.model(nodes, {"x": ["n", 32]}, "y noises", weights)


def test_each_iteration_of_a_loop_draws_anew():
    noises = drawn(noisy_loop(), {"x": kit.normal(100, 32)})["noises"]
    assert np.abs(np.corrcoef(noises.reshape(3, -1)) - np.eye(3)).max() < 0.1


def test_a_body_that_draws_has_figures():
    result = qanalyze.stats(noisy_loop(), {"x": kit.normal(16, 32)}, quick=True)
    assert 25 < result["next"].qsnr < 60
    assert result.output_qsnr > 25


@pytest.mark.parametrize("options", [{}, {"plain": True}])
def test_draws_that_are_quantized_and_returned_stay_the_same(options):
    nodes = [node("RandomNormalLike", "x", "noise"), node("MatMul", "noise w", "y")]
    source = kit.model(nodes, {"x": ["n", 32]}, "y noise", {"w": kit.normal(32, 32)})
    result = qanalyze.stats(source, {"x": kit.normal(16, 32)}, quick=True, **options)
    assert min(output.qsnr for output in result.outputs) > 30
    assert result["noise"].local_qsnr > 30
    assert any(each.op_type == "RandomNormalLike" for each in result.model.graph.node)
