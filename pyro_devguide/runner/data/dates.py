"""From a column of dates, however they are spelt, to microseconds since 1970.

pandas and dateutil guess where they cannot know: they read 01/02/2024 as January, 2024.5 as May
and "today" as a date. Here the rest of the column must settle a spelling, or it is refused.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from functools import lru_cache

import numpy as np
import pandas as pd

from pyro_devguide.runner.data.cells import first_row, is_missing, label, plain
from pyro_devguide.runner.data.columns import CellError, Column
from pyro_devguide.runner.messages import RunError, note, quoted

_SECOND = 10**6
_DAY = 86_400 * _SECOND
UNITS = {
    "seconds": _SECOND,
    "minutes": 60 * _SECOND,
    "hours": 3600 * _SECOND,
    "days": _DAY,
    "weeks": 7 * _DAY,
    "months": 365.25 / 12 * _DAY,
    "years": 365.25 * _DAY,
}

_EPOCH = datetime(1970, 1, 1)
_NAMES = "january february march april may june july august september october november december"
_MONTHS = {name[:end]: i for i, name in enumerate(_NAMES.split(), 1) for end in (3, 4, None)}
# Weekdays, the ends of ordinals, and the words for year, month and day in Chinese and Japanese.
_FILLER = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*\W+|(?<=\d)(st|nd|rd|th)( of)?|[年月日]")
# What the parts of a date can mean. Y is four digits, n one or two, and b a month's name.
_ORDERS = {
    **dict.fromkeys(["Ynn", "Ybn"], ("ymd",)),
    **dict.fromkeys(["nbY", "nbn"], ("dmy",)),
    **dict.fromkeys(["bnY", "bnn"], ("mdy",)),
    **dict.fromkeys(["Yn", "Yb"], ("ym",)),
    **dict.fromkeys(["nY", "bY"], ("my",)),
    "nnY": ("dmy", "mdy"),
    "nnn": ("dmy", "mdy", "ymd"),
    "Y": ("y",),
}
_BEFORE_CLOCK = re.compile(r"(?:[Tt]|,? +(?:at )?)(?=\d\d?:\d\d)")
_CLOCK = re.compile(
    r"(?P<hour>\d\d?):(?P<minute>[0-5]\d)(:(?P<second>([0-5]\d|60)([.,]\d+)?))?"
    r" ?((?P<half>[ap])\.?m\.?)?"
    r" ?(?P<zone>z|utc|gmt|(utc|gmt)?(?P<sign>[-+])(?P<hours>[01]?\d)(:?(?P<minutes>[0-5]\d))?)?"
)
_REMEDY = 'Correct it, or give the column a `format` such as "%d/%m/%Y".'


def moments(column: Column, form: str | None, missing: Collection[str]) -> tuple[np.ndarray, bool]:
    """Microseconds since 1970, with NaN where one is missing, and whether they have time zones."""
    cells = np.asarray(column.cells)
    if cells.dtype.kind == "M":
        return (cells.astype("M8[us]") - np.datetime64(_EPOCH)) / np.timedelta64(1, "us"), False
    codes, distinct = pd.factorize(cells.ravel())
    values = np.full(len(distinct) + 1, np.nan)  # The code of an empty cell is -1.
    # The first cell with a time zone, and the first without.
    zoned: dict[bool, int] = {}
    days: dict[str, list[int]] = defaultdict(list)

    def fault(code: int, problem: str) -> RunError:
        row = first_row((codes == code).reshape(cells.shape))
        return column.fault(row, f"{quoted(label(distinct[code]))} {problem}")

    for code, cell in enumerate(distinct):
        if is_missing(text := plain(label(cell)), missing):
            continue
        day, *clock = _BEFORE_CLOCK.split(text, 1)
        try:
            if moment := cell if isinstance(cell, datetime) else _formatted(text, form):
                values[code], has_zone = microseconds(moment), moment.tzinfo is not None
            else:
                values[code], has_zone = _time_of_day(clock[0]) if clock else (0, False)
                if form and not isinstance(cell, date):
                    values[code] += microseconds(datetime.strptime(day, form))
                else:
                    days[day].append(code)
        except ValueError:
            problem = f"does not fit the format {quoted(form)}." if form else None
            raise fault(code, problem or f"has a time that cannot be read. {_REMEDY}") from None
        zoned.setdefault(has_zone, code)
    if len(zoned) > 1:
        other = quoted(label(distinct[zoned[True]]))
        raise fault(zoned[False], f"has no time zone, but {other} has. Give one to all or none.")
    try:
        has_stored_dates = any(isinstance(cell, date) for cell in distinct)
        for day, midnight in _calendar(days, has_stored_dates, column).items():
            values[days[day]] += microseconds(midnight)
    except CellError as error:
        raise fault(days[error.args[0]][0], error.args[1]) from None
    return values[codes].reshape(cells.shape), True in zoned


def microseconds(moment: datetime) -> int:
    """Since 1970 began, in UTC if the moment has a time zone."""
    start = _EPOCH.replace(tzinfo=UTC) if moment.tzinfo else _EPOCH
    return (moment - start) // timedelta(microseconds=1)


def moment_at(microseconds: float, zoned: bool) -> datetime:
    """The inverse of ``microseconds``."""
    return _EPOCH.replace(tzinfo=UTC if zoned else None) + timedelta(microseconds=microseconds)


def _formatted(text: str, form: str | None) -> datetime | None:
    with suppress(ValueError):
        return datetime.strptime(text, form) if form else None
    return None


@lru_cache(maxsize=2048)
def _time_of_day(text: str) -> tuple[int, bool]:
    """Microseconds from midnight, in UTC if it has a time zone, and whether it has."""
    if not (clock := _CLOCK.fullmatch(text.lower())):
        raise ValueError(text)
    hour, second = int(clock["hour"]), float((clock["second"] or "0").replace(",", "."))
    if clock["half"]:
        if not 1 <= hour <= 12:
            raise ValueError(text)
        hour = hour % 12 + 12 * (clock["half"] == "p")
    minutes = 60 * hour + int(clock["minute"])
    if 60 * minutes + second > 86_400:
        raise ValueError(text)
    offset = 60 * int(clock["hours"] or 0) + int(clock["minutes"] or 0)
    minutes += offset if clock["sign"] == "-" else -offset
    return 60 * minutes * _SECOND + round(second * _SECOND), bool(clock["zone"])


def _calendar(days: Iterable[str], has_stored_dates: bool, column: Column) -> dict[str, datetime]:
    """The midnight that each text names. Texts that are spelt alike share one order of parts."""
    spellings: dict[tuple[str, str], dict[str, dict[str, datetime]]] = defaultdict(dict)
    for day in days:
        shape, readings = _readings(day)
        if has_stored_dates and shape.startswith("nn"):
            # A spreadsheet that expects the other order converts only the days up to the 12th.
            problem = "is text among stored dates, whose days and months may have been swapped."
            raise CellError(day, f"{problem} Check those. If they are right, set `format`.")
        spellings[shape, re.sub(r"[\w\s]", "", day)][day] = readings
    found: dict[str, datetime] = {}
    most = max((len(shape) for shape, _ in spellings), default=0)
    for (shape, _), group in spellings.items():
        first = next(iter(group))
        if len(shape) < (3 if has_stored_dates else most):
            raise CellError(first, "lacks a day or a month, which other dates have.")
        order = _order(group, _ORDERS[shape])
        found |= {day: readings[order] for day, readings in group.items()}
        if "Y" not in shape:
            note(
                f"{column.source}, column {quoted(column.name)}: years of two digits are taken to "
                f"lie from 1969 to 2068, so {quoted(first)} is {found[first].date()}."
            )
    return found


def _order(group: dict[str, dict[str, datetime]], orders: tuple[str, ...]) -> str:
    """The one order of day, month and year under which every text is a date."""
    settled_by = ""
    for day, readings in group.items():
        fitting = tuple(order for order in orders if order in readings)
        if not fitting:
            problem = f"has its day and month in another order than {quoted(settled_by)}."
            raise CellError(day, f"{problem} Spell them alike.")
        settled_by, orders = (settled_by if fitting == orders else day), fitting
    for day, readings in group.items():
        if len({readings[order] for order in orders}) > 1:
            template = re.sub(r"\d+", lambda n: "%Y" if len(n[0]) == 4 else "%{}", day)
            choices = (f'"{template.format(*o)}" for {readings[o].date()}' for o in orders)
            raise CellError(day, f"is ambiguous. Set `format` to {' or '.join(choices)}.")
    return orders[0]


def _readings(day: str) -> tuple[str, dict[str, datetime]]:
    """The shape of a text, and the date that it names under each order that gives one."""
    text = _FILLER.sub(" ", day.lower()).strip()
    text = re.sub(r"^([12]\d{3})(\d\d)(\d\d)$", r"\1-\2-\3", text)
    if re.fullmatch(r"[-+]?\d+([.,]\d*)?", text) and not re.fullmatch(r"[12]\d{3}", text):
        problem = "is a number, not a date. If a spreadsheet stored it, format the cells as dates"
        raise CellError(day, f"{problem} there. Otherwise drop `type: date`, or set `format`.")
    parts = re.findall(r"\d+|[a-z]+", text) if re.fullmatch(r"\w[\w/., -]*", text, re.A) else []
    digits = {1: "n", 2: "n", 4: "Y"}
    shape = "".join("b" if p in _MONTHS else digits.get(len(p) * p.isdigit(), "?") for p in parts)
    readings = {}
    for order in _ORDERS.get(shape, ()):
        named = {
            key: _MONTHS.get(part) or int(part) for key, part in zip(order, parts, strict=True)
        }
        if len(year := parts[order.index("y")]) == 2:
            named["y"] += 2000 if named["y"] < 69 else 1900
        with suppress(ValueError):
            if len(year) > 1:
                readings[order] = datetime(named["y"], named.get("m", 1), named.get("d", 1))
    if not readings:
        raise CellError(day, f"is not a date. {_REMEDY}")
    return shape, readings
