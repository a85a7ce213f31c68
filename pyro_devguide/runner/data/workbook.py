"""The table in an Excel workbook: its sheet, its header and its columns."""

import re
import warnings
import zipfile
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import numpy as np

from pyro_devguide.runner.data.cells import decimal_mark
from pyro_devguide.runner.data.columns import (
    HEADER_ROWS,
    Column,
    Wanted,
    is_blank,
    is_total,
    refuse_totals,
)
from pyro_devguide.runner.data.limits import VALUE_BYTES, Limits
from pyro_devguide.runner.messages import RunError, listed, quoted, suggestion

# A remark beside a row shows that it is not empty. One this far away is no part of the table.
_MARGIN = 100


def read_workbook(file: IO[bytes], request: Wanted, limits: Limits) -> list[Column]:
    """The named columns of the sheet that fits the model."""
    with zipfile.ZipFile(file) as archive:  # Parsed XML takes several times its size.
        limits.check(size=4 * sum(member.file_size for member in archive.infolist()))
    with _opened(file, formulas=False) as book:
        title, header, names = _find_header(book, str(limits.path), request)
        source = f"{limits.path}, sheet {quoted(title)}"
        limits.check(columns=len(names))
        used = {index for index, name in names.items() if request.wants(name)}
        width = max(used, default=0) + _MARGIN
        rows: dict[int, dict[int, Any]] = {}
        sample, valueless = list[Any](), set()
        merged = _merged(book[title], header) if request.spec.merged_cells else []
        read = used.union(left for _, left, _, _ in merged)
        for number, cells in _rows(book[title], header, width, request, limits):
            if filled := {i: cell.value for i, cell in cells.items() if not is_blank(cell.value)}:
                sample += filled.values() if len(rows) < HEADER_ROWS else ()
                rows[number] = {i: v for i, v in filled.items() if i in read or is_total(v)}
            # The type "str" marks a formula whose stored value is empty text.
            empty = (i for i, cell in cells.items() if cell.value is None and i in used)
            valueless |= {(number, i) for i in empty if cells[i].data_type != "str"}
    if valueless:  # openpyxl shows either values or formulas, so this takes a second reading.
        with _opened(file, formulas=True) as book:
            for number, cells in _rows(book[title], header, width, request, limits):
                for index in (i for i, cell in cells.items() if cell.data_type == "f"):
                    if (number, index) in valueless:
                        raise RunError(
                            f"{source}, row {number}, column {quoted(names[index])}: a formula "
                            "with no stored value. Open the file in a spreadsheet and save it."
                        )
    if not rows:
        raise RunError(f"{source} has no rows below its header in row {header}.")
    kept = list(rows)
    if len(names) == 1:  # An empty row between values is then a missing one.
        kept = sorted(set(range(header + 1, kept[-1] + 1)).difference(request.spec.skip_lines))
    limits.check(size=len(kept) * len(used) * VALUE_BYTES)
    for top, left, bottom, right in merged:
        value, covered = rows.get(top, {}).get(left), [i for i in used if left <= i <= right]
        for number in kept[bisect_left(kept, top) : bisect_left(kept, bottom + 1)]:
            rows.setdefault(number, {}).update(dict.fromkeys(covered, value))
    decimal = decimal_mark(sample, request.spec.missing_values)
    columns = {index: Column.unread(name, source) for index, name in names.items()}
    for index in used.union(rows[kept[-1]]):
        values = np.fromiter((rows.get(number, {}).get(index) for number in kept), object)
        name = names.get(index, "")
        columns[index] = Column(name, values, source, lambda row: f"row {kept[row]}", decimal)
    refuse_totals(columns.values())
    return [column for column in columns.values() if column.name]


@contextmanager
def _opened(file: IO[bytes], formulas: bool) -> Iterator[Any]:
    import openpyxl

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # About styles that it leaves out.
        book = openpyxl.load_workbook(file, read_only=True, data_only=not formulas)
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # Some programs record a size that cuts rows off.
        yield book


def _merged(sheet: Any, header: int) -> list[tuple[int, int, int, int]]:
    """The corners of each range below the header. A sheet that is read in a stream lists none."""
    from openpyxl.utils import range_boundaries

    ranges = re.findall(rb"""mergeCell [^>]*?ref=["']([A-Z0-9:]+)""", sheet._get_source().read())
    corners = (range_boundaries(each.decode()) for each in ranges)
    return [(top, left - 1, end, right - 1) for left, top, right, end in corners if top > header]


def _rows(
    sheet: Any, header: int, width: int, request: Wanted, limits: Limits
) -> Iterator[tuple[int, dict[int, Any]]]:
    """The number of each row below the header, and the cells that the file holds for it."""
    from openpyxl.cell.read_only import EMPTY_CELL

    skipped, previous = set(request.spec.skip_lines), None
    for number, row in enumerate(sheet.iter_rows(header + 1, max_col=width), header + 1):
        if number - header > limits.rows:
            limits.check(rows=number - header)
        # One tuple stands for all the rows that the file leaves out.
        if row is not previous and number not in skipped:
            yield number, {i: cell for i, cell in enumerate(row) if cell is not EMPTY_CELL}
        previous = row


def _find_header(book: Any, source: str, request: Wanted) -> tuple[str, int, dict[int, str]]:
    """The sheet and the row that hold the most of the wanted names, and that row's names."""
    sheets = {sheet.title: sheet for sheet in book.worksheets}
    chosen, line = request.spec.sheet, request.spec.header_line
    if chosen is not None and chosen not in sheets:
        raise RunError(f"{source} has no sheet {quoted(chosen)}. {suggestion(chosen, sheets)}")
    best: dict[str, tuple[int, int, int, dict[int, str]]] = {}
    for title in sheets if chosen is None else [chosen]:
        last = line or HEADER_ROWS + len(request.spec.skip_lines)
        for number, row in enumerate(sheets[title].iter_rows(max_row=last, values_only=True), 1):
            names = {i: str(name).strip() for i, name in enumerate(row) if not is_blank(name)}
            if names and line in (None, number) and number not in request.spec.skip_lines:
                score = request.matches(names.values()), len(names), -number, names
                best[title] = max(best.get(title, score), score, key=lambda score: score[:3])
    if not best:
        raise RunError(f"{source} has nothing in row {line}." if line else f"{source} is empty.")
    title = max(best, key=lambda title: best[title][:3])
    rivals = [other for other in best if best[other][0] == best[title][0] > 0]
    if len(rivals) > 1:
        raise RunError(f"{source}: the sheets {listed(rivals)} all fit the model. Set data.sheet.")
    return title, -best[title][2], best[title][3]
