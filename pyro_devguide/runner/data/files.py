"""A reader for each kind of data file. None of them runs code from the file."""

import gzip
import io
import json
from collections import Counter
from collections.abc import Mapping
from itertools import accumulate
from pathlib import Path
from typing import IO, Any

import pandas as pd

from pyro_devguide.errors import first_line
from pyro_devguide.runner.data.arrays import read_arrays
from pyro_devguide.runner.data.columns import Column, Wanted
from pyro_devguide.runner.data.delimited import read_delimited
from pyro_devguide.runner.data.limits import VALUE_BYTES, Limits
from pyro_devguide.runner.data.values import from_frame, from_values
from pyro_devguide.runner.data.workbook import read_workbook
from pyro_devguide.runner.messages import RunError, quoted
from pyro_devguide.runner.text import to_utf8

_NOT_READ = (".xls", ".ods", ".numbers", ".pkl", ".pickle", ".pt", ".zip", ".h5", ".feather")
_CHUNK_BYTES = 1 << 20


def read_file(path: Path, request: Wanted) -> list[Column]:
    """The columns in a file. Its extension tells the format."""
    inner = path.with_suffix("") if path.suffix.lower() == ".gz" else path
    source, kind = str(path), inner.suffix.lower()
    try:
        limits, stored = Limits(path, request.spec.limits), path.open("rb")
    except OSError as error:
        raise RunError(f"cannot read {path}: {error.strerror}.") from error
    try:
        with stored:
            if not stored.peek(1):
                raise RunError(f"{source} is empty.")
            if kind in _NOT_READ:
                raise RunError(f"{source}: save it as CSV, xlsx, Parquet, JSON or .npz instead.")
            in_place = inner == path and path.is_file()
            file = stored if in_place else _in_memory(stored, inner != path, limits)
            if kind in (".npz", ".npy"):
                return read_arrays(file, inner.stem, request, limits)
            if kind in (".xlsx", ".xlsm"):
                return read_workbook(file, request, limits)
            if kind in (".parquet", ".pq"):
                return _read_parquet(file, request, limits)
            limits.check(size=(size := file.seek(0, io.SEEK_END)))
            file.seek(0)
            content = file.read(size)
        text = to_utf8(content, source, request.spec.encoding)
        if kind in (".json", ".jsonl"):
            return _read_json(text, request, limits, lines=kind == ".jsonl")
        return read_delimited(text, path if in_place and text is content else None, request, limits)
    except (RunError, MemoryError):
        raise
    except ImportError as error:
        package = str(error.name).partition(".")[0]
        raise RunError(f"{source} needs {package}. Add it with: pip install {package}") from error
    except Exception as error:  # Each library has its own errors for a damaged file.
        reason = first_line(error)
        raise RunError(f"{source} cannot be read as a {kind or 'text'} file: {reason}") from error


def _in_memory(stored: IO[bytes], gzipped: bool, limits: Limits) -> IO[bytes]:
    """What a pipe or a gzipped file holds. Neither says in advance how much that is."""
    stream = gzip.GzipFile(fileobj=stored) if gzipped else stored
    if stored.seekable():  # Measure first, so that a refusal takes no memory.
        while stream.read(_CHUNK_BYTES):
            limits.check(size=stream.tell())
        stream.seek(0)
    content = io.BytesIO()
    while content.write(stream.read(_CHUNK_BYTES)):
        limits.check(size=content.tell())
    content.seek(0)
    return content


def _read_parquet(file: IO[bytes], request: Wanted, limits: Limits) -> list[Column]:
    from pyarrow import parquet

    source, about = str(limits.path), parquet.read_metadata(file)
    limits.check(rows=about.num_rows, columns=about.num_columns)
    schema = about.schema.to_arrow_schema()
    used = dict.fromkeys(filter(request.wants, schema.names))
    # A nested column is stored in parts, such as name.list.element.
    paths = dict(enumerate(about.schema.column(i).path for i in range(about.num_columns)))
    parts = [
        i for i, path in paths.items() if used.keys() & accumulate(path.split("."), "{}.{}".format)
    ]
    chunks = [about.row_group(g).column(i) for g in range(about.num_row_groups) for i in parts]
    sizes = (max(c.total_uncompressed_size, c.num_values * VALUE_BYTES) for c in chunks)
    limits.check(size=sum(sizes))
    # As a dictionary, a long text that many rows repeat is held once.
    reader = parquet.ParquetFile(file, read_dictionary=used.keys() & paths.values())
    unread = [Column.unread(name, source) for name in schema.names if name not in used]
    return from_frame(reader.read(list(used)).to_pandas(), source) + unread


def _read_json(text: bytes, request: Wanted, limits: Limits, lines: bool) -> list[Column]:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(mapping := dict(pairs)) < len(pairs):
            repeated, _ = Counter(key for key, _ in pairs).most_common(1)[0]
            raise RunError(f"{source}: duplicate key {quoted(repeated)}.")
        return mapping

    source, documents = str(limits.path), []
    # Every value becomes a Python object, whether or not the model uses it.
    limits.check(size=4 * VALUE_BYTES * sum(map(text.count, b",[{" + b"\n" * lines)))
    for offset, piece in enumerate(text.decode().split("\n") if lines else [text.decode()]):
        try:
            if piece.strip() or not lines:
                documents.append(json.loads(piece, object_pairs_hook=unique))
        except json.JSONDecodeError as error:
            place = f"{source}, line {offset + error.lineno}"
            near = quoted(piece[max(0, error.pos - 10) : error.pos + 10])
            raise RunError(f"{place}: not valid JSON near {near}: {error.msg}.") from error
    document: Any = documents if lines else documents[0]

    is_records = type(document) is list and all(isinstance(row, dict) for row in document)
    if not (is_records or isinstance(document, dict)):
        raise RunError(f"{source} must hold an object of columns or a list of records.")
    names = dict.fromkeys(name for row in document for name in row) if is_records else document
    used = [name for name in names if request.wants(name)]
    columns = [Column.unread(name, source) for name in names if not request.wants(name)]
    if is_records:
        rows = len(document)
        limits.check(rows=rows, columns=len(names), size=rows * len(used) * VALUE_BYTES)
        document = {name: [record.get(name) for record in document] for name in used}
    elif all(isinstance(values, Mapping) for values in document.values()):
        # As DataFrame.to_json writes it. A row counts even if only unused columns have it.
        index = list(dict.fromkeys(row for values in document.values() for row in values))
        limits.check(rows=len(index), columns=len(names), size=len(index) * len(used) * VALUE_BYTES)
        return columns + from_frame(pd.DataFrame({n: document[n] for n in used}, index), source)
    for name in used:
        values = document[name]
        limits.check(rows=len(values) if isinstance(values, list) else 0, columns=len(names))
        try:
            columns.append(from_values(name, values, source))
        except RunError:
            # Something nested that the model does not name, such as metadata, is no fault.
            if request.matches([name]):
                raise
    return columns
