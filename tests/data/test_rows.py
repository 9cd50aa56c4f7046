import numpy as np
import pandas as pd
import pytest

from qanalyze.errors import DataError
from tests.data.helpers import joined, opened, spec
from tests.kit import normal

VALUES = np.array([[0.5, -1.25, 3], [1234.5, 0, 2e-5], [7, 8.75, -9]], np.float32)
CLEAN = "0.5,-1.25,3\n1234.5,0,2e-5\n7,8.75,-9\n"
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
FORMS = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", " | "),
    "spaces": CLEAN.replace(",", "   "),
    "decimal commas": GERMAN,
    "grouped": GERMAN.replace("1234", "1.234"),
    "quoted grouped": CLEAN.replace("1234.5", '"1,234.5"'),
    "quoted decimal commas": '"' + GERMAN.replace(";", '","').replace("\n", '"\n"')[:-1],
    "mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "header": "a,b,c\n" + CLEAN,
    "title": "Export, 2024;;\n;;\na;b;c\n" + GERMAN,
    "sep line": "sep=;\n" + GERMAN,
    "empty rows": "\n" + CLEAN.replace("\n", "\n,,\n\n"),
    "empty columns": "".join(f",{line},,\n" for line in CLEAN.split()),
    "comments": "# a,b,c\n" + CLEAN + "# end\n",
    "minus sign": CLEAN.replace(",-", ",−"),
    "repeated header": "a,b,c\n" + CLEAN.replace("7,", "a,b,c\n7,"),
    "ids and labels": "id,a,b,c,label\n" + "".join(f"s,{line},cat\n" for line in CLEAN.split()),
    "total": CLEAN + "Total,2,3\n",
    "units": "id,a,b,c\n-,m,s,kg\n" + "".join(f"s,{line}\n" for line in CLEAN.split()),
    "code fence": f"```csv\n{CLEAN}```\n",
    "pandas": pd.DataFrame(VALUES).to_csv(),
    "pandas with labels": pd.DataFrame(VALUES).assign(label=1).to_csv(index=False),
    "pandas without index": pd.DataFrame(VALUES).to_csv(index=False),
}


def written(folder, text, encoding="utf-8"):
    path = folder / "rows.csv"
    path.write_bytes(text.encode(encoding))
    return path


@pytest.mark.parametrize("width", [3, "features"])
@pytest.mark.parametrize("form", FORMS)
def test_every_spelling_gives_the_clean_values(tmp_path, form, width):
    data = opened(written(tmp_path, FORMS[form]), spec(("n", width)))
    np.testing.assert_array_equal(joined(data), VALUES)


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_other_encodings(tmp_path, encoding):
    data = opened(written(tmp_path, "größe,b,c\n" + CLEAN, encoding), spec(("n", 3)))
    np.testing.assert_array_equal(joined(data), VALUES)
    assert data.notes[0] == "Line 1 of rows.csv was read as a title or header."


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("a,b,c\n", "no rows of numbers"),
        (CLEAN + "1,,3\n", "line 4 of rows.csv has an empty cell"),
        (CLEAN + "1,2\n", "line 4 of rows.csv has an empty cell"),
        (CLEAN + "1,2,3,4\n", "line 4 of rows.csv has 4 cells"),
        (CLEAN + "Subtotal,2,3\n" + CLEAN, "line 4 of rows.csv starts with 'Subtotal'"),
        ("oops,2,3\n" + CLEAN, "line 1 of rows.csv holds 'oops'"),
        ("1,234;5;6\n7;8;9\n", "may be 1.234 or 1234"),
        ("1.234;5;6\n7;8;9\n", "may be 1.234 or 1234"),
        ("0,5;1;2\n0.5;1;2\n", "line 2 .* decimal mark in this file is ','"),
        ("1,2\n3,4\n", r"wants float32 \[n, 3\], but the rows of rows.csv hold 2"),
        ("1e60,2,3\n", "line 1 of rows.csv holds 1e"),
        ("PK\x03\x04\0\0", "not UTF-8 text"),
    ],
)
def test_a_doubtful_file_is_refused_with_its_cause(tmp_path, text, message):
    with pytest.raises(DataError, match=message):
        opened(written(tmp_path, text), spec(("n", 3)))


@pytest.mark.parametrize("text", ["0,5\n1,25\n3\n", "x\n0,5\n1,25\n3\n", "0.5;\n1.25;\n3;\n"])
def test_one_column(tmp_path, text):
    assert joined(opened(written(tmp_path, text), spec(("n", 1)))).ravel().tolist() == [
        0.5,
        1.25,
        3,
    ]


BODY = np.abs(normal(20, 12)).astype(np.float64).round(3)
WAVELENGTHS = np.cumsum(BODY[0] + 1).round(2) + 400


