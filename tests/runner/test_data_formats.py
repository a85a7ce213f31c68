"""JSON, Parquet, workbooks and arrays give the same values as a text table."""

import gzip
import json

import numpy as np
import openpyxl
import pytest
import scipy.sparse
import torch

from pyro_devguide.runner.messages import RunError
from tests.support.tables import CLEAN, FRAME, assert_clean, read

WRITERS = {
    "rows.csv.gz": lambda path: path.write_bytes(gzip.compress(CLEAN.encode())),
    "columns.json": lambda path: path.write_text(json.dumps(FRAME.to_dict("list"))),
    "records.json": lambda path: FRAME.to_json(path, orient="records"),
    "pandas.json": FRAME.to_json,
    "rows.jsonl": lambda path: FRAME.to_json(path, orient="records", lines=True),
    "rows.parquet": FRAME.to_parquet,
    "indexed.parquet": FRAME.set_index("city").to_parquet,
    "rows.xlsx": lambda path: FRAME.to_excel(path, startrow=2, startcol=1, index=False),
    "rows.npz": lambda path: np.savez(path, **FRAME.to_dict("list")),
}


@pytest.mark.parametrize("name", WRITERS)
def test_other_formats(tmp_path, name):
    WRITERS[name](tmp_path / name)
    assert_clean(read(tmp_path / name))
    content = (tmp_path / name).read_bytes()
    with pytest.raises(RunError, match=name):
        read(tmp_path / name, content[: len(content) // 2])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('{"x": [1, null]}', "row 2, column 'x': a value is missing"),
        ('[{"x": 1}, {"y": 2}]', "row 2, column 'x': a value is missing"),
        ('{"x": [[1, 2], [3]]}', "not all of the same shape"),
        ('{"x": [1], "x": [2]}', "duplicate key 'x'"),
        ('{"x":\n[1,]}', "line 2: not valid JSON"),
        ("[1, 2]", "an object of columns or a list of records"),
        pytest.param("[" * 100_000, "cannot be read", id="nesting"),
    ],
)
def test_faulty_json_is_refused(tmp_path, text, expected):
    with pytest.raises(RunError, match=expected):
        read(tmp_path / "rows.json", text, lambda x: None)


def test_lone_numbers_stay_python_numbers(tmp_path):
    def model(n: int, m, scale=1.0, flag=True): ...

    text = '{"n": 8.0, "m": "3", "scale": 2, "flag": "no", "about": [{"a": 1}]}'
    arguments = read(tmp_path / "rows.json", text, model).arguments
    assert repr(arguments) == "{'n': 8, 'm': 3, 'scale': 2.0, 'flag': False}"


