"""Text in tables and records, with the labels beside it."""

import csv
import io
import json
import sys

import numpy as np
import pandas as pd
import pytest

from qanalyze.data import DataOptions, open_data, read_labels
from qanalyze.data.hooks import ModelHooks
from qanalyze.data.text import find_texts
from qanalyze.data.text_table import read_text_table
from qanalyze.errors import DataError, OptionError
from qanalyze.graph.inputs import InputSpec
from tests.data.test_text import ids, tokenizer

TEXTS = ["the cat sat on a mat", "a dog ran quickly", "then the café cat slept", "the dog sat"]
OTHERS = ["a cat ran on", "the dog then slept", "a mat and a cat", "on the mat"]
LABELS = [1, 0, 0, 1]
NAMES = ["yes", "no", "no", "yes"]
SPECS = [InputSpec(n, np.dtype(np.int64), ("batch", "tokens")) for n in ("input_ids", "mask")]


def opened(folder, source, specs=SPECS, is_decoder=False, **options):
    hooks = ModelHooks(tokenizer(folder), lambda: is_decoder)
    return open_data(source, specs, DataOptions(**options), model=hooks)


def fed(data):
    return [batch.feed["input_ids"][0].tolist() for batch in data]


def table(path, *columns, top="", separator=",", encoding="utf-8"):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows(zip(*columns, strict=True))
    path.write_bytes((top + text.getvalue()).encode(encoding))
    return path


def texts_in(path, content, *wanted):
    path.write_text(content)
    return find_texts(read_text_table(path, wanted), wanted).texts


@pytest.mark.parametrize(
    ("name", "columns", "style"),
    [
        ("a.tsv", (TEXTS, LABELS), {"separator": "\t"}),
        ("a.tsv", (["gj04"] * 4, LABELS, ["", "*", "*", ""], TEXTS), {"separator": "\t"}),
        ("a.tsv", (TEXTS, NAMES), {"separator": "\t", "encoding": "utf-16"}),
        ("a.csv", (range(4), TEXTS, LABELS), {}),
        ("a.csv", (range(4), TEXTS, LABELS), {"top": ",0,1\n"}),
        ("a.csv", (range(4), TEXTS, LABELS), {"top": ",body,label\n", "encoding": "utf-8-sig"}),
        (
            "a.csv",
            (NAMES, TEXTS),
            {"top": "sep=;\nReviews;\n;\nSentiment;Body\n", "separator": ";"},
        ),
        ("a.csv", (TEXTS, list("abcd"), NAMES, LABELS), {"top": "Avis,user,label_text,label\n"}),
    ],
)
def test_a_table_gives_its_text_and_its_labels(tmp_path, name, columns, style):
    path = table(tmp_path / name, *columns, **style)
    data = opened(tmp_path, path)
    assert fed(data) == list(map(ids, TEXTS))
    assert data.labels is None
    for source in (None, path):
        assert read_labels(source, data).as_classes(2).values.tolist() == LABELS
    assert read_labels([0, 0, 1, 1], data).values.tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize("form", ["jsonl", "json", "lines in json", "parquet", "frame"])
def test_labels_stay_with_their_records(tmp_path, form):
    texts = [None, TEXTS[0], " ", *TEXTS[1:]]
    source = frame = pd.DataFrame({"idx": range(6), "review": texts, "score": np.arange(6) / 4})
    if form == "parquet":
        frame.to_parquet(source := tmp_path / "a.parquet")
    elif form != "frame":
        source = tmp_path / f"a.{form.split()[-1]}"
        frame.to_json(source, orient="records", lines=form != "json")
    data = opened(tmp_path, source, samples=2)
    scores = read_labels(None, data).values
    assert fed(data) == [ids(texts[int(4 * score)]) for score in scores]
    assert data.is_drawn
    assert any("without a text were left out: 2" in note for note in data.notes)


def test_a_series_is_text(tmp_path):
    assert fed(opened(tmp_path, pd.Series([None, *TEXTS]))) == list(map(ids, TEXTS))


def test_two_columns_of_sentences_are_a_pair(tmp_path):
    path = table(tmp_path / "a.csv", TEXTS, OTHERS, ["4,75", "5", "0,4", "1"], separator=";")
    data = opened(tmp_path, path)
    assert fed(data) == [ids(f"{a} {b}") for a, b in zip(TEXTS, OTHERS, strict=True)]
    assert read_labels(None, data).values.tolist() == [4.75, 5, 0.4, 1]


