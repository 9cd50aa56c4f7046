import json
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

import qanalyze
from tests import kit
from tests.kit import quick_quantize, quick_stats
from tests.mutation import mutated


def assert_close(found, wanted):
    if isinstance(wanted, dict):
        assert found.keys() == wanted.keys()
        found, wanted = list(found.values()), list(wanted.values())
    if isinstance(wanted, list):
        for pair in zip(found, wanted, strict=True):
            assert_close(*pair)
    else:
        assert found == (
            pytest.approx(wanted, rel=1e-9, abs=1e-9) if isinstance(wanted, float) else wanted
        )


@pytest.mark.parametrize(("name", "first"), [("cnn", 0), ("transformer", 1)])
def test_merged_shards_equal_one_run(samples, tmp_path, name, first):
    source, data = kit.sample(samples, name, 10)
    flags = {"recipe": quick_quantize(source, data, samples=2).recipe, "acc_bits": 14}
    files = [tmp_path / f"{index}.json" for index in range(first, first + 3)]
    for file in files:
        quick_stats(source, data, shard=f"{file.stem}/3", **flags).to_json(file)
    assert_close(qanalyze.merge(*files).to_dict(), quick_stats(source, data, **flags).to_dict())


@pytest.fixture(scope="module")
def shard():
    def measure(part, model=None, seed=0, **flags):
        return quick_stats(model or kit.dense(2), kit.normal(4, 2, seed=seed), shard=part, **flags)

    return measure


def test_results_travel_between_processes(shard):
    deep = quick_quantize(kit.dense(2, depth=300), scheme="w8")
    assert pickle.loads(pickle.dumps(deep)).model == deep.model
    parts = [pickle.loads(pickle.dumps(shard(f"{index}/2"))) for index in (1, 2)]
    assert qanalyze.merge(parts).output_qsnr == pytest.approx(shard(None).output_qsnr)


def test_shards_that_do_not_belong_together_are_refused(shard):
    first = shard("1/2")
    for others, message in [
        ([first], "overlap: both are shard 1/2"),
        ([], "only 1 of 2 shards were given. Add '2/2'"),
        ([shard("2/3")], "the number of shards"),
        ([shard("2/2", seed=1, recipe=first.recipe)], "differ in"),
        ([shard("2/2", scheme="int16")], "the setting 'scheme'"),
        ([shard("2/2", kit.dense(2, depth=2))], "their model"),
        ([shard(None)], "is not a shard"),
    ]:
        with pytest.raises(qanalyze.QAnalyzeError, match=message):
            qanalyze.merge([first, *others])
    assert qanalyze.merge([shard((2, 2)), first]).samples == 4
    assert first.samples == first.shard.totals["samples"] == 2


@pytest.mark.parametrize("part", ["3/2", "1/0", "1", "a/b", "-1/2", "1/5"])
def test_a_nonsense_shard_is_refused(shard, part):
    with pytest.raises(qanalyze.QAnalyzeError, match="--shard"):
        shard(part)


@given(data=st.data())
def test_a_damaged_result_gives_figures_or_our_own_error(saved_shards, data):
    other, file, plain = saved_shards
    file.write_text(json.dumps(data.draw(mutated(plain))))
    try:
        loaded = qanalyze.load_result(file)
        assert str(loaded)
        assert loaded.to_csv()
        assert str(qanalyze.merge(loaded, other))
    except qanalyze.QAnalyzeError:
        pass


@pytest.fixture(scope="module")
def saved_shards(shard, tmp_path_factory):
    return shard("2/2"), tmp_path_factory.mktemp("shards") / "1.json", shard("1/2").to_dict()
