"""From columns to tensors: missing values, matrices and dtypes. No value changes in silence."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from pyro_devguide.runner.data import cells, dates
from pyro_devguide.runner.data.categories import categories, note_order
from pyro_devguide.runner.data.columns import Column
from pyro_devguide.runner.data.piece import Piece, is_sparse
from pyro_devguide.runner.messages import NoValuesError, RunError, listed, note, quoted
from pyro_devguide.runner.schema import ColumnSpec, DataSpec

_DTYPES = {"int": torch.int64, "category": torch.int64, "bool": torch.bool}
_NUMPY_DTYPES = {torch.float32: np.float32, torch.int64: np.int64}


class Argument:
    """An argument of the model on its way from columns to a tensor."""

    def __init__(
        self,
        name: str,
        how: ColumnSpec,
        columns: list[Column],
        spec: DataSpec,
        extend: bool = False,
    ) -> None:
        self.name, self.how = name, how
        # The categories, or the names of a matrix's columns.
        self.labels: list[str] | None = None
        # The moment from which dates are counted, and whether they have time zones.
        self.origin, self.zoned = how.origin, False
        self.parts: list[Piece] = []
        for column in columns:
            values: Any
            if how.type in ("category", "date") and is_sparse(column.cells):
                raise RunError(f"{column.source}: a sparse matrix cannot have `type: {how.type}`.")
            if how.type == "category":
                values, self.labels = categories(column, how.levels, spec.missing_values, extend)
            elif how.type == "date":
                values, self.zoned = dates.moments(column, how.format, spec.missing_values)
                if self.origin and self.zoned != bool(self.origin.tzinfo):
                    raise RunError(
                        f"{column.source}, column {quoted(column.name)}: give a time zone to both "
                        f"the dates and their origin, {self.origin.isoformat()}, or to neither."
                    )
            elif isinstance(column.cells, torch.Tensor):
                values = column.cells
            else:
                values = cells.numbers(column, spec.decimal, spec.missing_values)
            self.parts.append(Piece(column, values))
        if isinstance(how.source, list):
            self._check_matrix()
            self.labels = how.source if all(p.values.ndim == 1 for p in self.parts) else None

    def _check_matrix(self) -> None:
        shapes = [tuple(part.values.shape) for part in self.parts]
        fit = all(len(shape) in (1, 2) and shape[0] == shapes[0][0] for shape in shapes)
        if not fit or any(is_sparse(part.values) for part in self.parts):
            raise RunError(
                f"data.columns.{self.name}: only dense columns of one length make a matrix, "
                f"and these have the shapes {', '.join(map(str, shapes))}."
            )

    def count_from(self, earliest: float) -> None:
        """Turn dates into units since the declared origin, or else since ``earliest``."""
        self.origin = self.origin or dates.moment_at(earliest, self.zoned)
        start, unit = dates.microseconds(self.origin), dates.UNITS[self.how.unit or "days"]
        self.parts = [Piece(column, (values - start) / unit) for column, values in self.parts]

    def coding(self) -> dict[str, Any]:
        """The keys of ``data.columns`` that give another table the same codes or time scale."""
        if self.origin:
            return {"origin": self.origin.isoformat(), "unit": self.how.unit or "days"}
        return {"levels": self.labels} if self.how.type == "category" else {}

    def check(self, dtype: torch.dtype, missing: str) -> None:
        """Refuse a value that the tensor could not hold."""
        kind = self.how.type if self.how.type in _DTYPES else "float"
        tests: dict[str, Callable[[np.ndarray], np.ndarray]] = {}
        if kind == "int":
            tests["is not a whole number"] = lambda x: abs(x - np.trunc(x)) > 0
        if kind == "bool":
            tests["is not true, false, 0 or 1"] = lambda x: (x != 0) & (x != 1) & ~np.isnan(x)
        if kind != "float" and missing == "keep":
            tests[f"is missing, and `type: {kind}` has no NaN to keep"] = np.isnan
        limit = np.float64(torch.finfo(dtype).max if kind == "float" else 2**63)
        for part in self.parts:
            if part.largest() > limit:
                row = cells.first_row(part.rows_where(lambda x: abs(x) > limit))
                holder = _DTYPES.get(kind, dtype)
                raise part.column.fault(row, f"the value is infinite, or too large for {holder}.")
            for problem, test in tests.items():
                if (rows := part.rows_where(test)).any():
                    raise part.column.fault(cells.first_row(rows), f"the value {problem}.")

    def keep_rows(self, kept: np.ndarray) -> None:
        """Drop rows, if this argument has one entry for each."""
        if len(self.parts[0].values) != len(kept):
            return
        self.parts = [part.take(kept) for part in self.parts]
        if self.how.type == "category" and self.labels and self.how.levels is None:
            # A category may have gone with its rows.
            column, codes = self.parts[0].column, self.parts[0].values.astype(np.int64, copy=False)
            present = np.bincount(codes.ravel(), minlength=len(self.labels)) > 0
            self.labels = [self.labels[code] for code in np.flatnonzero(present)]
            self.parts = [Piece(column, (present.cumsum() - 1)[codes])]

    def tensor(self, dtype: torch.dtype) -> torch.Tensor:
        """The argument in its declared type, or else in ``dtype``."""
        first = self.parts[0].values
        if self.how.type is None and isinstance(first, torch.Tensor) and len(self.parts) == 1:
            dtype = dtype if first.is_floating_point() else first.dtype
        return self._as(_DTYPES.get(self.how.type or "", dtype))

    def exact(self) -> Callable[[], torch.Tensor] | None:
        """Makes the argument as integers or booleans, if it has no type and could be either."""
        if self.how.type not in (None, "date") or not all(part.is_whole() for part in self.parts):
            return None
        flags = not self.how.type and all(cells.holds_flags(part.column) for part in self.parts)
        return partial(self._as, torch.bool if flags else torch.int64)

    def note_losses(self, dtype: torch.dtype) -> None:
        """Say so if the tensor loses the order of categories, or the differences between values."""
        if self.how.type == "category" and self.how.levels is None:
            note_order(self.name, self.labels or [])
        for part in self.parts if self.how.type not in _DTYPES else ():
            if (
                not self.how.type
                and part.is_whole()
                and part.largest() > 2 / torch.finfo(dtype).eps
            ):
                return note(
                    f"{quoted(self.name)} holds whole numbers that {dtype} may round. "
                    "Set `dtype: float64`, or give it `type: int` in data.columns."
                )
            if pair := part.merged(dtype):
                return note(
                    f"{quoted(self.name)} holds values that {dtype} cannot tell apart, such as "
                    f"{pair[0]} and {pair[1]}. Set `dtype: float64`, or subtract a constant."
                )

    def _as(self, dtype: torch.dtype) -> torch.Tensor:
        parts = [part.values for part in self.parts]
        is_matrix = isinstance(self.how.source, list)
        if isinstance(parts[0], torch.Tensor) and not is_matrix:
            return parts[0].to(dtype)
        if is_matrix:
            parts = [part[:, None] if part.ndim == 1 else part for part in parts]
        # One pass gives a writable copy, whatever the file held.
        kind = _NUMPY_DTYPES.get(dtype, np.float64)
        array = np.concatenate(parts, axis=-1, dtype=kind, casting="unsafe")
        return torch.from_numpy(np.ascontiguousarray(array)).to(dtype)


def complete_rows(arguments: Sequence[Argument], missing: str) -> np.ndarray | None:
    """Apply ``data.missing``. Returns which rows to keep, or None for all of them."""
    parts = [part for argument in arguments for part in argument.parts]
    gaps = [(part.column, rows) for part in parts if (rows := part.rows_where(np.isnan)).any()]
    if not gaps or missing == "keep":
        return None
    column, rows = min(gaps, key=lambda gap: cells.first_row(gap[1]))
    if missing == "error":
        raise column.fault(
            cells.first_row(rows),
            f"a value is missing ({rows.sum():,} in this column). Fill it in, or set data.missing "
            "to `drop` to leave out such rows, or to `keep` to pass NaN to the model.",
        )
    names = listed(column.name for column, _ in gaps)
    if len({len(rows) for _, rows in gaps}) > 1:
        raise RunError(f"cannot drop rows: {names} have missing values but differ in length.")
    kept = ~np.any([rows for _, rows in gaps], axis=0)
    if not kept.any():
        raise NoValuesError(f"{column.source}: every row has a missing value in one of {names}.")
    note(f"dropped {(~kept).sum():,} of {len(kept):,} rows for missing values in {names}.")
    return kept


def earliest_date(arguments: Sequence[Argument], kept: np.ndarray | None) -> float:
    """The first moment in the rows that are fitted. Columns share it, so that they compare."""
    parts = [part for each in arguments if each.how.type == "date" for part in each.parts]
    fitted = [v[kept] if kept is not None and len(v) == len(kept) else v for _, v in parts]
    first = min((np.fmin.reduce(v, axis=None, initial=np.inf) for v in fitted), default=np.inf)
    return float(first) if np.isfinite(first) else 0.0
