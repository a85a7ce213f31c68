"""Where the table is in a text file: its separator, its header and its lines."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import dropwhile, islice
from typing import NamedTuple

from pyro_devguide.runner.data.cells import decimal_mark
from pyro_devguide.runner.data.columns import HEADER_ROWS, Wanted
from pyro_devguide.runner.data.limits import Limits
from pyro_devguide.runner.messages import RunError, note

_SEPARATORS = ",;\t| "
_COMMENT = re.compile(r"#(?!N/A|[A-Z/0]+[!?])")  # Not a spreadsheet's error, such as #DIV/0!.
# Of a very wide table, fewer than HEADER_ROWS rows are looked at.
_SAMPLE_FIELDS = 500_000


class Row(NamedTuple):
    """The fields of a line, or of several where a quoted field runs on."""

    first_line: int
    last_line: int
    fields: list[str]
    # The number of fields up to the last that holds something.
    width: int


NO_HEADER = Row(0, 0, [], 0)


@dataclass(frozen=True)
class Table:
    """UTF-8 text, and a way to read it. Lines have the numbers that an editor shows."""

    content: bytes
    skipped: frozenset[int]
    limits: Limits
    separator: str
    header: Row = NO_HEADER
    # R's write.table starts each row with a name, for which the header has no field.
    has_row_names: bool = False

    @property
    def names(self) -> list[str]:
        """A name for each field of a row. Some may be empty."""
        return [""] * self.has_row_names + [name.strip() for name in self.header.fields]

    def rows(self) -> Iterator[Row]:
        """Rows below the header, until the end or one that the ``csv`` module cannot split."""
        numbers: list[int] = []

        def lines() -> Iterator[str]:
            limit = self.limits.columns
            for number, line in enumerate(io.TextIOWrapper(io.BytesIO(self.content), "utf-8"), 1):
                if number > self.header.last_line and number not in self.skipped:
                    if len(line) >= limit:
                        fields = line.split(
                            None if self.separator == " " else self.separator, limit
                        )
                        self.limits.check(columns=len(fields))
                    numbers.append(number)
                    yield line

        with suppress(csv.Error):
            for fields in csv.reader(lines(), delimiter=self.separator, skipinitialspace=True):
                width = len(fields)
                while width and not fields[width - 1].strip():
                    width -= 1
                yield Row(numbers[0], numbers[-1], fields, width)
                numbers.clear()

    def sample(self, first_line: int = 1) -> list[Row]:
        """The first rows from a line on."""
        rows, fields = [], 0
        for row in islice(
            dropwhile(lambda row: row.first_line < first_line, self.rows()), HEADER_ROWS
        ):
            rows.append(row)
            if (fields := fields + len(row.fields)) > _SAMPLE_FIELDS:
                break
        return rows

    def body(self) -> bytes:
        """The lines below the header, without those to skip."""
        file, kept = io.BytesIO(self.content), []
        for number, line in enumerate(islice(file, max([self.header.last_line, *self.skipped])), 1):
            if number > self.header.last_line and number not in self.skipped:
                kept.append(line)
        return b"".join([*kept, file.read()])

    def starts_with(self, row: Row, mark: bytes) -> bool:
        """Whether a row's first line does, before its quotation marks and spaces are removed."""
        return next(islice(io.BytesIO(self.content), row.first_line - 1, None), b"")[:1] == mark


def find_table(content: bytes, request: Wanted, limits: Limits) -> Table:
    """Take as header the row, under any separator, that best fits the names and the next rows."""
    line, best, best_score, is_ragged = request.spec.header_line, None, (-1, False, 0), False
    ways = [(content, separator) for separator in request.spec.separator or _SEPARATORS]
    if b"\t" in content and ways[-1][1] == " ":
        ways.append((content.replace(b"\t", b" "), " "))
    for text, separator in ways:
        table = Table(text, frozenset(request.spec.skip_lines), limits, separator)
        filled = [row for row in table.sample(line or 1) if row.width]
        for index, row in enumerate(filled):
            if line not in (None, row.first_line) or row.fields[0].startswith("sep="):
                continue
            matches, rest = request.matches(row.fields), filled[index + 1 :]
            rest = [below for below in rest if below.fields[0][:1] != "#"] or rest
            has_row_names = matches > 0 and _has_row_names(table, row, rest)
            following = {below.width - has_row_names for below in rest[:5]}
            # Spaces split a title or a long name too, so they count only if the rows agree.
            if separator == " " != request.spec.separator and following != {row.width}:
                continue
            fits = all(width <= len(row.fields) for width in following)
            # Tabs count as spaces only where that finds more, or mends rows of unequal lengths.
            size = row.width + has_row_names if text is content else _SAMPLE_FIELDS * is_ragged
            if (score := (matches, row.width > 1 or fits, size)) > best_score:
                best, best_score = replace(table, header=row, has_row_names=has_row_names), score
                is_ragged = any(len(r.fields) - has_row_names != len(row.fields) for r in rest[:5])
    if best is None:
        problem = f"has nothing on line {line}" if line else "is empty"
        raise RunError(f"{limits.path} {problem}.")
    return _without_comments(best, request.spec.comments) if b"\n#" in content else best


def _without_comments(table: Table, comments: bool | None) -> Table:
    """Labels may start with # too, as colours do. If all rows start so, none is a comment."""
    rows = (row for row in table.rows() if row.width)
    if comments is False or (not comments and all(r.fields[0][:1] == "#" for r in rows)):
        return table
    marked = (row for row in table.rows() if row.width and _COMMENT.match(row.fields[0]))
    lines = [n for row in marked for n in range(row.first_line, row.last_line + 1)]
    if lines and not comments:
        found = f"{table.limits.path}, line {lines[0]} starts with #"
        if not re.search(rb"(?m)^#[# ]", table.content):
            raise RunError(f"{found}. Set data.comments: true to skip such lines, or else false.")
        note(f"{found}. Such lines are skipped, unless data.comments is false.")
    return replace(table, skipped=table.skipped.union(lines))


def _has_row_names(table: Table, header: Row, below: list[Row]) -> bool:
    """Whether each row has one field more than the header, and the first of them is its name."""
    size, names = len(header.fields) + 1, [row.fields[0] for row in below]
    if not below or any(len(row.fields) < size for row in below) or len(set(names)) < len(names):
        return False
    if max(row.width for row in below) != header.width + 1:
        return False
    is_printed = table.separator == " " and table.starts_with(header, b" ")
    is_printed &= size > 2 or all(map(str.isdecimal, names))
    if is_printed or (table.starts_with(header, b'"') and table.starts_with(below[0], b'"')):
        return True
    # Without quotation marks, the extra field may be the other half of 1,5 or of New York.
    cells = (cell for row in below for cell in row.fields)
    if len(below) < 2 or header.width + 1 < size or (size == 2 and table.separator != "\t"):
        return False
    if table.separator == "," and decimal_mark(cells) != ".":
        return False
    counted = names[0] in ("0", "1") and all(map(str.isdecimal, names))
    return counted or all(re.match(r"[^\W\d]", name) for name in names)
