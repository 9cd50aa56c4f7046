"""A deep float16 model is screened in stages, like any other."""

import numpy as np
import pytest

import qanalyze
from tests import kit
from tests.kit import node, normal

DEPTH, WIDTH, NOISY = 44, 16, 7


def test_the_worst_node_has_nearly_the_figure_of_a_whole_run():
    names = ["x", *(f"h{at}" for at in range(DEPTH - 1)), "y"]
    nodes = [node("MatMul", f"{names[at]} w{at}", names[at + 1]) for at in range(DEPTH)]
    weights = {f"w{at}": np.linalg.qr(normal(WIDTH, WIDTH, seed=at))[0] for at in range(DEPTH)}
    weights[f"w{NOISY}"][0, 0], weights[f"w{NOISY + 1}"][0] = 30, 0
    half = np.float16
    weights = {name: weight.astype(np.float16) for name, weight in weights.items()}
    model = kit.model(nodes, {"x": (half, ["n", WIDTH])}, {"y": (half, None)}, weights)
    data = {"x": normal(8, WIDTH).astype(np.float16)}
    result = qanalyze.sensitivity(model, data, plain=True)
    worst = result.nodes[0]
    others = [row.name for row in result.nodes[1:]]
    alone = kit.plain_quantize(model, data, exclude=others).model
    assert any(row.estimated for row in result.nodes)
    assert any("approximate" in note for note in result.notes)
    assert worst.output_qsnr == pytest.approx(kit.output_qsnr(model, alone, data), abs=0.5)
