"""From a column's cells to numbers or labels, or to an error that names the cell."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from pyro_devguide.runner.data.columns import Column, is_blank
from pyro_devguide.runner.messages import quoted

MISSING = ("", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null")
_FLAGS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}


def _number_pattern(decimal: str, grouping: str) -> re.Pattern[str]:
    whole = rf"[1-9]\d{{0,2}}(?:[{grouping} '\u2019]\d{{3}})+|\d+"
    return re.compile(
        rf"[-+]?(?:(?:{whole})(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][-+]?\d+)?", re.ASCII
    )


_NUMBER = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}


def plain(text: str) -> str:
    """Full-width digits, no-break spaces and typographic minus signs as their ASCII forms."""
    if not text.isascii():
        # Not all of NFKC: that would read a superscript, such as a footnote's, as a digit.
        text = re.sub("[\uff01-\uff5e]", lambda wide: chr(ord(wide[0]) - 0xFEE0), text)
        text = re.sub(r"\s", " ", text).replace("\u2212", "-")
    return text.strip()


def parse_number(text: str, decimal: str) -> float | None:
    """The number that ``text`` spells with this decimal mark, if it spells one."""
    text = plain(text)
    if not _NUMBER[decimal].fullmatch(text):
        return None
    ungrouped = re.sub(rf"[^-+\deE{decimal}]", "", text)
    return float(ungrouped.replace(",", "."))


def decimal_mark(cells: Iterable[object], missing: Collection[str] = ()) -> str | None:
    """The mark that most cells need. ``12`` and ``1,234`` can be read with either."""
    votes: Counter[str] = Counter()
    for cell in cells:
        if isinstance(cell, str) and cell.strip() not in missing:
            marks = [mark for mark in _NUMBER if _NUMBER[mark].fullmatch(plain(cell))]
            votes.update(marks if len(marks) == 1 else ())
    return max(".,", key=votes.__getitem__) if votes else None


def numbers(column: Column, decimal: str | None, missing: Collection[str]) -> np.ndarray:
    """A column as an array of numbers, with NaN where a value is missing or is such a code."""
    values = column.cells if column.cells.dtype.kind in "biuf" else _parse(column, decimal, missing)
    for code in _numeric(missing):
        with np.errstate(over="ignore", invalid="ignore"):
            # NumPy rounds the code as the array's dtype does. pandas may miss the last digit.
            found = (values == code) | (abs(values - code) < 1e-15 * abs(code))
        values = np.where(found, np.nan, values) if found.any() else values
    return values


def _numeric(codes: Iterable[str]) -> list[float]:
    return [number for code in codes if (number := parse_number(code, ".")) is not None]


def is_missing(name: str, missing: Collection[str]) -> bool:
    """Whether a label stands for a missing value. The code -99 is also -99.0."""
    if name in MISSING or name in missing:
        return True
    return bool(missing) and parse_number(name, ".") in _numeric(missing)


def _parse(column: Column, decimal: str | None, missing: Collection[str]) -> np.ndarray:
    cells = np.asarray(dates_as_text(column.cells), dtype=object)
    codes, distinct = pd.factorize(cells.ravel())
    decimal = decimal or decimal_mark(distinct[:10_000], missing) or column.decimal
    values = np.full(len(distinct) + 1, np.nan)  # The code of an empty cell is -1.
    for code, cell in enumerate(distinct):
        try:
            values[code] = _number(cell, decimal, missing)
        except (ValueError, OverflowError) as error:
            row = first_row((codes == code).reshape(cells.shape))
            raise column.fault(row, f"{error}{_remedy(str(cell), row, distinct[:100])}") from None
    return values[codes].reshape(cells.shape)


def _remedy(text: str, row: int, others: Iterable[object]) -> str:
    if re.match(r"\d{1,4}([-/. ])(\d\d?|[A-Za-z]{3,})\1(\d\d?|\d{4})(?!\d)", text):
        return " If the column holds dates, give it `type: date` in data.columns."
    if not any(re.match(r"\W*\d", str(cell)) for cell in others):
        return " If the column holds labels, give it `type: category` in data.columns."
    if re.search(r"\d", text):
        return ""
    if row == 0:
        return " If the row holds units, list its line under data.skip_lines."
    return " If it stands for a missing value, list it under data.missing_values."


def _number(cell: object, decimal: str | None, missing: Collection[str]) -> float:
    if isinstance(cell, Real | np.bool_):
        return float(cell)
    text = plain(str(cell))
    if text in MISSING or text in missing:
        return math.nan
    if text.lower() in _FLAGS:
        return _FLAGS[text.lower()]
    readings = {parse_number(text, mark) for mark in decimal or ".,"} - {None}
    if len(readings) > 1:
        raise ValueError(
            f"{quoted(cell)} could have a decimal mark or a thousands separator. "
            'Set data.decimal to "." or ",".'
        )
    for reading in readings:
        return float(reading)  # type: ignore[arg-type]
    if any(parse_number(text, mark) is not None for mark in ".,"):
        raise ValueError(f"{quoted(cell)} is not a number with the decimal mark {decimal!r}.")
    raise ValueError(f"{quoted(cell if isinstance(cell, str) else text)} is not a number.")


def holds_flags(column: Column) -> bool:
    """Whether a column is written as true and false, rather than as numbers."""
    return any(str(cell).strip().lower() in _FLAGS for cell in column.cells.ravel()[:100])


def dates_as_text(cells: Any) -> Any:
    """NumPy's dates and durations spelled out, so that they do not pass for numbers."""
    is_temporal = isinstance(cells, np.ndarray) and cells.dtype.kind in "mM"
    return np.where(np.isnat(cells), "", cells.astype(str)) if is_temporal else cells


def first_row(flags: np.ndarray) -> int:
    """The first row in which any flag is set."""
    return int(np.argwhere(np.atleast_1d(flags))[0, 0])


def label(cell: object) -> str:
    """A cell as a label, the same however a program stored its accents, spaces or digits."""
    if is_blank(cell) or pd.isna(cell):
        return ""
    if isinstance(cell, float | np.floating) and float(cell).is_integer():
        cell = int(cell)
    text = cell.decode(errors="replace") if isinstance(cell, bytes) else str(cell)
    text = text.encode(errors="backslashreplace").decode()  # JSON can spell half a character.
    return unicodedata.normalize("NFC", text).strip().replace("\r\n", "\n")
