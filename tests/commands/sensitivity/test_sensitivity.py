import numpy as np
import pytest

import qanalyze
from qanalyze.errors import ModelError, OptionError, UnknownNameError
from qanalyze.evaluate import references
from qanalyze.execute.segment import Segment
from tests import kit
from tests.commands.sensitivity import graphs
from tests.kit import plain_quantize, quick_compare, quick_quantize
from tests.matching import tools


def check_against_brute_force(model, data, most=None, **options):
    """Each figure equals that of a whole model that was built with nodes excluded."""
    result = qanalyze.sensitivity(model, data, **options)
    options.pop("group", None)
    every = [name for row in result.nodes for name in row.members or [row.name]]

    def excluding(names):
        return quick_quantize(model, data, exclude=names, **options).output_qsnr

    whole = excluding([])
    assert result.nodes
    assert kit.same_db(result.output_qsnr, whole)
    for row in result.nodes[:most]:
        members = row.members or [row.name]
        assert kit.same_db(whole + row.gain, excluding(members)), row.name
        assert kit.same_db(row.output_qsnr, excluding([n for n in every if n not in members])), (
            row.name
        )
    figures = [row.output_qsnr for row in result.nodes]
    assert figures == sorted(figures)
    return result


@pytest.mark.parametrize("name", kit.SAMPLE_NAMES)
def test_equals_brute_force_on_the_samples(samples, name):
    check_against_brute_force(*kit.sample(samples, name, 4), most=None if name == "mlp" else 2)


@pytest.mark.parametrize("scheme", ["w4", "int16", "dynamic", "bf16", "fp8-e4m3"])
def test_equals_brute_force_in_other_schemes(scheme):
    check_against_brute_force(kit.dense(depth=2), graphs.rows(4), scheme=scheme)


@pytest.mark.parametrize("kind", graphs.KINDS)
def test_equals_brute_force_on_other_kinds_of_model(kind):
    check_against_brute_force(graphs.KINDS[kind](), graphs.data_for(kind, 4))


@pytest.mark.parametrize("output", ["r0", "h1", "x"])
def test_judges_inner_tensors(output):
    result = check_against_brute_force(
        kit.dense(depth=3), graphs.rows(4), output=[output, "r1"], plain=True
    )
    assert (result["fc2"].output_qsnr, result["fc2"].blame) == (np.inf, None)


def test_starts_from_a_recipe_that_compare_exported(samples):
    model, data = kit.sample(samples, "mlp", 4)
    recipe = quick_compare(model, tools.peer("mlp", "qdq"), data).recipe
    check_against_brute_force(model, data, recipe=recipe)


def test_figures_equal_plain_onnxruntime_on_the_written_model():
    model, data = graphs.chain(), graphs.rows(6)
    row = qanalyze.sensitivity(model, data, plain=True)["fc1"]
    for scheme, found in (("int8", row.output_qsnr), ("w8", row.weights_qsnr)):
        alone = plain_quantize(model, data, scheme=scheme, exclude=["fc0", "fc2"]).model
        assert kit.same_db(found, kit.output_qsnr(model, alone, data))


@pytest.mark.parametrize("where", [0, 1, 2])
def test_ranks_an_outlier_channel_first_and_blames_the_activations(where):
    worst = qanalyze.sensitivity(
        graphs.outlier_channel(where, 60), graphs.rows(8), plain=True
    ).nodes[0]
    assert (worst.name, worst.blame) == (f"fc{where}", "activations")
    assert worst.gain > 10


def test_ranks_an_outlier_weight_first_and_blames_the_weights():
    first, second = graphs.weight(0), graphs.weight(1)
    first[:, 5], second[5] = 0, 50  # a dead channel's weights set every column's scale
    worst = qanalyze.sensitivity(graphs.chain(w0=first, w1=second), graphs.rows(8)).nodes[0]
    assert (worst.name, worst.blame) == ("fc1", "weights")


