"""CSV and its relatives.

pandas reads the body, because it is fast. The ``csv`` module reads the first rows to find the
header, and goes through the rest only when a row looks wrong, because it knows line numbers.
"""

import csv
import io
import warnings
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pyro_devguide.runner.data.cells import MISSING, decimal_mark
from pyro_devguide.runner.data.columns import Column, Wanted, fold, is_total, refuse_totals
from pyro_devguide.runner.data.header import NO_HEADER, Table, find_table
from pyro_devguide.runner.data.limits import VALUE_BYTES, Limits
from pyro_devguide.runner.messages import RunError, note

_SAMPLE_BYTES = 1 << 16
# Earlier versions silently cut a row that is too wide, if it is the first of a chunk.
_CHUNKS_ARE_SAFE = tuple(map(int, pd.__version__.split(".")[:2])) >= (3, 1)


def read_delimited(
    content: bytes, path: Path | None, request: Wanted, limits: Limits
) -> list[Column]:
    """The named columns of a table in UTF-8. ``path`` is a file of these very bytes, if any."""
    source, table = str(limits.path), find_table(content, request, limits)
    names, header, path = table.names, table.header, path if table.content is content else None
    # pandas fills up short rows, and splits a row of any width before it objects.
    rows = content.count(b"\n") - content.endswith(b"\n") + 1 - header.last_line
    fields = max(rows * len(names), table.content.count(table.separator.encode()))
    limits.check(rows=rows, size=fields * VALUE_BYTES)
    sample = (cell for row in table.sample() for cell in row.fields)
    decimal = request.spec.decimal or decimal_mark(sample, request.spec.missing_values)
    labels = {index for index, name in enumerate(names) if fold(name) in request.labels}
    last = header.width - 1 + table.has_row_names
    # Two more columns tell of faults in those that are used: the last, and one that says Total.
    parsed = {index for index, name in enumerate(names) if request.wants(name)}
    parsed |= {last, *_closing_totals(table)}
    # Of the others, one byte shows whether a cell is empty. `usecols` would let wide rows pass.
    dtypes: dict[int, Any] = {index: "S1" for index in range(len(names)) if index not in parsed}
    frame = _parse(table, path, decimal or ".", labels, dtypes)
    # Two things need a second, slower reading as text: the label 007, which pandas makes 7, and
    # 1.234 where commas may be the decimal mark, which makes it a whole number.
    as_text = [index for index in labels if pd.api.types.infer_dtype(frame[index]) != "string"]
    if (table.separator, decimal) in ((";", None), (",", ",")):
        as_text += [index for index in parsed if frame[index].dtype.kind == "f"]
    if as_text:
        frame = _parse(table, path, decimal or ".", labels, dtypes | dict.fromkeys(as_text, str))
    kept = _filled_rows(table, frame, parsed)
    if not len(kept):
        raise RunError(f"{source} has no rows below its header on line {header.first_line}.")
    frame = frame[sorted(parsed)]
    frame = frame if len(kept) == len(frame) else frame.iloc[kept]
    _note_short_rows(table, frame[last], last + 1)
    if table.has_row_names:
        note(
            f"{source}: the header on line {header.first_line} is one field short, so the first "
            "field of each row is taken for its name, as R writes it."
        )

    def place(row: int) -> str:
        found = next(islice(table.rows(), kept[row], None), None)
        return f"line {found.first_line}" if found else f"row {row + 1}"

    # Text stays in pandas's compact arrays, rather than become a Python object for each cell.
    columns = [
        Column(name, frame[index].values if index in parsed else None, source, place, decimal)
        for index, name in enumerate(names)
    ]
    refuse_totals(columns)
    return [column for column in columns if column.name]


def _closing_totals(table: Table) -> set[int]:
    """The columns that say Total in the last lines, of which the last row may take several."""
    content = table.body() if table.skipped else table.content
    end = content[-2 * _SAMPLE_BYTES :].decode(errors="ignore").rstrip(f'\r\n\t "{table.separator}')
    split = partial(csv.reader, delimiter=table.separator, skipinitialspace=True)
    rows = (next(split([line]))[: len(table.names)] for line in end.splitlines()[-20:])
    return {index for fields in rows for index, cell in enumerate(fields) if is_total(cell)}


