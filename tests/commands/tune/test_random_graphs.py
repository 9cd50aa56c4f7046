from hypothesis import given, settings
from hypothesis import strategies as st

import qanalyze
from tests import kit
from tests.cases.test_random_graphs import WIDTH, models
from tests.commands.sensitivity.test_sensitivity import check_against_brute_force
from tests.kit import quick_quantize

DATA = {"x": kit.normal(4, 5, WIDTH, seed=3)}
SCHEMES = st.sampled_from(["int8", "int8", "w4a8", "w4", "int8-per-tensor", "dynamic"])


@settings(max_examples=3)
@given(models(), SCHEMES)
def test_sensitivity_and_tune(source, scheme):
    start = quick_quantize(source, DATA, scheme=scheme)
    if not start.quantized or start.output_qsnr > 100:
        return
    check_against_brute_force(source, DATA, 2, scheme=scheme)
    result = qanalyze.tune(source, DATA, scheme=scheme, min_output_qsnr=start.output_qsnr + 6)
    assert result.target_met
    assert not [note for note in result.notes if "optimisations" in note]
    assert quick_quantize(source, recipe=result.recipe).model == result.model
