"""A text table gives the right values, or an error that points at the cell."""

import csv

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from pyro_devguide.runner.messages import RunError
from pyro_devguide.runner.text import to_utf8
from tests.support.tables import CLEAN, FRAME, assert_clean, read

EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")

SAVED = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": EUROPEAN,
    "thousands points": EUROPEAN.replace("1200", "1.200"),
    "thousands spaces": EUROPEAN.replace("1200", "1\xa0200"),
    "thousands commas": CLEAN.replace("1200.25", '"1,200.25"'),
    "quoted decimal commas": FRAME.to_csv(index=False, decimal=","),
    "tabs": CLEAN.replace(",", "\t"),
    "aligned with spaces": FRAME.to_string(index=False),
    "spaces and tabs": CLEAN.replace(",", " \t").replace("-2 \t", "-2 "),
    "a header of tabs above spaces": CLEAN.replace(",", " ").replace(
        "x body_mass ", "x\tbody_mass\t"
    ),
    "printed by R": FRAME.set_axis([3, 17, 120]).to_string(),
    "printed by R, with names": FRAME.set_axis(["Mazda", "2CV", "Fiat"]).to_string(),
    "comments": "# Weighed in May.\n"
    + CLEAN.replace("-2,", "#9,9,Bern\n# Wet, as it rained.\n-2,"),
    "bars": CLEAN.replace(",", "|"),
    "spaces after commas": CLEAN.replace(",", ", ").replace("Genève", '"Genève"'),
    "all quoted": FRAME.to_csv(index=False, quoting=csv.QUOTE_ALL),
    "pandas's index": FRAME.to_csv(),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "title": "Birds; by city, 2024\n\n" + CLEAN,
    "title of two lines": '"Birds\nby city",,\n' + CLEAN,
    "title that names a column": "City\n" + CLEAN,
    "sep line": "sep=;\n" + EUROPEAN,
    "numpy's header": "# " + CLEAN,
    "empty rows": CLEAN.replace("\n-2", "\n\n  \n,,\n\t\n-2") + ",,\n\n",
    "header case and spaces": CLEAN.replace("x,body_mass,city", " X ,Body Mass,CITY "),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing separators below the header": CLEAN.replace("h\n", "h,,\n"),
    "R's write.table": FRAME.set_axis(["1", "2", "3"]).to_csv(
        sep=" ", index_label=False, quoting=csv.QUOTE_NONNUMERIC
    ),
    "R's write.table with decimal commas": '"x";"body_mass";"city"\n'
    + "".join(f'"{7 - i}";{row}\n' for i, row in enumerate(EUROPEAN.split()[1:])),
    "row names and trailing separators": FRAME.set_axis([*"abc"]).to_csv(
        index_label=False, quoting=csv.QUOTE_NONNUMERIC, lineterminator=",\n"
    ),
    "row names without quotes": FRAME.set_axis([*"abc"]).to_csv(sep="\t", index_label=False),
    "row numbers without quotes": FRAME.to_csv(index_label=False),
    "a printed DataFrame": FRAME.to_string(),
    "typographic minus": CLEAN.replace("-", "\u2212"),
    "decomposed accent": CLEAN.replace("ü", "u\u0308", 1),
    **{
        name: EUROPEAN.replace("\n", "\r\n").encode(name)
        for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
    },
}


@pytest.mark.parametrize("form", SAVED)
def test_a_table_as_people_save_it(tmp_path, form):
    assert_clean(read(tmp_path / "rows.CSV", SAVED[form]))


@pytest.mark.parametrize("form", ["decimal commas", "CRLF", "title", "title of two lines"])
def test_a_table_large_enough_for_pandas_to_read_in_parallel(tmp_path, form):
    head, first, rest = SAVED[form].partition("1,5" if form == "decimal commas" else "1.5")
    data = read(tmp_path / "rows.csv", head + (first + rest) * 100_000)
    assert data.arguments["x"].tolist() == [1.5, -2, 0.125] * 100_000
    assert data.arguments["city"].tolist() == [1, 0, 1] * 100_000


