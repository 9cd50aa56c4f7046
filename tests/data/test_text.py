"""Text as data, and a language model's perplexity, on tiny models with a tokenizer of words."""

import json

import numpy as np
import onnx
import pytest
from scipy.special import log_softmax

from qanalyze.context.model import ModelContext
from qanalyze.errors import DataError, OptionError
from tests import kit
from tests.kit import node, normal, quick_quantize, quick_stats

SENTENCE = "the cat dog sat ran on a mat café quickly and then slept"
WORDS = ["<pad>", "<s>", "?", *SENTENCE.split()]
SIZE = len(WORDS)
LINES = ["the cat sat on a mat", "a dog ran", "", "then the café cat slept quickly"]
TOKENS = (np.int64, ["batch", "tokens"])


def ids(text):
    return [WORDS.index(word) for word in text.split()]


def tokenizer(folder, *, starts=False):
    start = {"SpecialToken": {"id": "<s>", "type_id": 0}}
    first, second = ({"Sequence": {"id": name, "type_id": at}} for at, name in enumerate("AB"))
    template = {"type": "TemplateProcessing", "single": [start, first]}
    template["pair"] = [start, first, start, second]
    template["special_tokens"] = {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}}
    vocabulary = {word: at for at, word in enumerate(WORDS)}
    record = {
        "version": "1.0",
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "post_processor": template if starts else None,
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "?"},
    }
    (folder / "tokenizer.json").write_text(json.dumps(record))
    return folder / "tokenizer.json"


def language_model(folder, *, causal=True, cache=False, more=None):
    """Each token's scores come from the sum of the embeddings before it, or of all."""
    weights = {"table": normal(SIZE, 32), "head": normal(32, SIZE) / 20, "one": np.array(1)}
    nodes = [node("Gather", "table input_ids", "e")]
    nodes.append(node("CumSum", "e one", "sum", reverse=int(not causal)))
    nodes += [node("Tanh", "sum", "h"), node("MatMul", "h head", "logits")]
    inputs = {"input_ids": TOKENS, "attention_mask": TOKENS, **(more or {})}
    outputs = {"logits": ["batch", "tokens", SIZE]}
    if cache:
        inputs |= {"position_ids": TOKENS, "use_cache_branch": (bool, [1])}
        inputs["past_key_values.0.key"] = ["batch", "past", 32]
        nodes.append(node("Concat", "past_key_values.0.key e", "present.0.key", axis=1))
        outputs["present.0.key"] = None
    folder.mkdir(exist_ok=True)
    onnx.save(kit.model(nodes, inputs, outputs, weights), folder / "model.onnx")
    return folder / "model.onnx"


def feeds(model, data, **options):
    return [batch.feed for batch in ModelContext(model, data, options).data]


@pytest.mark.parametrize("form", ["list", "txt", "windows txt", "utf-16", "jsonl", "bare jsonl"])
def test_an_encoder_gets_a_sample_for_each_line(tmp_path, form):
    model = language_model(tmp_path, causal=False, more={"token_type_ids": TOKENS})
    tokenizer(tmp_path, starts=True)
    content = {
        "txt": "\n".join(LINES).encode(),
        "windows txt": "\r\n".join([*LINES, ""]).encode("utf-8-sig"),
        "utf-16": "\n".join(LINES).encode("utf-16"),
        "jsonl": "\n".join(json.dumps({"id": "a", "text": line}) for line in LINES).encode(),
        "bare jsonl": "\n\n".join(map(json.dumps, LINES)).encode(),
    }
    data = LINES if form == "list" else tmp_path / ("a.jsonl" if "jsonl" in form else "a.txt")
    if form != "list":
        data.write_bytes(content[form])
    found = feeds(model, data)
    assert [feed["input_ids"].tolist() for feed in found] == [[[1, *ids(x)]] for x in LINES if x]
    assert all(f["attention_mask"].all() and not f["token_type_ids"].any() for f in found)


