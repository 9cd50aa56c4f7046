"""`bench`, and the verdict's speed. A fake clock stands in wherever a time is checked."""

import os
import time
from collections import Counter
from itertools import count

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import qanalyze
from qanalyze.errors import ModelError, OptionError
from qanalyze.execute import timing
from qanalyze.execute.runtime import Runtime
from qanalyze.report.views.verdict import verdict_block
from qanalyze.results.verdict import Verdict
from tests import kit
from tests.algorithms.test_default import block, fused_ops, tokens
from tests.kit import node, normal
from tests.matching import tools

FLOAT_KERNELS = ("Conv", "FusedConv", "Gemm", "FusedGemm", "MatMul", "FusedMatMul")


def bench(*models, **options):
    return qanalyze.bench(*models, seconds=0.005, **options)


@pytest.fixture
def clock(monkeypatch):
    """Each model takes as many milliseconds as it has nodes. Gives the order of the runs."""
    order, make = [], timing.TimedModel.__init__

    def init(self, model, *rest):
        make(self, model, *rest)
        self.nodes = len(getattr(model, "graph", None) or onnx.load(model).graph.node)

    monkeypatch.setattr(timing.TimedModel, "__init__", init)
    monkeypatch.setattr(
        timing.TimedModel, "__call__", lambda s: order.append(s.nodes) or s.nodes / 1e3
    )
    return order


def test_models_take_turns_and_speeds_are_against_the_first(clock):
    short, long = kit.dense(depth=1), kit.dense(depth=4)
    first, second = bench(long, short).models
    assert (first.ms, second.ms) == pytest.approx((len(long.graph.node), len(short.graph.node)))
    assert (first.speedup, second.speedup) == (1, pytest.approx(first.ms / second.ms))
    assert np.count_nonzero(np.diff(clock)) >= 7
    assert len(clock) > first.runs + second.runs  # the others warmed up


def test_the_spread_is_the_quartiles():
    times = iter([9, 9, 1, 2, 3, 4, 5])
    (found,) = timing.time_in_turn([lambda: next(times)], 60, most_rounds=5)
    assert (found.low, found.median, found.high, found.runs) == (2, 3, 4, 5)


def speedup_of(first, second):
    """Of two models whose rounds take these seconds, five rounds at a time."""

    def timer(seconds):
        runs = iter([x for at in range(0, len(seconds), 5) for x in (9, *seconds[at : at + 5])])
        return lambda: next(runs)

    return timing.steady_speedup([timer(first), timer(second)], 60, 5)


def test_load_that_slows_both_models_alike_cancels():
    load = np.array([1, 3, 1, 7, 2])
    assert speedup_of(0.84 * load, load) == pytest.approx(0.84)


def test_a_speed_that_varies_too_much_is_left_out():
    assert speedup_of([1.2, 0.8, 1.3, 0.7, 1.2] * 3, [1] * 15) is None


def test_more_rounds_outvote_a_disturbed_one():
    assert speedup_of([2, 2, 9, 2, 2] + [2] * 5, [1] * 10) == 2


@pytest.mark.skipif(os.name == "nt", reason="Windows' CPU clock is too coarse")
@pytest.mark.parametrize(("threads", "seconds"), [(None, 1), (1, 1), (2, 5)])
def test_one_thread_is_timed_in_cpu_time(monkeypatch, threads, seconds):
    monkeypatch.setattr(time, "thread_time", count(step=1).__next__)
    monkeypatch.setattr(time, "perf_counter", count(step=5).__next__)
    model = ir.from_proto(kit.dense())
    assert timing.TimedModel(model, Runtime(threads=threads), [{"x": normal(2, 16)}])() == seconds


@pytest.mark.parametrize(
    ("name", "form"),
    [
        *(("cnn", form) for form in ("qdq", "qoperator folded", "dynamic", {}, {"plain": True})),
        *(("transformer", form) for form in ("qdq", "dynamic", {}, {"plain": True})),
        *(("mlp", {"scheme": scheme}) for scheme in ("int8", "w8", "w8a16", "w4a8", "dynamic")),
    ],
    ids=str,
)
def test_float_nodes_are_those_of_the_optimised_graph(samples, tmp_path, name, form):
    model, data = kit.sample(samples, name, 4)
    ours = isinstance(form, dict)
    other = (
        qanalyze.quantize(model, data, quick=True, **form).model if ours else tools.peer(name, form)
    )
    first, second = bench(model, other, data=data).models
    for row, source in ((first, onnx.load(model)), (second, other)):
        ops = Counter(fused_ops(source, tmp_path))
        assert len(row.float_nodes) == sum(ops[op] for op in FLOAT_KERNELS)
        assert row.integer_share == pytest.approx(1 - sum(n.share for n in row.float_nodes))
    assert first.integer_share == 0