def test_labels_that_look_like_numbers_keep_their_spelling_far_down_a_file(tmp_path):
    text = "city,x\n" + "a,1.00000000\n" * 300_000 + "007,1.00000000\n" * 600_000
    assert read(tmp_path / "rows.csv", text, lambda city: None).labels == {"city": ["007", "a"]}


@given(
    rows=st.lists(st.tuples(st.integers(-(10**7), 10**7), st.integers(0, 999)), max_size=5),
    separator=st.sampled_from(",;\t"),
    decimal=st.sampled_from(".,"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    remark=st.text('a1,;"\n\t ', max_size=6),
    title=st.sampled_from(["", "Results, final; really\n", "\n\n"]),
)
def test_any_dialect_gives_the_numbers_written(
    tmp_path, rows, separator, decimal, encoding, remark, title
):
    frame = pd.DataFrame([*rows, (25, 1)], columns=["x", "y"]) / [100, 1]
    text = frame.assign(remark=remark).to_csv(sep=separator, decimal=decimal, index=False)
    data = read(tmp_path / "rows.csv", (title + text).encode(encoding), lambda x, y: None)
    for name in "xy":
        np.testing.assert_allclose(data.arguments[name], frame[name], rtol=1e-15)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (CLEAN.replace("-2", "oops"), "line 3, column 'x': 'oops' is not a number"),
        ("Title\n\n" + CLEAN.replace("\n-2", "\n\n#DIV/0!"), "line 6, column 'x'"),
        (CLEAN.replace("Genève", '"a\nb"').replace("17", "17²"), "line 5, column 'body_mass'"),
        (CLEAN.replace("-2", ""), "line 3, column 'x': a value is missing"),
        (CLEAN + "NA,NA,NA\n", "line 5, column 'x': a value is missing"),
        (CLEAN + "4\n", "line 5, column 'body_mass': a value is missing"),
        (CLEAN.replace("-2", "inf"), "line 3, column 'x': the value is infinite"),
        (CLEAN.replace("1.5", "1,5"), "line 2: 4 fields, but the header on line 1 has 3"),
        ("x,body_mass,city\n1,5,2,a\n2,5,3,b\n", "line 2: 4 fields"),
        ("x,body_mass,city\n1.5,2,a,9\n2.5,3,b,9\n", "line 2: 4 fields"),
        ("x,body_mass,city,remark\n1,2,a,b\n1,2,a,b,,c\n", "line 3: 6 fields"),
        ("id,x,body_mass,city\nA,1,2,a\nTotal,1,2,a\n,,,\n", "line 3, column 'id': 'Total'"),
        ('id,x,body_mass,city\nA,1,2,a\nSum,1,2,"a\nb"\n', "line 3, column 'id': 'Sum'"),
        ("x,body_mass,city,remark\n1,2,a,\n,,,lost\n", "line 3, column 'x': a value is missing"),
        (CLEAN.replace("\n", "\nm,g,\n", 1), "line 2.*data.skip_lines"),
        (CLEAN.replace("-2", "?"), "line 3.*data.missing_values"),
        ("x,body_mass,city\n2024-01-31,1,b\n", "give it `type: date`"),
        (CLEAN.replace("0.125", "0,125"), "line 4: 4 fields"),
        (CLEAN.replace("Genève", '"Genève'), "line 3: a quotation mark is never closed"),
        (CLEAN.replace("-2", "-2\0"), "line 3: a NUL byte"),
        (CLEAN + "1,2,zürich\n", "line 5, column 'city': 'zürich' looks like 'Zürich'"),
        (CLEAN + "-0.4,4617.75,Total\n", "line 5, column 'city': 'Total' looks like a row of"),
        (EUROPEAN.replace("-2", "2.5"), "'2.5' is not a number with the decimal mark ','"),
        ("x;body_mass;city\n1;1.200;a\n2;950;b\n", "line 2.*Set data.decimal"),
        ('x,body_mass,city\n1,"1,200",a\n', "line 2.*Set data.decimal"),
        (CLEAN.replace("body_mass", "bodymas"), "no column 'body_mass'.*Did you mean 'bodymas'"),
        ("x,x,body_mass,city\n1,2,3,a\n", "more than one column could be 'x'"),
        ("x,body_mass,city\na,1,b\n", "give it `type: category`"),
        ("x,body_mass,city\n", "no rows below its header"),
        ("\n\n", "is empty"),
    ],
)
def test_a_faulty_table_is_refused(tmp_path, text, expected):
    with pytest.raises(RunError, match=expected):
        read(tmp_path / "rows.csv", text)


