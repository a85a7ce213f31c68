"""A reader for each kind of data file. None of them runs code from the file."""

import gzip
import importlib
import io
import json
import warnings
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from pyro_devguide.runner.data.cells import decimal_mark
from pyro_devguide.runner.data.columns import (
    HEADER_ROWS,
    Column,
    Request,
    is_blank,
    refuse_totals,
)
from pyro_devguide.runner.data.delimited import read_delimited
from pyro_devguide.runner.data.sparse import SPARSE_KEYS, sparse_tensor
from pyro_devguide.runner.messages import RunError, listed, quoted, suggestion
from pyro_devguide.runner.text import is_plain_text, read_bytes, to_utf8

_TABLES = (".csv", ".tsv", ".txt", ".dat")
_NOT_READ = (".xls", ".ods", ".numbers", ".pkl", ".pickle", ".pt", ".zip", ".h5", ".feather")


def read_file(path: Path, request: Request) -> list[Column]:
    """The columns in a file. Its extension tells the format."""
    source, kind, encoding = str(path), path.suffix.lower(), request.spec.encoding
    try:
        # A pipe can be read only once, so it goes through memory.
        if kind in _TABLES and not encoding and path.is_file() and is_plain_text(path):
            return read_delimited(path, source, request)
        if not (content := read_bytes(path)):
            raise RunError(f"{source} is empty.")
        if kind == ".gz":
            content, path = gzip.decompress(content), path.with_suffix("")
            kind = path.suffix.lower()
        if kind in _NOT_READ:
            raise RunError(f"{source}: save it as CSV, xlsx, Parquet, JSON or .npz instead.")
        if kind in (".npz", ".npy"):
            return _read_numpy(content, source, path.stem)
        if kind in (".json", ".jsonl"):
            return _read_json(content, source, request, lines=kind == ".jsonl")
        if kind in (".xlsx", ".xlsm"):
            return _read_workbook(content, source, request)
        if kind in (".parquet", ".pq"):
            _require("pyarrow", "parquet", source)
            return from_frame(pd.read_parquet(io.BytesIO(content)), source)
        return read_delimited(to_utf8(content, source, encoding), source, request)
    except (RunError, MemoryError):
        raise
    except Exception as error:  # Each library has its own errors for a damaged file.
        reason = str(error).partition("\n")[0]
        raise RunError(f"{source} cannot be read as a {kind} file: {reason}") from error


def from_frame(frame: pd.DataFrame, source: str) -> list[Column]:
    """The columns of a DataFrame, and its index if that has a name."""
    named = [name for name in frame.index.names if name is not None and name not in frame]
    frame = frame.reset_index(named) if named else frame
    return [from_values(str(name), series.to_numpy(), source) for name, series in frame.items()]


def from_values(name: str, values: Any, source: str) -> Column:
    """A column from an array or nested lists. Anything else becomes a single cell."""
    if isinstance(values, torch.Tensor):
        return Column(name, values.detach().cpu(), source, _row)
    if not isinstance(values, list | tuple | np.ndarray | pd.Series):
        single = np.empty((), dtype=object)
        single[()] = values
        return Column(name, single, source, _row)
    cells = np.array(values, dtype=object) if isinstance(values, list | tuple) else np.array(values)
    if cells.dtype == object and cells.size:
        if isinstance(cells.flat[0], np.ndarray):
            cells = np.array([np.asarray(row).tolist() for row in cells], dtype=object)
        kinds = set(map(type, cells.ravel()))
        if kinds & {list, dict}:
            raise RunError(f"{source}: the rows of {quoted(name)} are not all of the same shape.")
        if kinds <= {int, float}:
            cells = np.array(cells.tolist())
    if cells.dtype.kind in "mM":
        cells = np.where(np.isnat(cells), "", cells.astype(str))
    return Column(name, cells, source, _row, ".")


def _row(index: int) -> str:
    return f"row {index + 1}"


def _require(package: str, extra: str, source: str) -> Any:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise RunError(
            f"{source} needs the {extra} extra. Add it with: pip install {package}"
        ) from error


