"""Nodes inside an If, a Loop or a Scan, against the same steps written out."""

import numpy as np
import onnx
import pytest

import qanalyze
from qanalyze.execute.runtime import Runtime
from tests import kit
from tests.kit import node, normal, quick_quantize, quick_stats

STEPS, WIDTH = 5, 32
WEIGHTS = {"w": normal(WIDTH, WIDTH, scale=0.25), "v": normal(WIDTH, WIDTH, seed=1, scale=0.25)}
FEEDS = [
    {"x": normal(STEPS, 1, WIDTH, seed=s), "h": normal(1, WIDTH, seed=50 + s)} for s in range(6)
]
INPUTS, ROW = {"x": [STEPS, 1, WIDTH], "h": [1, WIDTH]}, [1, WIDTH]
CELL = [node("MatMul", "s w", "p", "mix"), node("Add", "p frame", "a"), node("Tanh", "a", "next")]


def loop():
    formal = {"i": (np.int64, []), "go": (bool, []), "s": ROW}
    nodes = [node("Gather", "x i", "frame"), *CELL, node("Identity", "go", "again")]
    body = kit.graph(nodes, formal, {"again": (bool, []), "next": ROW})
    holder = node("Loop", ["count", "", "h"], "y", "repeat", body=body)
    return kit.model([holder], INPUTS, "y", {"w": WEIGHTS["w"], "count": np.array(STEPS)})


def scan():
    body = kit.graph(CELL, {"s": ROW, "frame": ROW}, {"next": ROW})
    backwards = {"num_scan_inputs": 1, "scan_input_directions": [1]}
    holder = node("Scan", "h x", "y", "repeat", body=body, **backwards)
    return kit.model([holder], INPUTS, "y", {"w": WEIGHTS["w"]})


def on_grid(values, row):
    return (
        np.clip(np.rint(values / row.scale) + row.zero_point, -128, 127) - row.zero_point
    ) * row.scale


def stored_weight(model):
    arrays = {}
    for graph in (model.graph, *(a.g for n in model.graph.node for a in n.attribute)):
        arrays |= {t.name: onnx.numpy_helper.to_array(t) for t in graph.initializer}
    return arrays["w_quantized"] * arrays["w_scale"].astype(np.float64)


@pytest.mark.parametrize(("make", "order"), [(loop, 1), (scan, -1)])
def test_ranges_and_figures_cover_every_iteration(make, order):
    result = quick_stats(make(), FEEDS, calib=FEEDS)
    (qparams,), rounded = result.quantizers, stored_weight(result.model)
    states, exact, local, total, ends = [], [], [], [], []
    for feed in FEEDS:
        s = q = feed["h"].astype(np.float64)
        for frame in feed["x"][::order]:
            states.append(s)
            exact.append(s @ WEIGHTS["w"])
            local.append(on_grid(s, qparams) @ rounded)
            total.append(on_grid(q, qparams) @ rounded)
            s, q = np.tanh(exact[-1] + frame), np.tanh(total[-1] + frame)
        ends.append((s, q))
    assert (qparams.min, qparams.max) == pytest.approx((np.min(states), np.max(states)), rel=1e-5)
    assert kit.same_db(result["mix"].local_qsnr, kit.qsnr(exact, local), 0.05)
    assert kit.same_db(result["mix"].qsnr, kit.qsnr(exact, total), 0.2)
    assert kit.same_db(result.output_qsnr, kit.output_qsnr(make(), result.model, FEEDS))
    assert kit.same_db(result.output_qsnr, kit.qsnr(*map(list, zip(*ends, strict=True))), 0.3)
    assert "mix" not in [row.name for row in result.skipped]


def test_every_search_reaches_into_a_loop():
    source, feeds = loop(), FEEDS + [{n: -x for n, x in feed.items()} for feed in FEEDS]
    (row,) = qanalyze.sensitivity(source, feeds).nodes
    assert kit.same_db(row.output_qsnr, quick_quantize(source, feeds).output_qsnr)
    for minimize in ("latency", "size"):
        tuned = qanalyze.tune(source, feeds, min_output_qsnr=row.output_qsnr + 3, minimize=minimize)
        assert row.output_qsnr + 2 < kit.output_qsnr(source, tuned.model, feeds) < np.inf
    assert quick_quantize(source, feeds, exclude="repeat").output_qsnr == np.inf


def choice(*, shared):
    def branch(name, weight):
        nodes = [node("MatMul", f"h {weight}", f"{name}_y", name)]
        return kit.graph(nodes, {}, {f"{name}_y": ROW})

    both = {"then_branch": branch("yes", "w"), "else_branch": branch("no", "w" if shared else "v")}
    weights = {name: WEIGHTS[name] for name in ("w" if shared else "wv")}
    return kit.model(
        [node("If", "flag", "y", "if", **both)], {"h": ROW, "flag": (bool, [])}, "y", weights
    )


def flagged(flags):
    return [
        {"h": normal(1, WIDTH, seed=at) * (1 if flag else 50), "flag": np.array(flag)}
        for at, flag in enumerate(flags)
    ]


def test_each_branch_has_figures_from_the_samples_that_took_it():
    feeds = flagged([True, False, True, False, True, True])
    result = quick_stats(choice(shared=False), feeds, calib=feeds)
    for name, flag in (("yes", True), ("no", False)):
        taken = [feed for feed in feeds if feed["flag"] == flag]
        assert kit.same_db(
            result[name].qsnr, kit.output_qsnr(choice(shared=False), result.model, taken)
        )


@pytest.mark.parametrize("later", [[True], [False]], ids=["never taken", "not in calibration"])
@pytest.mark.parametrize("shared", [False, True])
def test_a_branch_that_no_sample_reached_has_integer_weights_and_is_named(shared, later):
    source = choice(shared=shared)
    result = quick_quantize(source, flagged(later), calib=flagged([True] * 8))
    assert "No sample reached 'if/else_branch'" in " ".join(result.notes)
    assert sorted(result.quantized) == ["no", "yes"]
    assert [item.op_type for item in kit.every_node(result.model.graph)].count(
        "QuantizeLinear"
    ) == 1
    assert result.bytes_after < 0.55 * result.bytes_before
    assert 35 < kit.output_qsnr(source, result.model, flagged([False] * 3), optimized=True) < 60
    again = quick_quantize(source, recipe=result.recipe).model
    assert again.SerializeToString() == result.model.SerializeToString()


def test_no_variant_of_an_if_holds_a_copy_of_its_branches_weights(monkeypatch):
    def branch(name):
        nodes = [node("MatMul", f"h {name}_w", f"{name}_y", name)]
        graph = kit.graph(nodes, {}, {f"{name}_y": [1, 2048]})
        graph.initializer.append(onnx.numpy_helper.from_array(normal(WIDTH, 2048), f"{name}_w"))
        return graph

    def opened(self, content, weights, **options):
        sizes.extend([len(content)] if b"DequantizeLinear" in content else [])
        return session(self, content, weights, **options)

    sizes, session = [], Runtime.session
    monkeypatch.setattr(Runtime, "session", opened)
    choose = node("If", "flag", "y", "if", then_branch=branch("yes"), else_branch=branch("no"))
    model = kit.model([choose], {"h": ROW, "flag": (bool, [])}, "y", {})
    qanalyze.sensitivity(model, flagged([True, False] * 3))
    assert 0 < max(sizes) < WIDTH * 2048


def test_plain_leaves_a_loop_in_float():
    result = quick_quantize(loop(), FEEDS, plain=True)
    assert (result.quantized, [row.name for row in result.skipped]) == ([], ["mix"])
