"""Pairwise distances and their gradients, on plain tensors and outside autograd.

With ``w = grad / distance``, the gradient of row i is ``sum_j w_ij (x_i - y_j)``. Far pairs go
through its expansion ``x_i sum_j w_ij - (w @ y)_i``; near pairs are subtracted one by one.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyro_devguide.ops.blocks import block_size, offsets_of, spans, weighted_spans
from pyro_devguide.ops.near import (
    dense_differences,
    exact_squared_distances,
    near_limits,
    near_pairs,
    without_offsets,
)
from pyro_devguide.ops.products import matmul, panel_height, product_tiles, sampled_product
from pyro_devguide.ops.rows import (
    Matrix,
    SparseRows,
    dense_if_smaller,
    elements,
    find,
    narrowed,
    squared_norms,
    stored,
)

_NUMPY_DTYPES = {torch.float32: np.float32, torch.float64: np.float64}


class Upstream(NamedTuple):
    """The distances that a forward pass returned, and the gradient that came back for them."""

    grad: Tensor
    distances: Tensor
    squared: bool

    def transposed(self) -> "Upstream":
        return Upstream(self.grad.T, self.distances.T, self.squared)

    def columns(self, span: slice) -> "Upstream":
        return Upstream(self.grad[:, span], self.distances[:, span], self.squared)


class _Weights(NamedTuple):
    """The ``w`` of a slice of rows: a tile that is zero at near pairs, and a list of those."""

    rows: slice
    far: Tensor
    near: Tensor
    i: Tensor
    j: Tensor


def distances(x: Matrix, y: Matrix, squared: bool, dtype: torch.dtype) -> Tensor:
    result = _empty_result((len(x), len(y)), dtype, x.device)
    if not result.numel():
        return result
    x, y = without_offsets(*narrowed(x, y))
    x, y = dense_if_smaller(x), dense_if_smaller(y)
    x_norms, y_norms = squared_norms(x), squared_norms(y)
    terms = max(int(side.counts.max()) if isinstance(side, SparseRows) else 0 for side in (x, y))
    x_limits, y_limits = near_limits(x_norms, terms), near_limits(y_norms, terms)
    for rows, columns, tile in product_tiles(x, y):
        torch.add(y_norms[columns], tile, alpha=-2, out=tile).add_(x_norms[rows, None])
        i, j = near_pairs(tile, x_limits[rows], y_limits[columns])
        if len(i):
            tile[i, j] = exact_squared_distances(x, y, i + rows.start, j + columns.start)
        if squared:
            result[rows, columns] = tile
        else:
            torch.sqrt(tile, out=result[rows, columns])
    return result


def inner_products(x: Matrix, y: Matrix) -> Tensor:
    """``x @ y.T``."""
    result = stored(x).new_empty(len(x), len(y))
    if result.numel():
        for rows, columns, tile in product_tiles(*narrowed(x, y)):
            result[rows, columns] = tile
    return result


def dense_gradient(upstream: Upstream, x: Tensor, y: Matrix) -> Tensor:
    """The gradient of a dense side."""
    result = x.new_zeros(x.shape)
    if not (result.numel() and len(y)):
        return result
    x, y = without_offsets(x, y)
    x_limits = near_limits(squared_norms(x))
    totals = x.new_zeros(len(x), 1)
    for part_upstream, part in _parts(upstream, y):
        used = None
        if isinstance(part, Tensor):
            y_columns: Matrix = part.T
        elif part.width > part.nnz:
            used, compact = part.compacted()
            y_columns = compact.transposed()
        else:
            y_columns = part.transposed()
        for weights in _weights(part_upstream, x_limits, part, len(y_columns)):
            block = result[weights.rows]
            totals[weights.rows] += weights.far.sum(1, keepdim=True)
            product = matmul(y_columns, weights.far.T).T
            if used is None:
                block -= product
            else:
                block[:, used] -= product
            for span, difference in dense_differences(x[weights.rows], part, weights.i, weights.j):
                block.index_add_(0, weights.i[span], difference.mul_(weights.near[span, None]))
    return result.addcmul_(totals, x)


def masked_gradient(upstream: Upstream, x: SparseRows, y: Matrix) -> SparseRows:
    """The gradient of a sparse side, at its stored entries."""
    result = replace(x, values=torch.zeros_like(x.values))
    if not (x.nnz and len(y)):
        return result
    x, y = without_offsets(*narrowed(x, y))
    x_limits = near_limits(squared_norms(x))
    for part_upstream, part in _parts(upstream, y):
        y_columns = part.T if isinstance(part, Tensor) else part.transposed()
        for weights in _weights(part_upstream, x_limits, part, 0):
            block, values = x[weights.rows], result.values[x.entries_in(weights.rows)]
            expanded = weights.far.sum(1)[block.rows] * block.values
            values += expanded - sampled_product(weights.far, y_columns, block)
            for span in weighted_spans(block.counts[weights.i]):
                pair, positions = block.entries_of(weights.i[span])
                others = elements(part, weights.j[span][pair], block.columns[positions])
                difference = block.values[positions] - others
                values.index_add_(0, positions, weights.near[span][pair] * difference)
    return result


def full_gradient(upstream: Upstream, x: SparseRows, y: Matrix) -> SparseRows:
    """The whole gradient of a sparse side: its own entries, and every column that ``y`` uses."""
    if isinstance(y, Tensor):
        used = torch.arange(x.width, device=x.device)
    else:
        used, y = y.compacted()
    slots, shared = find(used, x.columns)
    # Given the distances, each column's gradient depends on that column alone.
    x_shared = x.values.new_zeros(len(x), len(used))
    x_shared[x.rows[shared], slots[shared]] = x.values[shared]
    shared_gradient = dense_gradient(upstream, x_shared, y)
    del x_shared

    own = ~shared
    x_own = x.only(own)
    nothing = SparseRows(x.offsets.new_zeros(len(y) + 1), used[:0], x.values[:0], x.width)
    own_gradient = masked_gradient(upstream, x_own, nothing)

    # Interleave the two by column, without sorting what may be a very long list.
    offsets = offsets_of(x_own.counts + len(used))
    own_positions = x_own.rows * len(used) + slots[own] + torch.arange(x_own.nnz, device=x.device)
    values = _interleaved(shared_gradient, own_gradient.values, own_positions, offsets)
    del shared_gradient
    columns = _interleaved(used.expand(len(x), -1), x_own.columns, own_positions, offsets)
    return SparseRows(offsets, columns, values, x.width)


def _interleaved(matrix: Tensor, extras: Tensor, positions: Tensor, offsets: Tensor) -> Tensor:
    """Flatten a matrix around extras at the given positions; its rows then start at ``offsets``."""
    result = extras.new_empty(matrix.numel() + len(extras))
    result[positions] = extras
    free = torch.ones_like(result, dtype=torch.bool).index_fill_(0, positions, False)
    for rows in spans(len(matrix), block_size(matrix.device) // max(matrix.shape[1], 1)):
        span = slice(int(offsets[rows.start]), int(offsets[rows.stop]))
        result[span].masked_scatter_(free[span], matrix[rows])
    return result


def _empty_result(shape: tuple[int, int], dtype: torch.dtype, device: torch.device) -> Tensor:
    # NumPy asks Linux for huge pages and torch does not. Faulting in a large result's small pages
    # can take longer than computing it.
    if device.type == "cpu" and dtype in _NUMPY_DTYPES and shape[0] * shape[1] >= 2**20:
        return torch.from_numpy(np.empty(shape, _NUMPY_DTYPES[dtype]))
    return torch.empty(shape, dtype=dtype, device=device)


def _parts(upstream: Upstream, y: Matrix) -> Iterator[tuple[Upstream, Matrix]]:
    """Cut a tall ``y`` into parts whose gradients add up, so that tiles keep many rows of x."""
    for span in spans(len(y), block_size(y.device) // panel_height(0, y.device)):
        yield upstream.columns(span), y[span]


def _weights(upstream: Upstream, x_limits: Tensor, y: Matrix, width: int) -> Iterator[_Weights]:
    """Yield ``w`` for so few rows at a time that ``width`` more numbers for each row still fit."""
    y_limits = near_limits(squared_norms(y))
    if not upstream.squared:
        x_limits, y_limits = x_limits.sqrt(), y_limits.sqrt()
    height = max(block_size(y.device) // max(len(y), width), panel_height(width, y.device))
    for rows in spans(len(x_limits), height):
        tile = upstream.distances[rows].to(x_limits.dtype)
        grad = upstream.grad[rows].to(x_limits.dtype)
        far = 2 * grad if upstream.squared else grad / tile
        i, j = near_pairs(tile, x_limits[rows], y_limits)
        near = far[i, j]
        if not upstream.squared:
            near.masked_fill_(tile[i, j] == 0, 0)
        far[i, j] = far.new_zeros(())
        yield _Weights(rows, far, near, i, j)