@pytest.mark.parametrize("style", [{}, {"sep": ";", "decimal": ","}, {"index_label": "id"}])
@pytest.mark.parametrize(
    "names",
    [range(2), range(1, 13), range(2019, 2023), range(4000, 400, -300), WAVELENGTHS],
    ids=["pandas", "from 1", "years", "wavenumbers", "uneven"],
)
def test_a_header_of_numbers_is_not_a_sample(tmp_path, names, style):
    values = BODY[:, : len(names)] + 0.0001
    text = pd.DataFrame(values, columns=names).to_csv(index="index_label" in style, **style)
    data = opened(
        written(tmp_path, text * (len(names) > 2 and not style) + text), spec(("n", len(names)))
    )
    np.testing.assert_allclose(joined(data), np.resize(values, joined(data).shape), 1e-6)
    assert data.samples == (40 if len(names) > 2 and not style else 20)


@pytest.mark.parametrize(
    "values",
    [[[0, 1, 2], [3, 4, 5]], [[0, 1], [1, 0], [1, 1]], np.sort(BODY), BODY * 100 // 1, BODY[:, :1]],
    ids=["all count", "binary", "all sorted", "whole", "one column"],
)
def test_a_first_row_like_the_others_is_a_sample(tmp_path, values):
    np.savetxt(tmp_path / "a.csv", values, "%g", ",")
    np.testing.assert_allclose(joined(opened(tmp_path / "a.csv", spec(("n", "k")))), values, 1e-6)


@pytest.mark.parametrize("first", ["0,1,2", "2019,2020,2021"])
def test_a_first_row_in_doubt_is_refused_until_a_header_settles_it(tmp_path, first):
    text = f"{first}\n5,2900,3\n2500,1,7\n9,4,2700\n"
    with pytest.raises(DataError, match=r"line 1 .* names of the columns or the first sample"):
        opened(written(tmp_path, text), spec(("n", 3)))
    assert opened(written(tmp_path, "a,b,c\n" + text), spec(("n", 3))).samples == 4


@pytest.mark.parametrize("ids", [range(20), [f"town {n}" for n in range(20)]])
def test_totals_are_left_out_or_refused(tmp_path, ids):
    table = pd.DataFrame(BODY[:, :3], ids, list("abc")).rename_axis("town")
    sums, means = table.agg(["sum"]), table.agg(["mean"])
    for footer in (sums.set_axis(["Grand Total"]), means, table.describe()):
        text = table.to_csv() + footer.to_csv(header=False)
        data = opened(written(tmp_path, text), spec(("n", 3)))
        np.testing.assert_allclose(joined(data), BODY[:, :3], 1e-6)
        assert "22" in data.notes[1]
    for footer, kind in ((pd.concat([sums, means]), "sums"), (means, "means")):
        text = pd.concat([table, footer]).to_csv(index=False, float_format="%.4f")
        with pytest.raises(DataError, match=rf"line 22 of rows\.csv holds the {kind} of"):
            opened(written(tmp_path, text), spec(("n", 3)))


@pytest.mark.parametrize(("head", "words"), [("label", "a b total"), ("kind", "a mean b mean")])
def test_classes_that_sound_like_totals_are_samples(tmp_path, head, words):
    text = f"{head},x\n" + "".join(f"{word},0.5\n" for word in words.split())
    assert opened(written(tmp_path, text), spec(("n", 1))).samples == len(words.split())


def test_a_long_count_over_other_integers_is_a_header(tmp_path):
    for values, header in ((np.eye(9, dtype=int), True), (np.arange(27).reshape(3, 9), False)):
        path = written(tmp_path, pd.DataFrame(values).to_csv(index=False, header=header))
        np.testing.assert_array_equal(joined(opened(path, spec(("n", 9), np.int64))), values)


def test_fractions_do_not_become_integers(tmp_path):
    with pytest.raises(DataError, match=r"wants int64, but line 1 of rows\.csv holds 0\.5"):
        opened(written(tmp_path, CLEAN), spec(("n", 3), np.int64))


def test_rows_are_shaped_capped_and_read_in_any_order(tmp_path):
    values = normal(70, 4)
    np.savetxt(tmp_path / "rows.tsv", values, delimiter="\t")
    data = opened(tmp_path / "rows.tsv", spec(("n", 1, 2, 2)), samples=65, batch_size=10)
    assert (data.samples, data.available) == (65, 70)
    drawn = values[data.original_positions]
    expected = np.concatenate([drawn[60:65], drawn[:10]]).reshape(-1, 1, 2, 2)
    np.testing.assert_array_equal(joined(data.subset([6, 0])), expected)


def test_two_inputs_are_refused(tmp_path):
    with pytest.raises(DataError, match="can feed one input"):
        opened(written(tmp_path, CLEAN), spec(("n", 3)), spec(("n", 3), name="y"))
