"""Numbers as people save and paste them give the same tensor, or a message that names the cause."""

import contextlib
import io
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import numstab_core as ns
from numstab_core.analyses.gradcheck.inputs import typed_tensor
from numstab_core.files.readers.text import long_table, text_table
from numstab_core.files.readers.text.text_table import parse_table
from tests.files.reading import assert_holds

VALUES = np.array([[0.5, -1.25e-9, 3.0], [np.nan, 1234.5, np.inf], [2.0, 0.1, -np.inf], [7.0, 8.0, np.nan]])
FRAME, NAMED = pd.DataFrame(VALUES), pd.DataFrame(VALUES, columns=["a", "b, c", "d 1"])


def savetxt(values, **options):
    np.savetxt(text := io.StringIO(), values, **options)
    return text.getvalue()


def bare(**options):
    return FRAME.to_csv(header=False, index=False, na_rep="nan", **options)


TEXTS = {
    "savetxt": savetxt(VALUES),
    "savetxt, padded, with comments": savetxt(VALUES, fmt="%14.6e", header="a, b; c\n1 2 3", footer="end"),
    "savetxt with a bare header": savetxt(VALUES, delimiter=", ", header="a, b, c", comments=""),
    "pandas": FRAME.to_csv(),
    "pandas without an index": FRAME.to_csv(index=False),
    "pandas with names": NAMED.to_csv(),
    "pandas with a named index": FRAME.rename_axis("sample").to_csv(),
    "pandas with an index from 1": NAMED.set_axis([1, 2, 3, 4]).rename_axis("sample").to_csv(),
    "pandas, shuffled": NAMED.set_axis([7, 2, 9, 4]).to_csv(sep="\t"),
    "pandas with labels": NAMED.set_axis(list("wxyz")).rename_axis("unit").to_csv(),
    "pandas with dates": NAMED.set_axis(pd.date_range("2020-01-01", periods=4)).rename_axis("day").to_csv(),
    "pandas, saved twice": pd.read_csv(io.StringIO(NAMED.to_csv())).to_csv(),
    "pandas, printed": FRAME.set_axis(list("abc"), axis=1).to_string(float_format=str),
    "R": NAMED.set_axis([1, 2, 3, 4]).to_csv(index_label=False),
    "decimal commas": NAMED.to_csv(sep=";", decimal=","),
    "decimal commas and tabs": bare(sep="\t", decimal=","),
    "quoted decimal commas": bare(decimal=","),
    "a spreadsheet": "sep=;\r\nLayer 3, größer;;\r\n;;\r\n"
    + bare(sep=";", decimal=",", lineterminator="\r\n")
    + ";;\r\n",
    "a title over a header": "Weights of layer 3\n\n" + NAMED.to_csv(),
    "margins": "".join(f",{line},\n\n" for line in bare().splitlines()),
    "old Mac line ends": bare(lineterminator="\r", quoting=1),
}


@pytest.mark.parametrize("kind", TEXTS)
def test_a_table_as_it_is_really_saved_or_pasted(kind, tmp_path):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "cp1252"):
        (tmp_path / "x.CSV").write_bytes(TEXTS[kind].encode(encoding))
        assert_holds(tmp_path / "x.CSV", {"x": VALUES})
    np.testing.assert_array_equal(typed_tensor(TEXTS[kind]), VALUES)


@pytest.mark.parametrize(
    "text",
    [
        "0.5\nnan\n2", "0.5,nan,2", "0,5\nnan\n2", "0.5 NaN 2.", ",0\n0,0.5\n1,\n2,2.0", 'loss\n0.5\n""\n2.0',
        "step,loss\n100,0.5\n200,nan\n300,2", ",loss\n0,0.5\n1,\n2,2.0", "Mean loss\n0.5\nnan\n2",
    ],
)  # fmt: skip
def test_one_row_or_column_is_a_vector(text):
    np.testing.assert_array_equal(parse_table(text)[0], [0.5, np.nan, 2], strict=True)


@pytest.mark.parametrize("text", ["0 1\n2 3", "0, 1\n2, 3", "a,b\n0,1\n2,3", ",0,1\n0,0,1\n1,2,3"])
def test_whole_numbers_are_data(text):
    assert parse_table(text)[0].tolist() == [[0, 1], [2, 3]]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (FRAME.to_csv(header=False, na_rep="nan"), "could be an index"),
        ("t,x\n10,0.5\n20,0.5\n30,0.1", "could be an index"),
        ("0,1\n0.5,2.5", "column numbers that pandas writes"),
        ("0,5\n1,25", "comma in 0,5"),
        ("1,234\t5,678", "comma in 1,234"),
        ("1;0,5\n1.234;3", "0,5 on line 1 has a comma, but 1.234 on line 2 has a point"),
        ("1.0,2.O,3.0\n4.0,5.0,6.0", "'2.O' on line 1"),
        ("1.O\n2.0", "'1.O' on line 1"),
        ("a,b\n1.5,2\n#DIV/0!,3\n1,1", "'#DIV/0!' on line 3"),
        ("a,b\n#N/A,2\n1.5,3", "'#N/A' on line 2"),
        ("a,b\n1.5,2\n,\n3,4", "Line 3 has an empty cell"),
        ("1.5,2,3\n4,5", "line 2 has 2"),
        ("a,b,c\n", "is not a number"),
    ],
)
def test_what_is_ambiguous_or_wrong_is_named_with_its_file(text, cause, tmp_path):
    (tmp_path / "x.csv").write_text(text)
    with pytest.raises(ns.NumstabError, match=f"x.csv: .*{cause}"):
        ns.scan(tmp_path / "x.csv")