@pytest.mark.parametrize(
    "record",
    [
        {"text_pair": "a dog ran", "text": "the cat"},
        {"idx": 3, "sentence1": "the cat", "sentence2": "a dog ran", "label": "on"},
        {"title": "mat", "context": "a dog ran", "question": "the cat", "answers": {"text": ["a"]}},
        {"queryId": "q1", "Query": "the cat", "Passage": "a dog ran", "url": "mat"},
        {"hypothesis": "a dog ran", "premise": "the cat"},
        {"query": "the cat", "text": "a dog ran"},
        ["the cat", "a dog ran"],
    ],
    ids=str,
)
def test_a_pair_is_encoded_as_a_pair(tmp_path, record):
    model = language_model(tmp_path, causal=False, more={"token_type_ids": TOKENS})
    tokenizer(tmp_path, starts=True)
    records = [record, {"text": "mat", "text_pair": None}]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    for data in (tmp_path / "a.jsonl", records):
        (feed,) = feeds(model, data, batch_size=2)
        assert feed["input_ids"][0].tolist() == ids("<s> the cat <s> a dog ran")
        assert feed["token_type_ids"].tolist() == [[0, 0, 0, 0, 1, 1, 1], [0] * 7]
        assert feed["attention_mask"].sum(axis=1).tolist() == [7, 2]


def test_the_longer_text_of_a_pair_is_cut_first(tmp_path):
    model = language_model(tmp_path, causal=False, more={"token_type_ids": TOKENS})
    tokenizer(tmp_path, starts=True)
    pairs = [("mat", SENTENCE), (SENTENCE, "mat"), (SENTENCE, "a dog ran on a mat")]
    (feed,) = feeds(model, pairs, shape="input_ids:3x6")
    kept = ["<s> mat <s> the cat dog", "<s> the cat dog <s> mat", "<s> the cat <s> a dog"]
    assert feed["input_ids"].tolist() == list(map(ids, kept))
    assert feed["token_type_ids"].sum(axis=1).tolist() == [3, 1, 2]


def test_a_decoder_reads_both_texts_of_a_pair(tmp_path):
    tokenizer(tmp_path)
    (feed,) = feeds(language_model(tmp_path), [{"question": "the cat", "context": "a dog"}])
    assert feed["input_ids"].tolist() == [ids("the cat a dog")]


@pytest.mark.parametrize(
    "record",
    [
        {"doc_id": "dog", "review": "the cat", "label": "mat", "sourceUrl": "on"},
        {"text": "the cat", "title": "dog", "messages": [{"role": "user", "content": "mat"}]},
    ],
    ids=str,
)
def test_the_text_is_found_among_other_keys(tmp_path, record):
    tokenizer(tmp_path)
    (feed,) = feeds(language_model(tmp_path, causal=False), [record])
    assert feed["input_ids"].tolist() == [ids("the cat")]


def test_text_that_is_not_read_is_named(tmp_path):
    tokenizer(tmp_path)
    data = ModelContext(language_model(tmp_path), [{"id": "a", "text": "cat", "body": "dog"}]).data
    assert data.notes[0].endswith("was read from 'text', and not from 'body'.")


def test_samples_draws_from_all_the_lines(tmp_path):
    tokenizer(tmp_path)
    found = feeds(language_model(tmp_path, causal=False), ["cat"] * 9 + ["dog"] * 9, samples=2)
    assert [feed["input_ids"].item() for feed in found] == ids("cat dog")


def test_lines_are_padded_and_cut_to_a_shape(tmp_path):
    model, file = language_model(tmp_path / "a", causal=False), tokenizer(tmp_path)
    options = {"tokenizer": file, "shape": "input_ids:3x4"}
    (feed,) = feeds(model, LINES, **options)
    assert feed["input_ids"][:2].tolist() == [ids("the cat sat on"), [*ids("a dog ran"), 0]]
    assert feed["attention_mask"].sum(axis=1).tolist() == [4, 3, 4]
    result = quick_quantize(model, LINES, **options)
    assert any("2 of the texts were cut to 4 tokens" in note for note in result.notes)
    assert result.settings["tokenizer"] == "tokenizer.json"
    assert "Perplexity" not in str(result)


@pytest.mark.parametrize("cache", [False, True])
def test_a_decoder_gets_windows_and_its_other_inputs(tmp_path, cache):
    model = language_model(tmp_path / "onnx", cache=cache)
    tokenizer(tmp_path, starts=True)
    found, running = feeds(model, LINES * 30), ids(" ".join(LINES * 30))
    fed = [token for feed in found for token in feed["input_ids"][0]]
    assert fed == [1, *running[:255], 1, *running[255:]]
    assert len(found) == (10 if cache else 2)
    if cache:
        assert found[0]["position_ids"].tolist() == [list(range(252))]
        assert found[0]["past_key_values.0.key"].shape == (1, 0, 32)
        assert found[0]["use_cache_branch"].tolist() == [False]
        notes = quick_stats(model, LINES * 30).notes
        assert any("the mask, the positions, the branch flag, empty caches" in n for n in notes)


