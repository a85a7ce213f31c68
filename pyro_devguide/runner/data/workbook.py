"""The table in an Excel workbook: its sheet, its header and its columns."""

import io
import warnings
from typing import Any

import pandas as pd

from pyro_devguide.runner.data.cells import decimal_mark
from pyro_devguide.runner.data.columns import (
    HEADER_ROWS,
    Column,
    Request,
    is_blank,
    refuse_totals,
)
from pyro_devguide.runner.messages import RunError, listed, quoted, suggestion


def read_workbook(content: bytes, source: str, request: Request) -> list[Column]:
    import openpyxl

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