def test_column_settles_what_is_not_clear(tmp_path):
    path = table(tmp_path / "a.csv", TEXTS, OTHERS, TEXTS[::-1], top="title,Body,summary\n")
    with pytest.raises(DataError, match=r"'title', 'Body', 'summary'.* --column"):
        opened(tmp_path, path)
    for column in ("body", 2):
        assert fed(opened(tmp_path, path, column=column)) == list(map(ids, OTHERS))
    records = [{"text": "cat", "a": "dog", "b": "mat"}]
    assert fed(opened(tmp_path, records, column=["b", 2])) == [ids("mat dog")]
    tabbed = table(tmp_path / "a.txt", LABELS, TEXTS, separator="\t")
    assert fed(opened(tmp_path, tabbed, column=2)) == list(map(ids, TEXTS))
    assert "were fed whole" in opened(tmp_path, tabbed).notes[0]
    for column, message in ((4, "are 1 to 3"), (0, "are 1 to 3"), ("bodi", "Did you mean 'Body'")):
        with pytest.raises(DataError, match=message):
            opened(tmp_path, path, column=column)
    with pytest.raises(OptionError, match="the data is not text"):
        opened(tmp_path, {"input_ids": np.ones((2, 3), int)}, column=1)


def test_a_name_beside_a_text_is_not_half_of_a_pair(tmp_path):
    with pytest.raises(DataError, match="--column"):
        opened(tmp_path, table(tmp_path / "a.csv", ["A B", "C D", "E F", "G H"], TEXTS))


@pytest.mark.parametrize(
    "texts",
    [
        ['"it opens here', "# a total mess", 'and closes here"', "it, too, is; a | text"],
        ['"Hello" she said', 'a 12" pizza pie', '"never closed at all'],
    ],
)
def test_quotes_in_a_published_tsv_are_text(tmp_path, texts):
    for row in ("{}\t1\n", "1\t{}\n", "{}\n"):
        content = "".join(map(row.format, texts))
        assert texts_in(tmp_path / "a.tsv", content) == [(text,) for text in texts]


@pytest.mark.parametrize(("name", "separator"), [("a.tsv", "\t"), ("a.csv", ",")])
def test_a_spreadsheet_s_quotes_are_not_text(tmp_path, name, separator):
    texts = ['she said "no", twice', "one line\nand the next", "long " * 30_000 + "end"]
    path = table(tmp_path / name, texts, [0, 1, 0], separator=separator)
    assert find_texts(read_text_table(path), ()).texts == [(text,) for text in texts]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("text,label\na b c,1\nd, e f,0\n", "line 3 of a.csv has 3 cells"),
        ('a b c,1\n"d e f,0\ng h i,1\n', "line 2 of a.csv cannot be split"),
    ],
)
def test_a_broken_row_is_named(tmp_path, content, message):
    with pytest.raises(DataError, match=message):
        texts_in(tmp_path / "a.csv", content)


@pytest.mark.parametrize(
    ("labels", "problem"), [([-1] * 4, "every label in a.csv is −1"), ([1, "", 0, 1], "line 3")]
)
def test_labels_that_are_lacking_are_a_note_unless_asked_for(tmp_path, labels, problem):
    path = table(tmp_path / "a.csv", TEXTS, labels, top="sentence,label\n")
    data = opened(tmp_path, path)
    assert (data.samples, read_labels(None, data)) == (4, None)
    assert any(problem in note for note in data.notes)
    with pytest.raises(DataError, match=problem):
        read_labels(path, data)


def test_labels_under_an_unknown_name_must_be_asked_for(tmp_path):
    path = table(tmp_path / "a.csv", LABELS, [7, 7, 8, 9], TEXTS, top="Quality,#1 ID,#1 String\n")
    data = opened(tmp_path, path)
    assert read_labels(None, data) is None
    assert "If 'Quality' holds the labels" in data.notes[-1]
    assert read_labels(path, data).values.tolist() == LABELS


def test_running_text_has_no_labels(tmp_path):
    data = opened(tmp_path, table(tmp_path / "a.csv", TEXTS, LABELS), is_decoder=True)
    assert (fed(data), read_labels(None, data)) == ([ids(" ".join(TEXTS))], None)


def test_token_ids_with_a_class_stay_numbers(tmp_path):
    path = table(tmp_path / "a.csv", NAMES, [4] * 4, [7] * 4, top="label,a,b\n")
    specs = [InputSpec("input_ids", np.dtype(np.int64), ("batch", 2))]
    assert fed(opened(tmp_path, path, specs)) == [[4, 7]] * 4


def test_bad_parquet_names_the_cause(tmp_path, monkeypatch):
    (path := tmp_path / "a.parquet").write_text(json.dumps(TEXTS))
    with pytest.raises(DataError, match="cannot be read as Parquet"):
        opened(tmp_path, path)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(DataError, match=r"qanalyze\[hub\]"):
        opened(tmp_path, path)
