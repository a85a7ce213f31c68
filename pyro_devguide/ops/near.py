"""Pairs of rows that lie so close, for their norms, that only subtracting them is accurate.

The error of |x|^2 + |y|^2 - 2xy is a few roundings of |x|^2, whatever the distance. Most pairs can
afford that. The few that cannot are found afterwards and computed from their differences.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from pyro_devguide.ops.blocks import block_size, spans, weighted_spans
from pyro_devguide.ops.rows import Matrix, SomeRows, SparseRows, squared_norms, stored

# A pair is near when its squared distance is at most this share of both squared norms.
_NEAR_SHARE = {torch.float32: 2.0**-4, torch.float64: 2.0**-10}


def near_limits(norms: Tensor, terms: int = 0) -> Tensor:
    """The squared distance up to which each row is near others; infinite if sums may overflow.

    It covers the worst drift of sums of ``terms`` numbers, so identical rows are never missed.
    """
    info = torch.finfo(norms.dtype)
    share = _NEAR_SHARE[norms.dtype] + 2 * terms * info.eps
    return (norms * share).masked_fill_(norms > info.max / 16, torch.inf)


def near_pairs(tile: Tensor, x_limits: Tensor, y_limits: Tensor) -> tuple[Tensor, Tensor]:
    """The rows and columns at which a tile of distances is within both sides' limits."""
    # Minima are several times cheaper than a mask. Negated so that a NaN hides no other pair.
    (rows,) = (~(tile.amin(1) > x_limits)).nonzero(as_tuple=True)
    if not len(rows):
        return rows, rows
    (columns,) = (~(tile.amin(0) > y_limits)).nonzero(as_tuple=True)
    limits = torch.minimum(x_limits[rows, None], y_limits[columns])
    i, j = ((tile[:, columns][rows] <= limits) | limits.isinf()).nonzero(as_tuple=True)
    return rows[i], columns[j]


def exact_squared_distances(x: Matrix, y: Matrix, i: Tensor, j: Tensor) -> Tensor:
    """The squared norms of ``x[i] - y[j]``."""
    result = stored(x).new_empty(len(i))
    if isinstance(x, Tensor):
        for span, difference in dense_differences(x, y, i, j):
            result[span] = squared_norms(difference)
    elif isinstance(y, Tensor):
        return exact_squared_distances(y, x, j, i)
    else:
        for span in weighted_spans(x.counts[i] + y.counts[j]):
            result[span] = squared_norms(_sparse_difference(x.take(i[span]), y.take(j[span])))
    return result


def dense_differences(x: Tensor, y: Matrix, i: Tensor, j: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Yield ``x[i] - y[j]`` for one slice of the pairs after another."""
    for span in spans(len(i), block_size(x.device) // max(x.shape[1], 1)):
        difference = x[i[span]]
        if isinstance(y, Tensor):
            difference -= y[j[span]]
        else:
            others = y.take(j[span])
            difference[others.rows, others.columns] -= others.values
        yield span, difference


def _sparse_difference(x: SparseRows, y: SparseRows) -> SparseRows:
    if torch.equal(x.offsets, y.offsets) and torch.equal(x.columns, y.columns):
        return replace(x, values=x.values - y.values)  # As on the diagonal of cdist(a, a).
    return SparseRows.from_entries(
        torch.cat([x.rows, y.rows]),
        torch.cat([x.columns, y.columns]),
        torch.cat([x.values, -y.values]),
        x.shape,
    )


def without_offsets(x: SomeRows, y: Matrix) -> tuple[SomeRows, Matrix]:
    """Shift the columns that sit far from zero in every row, such as a year.

    One such column would make every pair near. A column is shifted only if all its values are
    within a factor of two, where subtraction is exact, so no difference between rows changes.
    """
    if x.shape[1] > max(block_size(x.device), _sparse_entries(x) + _sparse_entries(y)):
        return x, y  # A table of the columns would outgrow the work block.
    if not (_has_full_column(x) and _has_full_column(y)):
        return x, y
    (x_low, x_high), (y_low, y_high) = _column_ranges(x), _column_ranges(y)
    low, high = torch.minimum(x_low, y_low), torch.maximum(x_high, y_high)
    narrow = ((high <= 2 * low) | (low >= 2 * high)) & (high - low).isfinite()
    shift = (low + (high - low) / 2).where(narrow, 0)
    return (_shifted(x, shift), _shifted(y, shift)) if bool(shift.any()) else (x, y)


def _sparse_entries(x: Matrix) -> int:
    return x.nnz if isinstance(x, SparseRows) else 0


def _has_full_column(x: Matrix) -> bool:
    return isinstance(x, Tensor) or bool((x.columns.bincount() == len(x)).any())


def _column_ranges(x: Matrix) -> tuple[Tensor, Tensor]:
    """Each column's least and greatest value, or zeros where it has an implicit zero."""
    if isinstance(x, Tensor):
        return x.amin(0), x.amax(0)
    zeros = x.values.new_zeros(x.width)
    low = zeros.scatter_reduce(0, x.columns, x.values, "amin", include_self=False)
    high = zeros.scatter_reduce(0, x.columns, x.values, "amax", include_self=False)
    full = x.columns.bincount(minlength=x.width) == len(x)
    return low.where(full, 0), high.where(full, 0)


def _shifted(x: SomeRows, shift: Tensor) -> SomeRows:
    if isinstance(x, SparseRows):
        return replace(x, values=x.values - shift[x.columns])
    return cast(SomeRows, x - shift)
