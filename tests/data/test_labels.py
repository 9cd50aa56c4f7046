import numpy as np
import pandas as pd
import pytest

from qanalyze.data import read_labels
from qanalyze.errors import DataError, OptionError
from tests.data.helpers import joined, opened, spec
from tests.kit import normal

LABELS = [2, 0, 1, 1, 2, 0, 0, 2]
NAMES = ["ant", "bee hive", "cat"]
TARGETS = [0.5, -1.25, 3.5, 4.5, 1.5, 0.25, 7.5, 8.5]


def lines(form, values=LABELS):
    return "".join(form.format(value, row=row) + "\n" for row, value in enumerate(values))


WORDS = [NAMES[label] for label in LABELS]
FORMS = {
    "plain": lines("{}"),
    "floats": lines("{:.18e}"),
    "one row": ",".join(map(str, LABELS)),
    "header": "\ufefflabel\r\n" + lines("{}\r\n"),
    "title": "My labels, 2024\n\ndigit\n" + lines("{}"),
    "trailing separators": lines("{};;"),
    "index": lines("{row},{}"),
    "pandas": pd.Series(LABELS).to_csv(),
    "total": "id,label\n" + lines("{row},{}") + "Total,8\n",
    "pandas one-hot": pd.DataFrame(np.eye(3, dtype=int)[LABELS]).to_csv(index=False),
    "named column": "id;weight;label\n" + lines("{row};0,5;{}"),
    "file names": lines("img {row}.png {}"),
    "one-hot": lines("{0[0]},{0[1]},{0[2]}", np.eye(3, dtype=int)[LABELS]),
    "names": lines("{}", WORDS),
    "names with header": "Class\n" + lines("{}", WORDS),
    "names with any header": "animal\n" + lines('"{}"', WORDS),
    "names with index": "id,animal\n" + lines("{row},{}", WORDS),
}


@pytest.fixture
def data():
    return opened(normal(8, 4), spec(("n", 4)))


def from_text(folder, text, data):
    (folder / "labels.csv").write_bytes(text.encode())
    return read_labels(folder / "labels.csv", data)


@pytest.mark.parametrize("form", FORMS)
def test_every_spelling_gives_the_same_classes(tmp_path, data, form):
    assert from_text(tmp_path, FORMS[form], data).as_classes(3).values.tolist() == LABELS


def test_arrays_and_python_values(tmp_path, data):
    np.save(tmp_path / "a.npy", np.array(LABELS)[:, None])
    np.savez(tmp_path / "b.npz", x=normal(8, 4), labels=LABELS)
    (tmp_path / "c.json").write_text(str(LABELS))
    for source in (*sorted(tmp_path.iterdir()), LABELS, WORDS, pd.Series(WORDS)):
        assert read_labels(source, data).as_classes(3).values.tolist() == LABELS


@pytest.mark.parametrize("form", ["price\n{}", "Prices;\nid;price\n{}"])
def test_targets_with_decimal_commas(tmp_path, data, form):
    body = lines("{row};{}" if ";" in form else "{}", TARGETS).replace(".", ",")
    assert from_text(tmp_path, form.format(body), data).as_targets(1).ravel().tolist() == TARGETS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (lines("{}", LABELS[1:]), "holds 7 labels, but the array given holds 8 samples"),
        (pd.Series(LABELS).to_csv(index=False), "the header that pandas writes"),
        (lines("{}", [n + 1 for n in LABELS]), "Count classes from 0"),
        (lines("{}", [-1, *LABELS[1:]]), "sample 0 the label -1"),
        (lines("{}", TARGETS), "the label 0.5"),
        (lines("{}", TARGETS).replace(".", ","), "decimal comma, or two cells"),
        (lines("{}", [*LABELS[:7], "n/a"]), "line 8 of labels.csv holds 'n/a'"),
        (lines("{}", ["ant", "cat"] * 4), "names 2 classes"),
        ("a,b\n" + lines("{0},{0}", WORDS), "not clear which holds the labels"),
        ("id,label\n" + lines("{},0", [1, 0, *range(2, 8)]), "out of order"),
    ],
)
def test_wrong_labels_are_refused_with_the_cause(tmp_path, data, text, message):
    with pytest.raises(DataError, match=message):
        from_text(tmp_path, text, data).as_classes(3)


def test_class_names_follow_the_order_given(data):
    labels = read_labels(WORDS, data)
    assert "sorted order" in labels.as_classes(3).notes[0]
    assert labels.as_classes(4, ["dog", *NAMES[::-1]]).values.tolist() == [3 - n for n in LABELS]
    with pytest.raises(DataError, match="'cat', which neither --classes nor"):
        labels.as_classes(3, [*NAMES[:2], "cats"])


def test_drawn_samples_keep_their_labels():
    capped = opened(np.float32(LABELS)[:, None], spec(("n", 1)), samples=3)
    assert read_labels(LABELS, capped).values.tolist() == joined(capped).ravel().tolist()
    with pytest.raises(DataError, match="Give a label for each of the 8"):
        read_labels(LABELS[:3], capped)
    with pytest.raises(DataError, match=f"sample {capped.original_positions[2]} the label 9"):
        read_labels([*LABELS[:5], 9, 9, 9], capped).as_classes(3)
    with pytest.raises(DataError, match="holds 5 labels"):
        read_labels(LABELS[:5], capped)


def test_rows_are_matched_to_files_by_name(tmp_path):
    (tmp_path / "feeds").mkdir()
    for number in range(8):
        np.save(tmp_path / "feeds" / f"s{number}.npy", normal(4))
    data = opened(tmp_path / "feeds", spec(("n", 4)))
    rows = [f"C:\\feeds\\s{number}.npy,{label}\n" for number, label in enumerate(LABELS)]
    assert from_text(tmp_path, "".join(rows[::-1]), data).values.tolist() == LABELS
    with pytest.raises(DataError, match=r"no rows for s0\.npy"):
        from_text(tmp_path, "".join(rows[1:]), data)


def test_random_inputs_have_no_labels():
    with pytest.raises(OptionError, match="--data"):
        read_labels(LABELS, opened(None, spec(("n", 4))))


def test_labels_that_count_up_are_no_row_counter(tmp_path):
    (tmp_path / "l.csv").write_text("label,id\n" + lines("{row},{row}"))
    data = opened(normal(8, 2), spec(("n", 2)))
    assert read_labels(tmp_path / "l.csv", data).values.tolist() == list(range(8))
