"""Each algorithm works on its own, from any command that quantizes."""

import numpy as np
import pytest

import qanalyze
from qanalyze.algorithms.default import REPAIRS
from qanalyze.errors import OptionError
from tests import kit
from tests.commands.sensitivity import graphs
from tests.kit import node, normal


def uneven_layers():
    gains = np.geomspace(1, 100, graphs.WIDTH, dtype=np.float32)
    nodes = [node("MatMul", "x a", "h"), node("Relu", "h", "r"), node("MatMul", "r b", "y")]
    weights = {"a": graphs.weight(0) * gains, "b": graphs.weight(1) / gains[:, None]}
    return kit.model(nodes, {"x": ["n", graphs.WIDTH]}, "y", weights)


def rows(seed, offset=0):
    return {"x": normal(64, graphs.WIDTH, seed=seed) + offset}


PLANTED = {
    "smoothquant": (graphs.outlier_channel(), 0, {}),
    "equalization": (uneven_layers(), 0, {}),
    "clipping": (graphs.chain(1), 0, {"activation_bits": 3}),
    "bias-correction": (graphs.chain(1), 3, {"scheme": "w4"}),
}


@pytest.mark.parametrize("name", REPAIRS)
def test_a_repair_helps_on_unseen_data_and_its_recipe_repeats_it(name):
    model, offset, options = PLANTED[name]
    calib, unseen = rows(1, offset), rows(2, offset)
    plain = qanalyze.quantize(model, calib=calib, plain=True, **options)
    repaired = qanalyze.quantize(model, calib=calib, repair=name, **options)
    before, after = (kit.output_qsnr(model, r.model, unseen) for r in (plain, repaired))
    assert after > before + 2
    assert qanalyze.quantize(model, recipe=repaired.recipe).model == repaired.model
    for command in (kit.quick_stats, qanalyze.sensitivity):
        assert kit.same_db(
            command(model, unseen, calib=calib, repair=name, **options).output_qsnr, after
        )


def test_a_repair_that_does_not_help_changes_nothing_and_says_so():
    model, data = graphs.chain(1), rows(1)
    result = qanalyze.quantize(model, data, repair="equalization")
    assert result.model == qanalyze.quantize(model, data, plain=True).model
    assert any("did not help" in note for note in result.notes)


@pytest.mark.parametrize(
    ("data", "name", "message"),
    [(rows(1), "smooth", "Choose from 'equalization'"), (None, "clipping", "Pass --data")],
)
def test_refusals(data, name, message):
    with pytest.raises(OptionError, match=message):
        qanalyze.stats(graphs.chain(1), data, repair=name)