@pytest.mark.parametrize("text", ["y\n1\n\n2\n", "y\n\n1\n2\n", 'y\n1\n2\n""\n'])
def test_an_empty_line_in_a_single_column_is_a_missing_value(tmp_path, text):
    with pytest.raises(RunError, match="a value is missing"):
        read(tmp_path / "rows.csv", text, lambda y: None)


def test_one_column_shows_the_decimal_mark_of_another(tmp_path):
    data = read(tmp_path / "rows.csv", 'x,y\n1.200,"2,5"\n', lambda x: None)
    assert data.arguments["x"].tolist() == [1200]


def test_a_short_row_is_announced(tmp_path, capsys):
    read(tmp_path / "rows.csv", "x,y,z\n1,2,\n4,6\n7,8,9\n", lambda x, y: None)
    assert "line 3: 2 fields, but the header has 3" in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_wide_row_is_refused_where_pandas_starts_a_new_chunk(tmp_path, encoding):
    text = "x,y\n" + "1,2\n" * 2**18 + "1,2,5\n1,2\n"
    with pytest.raises(RunError, match=f"line {2**18 + 2}: 3 fields"):
        read(tmp_path / "rows.csv", text.encode(encoding), lambda x, y: None)


def test_one_column_does_not_serve_two_arguments_that_differ_in_case(tmp_path):
    data = read(tmp_path / "rows.csv", "n,Y\n1,2\n", lambda n, y, N=None: None)
    assert list(data.arguments) == ["n", "y"]


def test_a_single_column_may_have_decimal_commas(tmp_path):
    data = read(tmp_path / "rows.csv", "y\n1,5\n2\n\n", lambda y: None)
    assert data.arguments["y"].tolist() == [1.5, 2]


@pytest.mark.parametrize(("decimal", "value"), [(".", 1.2), (",", 1200)])
def test_an_option_settles_what_is_ambiguous(tmp_path, decimal, value):
    data = read(tmp_path / "rows.csv", "x;y\n1.200;1\n", lambda x: None, decimal=decimal)
    assert data.arguments["x"].tolist() == [value]


def test_a_guessed_encoding_is_announced_and_can_be_set(tmp_path, capsys):
    content = "city,x\nИшим,1\n".encode("cp1251")
    read(tmp_path / "rows.csv", content, lambda city: None)
    assert "read as Windows-1252" in capsys.readouterr().err
    data = read(tmp_path / "rows.csv", content, lambda city: None, encoding="cp1251")
    assert data.labels == {"city": ["Ишим"]}


@given(
    labels=st.lists(st.text("aZé½…€Æ東Иш😀", min_size=1, max_size=4), min_size=1, max_size=3),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"]),
)
@example(["…"], "cp1252")
@example(["ÆÆÆ", "ÆÆÆ", "ÆÆÆ"], "cp1252")
@example(["½"], "utf-8-sig")
def test_the_smallest_files_keep_their_text(labels, encoding):
    content = "\n".join(["g", *labels, ""]).encode(encoding, errors="replace")
    assert to_utf8(content, "rows.csv").decode() == content.decode(encoding)


