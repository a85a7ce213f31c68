"""A file past a limit is refused early, and what the model does not use costs little."""

import gzip
import json
import tracemalloc

import numpy as np
import openpyxl
import pandas as pd
import pytest
import scipy.sparse

from pyro_devguide.runner.data.columns import Wanted
from pyro_devguide.runner.data.files import read_file
from pyro_devguide.runner.messages import RunError
from pyro_devguide.runner.schema import DataSpec
from tests.support.tables import read

FRAME = pd.DataFrame({"x": [0.5, 1.5, 2.5], "a": 1, "b": 2})
WRITERS = {
    "rows.csv": lambda frame, path: frame.to_csv(path, index=False),
    "rows.csv.gz": lambda frame, path: frame.to_csv(path, index=False),
    "columns.json": lambda frame, path: path.write_text(json.dumps(frame.to_dict("list"))),
    "pandas.json": pd.DataFrame.to_json,
    "rows.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "rows.parquet": pd.DataFrame.to_parquet,
    "rows.npz": lambda frame, path: np.savez_compressed(path, **frame),
    "rows.xlsx": lambda frame, path: frame.to_excel(path, index=False),
}


def column(path, **limits):
    return read(path, None, lambda x: None, limits=limits).arguments["x"].tolist()


@pytest.mark.parametrize("key", ["rows", "columns"])
@pytest.mark.parametrize("name", WRITERS)
def test_a_limit_names_the_file_and_the_key_that_raises_it(tmp_path, name, key):
    WRITERS[name](FRAME, tmp_path / name)
    with pytest.raises(RunError, match=f"{name} passes the limit of 2 {key}.*data.limits.{key}"):
        column(tmp_path / name, **{key: 2})
    assert column(tmp_path / name, **{key: 3}) == [0.5, 1.5, 2.5]


@pytest.mark.parametrize("name", WRITERS)
def test_the_unpacked_size_is_limited(tmp_path, name):
    rows = 7000 if name == "rows.xlsx" else 130_000
    WRITERS[name](pd.DataFrame({"x": np.ones(rows, "i1")}), tmp_path / name)
    with pytest.raises(RunError, match=f"{name} passes the limit of 1 MB.*data.limits.megabytes"):
        column(tmp_path / name, megabytes=1)
    assert len(column(tmp_path / name)) == rows


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("long.csv.gz", lambda: gzip.compress(b"1" * 2**20) * 300),
        ("wide.csv", lambda: b"x" + b"," * 200_000 + b"\n1\n"),
        ("short rows.csv", lambda: b"x" + b"," * 20_000 + b"\n1" * 20_000),
        ("nested.json.gz", lambda: gzip.compress(b"[" + b"[]," * 4_000_000, 1)),
    ],
)
def test_a_small_file_is_refused_in_little_memory(tmp_path, name, content):
    (tmp_path / name).write_bytes(content())
    tracemalloc.start()
    try:
        with pytest.raises(RunError, match="passes the limit"):
            column(tmp_path / name)
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", ["rows.parquet", "rows.npz"])
def test_what_the_model_does_not_use_is_not_read(tmp_path, name):
    frame = pd.DataFrame(np.zeros((50_000, 4)), columns=["x", "a", "b", "body_mass"])
    WRITERS[name](frame, tmp_path / name)
    assert len(column(tmp_path / name, megabytes=1)) == 50_000
    with pytest.raises(RunError, match="passes the limit"):
        read(tmp_path / name, None, lambda **every: None, limits={"megabytes": 1})
    with pytest.raises(RunError, match="Did you mean 'body_mass'"):
        read(tmp_path / name, None, lambda bodymas: None)


def test_a_text_that_many_rows_repeat_is_held_once(tmp_path):
    pd.DataFrame({"city": pd.Categorical(["a" * 1000] * 1000)}).to_parquet(tmp_path / "a.parquet")
    (city,) = read_file(tmp_path / "a.parquet", Wanted(DataSpec(), frozenset(), frozenset(), True))
    assert len(set(map(id, city.cells))) == 1


def test_an_unused_pickle_does_not_matter(tmp_path):
    np.savez(tmp_path / "rows.npz", x=[0.5], about={"by": "us"})
    assert column(tmp_path / "rows.npz") == [0.5]


def test_shapes_are_not_believed(tmp_path):
    with (tmp_path / "x.npy").open("wb") as file:
        header = {"descr": "<f8", "fortran_order": False, "shape": (10**12,)}
        np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(RunError, match=r"x\.npy is cut short"):
        column(tmp_path / "x.npy")
    scipy.sparse.save_npz(tmp_path / "x.npz", scipy.sparse.coo_array((10**12, 2)))
    with pytest.raises(RunError, match=r"data\.limits\.rows"):
        column(tmp_path / "x.npz")


@pytest.mark.parametrize("stray", ["XFD1", "XFD2", "XFD1048576"])
def test_a_stray_cell_far_from_a_table_is_passed_over(tmp_path, stray):
    book = openpyxl.Workbook()
    for cell in ["x", 0.5, 1.5]:
        book.active.append([cell])
    book.active[stray] = "note"
    book.save(tmp_path / "rows.xlsx")
    assert column(tmp_path / "rows.xlsx") == [0.5, 1.5]
