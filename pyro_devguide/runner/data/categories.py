"""From a column's labels to codes."""

import math
import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from itertools import pairwise

import numpy as np
import pandas as pd
import torch

from pyro_devguide.runner.data.cells import (
    dates_as_text,
    first_row,
    is_missing,
    label,
    parse_number,
)
from pyro_devguide.runner.data.columns import CellError, Column
from pyro_devguide.runner.messages import note, quoted, suggestion

_NUMBER = re.compile(r"\d+(?:\.\d+)?")


def categories(
    column: Column, levels: Sequence[str] | None, missing: Collection[str], extend: bool = False
) -> tuple[np.ndarray, list[str]]:
    """A column as codes from 0, with NaN where a value is missing, and the label of each code.

    With ``extend``, labels that are not among the ``levels`` are added after them.
    """
    cells = column.cells.numpy() if isinstance(column.cells, torch.Tensor) else column.cells
    codes, distinct = pd.factorize(dates_as_text(cells).ravel())
    labels = [label(cell) for cell in distinct]
    code_of = {name: math.nan for name in labels if is_missing(name, missing)}
    try:
        if levels is None:
            # The commonest first, so that a message blames the rarer of two spellings.
            counts = np.bincount(codes[:10_000] + 1, minlength=len(labels) + 1)[1:]
            ranked = (labels[code] for code in np.argsort(-counts, kind="stable"))
            levels = _levels(name for name in ranked if name not in code_of)
        levels = [label(level) for level in levels]
        if extend:
            levels += _unseen(set(labels) - code_of.keys(), levels)
        code_of |= {name: i for i, name in enumerate(levels)}
        for name in labels:
            if name not in code_of:
                raise CellError(name, f"is not among the levels. {suggestion(name, levels)}")
    except CellError as error:
        name, problem = error.args
        row = first_row((codes == labels.index(name)).reshape(column.cells.shape))
        raise column.fault(row, f"{quoted(name)} {problem}") from None
    gaps = [math.nan] if (codes < 0).any() else []  # The code of an empty cell is -1.
    values = np.array([*(code_of[name] for name in labels), *gaps])
    return values[codes].reshape(column.cells.shape), list(levels)


def note_order(argument: str, levels: Sequence[str]) -> None:
    """Say so if sorting as text has put numbered categories out of their order."""
    if all(parse_number(name, ".") is not None for name in levels):
        return
    for first, second in pairwise(levels):
        ranks = [list(map(float, _NUMBER.findall(name))) for name in (first, second)]
        if ranks[0] > ranks[1] and _NUMBER.split(first)[0] == _NUMBER.split(second)[0]:
            note(
                f"the categories of {quoted(argument)} are sorted as text, so {quoted(first)} "
                f"comes before {quoted(second)}. If their order matters, list them under "
                f"data.columns.{argument}.levels."
            )
            return


def _likeness(name: str) -> str:
    folded = " ".join(unicodedata.normalize("NFKC", name).casefold().split())
    return re.sub(r"\.0?$", "", folded)


def _unseen(labels: set[str], levels: Sequence[str]) -> list[str]:
    known, unseen = {_likeness(level): level for level in levels}, sorted(labels - set(levels))
    for name in (each for each in unseen if _likeness(each) in known):
        raise CellError(
            name, f"looks like the fit's {quoted(known[_likeness(name)])}. Spell it so."
        )
    return _levels(unseen)


def _levels(labels: Iterable[str]) -> list[str]:
    """The distinct labels in order. Two that may differ only by a slip of the hand are refused."""
    seen: dict[str, str] = {}
    for name in labels:
        if (other := seen.setdefault(_likeness(name), name)) != name:
            raise CellError(
                name,
                f"looks like {quoted(other)}. Spell them alike or, if they are different "
                "categories, list them under `levels`.",
            )
    if all(parse_number(name, ".") is not None for name in seen.values()):
        return sorted(seen.values(), key=lambda name: parse_number(name, ".") or 0.0)
    return sorted(seen.values())