def test_a_foreign_code_page_does_not_cost_the_numbers(tmp_path):
    content = "x,remark\n1.5,東京、大阪\n".encode("shift_jis")
    assert read(tmp_path / "rows.csv", content, lambda x: None).arguments["x"].tolist() == [1.5]


def test_missing_values_are_dropped_aloud_or_kept(tmp_path, capsys):
    text = CLEAN + "n/a,3,Bern\n"
    assert_clean(read(tmp_path / "rows.csv", text, missing="drop"))
    assert "dropped 1 of 4 rows" in capsys.readouterr().err
    kept = read(tmp_path / "rows.csv", text, missing="keep").arguments["x"]
    assert kept.isnan().tolist() == [False, False, False, True]


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_skipped_lines_keep_their_numbers(tmp_path, end):
    header, *rows = CLEAN.splitlines()
    lines = ["x,body_mass,city,old", header, 'm,"g,,,,', *rows, "Total,1,2", "Source: us"]
    assert_clean(read(tmp_path / "rows.csv", end.join(lines), skip_lines=[8, 1, 3, 7, 99]))
    with pytest.raises(RunError, match="line 7, column 'x': 'Total' looks like"):
        read(tmp_path / "rows.csv", skip_lines=[1, 3, 8])
    with pytest.raises(RunError, match="line 5, column 'x': 'oops'"):
        read(tmp_path / "rows.csv", end.join(lines).replace("-2", "oops"), skip_lines=[1, 3, 7, 8])


@pytest.mark.parametrize("name", ["rows.csv", "rows.xlsx"])
def test_a_skipped_line_in_a_single_column_is_no_missing_value(tmp_path, name):
    frame = pd.DataFrame({"y": ["kg", 1, "moved", 2]})
    (frame.to_csv if name == "rows.csv" else frame.to_excel)(tmp_path / name, index=False)
    data = read(tmp_path / name, None, lambda y: None, skip_lines=[2, 4])
    assert data.arguments["y"].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("text", "codes"),
    [
        (CLEAN + "-99.990,1,Bern\n", -99.99),
        (EUROPEAN + "-99,99;1;Bern\n", [-99.99]),
        (EUROPEAN + "-99.99;-99.99;Bern\n" * 9, [-99.99]),
        (CLEAN + "9.969209968386869e+36,1,Bern\n", [9.969209968386869e36]),
        (CLEAN + "1, . ,Bern\n1,1,?\n1,1,-9.0\n", [".", "?", -9]),
    ],
)
def test_codes_for_missing_values(tmp_path, text, codes):
    assert_clean(read(tmp_path / "rows.csv", text, missing="drop", missing_values=codes))
    with pytest.raises(RunError, match=r"line 5.*a value is missing"):
        read(tmp_path / "rows.csv", missing_values=codes)


@pytest.mark.parametrize(
    ("dtype", "code"), [("f4", -99.99), ("f2", -9.9), ("i2", -99), ("u1", 255)]
)
def test_a_code_matches_in_the_dtype_of_its_array(tmp_path, dtype, code):
    np.save(tmp_path / "x.npy", np.array([1, code, 0], dtype))
    spec = {"missing": "drop", "missing_values": [code, -1, 1e30]}
    assert read(tmp_path / "x.npy", None, lambda x: None, **spec).arguments["x"].tolist() == [1, 0]


@pytest.mark.parametrize(
    ("labels", "noted"),
    [("V1 V10 V2", True), ("10mg 5mg none", True), ("1 2 10", False), ("V01 V10 W2", False)],
)
def test_numbered_categories_keep_their_codes_with_a_note(tmp_path, capsys, labels, noted):
    data = read(tmp_path / "rows.csv", "\n".join(["city", *labels.split()]), lambda city: None)
    assert data.arguments["city"].tolist() == [0, 1, 2]
    assert ("data.columns.city.levels" in capsys.readouterr().err) == noted


