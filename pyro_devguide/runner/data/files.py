"""A reader for each kind of data file. None of them runs code from the file."""

import gzip
import importlib
import io
import json
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pyro_devguide.errors import first_line
from pyro_devguide.runner.data.columns import (
    Column,
    Request,
)
from pyro_devguide.runner.data.delimited import read_delimited
from pyro_devguide.runner.data.sparse import SPARSE_KEYS, sparse_tensor
from pyro_devguide.runner.data.values import from_frame, from_values, row_name
from pyro_devguide.runner.data.workbook import read_workbook
from pyro_devguide.runner.messages import RunError, quoted
from pyro_devguide.runner.text import read_bytes, to_utf8

_NOT_READ = (".xls", ".ods", ".numbers", ".pkl", ".pickle", ".pt", ".zip", ".h5", ".feather")


def read_file(path: Path, request: Request) -> list[Column]:
    """The columns in a file. Its extension tells the format."""
    source, kind, encoding = str(path), path.suffix.lower(), request.spec.encoding
    try:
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
            _require("openpyxl", "xlsx", source)
            return read_workbook(content, source, request)
        if kind in (".parquet", ".pq"):
            _require("pyarrow", "parquet", source)
            return from_frame(pd.read_parquet(io.BytesIO(content)), source)
        return read_delimited(to_utf8(content, source, encoding), source, request)
    except (RunError, MemoryError):
        raise
    except Exception as error:  # Each library has its own errors for a damaged file.
        reason = first_line(error)
        raise RunError(f"{source} cannot be read as a {kind} file: {reason}") from error


def _require(package: str, extra: str, source: str) -> None:
    try:
        importlib.import_module(package)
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
        columns.append(Column(stem, sparse_tensor(arrays, source), source, row_name))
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
