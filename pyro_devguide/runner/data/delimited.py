"""CSV and its relatives.

pandas reads the body, because it is fast. The ``csv`` module reads the first rows to find the
header, and goes through the rest only when a row looks wrong, because it knows line numbers.
"""

import csv
import io
import warnings
from collections.abc import Iterator
from contextlib import suppress
from itertools import dropwhile, islice
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pandas as pd

from pyro_devguide.runner.data.cells import MISSING, decimal_mark
from pyro_devguide.runner.data.columns import (
    HEADER_ROWS,
    Column,
    Request,
    fold,
    is_blank,
    refuse_totals,
)
from pyro_devguide.runner.messages import RunError, note

_SEPARATORS = ",;\t| "
_SAMPLE_BYTES = 1 << 16
# Earlier versions silently cut a row that is too wide, if it is the first of a chunk.
_CHUNKS_ARE_SAFE = tuple(map(int, pd.__version__.split(".")[:2])) >= (3, 1)


class _Row(NamedTuple):
    first_line: int
    last_line: int
    fields: list[str]


class _Body(NamedTuple):
    """What lies below the header."""

    # UTF-8 text, in memory or on disk.
    content: bytes | Path
    source: str
    separator: str
    header: _Row

    def rows(self) -> Iterator[_Row]:
        rows = _rows(self.content, self.separator)
        return dropwhile(lambda row: row.first_line <= self.header.last_line, rows)

    def for_pandas(self) -> dict[str, Any]:
        """The body as arguments of ``read_csv``, which can use several cores only on a path."""
        lines = self.header.last_line
        above = islice(_rows(self.content, self.separator), lines)
        if isinstance(self.content, Path) and all(row.first_line == row.last_line for row in above):
            return {"filepath_or_buffer": self.content, "skiprows": lines, "compression": None}
        file = io.BytesIO(self.read())
        for _ in range(lines):
            file.readline()
        return {"filepath_or_buffer": file}

    def read(self, limit: int = -1) -> bytes:
        with _open(self.content) as file:
            return file.read(limit)

    def line(self, row: int) -> str:
        found = next(islice(self.rows(), row, None), None)
        return f"line {found.first_line}" if found else f"row {row + 1}"


def read_delimited(content: bytes | Path, source: str, request: Request) -> list[Column]:
    """The named columns of a table in UTF-8."""
    body = _find_body(content, source, request)
    sample = list(islice(body.rows(), HEADER_ROWS))
    decimal = request.spec.decimal or decimal_mark(cell for row in sample for cell in row.fields)
    names = [name.strip() for name in body.header.fields]
    labels = [index for index, name in enumerate(names) if fold(name) in request.labels]
    frame = _parse(body, decimal or ".", labels, as_text=[])
    # Two things need a second, slower reading as text: the label 007, which pandas makes 7, and
    # 1.234 where commas may be the decimal mark, which makes it a whole number.
    as_text = [index for index in labels if pd.api.types.infer_dtype(frame[index]) != "string"]
    if (body.separator, decimal) in ((";", None), (",", ",")):
        as_text += [index for index in frame.columns if frame[index].dtype.kind == "f"]
    if as_text:
        frame = _parse(body, decimal or ".", labels, as_text)
    kept = _filled_rows(body, frame)
    if not len(kept):
        raise RunError(f"{source} has no rows below its header on line {body.header.first_line}.")
    frame = frame if len(kept) == len(frame) else frame.iloc[kept]
    _note_short_rows(body, frame)
    # Text stays in pandas's compact arrays, rather than become a Python object for each cell.
    arrays = [s.values for _, s in frame.items()]
    columns = [
        Column(name, array, source, lambda row: body.line(kept[row]), decimal)
        for name, array in zip(names, arrays, strict=True)
    ]
    refuse_totals(columns)
    return [column for column in columns if column.name]


def _open(content: bytes | Path) -> BinaryIO:
    return content.open("rb") if isinstance(content, Path) else io.BytesIO(content)


def _rows(content: bytes | Path, separator: str) -> Iterator[_Row]:
    """Rows until the end, or until one that the ``csv`` module cannot split."""
    with io.TextIOWrapper(_open(content), encoding="utf-8-sig") as lines, suppress(csv.Error):
        reader, line = csv.reader(lines, delimiter=separator, skipinitialspace=True), 0
        for fields in reader:
            yield _Row(line + 1, line := reader.line_num, fields)