@pytest.mark.parametrize(
    ("group", "names"),
    [
        ("op", {"Gather", "MatMul", "Gemm"}),
        ("prefix", {"/embed", "/block1", "/block2", "/fc"}),
        ("prefix:1", {"/embed", "/block1", "/block2", "/fc"}),
        (["/block1", "/block2*"], {"/embed/Gather", "/block1", "/block2", "/fc/Gemm"}),
    ],
)
def test_groups_are_measured_as_wholes(samples, group, names):
    result = check_against_brute_force(
        *kit.sample(samples, "transformer", 2), 1, group=group, plain=True
    )
    assert {row.name for row in result.nodes} == names
    assert sum(len(row.members) for row in result.nodes) == 18


def test_a_prefix_ends_with_its_number():
    result = qanalyze.sensitivity(graphs.chain(12), graphs.rows(1), group="fc1")
    assert result["fc1"].members == ["fc1"]


def test_the_nodes_ahead_are_not_run_again(monkeypatch):
    runs, run = [], Segment.run

    def counted(self, values):
        runs.extend(node.name for node in self.nodes)
        return run(self, values)

    monkeypatch.setattr(Segment, "run", counted)
    qanalyze.sensitivity(graphs.chain(10), graphs.rows(1))
    assert runs.count("fc0") < 10 < 25 < runs.count("fc9")


@pytest.mark.parametrize(("scheme", "cut"), [("int8", True), ("dynamic", False)])
def test_trailing_padding_is_cut_only_where_it_changes_nothing(monkeypatch, scheme, cut):
    lengths, shortened = [], references.trimmed
    monkeypatch.setattr(references, "trimmed", lambda f, n: lengths.append(n) or shortened(f, n))
    mask = (np.arange(64) < np.array([[20], [5]])).astype(np.int64)
    data = {
        "x": kit.normal(2, 64, 16) * (4 - 3 * mask[..., None]).astype("f"),
        "attention_mask": mask,
    }
    model = graphs.chain(2)
    model.graph.input[0].CopyFrom(kit.info("x", ["n", "t", 16]))
    model.graph.input.append(kit.info("attention_mask", (np.int64, ["n", "t"])))
    check_against_brute_force(model, data, scheme=scheme)
    assert set(lengths[-2:]) == ({24, 8} if cut else {None})


def test_a_model_with_nothing_to_quantize_says_so():
    result = qanalyze.sensitivity(graphs.nothing(), graphs.rows(2))
    assert (result.nodes, result.output_qsnr) == ([], np.inf)
    assert "nothing to quantize" in str(result)


def test_bad_requests_name_the_fix(samples):
    model, data = kit.sample(samples, "cnn", 1)
    with pytest.raises(UnknownNameError, match="--group 'opp' is not op, prefix"):
        qanalyze.sensitivity(model, data, group="opp")
    with pytest.raises(OptionError, match="folds away"):
        qanalyze.sensitivity(model, data, output="/stem/conv/Conv_output_0")
    with pytest.raises(ModelError, match="no float tensor to judge"):
        qanalyze.sensitivity(graphs.two_outputs(), graphs.rows(1), output="best")


def test_the_command_prints_and_saves(run, samples, tmp_path):
    model, saved = samples / "digits_mlp.onnx", tmp_path / "result.json"
    done = run(
        "sensitivity",
        model,
        "--data",
        samples / "digits_mlp_calib.npz",
        "--samples",
        4,
        "--json",
        saved,
    )
    result = qanalyze.load_result(saved)
    assert done.exit_code == 0
    assert f"{result.nodes[0].name} hurts most" in " ".join(done.stdout.split())
    assert run("show", saved).stdout == done.stdout
    assert len(result.to_csv().splitlines()) == 4


def test_a_result_of_schema_1_still_loads(samples):
    result = qanalyze.load_result(samples.parent / "tests/formats/sensitivity_result_v1.json")
    assert [row.name for row in result.nodes] == ["/fc3/Gemm", "/fc1/Gemm", "/fc2/Gemm"]
    assert "/fc3/Gemm" in str(result)