def test_the_share_counts_multiply_accumulates():
    weights = {"w": normal(8, 16), "v": normal(16, 24)}
    nodes = [node("MatMul", "x w", "h"), node("Tanh", "h", "t"), node("MatMul", "t v", "y")]
    model = kit.model(nodes, {"x": ["n", 3, 8]}, "y", weights)
    other = qanalyze.quantize(model, normal(2, 3, 8), exclude="n_y", quick=True).model
    (row,) = bench(other).models
    assert row.integer_share == 8 * 16 / (8 * 16 + 16 * 24)
    assert [(n.name, n.reason) for n in row.float_nodes] == [("n_y", "it is not quantized")]


@pytest.mark.parametrize(
    ("shape", "options", "reason"),
    [
        ((1, 8, 48), {"plain": True}, "into a float Gemm"),
        (("n", 8, 48), {"scheme": "int16"}, "it reads uint16"),
        (("n", 8, 48), {"float_activations": "*"}, "decoded at load"),
    ],
)
def test_each_float_node_has_its_reason(shape, options, reason):
    other = qanalyze.quantize(block(shape), tokens(2), quick=True, **options).model
    reasons = [row.reason for row in bench(other).models[0].float_nodes]
    assert len(reasons) == 2
    assert all(reason in found for found in reasons)


def test_a_convolution_needs_its_output_quantized():
    model = kit.model(
        [node("Conv", "x w", "y")], {"x": [1, 4, 6, 6]}, "y", {"w": normal(4, 4, 3, 3)}
    )
    other = qanalyze.quantize(model, normal(2, 4, 6, 6), plain=True, quick=True).model
    assert "output is not quantized" in bench(other).models[0].float_nodes[0].reason


def test_the_command_line(run, tmp_path):
    paths = [tmp_path / folder / "model.onnx" for folder in ("a", "b")]
    quantized = qanalyze.quantize(block(), scheme="fp16").model
    for path, model in zip(paths, (block(), quantized), strict=True):
        path.parent.mkdir()
        onnx.save(model, path)
    shown = run("bench", *paths, "--threads", 2, "--seconds", 0.01, "--json", tmp_path / "out.json")
    assert shown.exit_code == 0
    assert max(map(len, shown.stdout.splitlines())) <= 80
    for words in ("2 threads", "In float in b/model.onnx", "n_p", "x 1x8x48"):
        assert words in shown.stdout
    assert [row.name for row in qanalyze.load_result(tmp_path / "out.json").models] == [
        "a/model.onnx",
        "b/model.onnx",
    ]


def test_bad_input_names_the_cause():
    with pytest.raises(ModelError, match="inputs differ"):
        bench(kit.dense(16), kit.dense(8))
    with pytest.raises(OptionError, match="--seconds"):
        qanalyze.bench(kit.dense(), seconds=0)


@pytest.mark.parametrize("command", ["stats", "quantize", "validate", "compress_weights"])
def test_a_verdict_has_the_speed_unless_it_is_quick(clock, command):
    model, data, method = kit.dense(64, 2), normal(4, 64), getattr(qanalyze, command)
    speedup = method(model, data).verdict.speedup
    assert speedup == pytest.approx(min(clock) / max(clock))
    assert method(model, data, quick=True).verdict.speedup is None


def test_compare_times_the_other_model_and_a_shard_does_not(clock):
    model, data = kit.dense(depth=2), normal(4, 16)
    other = qanalyze.quantize(model, data, quick=True).model
    wanted = len(model.graph.node) / len(other.graph.node)
    assert qanalyze.compare(model, other, data).verdict.speedup == pytest.approx(wanted)
    assert qanalyze.stats(model, data, shard="1/2").verdict.speedup is None


@pytest.mark.parametrize(
    ("speedup", "words"),
    [
        (1.62, "26% of the size, 1.6× as fast."),
        (1.0, "26% of the size, as fast as float."),
        (0.64, "26% of the size, but slower than float (0.64× its speed)."),
    ],
)
def test_the_sentence_says_when_it_is_slower(speedup, words):
    verdict = Verdict(grade="good", qsnr=30, samples=8, size_ratio=0.26, speedup=speedup)
    assert verdict_block(verdict).text.endswith(words)