def _parse(
    table: Table, path: Path | None, decimal: str, labels: set[int], dtypes: dict[int, Any]
) -> pd.DataFrame:
    indices, above, separator = range(len(table.names)), table.header.last_line, table.separator
    # Skipping spaces is slower, and matters only before a quotation mark or as the separator.
    spaced = separator == " " or f"{separator} ".encode() in table.content[:_SAMPLE_BYTES]
    # pandas uses several cores only on a path, and counts a quoted line break as no new line.
    head = islice(replace(table, header=NO_HEADER).rows(), above)
    in_place = path and not table.skipped and all(row.first_line == row.last_line for row in head)

    def read(**options: object) -> pd.DataFrame:
        with warnings.catch_warnings():
            # pandas only warns when it cuts the first row short.
            warnings.simplefilter("error", pd.errors.ParserWarning)
            # A column may come back as numbers and text mixed, which is how cells are read anyway.
            warnings.simplefilter("ignore", pd.errors.DtypeWarning)
            return pd.read_csv(
                path if in_place else io.BytesIO(table.body()),
                skiprows=above if in_place else None,
                compression=None,
                sep=separator,
                decimal=decimal if decimal != separator else ".",
                names=indices,
                index_col=False,
                dtype=dtypes,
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
        last = _check_widths(table)
    try:
        return read(usecols=indices)  # Whatever lies beyond the header is blank.
    except ValueError as error:
        place = f"{table.limits.path}, line {last}"
        raise RunError(f"{place}: a quotation mark is never closed.") from error


def _check_widths(table: Table) -> int:
    """Refuse a row that is wider than the header. Returns the line of the last row read."""
    row, width = table.header, len(table.names)
    for row in table.rows():
        if row.width > width:
            raise RunError(
                f"{table.limits.path}, line {row.first_line}: {row.width} fields, but the header "
                f"on line {table.header.first_line} has {len(table.header.fields)}. Name every "
                f"column, and put a value that contains {table.separator!r} in quotation marks."
            )
    return row.first_line


def _note_short_rows(table: Table, last: pd.Series, width: int) -> None:
    """A row that lacks a field may lack one in the middle, which shifts the numbers after it."""
    if last.dtype.kind != "f" or not last.hasnans:
        return
    if table.content.count(table.separator.encode()) == (len(last) + 1) * (len(table.names) - 1):
        return
    if row := next((row for row in table.rows() if len(row.fields) < width and row.width), None):
        note(
            f"{table.limits.path}, line {row.first_line}: {len(row.fields)} fields, but the header "
            f"has {width}. Such rows are read as lacking their last columns."
        )


def _filled_rows(table: Table, frame: pd.DataFrame, parsed: set[int]) -> range | np.ndarray:
    """The rows that are not empty. One that says NA throughout is not empty."""
    suspect = np.ones(len(frame), dtype=bool)
    for index in frame.columns[1:] if frame.shape[1] > 1 else frame.columns:
        if suspect.any():
            cells = frame[index]
            suspect &= cells.isna().to_numpy() if index in parsed else cells.to_numpy() == b""
    if not suspect.any():
        return range(len(frame))
    filled = np.ones(len(frame), dtype=bool)
    for index, row in enumerate(islice(table.rows(), np.flatnonzero(suspect)[-1] + 1)):
        if suspect[index]:
            filled[index] = row.width > 0
    if frame.shape[1] == 1 and filled.any():
        # With a single column, a missing value looks like an empty line, or like "".
        closes_with_gap = (b"\n" + table.body()).rstrip().endswith(b'\n""')
        filled[: np.flatnonzero(filled)[-1] + 1 + closes_with_gap] = True
    return np.flatnonzero(filled)