@pytest.mark.parametrize("cache", [False, True])
def test_perplexity_is_that_of_a_plain_loop_on_the_written_model(tmp_path, cache):
    model, rng = language_model(tmp_path, cache=cache), np.random.default_rng(0)
    tokenizer(tmp_path)
    calib, text = ([" ".join(rng.choice(WORDS[3:], 203))] for _ in range(2))
    options = {"shape": "input_ids:1x20", "scheme": "w4", "mask": "attention_mask"}
    result = quick_quantize(model, text, calib=calib, **options)
    metrics = {metric.name: metric for metric in result.verdict.metrics}
    for name, source in (("perplexity_float", model), ("perplexity", result.model)):
        session, losses = kit.session(source), []
        for feed in feeds(model, text, shape=options["shape"]):
            count = feed["attention_mask"].sum()
            scores = log_softmax(session.run(["logits"], feed)[0][0].astype(np.float64), axis=1)
            losses += [-scores[at, feed["input_ids"][0, at + 1]] for at in range(count - 1)]
        assert len(losses) == 203 - 11
        assert metrics[name].value == pytest.approx(np.exp(np.mean(losses)), rel=1e-5)
        assert metrics[name].low < metrics[name].value < metrics[name].high
    assert {"kl", "agreement"} < metrics.keys()
    assert "Perplexity goes from" in " ".join(str(result).split())


def test_numbers_stay_a_table_unless_a_tokenizer_is_named(tmp_path):
    nodes, path = [node("Gather", "table ids", "y")], tmp_path / "model.onnx"
    onnx.save(
        kit.model(nodes, {"ids": (np.int64, ["n", 3])}, "y", {"table": normal(SIZE, 4)}), path
    )
    file, data = tokenizer(tmp_path), tmp_path / "rows.txt"
    data.write_text("4 5 6\n7 8 9\n")
    assert feeds(path, data)[1]["ids"].tolist() == [[7, 8, 9]]
    assert feeds(path, data, tokenizer=file)[1]["ids"].tolist() == [[2, 2, 2]]
    with pytest.raises(DataError, match="has no mask"):
        feeds(path, ["a cat", "the cat sat"])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "the café".encode("cp1252"), "not UTF-8"),
        ("a.jsonl", b'"a \\ud83d"', "line 1 of a.jsonl holds half of a character"),
        ("a.txt", b" \n\n", "no text"),
        ("a.jsonl", b'{"text": "a"}\n{"text"', "line 2 of a.jsonl is not JSON"),
        ("a.jsonl", b'{"q": "a", "r": "cat"}', "strings under 'q', 'r'"),
        ("a.jsonl", b'{"id": "a", "text": null}', "line 1 of a.jsonl has no text"),
        ("a.jsonl", b'{"uid": "a", "input_ids": [4]}', "already split into 'input_ids'"),
        ("a.jsonl", b'[{"role": "user", "content": "a"}]', "has no chat template"),
        ("a.jsonl", b'{"name": "a", "words": ["the", "cat"]}', "a list or a record under 'words'"),
        ("a.jsonl", b'{"query": "a", "passage": ["cat"]}', "a list or a record under 'passage'"),
        ("a.jsonl", b'{"text": "a", "hypothesis": "cat"}', "under 'text', 'hypothesis'"),
        ("a.jsonl", b'{"ref": "n-1", "x": [4]}\n{"ref": "n-2", "x": [5]}', "look like ids"),
        ("a.jsonl", b'{"source": "wiki", "x": [4]}\n' * 2, "look like labels"),
    ],
)
def test_bad_text_names_the_cause(tmp_path, name, content, message):
    model = language_model(tmp_path)
    tokenizer(tmp_path)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=message):
        feeds(model, tmp_path / name)


def test_what_is_lacking_is_named(tmp_path):
    with pytest.raises(DataError, match="--tokenizer"):
        feeds(language_model(tmp_path), LINES)
    with pytest.raises(OptionError, match="cannot read the tokenizer"):
        feeds(language_model(tmp_path), LINES, tokenizer=tmp_path / "model.onnx")
    with pytest.raises(DataError, match="cannot feed 'speech'"):
        feeds(language_model(tmp_path, more={"speech": [1, 4, 8]}), LINES)