def test_a_workbook_is_searched_for_its_sheet_and_faults_name_its_row(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "rows.xlsx"
    book.active.append(["Notes"])
    sheet = book.create_sheet("2024")
    for row in [["Birds"], [], list(FRAME), [], *FRAME.values.tolist()]:
        sheet.append(row)
    book.save(path)
    assert_clean(read(path))
    book.copy_worksheet(sheet)["A6"] = "oops"
    book.save(path)
    with pytest.raises(RunError, match=r"Set data\.sheet"):
        read(path)
    assert_clean(read(path, sheet=2024))
    with pytest.raises(RunError, match="row 6, column 'x': 'oops'"):
        read(path, sheet="2024 Copy")


@pytest.mark.parametrize("row", [["=1+1", 2], ["=1+1", "=2+2"]])
def test_a_formula_with_no_stored_value_is_named(tmp_path, row):
    book, path = openpyxl.Workbook(), tmp_path / "rows.xlsx"
    for cells in [["x", "y", "z"], [1, 2, 3], row]:
        book.active.append(cells)
    book.active["C3"].number_format = "0.00"
    book.save(path)
    with pytest.raises(RunError, match="row 3, column 'x': a formula with no stored value"):
        read(path, None, lambda x: None, missing="drop")
    assert read(path, None, lambda z: None, missing="drop").arguments["z"].tolist() == [3]


@pytest.mark.parametrize("form", [[1, 2], "wide", "csr"])
def test_ordinary_arrays_are_not_taken_for_a_sparse_matrix(tmp_path, form):
    extra = {} if form == "csr" else {"row": [0, 1], "col": [0, 1]}
    np.savez(tmp_path / "rows.npz", format=form, shape=[2, 2], data=[0.5, 1.5], **extra)
    arguments = read(tmp_path / "rows.npz", None, lambda shape, data: None).arguments
    assert (arguments["shape"].tolist(), arguments["data"].tolist()) == ([2, 2], [0.5, 1.5])


def test_categories_come_from_dense_arrays_of_either_byte_order(tmp_path):
    np.save(tmp_path / "city.npy", np.array([7, 3], ">i4"))
    assert read(tmp_path / "city.npy", None, lambda city: None).labels == {"city": ["3", "7"]}
    scipy.sparse.save_npz(tmp_path / "city.npz", scipy.sparse.csr_array(np.eye(2)))
    with pytest.raises(RunError, match="a sparse matrix cannot have `type: category`"):
        read(tmp_path / "city.npz", None, lambda city: None)


def test_pickled_arrays_are_not_loaded(tmp_path):
    np.savez(tmp_path / "rows.npz", x=np.array([{"a": 1}], dtype=object))
    with pytest.raises(RunError, match="pickled Python objects"):
        read(tmp_path / "rows.npz", model=lambda x: None)


@pytest.mark.parametrize("layout", ["csr_matrix", "csr_array", "csc_array", "coo_array"])
def test_a_sparse_matrix_beside_a_column_of_targets(tmp_path, layout):
    dense = np.array([[0, 2, 0, 0], [0, 0, 0, 0], [5, 0, 0, 7], [1, 0, 0, 0]])
    scipy.sparse.save_npz(tmp_path / "features.npz", getattr(scipy.sparse, layout)(dense))
    (tmp_path / "targets.csv").write_text("id,y\n1,0.5\n2,1.5\n3,2.5\n4,\n")
    files = [tmp_path / "features.npz", tmp_path / "targets.csv"]
    data = read(files, None, lambda x, y: None, columns={"x": "features"}, missing="drop")
    x = data.arguments["x"]
    assert (x.layout, x.dtype, x.is_coalesced()) == (torch.sparse_coo, torch.float64, True)
    assert x.to_dense().tolist() == dense[:3].tolist()
    assert data.arguments["y"].tolist() == [0.5, 1.5, 2.5]


def test_a_sparse_matrix_is_never_made_dense_and_is_checked(tmp_path):
    path, shape = tmp_path / "x.npz", (2, 10**12)
    arrays = {"format": "csr", "shape": shape, "indptr": [0, 0, 1], "indices": [10**11]}
    np.savez(path, **arrays, data=[3.0])
    assert read(path, model=lambda x: None).arguments["x"].shape == shape
    for change, expected in [
        ({"data": [np.nan]}, "row 2, column 'x': a value is missing"),
        ({"data": [3.0], "indices": [10**12]}, "cannot be read"),
        ({"data": [3.0], "indptr": [0, 0, 10**12]}, "index pointer"),
        ({"data": [3.0], "format": "dia"}, "cannot be read"),
    ]:
        np.savez(path, **arrays | change)
        with pytest.raises(RunError, match=expected):
            read(path, model=lambda x: None)


def test_merged_cells_hold_their_value(tmp_path):
    book = openpyxl.Workbook()
    for row in [
        ("Title",),
        ("note", "x", "city"),
        (None, 1, "Bern"),
        (5,),
        (None, 2),
        (0, 3, "Sion"),
    ]:
        book.active.append(row)
    for cells in ("A1:C1", "A4:B4", "C3:C5", "C6:C40"):
        book.active.merge_cells(cells)
    book.save(tmp_path / "rows.xlsx")
    data = read(tmp_path / "rows.xlsx", model=lambda x, city: None)
    assert [each.tolist() for each in data.arguments.values()] == [[1, 5, 2, 3], [0, 0, 0, 1]]
    as_before = read(
        tmp_path / "rows.xlsx", model=lambda x: None, merged_cells=False, missing="drop"
    )
    assert as_before.arguments["x"].tolist() == [1, 2, 3]
