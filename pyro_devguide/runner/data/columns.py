"""What every reader returns, and how names are matched to it."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from pyro_devguide.runner.messages import RunError, listed, quoted
from pyro_devguide.runner.schema import DataSpec

# How far down a file the header may be.
HEADER_ROWS = 100

_TOTAL = re.compile(r"\s*(grand )?(totals?|sum|mean|average)\s*:?\s*", re.IGNORECASE)


class CellError(Exception):
    """The text of a cell, and what is wrong with it."""


@dataclass(frozen=True)
class Column:
    """Named cells, as a file holds them. Rows run along the first axis."""

    name: str
    # A NumPy or pandas array of any rank and dtype, or a tensor, which is taken as it is.
    # None if the model has no use for the column, and it was not read.
    cells: Any
    source: str
    # Where a row is in its source, as in "line 12". Only messages call it, so it may be slow.
    place: Callable[[int], str]
    # The decimal mark that the rest of the file uses, for cells that could be read both ways.
    decimal: str | None = None

    @classmethod
    def unread(cls, name: str, source: str) -> "Column":
        """A column of which only the name is needed, for messages."""
        return cls(name, None, source, row_name)

    def fault(self, row: int, problem: str) -> RunError:
        """An error that points at one cell."""
        return RunError(f"{self.source}, {self.place(row)}, column {quoted(self.name)}: {problem}")


@dataclass(frozen=True)
class Wanted:
    """What a reader is asked for. Names are folded, and serve to find the header."""

    spec: DataSpec
    names: frozenset[str]
    # Columns to keep as text, so that the label 007 does not become the number 7.
    labels: frozenset[str]
    # Whether the model takes ``**kwargs``, and so every column.
    takes_any: bool

    def wants(self, name: str) -> bool:
        """Whether a column has to be read."""
        return self.takes_any or fold(name) in self.names

    def matches(self, row: Iterable[object]) -> int:
        """How many of the wanted names a row holds."""
        return len(self.names & {fold(str(cell)) for cell in row if not is_blank(cell)})


def row_name(index: int) -> str:
    """The place of a row in a source that has no lines."""
    return f"row {index + 1}"


def fold(name: str) -> str:
    """A name without its case and spacing, so that ``Body Mass (g)`` is ``body_mass_g``."""
    name = unicodedata.normalize("NFKC", name).casefold().replace("\u200b", "")
    return re.sub(r"[\s_.()\[\]-]+", "_", name.lstrip("# ")).strip("_")


def find(columns: Sequence[Column], name: str, occurrence: int | None = None) -> Column | None:
    """The column of exactly this name, or else of this name in another case or spacing."""
    found = [column for column in columns if column.name == name]
    found = found or [column for column in columns if fold(column.name) == fold(name)]
    found = found[occurrence - 1 : occurrence] if occurrence else found
    if len(found) > 1:
        sources = " and ".join(dict.fromkeys(column.source for column in found))
        raise RunError(
            f"{sources}: more than one column could be {quoted(name)}: "
            f"{listed(column.name for column in found)}. Rename one, or give its `occurrence`."
        )
    return found[0] if found else None


def is_blank(cell: object) -> bool:
    """Whether a cell shows nothing."""
    return cell is None or (isinstance(cell, str) and not cell.strip())


def is_total(cell: object) -> bool:
    """Whether a cell says Total, Mean or the like."""
    return isinstance(cell, str) and bool(_TOTAL.fullmatch(cell))


def refuse_totals(columns: Iterable[Column]) -> None:
    """Stop at a spreadsheet's closing row of totals, which would pass for an observation."""
    for column in (column for column in columns if column.cells is not None):
        if is_total(last := column.cells[-1]) and last not in column.cells[:-1]:
            raise column.fault(
                len(column.cells) - 1,
                f"{quoted(last)} looks like a row of totals. List it under data.skip_lines, or "
                "rename it.",
            )