def test_the_evidence_says_what_was_not_read_as_data(tmp_path):
    FRAME.to_csv(tmp_path / "x.csv")
    assert "the header and the index column" in ns.scan(tmp_path / "x.csv").evidence


@pytest.mark.parametrize("end", ["\n", "\r\n"])
@pytest.mark.parametrize("before", [3, 50_000])
def test_a_gap_in_one_column_is_named(tmp_path, end, before):
    (tmp_path / "x.csv").write_bytes(end.join(["loss", *["0.25"] * before, "", "0.5", ""]).encode())
    assert f"between the values, such as line {before + 2:,}." in ns.scan(tmp_path / "x.csv").evidence


@settings(max_examples=400)
@given(
    st.integers(1, 4).flatmap(
        lambda n: st.lists(
            st.lists(st.floats() | st.sampled_from([0.0, 1.0, 2.0, np.nan]), min_size=n, max_size=n),
            min_size=1,
            max_size=4,
        )
    ),
    st.sampled_from([(",", "."), (";", ","), ("\t", "."), ("\t", ",")]),
    st.booleans(),
)
def test_whatever_pandas_writes_with_its_index_reads_back_or_is_refused(rows, marks, named):
    frame = pd.DataFrame(rows).add_prefix("c" * named)
    with contextlib.suppress(ns.NumstabError):
        np.testing.assert_array_equal(
            parse_table(frame.to_csv(sep=marks[0], decimal=marks[1]))[0].ravel(), np.ravel(rows)
        )


@settings(max_examples=1000)
@given(st.lists(st.sampled_from([*'01.,;\t\n "#-ea[]\0', "nan", "2.5"]), max_size=14).map("".join))
def test_any_text_gives_numbers_or_a_clear_error(text):
    with contextlib.suppress(ns.NumstabError):
        assert typed_tensor(text).numel()


def test_columns_that_pandas_names_by_numbers_are_a_header():
    frame = pd.DataFrame([[0.5, 1.5], [2.5, 3.5]], columns=[1000, 10000])
    np.testing.assert_array_equal(parse_table(frame.to_csv())[0], frame)


LONG = np.random.default_rng(0).normal(size=(3000, 3)) * [1, 1e-30, 1e5]
LONG[[5, 2500, 2600], [0, 1, 2]] = np.nan, -np.inf, np.nan
TALL = pd.DataFrame(LONG, columns=["a", "index d", "c (ms)"])
LONG_TEXTS = {
    "pandas": TALL.to_csv(),
    "numbered columns": pd.DataFrame(LONG).to_csv(index=False, lineterminator="\r\n"),
    "shuffled": TALL.set_axis(np.arange(3000)[::-1]).to_csv(sep="\t"),
    "labels": TALL.rename(index=lambda row: f"unit{row}").rename_axis("unit").to_csv(),
    "decimal commas under a title": "Layer 3\n\n" + TALL.to_csv(sep=";", decimal=","),
    "savetxt": savetxt(LONG),
    "savetxt, padded, with comments": savetxt(LONG, fmt="%30.18e", header="a b c", footer="end"),
}


@pytest.mark.parametrize("kind", LONG_TEXTS)
def test_a_long_table_is_parsed_by_the_library_to_the_last_bit(kind):
    np.testing.assert_array_equal(text_table._parse_long_table(LONG_TEXTS[kind]).values, LONG, strict=True)


def outcome(text):
    try:
        found = parse_table(text)
    except ns.NumstabError as error:
        return str(error)
    return found.values.shape, np.nan_to_num(found.values, nan=-7.25).tolist(), found.left_out, found.blanks


ODD_CELLS = ["", '""', " 1", "7", "2.5", "2,5", "1.234,5", "x", "2.O", "nan", "NA", "1d3", "0x10", "1_0", "#N/A", "# c"]


@settings(max_examples=1500)
@given(
    st.sampled_from([",", ";", "\t", " "]),
    st.lists(st.sampled_from(["{}", "1{}0", "3", "{}.5", "{},5", "n{}"]), min_size=1, max_size=3),
    st.none() | st.lists(st.sampled_from(["", "index", "a", "0", "1", "2"]), min_size=3, max_size=3),
    st.lists(st.tuples(st.integers(0, 23), st.integers(0, 3), st.sampled_from(ODD_CELLS)), max_size=3),
)
def test_a_long_table_reads_as_it_would_cell_by_cell(separator, columns, header, changes):
    rows = [[cell.format(row) for cell in columns] for row in range(24)]
    for row, column, cell in changes:
        rows[row] = [cell if column in (at, 3) else old for at, old in enumerate(rows[row])]
    text = "".join(separator.join(row) + "\n" for row in ([header[: len(columns)]] if header else []) + rows)
    expected = outcome(text)
    with patch.object(long_table, "_START_CHARACTERS", 0):
        assert outcome(text) == expected