def _read_numpy(content: bytes, source: str, stem: str) -> list[Column]:
    """Arrays by name. A lone array or a sparse matrix has none, and takes the file's."""
    if not content.startswith((b"PK", b"\x93NUMPY")):
        raise RunError(f"{source} is not a NumPy file. Write it with numpy.save or numpy.savez.")
    try:
        loaded = np.load(io.BytesIO(content), allow_pickle=False)
        arrays = {stem: loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except ValueError as error:
        if "pickle" not in str(error):
            raise
        raise RunError(
            f"{source} holds pickled Python objects, which could run code and are not loaded. "
            "Save arrays of numbers or of text (dtype=str), and sparse matrices with save_npz."
        ) from error
    columns = []
    if {"format", "shape", "data"} <= arrays.keys():
        columns.append(Column(stem, sparse_tensor(arrays, source), source, _row))
        arrays = {name: array for name, array in arrays.items() if name not in SPARSE_KEYS}
    return columns + [from_values(name, array, source) for name, array in arrays.items()]


def _read_json(content: bytes, source: str, request: Request, lines: bool) -> list[Column]:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(mapping := dict(pairs)) < len(pairs):
            repeated, _ = Counter(key for key, _ in pairs).most_common(1)[0]
            raise RunError(f"{source}: duplicate key {quoted(repeated)}.")
        return mapping

    text = to_utf8(content, source, request.spec.encoding).decode()
    documents = []
    for offset, piece in enumerate(text.split("\n") if lines else [text]):
        try:
            if piece.strip() or not lines:
                documents.append(json.loads(piece, object_pairs_hook=unique))
        except json.JSONDecodeError as error:
            place = f"{source}, line {offset + error.lineno}"
            near = quoted(piece[max(0, error.pos - 10) : error.pos + 10])
            raise RunError(f"{place}: not valid JSON near {near}: {error.msg}.") from error
    document = documents if lines else documents[0]

    if isinstance(document, list) and all(isinstance(record, dict) for record in document):
        names = dict.fromkeys(name for record in document for name in record)
        document = {name: [record.get(name) for record in document] for name in names}
    if not isinstance(document, dict):
        raise RunError(f"{source} must hold an object of columns or a list of records.")
    if all(isinstance(values, Mapping) for values in document.values()):
        return from_frame(pd.DataFrame(document), source)  # As DataFrame.to_json writes it.
    # Something nested that the model does not ask for, such as metadata, is no fault.
    columns = []
    for name, values in document.items():
        try:
            columns.append(from_values(name, values, source))
        except RunError:
            if request.matches([name]):
                raise
    return columns


def _read_workbook(content: bytes, source: str, request: Request) -> list[Column]:
    openpyxl = _require("openpyxl", "xlsx", source)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # About styles that it leaves out.
        book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
        sheet, header = _find_header(book, source, request)
        rows = list(book[sheet].iter_rows(values_only=True))
    source = f"{source}, sheet {quoted(sheet)}"
    names = {i: str(name).strip() for i, name in enumerate(rows[header]) if not is_blank(name)}
    kept = [i for i in range(header + 1, len(rows)) if not all(map(is_blank, rows[i]))]
    if not kept:
        raise RunError(f"{source} has no rows below its header in row {header + 1}.")
    if len(names) == 1:  # An empty row between values is then a missing one.
        kept = list(range(header + 1, kept[-1] + 1))
    cells = pd.DataFrame([rows[header], *(rows[i] for i in kept)], dtype=object).to_numpy()[1:]
    decimal = decimal_mark(cells[:HEADER_ROWS].ravel())
    columns = [
        Column(names.get(i, ""), column, source, lambda row: f"row {kept[row] + 1}", decimal)
        for i, column in enumerate(cells.T)
    ]
    refuse_totals(columns)
    return [column for column in columns if column.name]


def _find_header(book: Any, source: str, request: Request) -> tuple[str, int]:
    """The sheet and the row that hold the most of the wanted names."""
    sheets = {sheet.title: sheet for sheet in book.worksheets}
    chosen, line = request.spec.sheet, request.spec.header_line
    if chosen is not None and chosen not in sheets:
        raise RunError(f"{source} has no sheet {quoted(chosen)}. {suggestion(chosen, sheets)}")
    best: dict[str, tuple[int, int, int]] = {}
    for title in sheets if chosen is None else [chosen]:
        sheets[title].reset_dimensions()  # Some programs record a size that cuts rows off.
        rows = sheets[title].iter_rows(max_row=line or HEADER_ROWS, values_only=True)
        scores = [
            (request.matches(row), sum(not is_blank(cell) for cell in row), -index)
            for index, row in enumerate(rows)
            if line in (None, index + 1) and not all(map(is_blank, row))
        ]
        if scores:
            best[title] = max(scores)
    if not best:
        raise RunError(f"{source} has nothing in row {line}." if line else f"{source} is empty.")
    title = max(best, key=best.__getitem__)
    rivals = [other for other in best if best[other][0] == best[title][0] > 0]
    if len(rivals) > 1:
        raise RunError(f"{source}: the sheets {listed(rivals)} all fit the model. Set data.sheet.")
    return title, -best[title][2]