def _find_body(content: bytes | Path, source: str, request: Request) -> _Body:
    """Take as header the row, under any separator, that best fits the names and the next rows."""
    line = request.spec.header_line
    best, best_score = None, (-1, 0, 0)
    for separator in request.spec.separator or _SEPARATORS:
        rows = islice(_rows(content, separator), (line or 0) + HEADER_ROWS)
        filled = [row for row in rows if not all(map(is_blank, row.fields))]
        widths = [_width(row.fields) for row in filled]
        for index, row in enumerate(filled):
            if line not in (None, row.first_line) or row.fields[0].startswith("sep="):
                continue
            # Spaces split a title or a long name too, so they count only if the rows agree.
            following = widths[index + 1 : index + 6]
            doubtful = separator == " " != request.spec.separator
            if doubtful and set(following) != {widths[index]}:
                continue
            fits = all(width <= len(row.fields) for width in following)
            score = request.matches(row.fields), widths[index] > 1 or fits, widths[index]
            if score > best_score:
                best, best_score = _Body(content, source, separator, row), score
    if best is None:
        raise RunError(f"{source} has nothing on line {line}." if line else f"{source} is empty.")
    return best


def _width(fields: list[str]) -> int:
    """The number of fields up to the last that holds something."""
    return next((len(fields) - i for i, cell in enumerate(reversed(fields)) if cell.strip()), 0)


def _parse(body: _Body, decimal: str, labels: list[int], as_text: list[int]) -> pd.DataFrame:
    indices = range(len(body.header.fields))
    # Skipping spaces is slower, and matters only before a quotation mark or as the separator.
    spaced = body.separator == " " or f"{body.separator} ".encode() in body.read(_SAMPLE_BYTES)

    def read(**options: object) -> pd.DataFrame:
        with warnings.catch_warnings():
            # pandas only warns when it cuts the first row short.
            warnings.simplefilter("error", pd.errors.ParserWarning)
            # A column may come back as numbers and text mixed, which is how cells are read anyway.
            warnings.simplefilter("ignore", pd.errors.DtypeWarning)
            return pd.read_csv(
                **body.for_pandas(),
                sep=body.separator,
                decimal=decimal if decimal != body.separator else ".",
                names=indices,
                index_col=False,
                dtype=dict.fromkeys(as_text, str),
                na_values={index: [""] if index in labels else MISSING for index in indices},
                keep_default_na=False,
                skipinitialspace=spaced,
                skip_blank_lines=False,
                low_memory=_CHUNKS_ARE_SAFE,
                **options,
            )

    try:
        return read()
    except (pd.errors.ParserError, pd.errors.ParserWarning):
        last = _check_widths(body)
    try:
        return read(usecols=indices)  # Whatever lies beyond the header is blank.
    except ValueError as error:
        raise RunError(f"{body.source}, line {last}: a quotation mark is never closed.") from error


def _check_widths(body: _Body) -> int:
    """Refuse a row that is wider than the header. Returns the line of the last row read."""
    row = body.header
    for row in body.rows():
        if _width(row.fields) > len(body.header.fields):
            raise RunError(
                f"{body.source}, line {row.first_line}: {_width(row.fields)} fields, but the "
                f"header on line {body.header.first_line} has {len(body.header.fields)}. "
                f"A value that contains {body.separator!r} needs quotation marks."
            )
    return row.first_line


def _note_short_rows(body: _Body, frame: pd.DataFrame) -> None:
    """A row that lacks a field may lack one in the middle, which shifts the numbers after it."""
    width = _width(body.header.fields)
    if frame[width - 1].dtype.kind != "f" or not frame[width - 1].hasnans:
        return
    separators = np.count_nonzero(np.frombuffer(body.read(), np.uint8) == ord(body.separator))
    if separators == (len(frame) + 1) * (len(body.header.fields) - 1):
        return
    short = (row for row in body.rows() if _width(row.fields) and len(row.fields) < width)
    if row := next(short, None):
        note(
            f"{body.source}, line {row.first_line}: {len(row.fields)} fields, but the header has "
            f"{width}. Such rows are read as lacking their last columns."
        )


def _filled_rows(body: _Body, frame: pd.DataFrame) -> range | np.ndarray:
    """The rows that are not empty. One that says NA throughout is not empty."""
    suspect = np.ones(len(frame), dtype=bool)
    for index in frame.columns[1:] if frame.shape[1] > 1 else frame.columns:
        if suspect.any():
            suspect &= frame[index].isna().to_numpy()
    if not suspect.any():
        return range(len(frame))
    filled = np.ones(len(frame), dtype=bool)
    for index, row in enumerate(islice(body.rows(), len(frame))):
        if suspect[index]:
            filled[index] = not all(map(is_blank, row.fields))
    if frame.shape[1] == 1 and filled.any():
        # With a single column, a missing value looks like an empty line, or like "".
        closes_with_gap = body.read().rstrip().endswith(b'\n""')
        filled[: np.flatnonzero(filled)[-1] + 1 + closes_with_gap] = True
    return np.flatnonzero(filled)
