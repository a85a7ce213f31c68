"""From a column's cells to numbers or categories, or to an error that names the cell."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from numbers import Real

import numpy as np
import pandas as pd
import torch

from pyro_devguide.runner.data.columns import Column, is_blank
from pyro_devguide.runner.messages import quoted, suggestion

MISSING = ("", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null")
_FLAGS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}


def _number_pattern(decimal: str, grouping: str) -> re.Pattern[str]:
    whole = rf"[1-9]\d{{0,2}}(?:[{grouping} '\u2019]\d{{3}})+|\d+"
    return re.compile(
        rf"[-+]?(?:(?:{whole})(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][-+]?\d+)?", re.ASCII
    )


_NUMBER = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}


def _plain(text: str) -> str:
    """Full-width digits, no-break spaces and typographic minus signs as their ASCII forms."""
    if not text.isascii():
        # Not all of NFKC: that would read a superscript, such as a footnote's, as a digit.
        text = re.sub("[\uff01-\uff5e]", lambda wide: chr(ord(wide[0]) - 0xFEE0), text)
        text = re.sub(r"\s", " ", text).replace("\u2212", "-")
    return text.strip()


def parse_number(text: str, decimal: str) -> float | None:
    """The number that ``text`` spells with this decimal mark, if it spells one."""
    text = _plain(text)
    if not _NUMBER[decimal].fullmatch(text):
        return None
    ungrouped = re.sub(rf"[^-+\deE{decimal}]", "", text)
    return float(ungrouped.replace(",", "."))


def decimal_mark(cells: Iterable[object]) -> str | None:
    """The mark that most cells need. ``12`` and ``1,234`` can be read with either."""
    votes: Counter[str] = Counter()
    for cell in cells:
        if isinstance(cell, str):
            marks = [mark for mark in _NUMBER if _NUMBER[mark].fullmatch(_plain(cell))]
            votes.update(marks if len(marks) == 1 else ())
    return max(".,", key=votes.__getitem__) if votes else None


def numbers(column: Column, decimal: str | None = None) -> np.ndarray:
    """A column as an array of numbers, with NaN where a value is missing."""
    if column.cells.dtype.kind in "biuf":
        return column.cells
    cells = np.asarray(column.cells, dtype=object)
    codes, distinct = pd.factorize(cells.ravel())
    decimal = decimal or decimal_mark(distinct[:10_000]) or column.decimal
    values = np.full(len(distinct) + 1, np.nan)  # The code of an empty cell is -1.
    for code, cell in enumerate(distinct):
        try:
            values[code] = _number(cell, decimal)
        except (ValueError, OverflowError) as error:
            problem = str(error)
            if code == 0 and not any(re.match(r"\W*\d", str(cell)) for cell in distinct[:100]):
                problem += " If the column holds labels, give it `type: category` in data.columns."
            raise column.fault(first_row((codes == code).reshape(cells.shape)), problem) from None
    return values[codes].reshape(cells.shape)


def _number(cell: object, decimal: str | None) -> float:
    if isinstance(cell, Real | np.bool_):
        return float(cell)
    text = _plain(str(cell))
    if text in MISSING:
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
    return unicodedata.normalize("NFC", text).strip().replace("\r\n", "\n")


def categories(column: Column, levels: Sequence[str] | None) -> tuple[np.ndarray, list[str]]:
    """A column as codes from 0, with NaN where a value is missing, and the label of each code."""
    cells = column.cells.numpy() if isinstance(column.cells, torch.Tensor) else column.cells
    codes, distinct = pd.factorize(cells.ravel())
    labels = [label(cell) for cell in distinct]
    try:
        if levels is None:
            # The commonest first, so that a message blames the rarer of two spellings.
            counts = np.bincount(codes[:10_000] + 1, minlength=len(labels) + 1)[1:]
            levels = _levels(labels[code] for code in np.argsort(-counts, kind="stable"))
        levels = [label(level) for level in levels]
        code_of = dict.fromkeys(MISSING, math.nan) | {name: i for i, name in enumerate(levels)}
        for name in labels:
            if name not in code_of:
                raise _LabelError(name, f"is not among the levels. {suggestion(name, levels)}")
    except _LabelError as error:
        name, problem = error.args
        row = first_row((codes == labels.index(name)).reshape(column.cells.shape))
        raise column.fault(row, f"{quoted(name)} {problem}") from None
    gaps = [math.nan] if (codes < 0).any() else []  # The code of an empty cell is -1.
    values = np.array([*(code_of[name] for name in labels), *gaps])
    return values[codes].reshape(column.cells.shape), list(levels)


class _LabelError(Exception):
    """A label, and what is wrong with it."""


def _levels(labels: Iterable[str]) -> list[str]:
    """The distinct labels in order. Two that may differ only by a slip of the hand are refused."""
    seen: dict[str, str] = {}
    for name in (name for name in labels if name not in MISSING):
        likeness = " ".join(unicodedata.normalize("NFKC", name).casefold().split())
        if (other := seen.setdefault(re.sub(r"\.0?$", "", likeness), name)) != name:
            raise _LabelError(
                name,
                f"looks like {quoted(other)}. Spell them alike or, if they are different "
                "categories, list them under `levels`.",
            )
    if all(parse_number(name, ".") is not None for name in seen.values()):
        return sorted(seen.values(), key=lambda name: parse_number(name, ".") or 0.0)
    return sorted(seen.values())