@pytest.mark.parametrize(
    ("values", "noted"),
    [
        (1.7e9 + np.arange(40) / 2, True),
        (np.append(1.7e9 + 1e5 * np.arange(20_000), 1.7e9 + 0.5), True),
        (2000 + np.arange(20_000) / 8760, True),
        (np.random.default_rng(0).normal(100, 15, 100_000), False),
        (np.array([0.3, 0.1 + 0.2, np.nan]), False),
    ],
)
def test_values_that_float32_would_merge_get_a_note(tmp_path, capsys, values, noted):
    np.save(tmp_path / "x.npy", values)
    read(tmp_path / "x.npy", None, lambda x: None, torch.float32, missing="keep")
    assert ("dtype: float64" in capsys.readouterr().err) == noted
    read(tmp_path / "x.npy", None, lambda x: None, torch.float64, missing="keep")
    assert not capsys.readouterr().err


def test_columns_are_renamed_gathered_and_coded(tmp_path):
    columns = {
        "y": "b",
        "x": ["b", "a"],
        "code": {"type": "category", "count": "n"},
        "land": {"type": "category", "levels": ["no", "NA", "SE"]},
    }
    text = "a,b,code,land\n1,2,10,NA\n3,4,007,no\n"
    data = read(tmp_path / "rows.csv", text, lambda x, y, code, n, land: None, columns=columns)
    assert {name: np.asarray(value).tolist() for name, value in data.arguments.items()} == {
        "x": [[2, 1], [4, 3]],
        "y": [2, 4],
        "code": [1, 0],
        "n": 2,
        "land": [1, 0],
    }
    assert data.labels == {"x": ["b", "a"], "code": ["007", "10"], "land": ["no", "NA", "SE"]}


@pytest.mark.parametrize(
    ("how", "expected"),
    [
        ({"type": "int"}, "line 2.*not a whole number"),
        ({"type": "bool"}, "line 2.*not true, false, 0 or 1"),
        ({"type": "category", "levels": [1.5, -2]}, "line 4.*'0.125' is not among the levels"),
    ],
)
def test_a_declared_type_never_changes_a_value(tmp_path, how, expected):
    with pytest.raises(RunError, match=expected):
        read(tmp_path / "rows.csv", CLEAN, lambda x: None, columns={"x": how})


def test_a_row_that_may_be_a_comment_or_a_label_is_asked_about(tmp_path):
    def values(text, **spec):
        return read(tmp_path / "rows.csv", text, lambda y: None, **spec).arguments["y"].tolist()

    text = 'plot,y\n"a\n#b",1\n#c,90\n#N/A,3\n'
    with pytest.raises(RunError, match=r"line 4 starts with #.*data.comments"):
        values(text)
    assert (values(text, comments=True), values(text, comments=False)) == ([1, 3], [1, 90, 3])
    assert values("# Paints\ncolour,y\n#ff0000,1\n#00ff00,2\n") == [1, 2]


def test_tabs_keep_labels_with_spaces_and_empty_cells_apart(tmp_path):
    data = read(
        tmp_path / "rows.tsv", "first name\tz\ty\nJo Ann Lee\t\t1\nAl Bo Cy\t\t2\n", lambda y: None
    )
    assert data.arguments["y"].tolist() == [1, 2]


def test_one_printed_column_and_its_missing_label(tmp_path):
    data = read(
        tmp_path / "rows.txt", "  city\n1 Bern\n2 <NA>\n3 Sion\n", lambda city: None, missing="drop"
    )
    assert data.labels == {"city": ["Bern", "Sion"]}


def test_a_repeated_name_is_chosen_by_its_occurrence(tmp_path):
    columns = {name: {"from": "score", "occurrence": n} for name, n in (("a", 1), ("b", 2))}
    text = "score,id,score\n1,2,3\n"
    data = read(tmp_path / "rows.csv", text, lambda a, b: None, columns=columns)
    assert (data.arguments["a"], data.arguments["b"]) == (1, 3)
    with pytest.raises(RunError, match="occurrence"):
        read(tmp_path / "rows.csv", text, lambda score: None)
