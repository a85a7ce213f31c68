"""Products of sparse and dense rows, a tile at a time, by the method that suits their density.

Two sparse matrices can be multiplied in two ways. A *join* visits only the pairs of entries that
share a column, and wins when those are few. *Spreading* makes a panel of one side's rows dense and
runs the other side's entries over it: more arithmetic, but all of it vectorised. Columns
that many rows of both sides use, such as frequent words, are set apart for a dense product.
"""

import functools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from pyro_devguide.ops.blocks import block_size, spans, weighted_spans
from pyro_devguide.ops.layouts import spend_sparse_warnings
from pyro_devguide.ops.rows import Matrix, SparseRows

Tiles = Iterator[tuple[slice, slice, Tensor]]

# Nanoseconds on one CPU core; only their ratios matter.
_GATHERED_PAIR_COST = 12.0
_NATIVE_PAIR_COST = 1.3
_PANEL_CELL_COST = 0.3
_MULTIPLY_ADD_COST = {torch.float32: 0.06, torch.float64: 0.4}


def product_tiles(x: Matrix, y: Matrix) -> Tiles:
    """Yield ``x @ y.T`` as (rows, columns, tile). A tile is the caller's until the next one."""
    if isinstance(x, Tensor):
        if isinstance(y, Tensor):
            return _dense_tiles(x, y)
        return ((rows, columns, tile.T) for columns, rows, tile in _spread_tiles(y, x))
    if isinstance(y, Tensor):
        return _spread_tiles(x, y)
    x_counts, y_counts = (side.columns.bincount(minlength=side.width) for side in (x, y))
    common = (8 * x_counts >= len(x)) & (8 * y_counts >= len(y))
    pairs = int((x_counts * y_counts).masked_fill_(common, 0).sum())
    if not bool(common.any()):
        return _sparse_tiles(x, y, pairs)
    (x_common, x_rest), (y_common, y_rest) = x.split(common), y.split(common)
    return (
        (rows, columns, tile.addmm_(x_common[rows], y_common[columns].T))
        for rows, columns, tile in _sparse_tiles(x_rest, y_rest, pairs)
    )


def panel_height(width: int, device: torch.device) -> int:
    """How many rows to hold dense at once: enough to vectorise over, within a few blocks."""
    size = block_size(device)
    return max(min(8 * size // max(width, 1), math.isqrt(size) // 8), 1)


def matmul(left: Matrix, right: Tensor) -> Tensor:
    """``left @ right``, in the operands' dtype even under autocast."""
    if isinstance(left, Tensor):
        return torch.mm(left, right, out=left.new_empty(len(left), right.shape[1]))
    if not left.nnz:
        return right.new_zeros(len(left), right.shape[1])
    # Faster than torch.sparse.mm in float32, and present on devices without sparse tensors.
    return torch.nn.functional.embedding_bag(
        left.columns,
        right.contiguous(),
        left.offsets[:-1],
        mode="sum",
        per_sample_weights=left.values,
    )


def sampled_product(weights: Tensor, y_columns: Matrix, pattern: SparseRows) -> Tensor:
    """``weights @ y`` at the entries of ``pattern``, given the transpose of ``y``."""
    result = torch.zeros_like(pattern.values)
    if isinstance(y_columns, Tensor):
        for span in spans(pattern.nnz, block_size(result.device) // weights.shape[1]):
            result[span] = (weights[pattern.rows[span]] * y_columns[pattern.columns[span]]).sum(1)
        return result
    pairs = int(y_columns.counts[pattern.columns].sum())
    if pairs * _GATHERED_PAIR_COST <= _spread_cost(y_columns, len(pattern)):
        for entry, y_rows, y_values in _join(pattern, y_columns):
            result.index_add_(0, entry, weights[pattern.rows[entry], y_rows] * y_values)
        return result
    for rows in spans(len(pattern), panel_height(pattern.width, result.device)):
        part = pattern[rows]
        panel = matmul(y_columns, weights[rows].T)
        result[pattern.entries_in(rows)] = panel[part.columns, part.rows]
    return result


def _sparse_tiles(x: SparseRows, y: SparseRows, pairs: int) -> Tiles:
    native = x.device.type == "cpu" and _has_native_join()
    join_cost = pairs * (_NATIVE_PAIR_COST if native else _GATHERED_PAIR_COST)
    if join_cost <= _spread_cost(x, len(y)):
        return _joined_tiles(x, y, native)
    return _spread_tiles(x, y)


def _spread_cost(x: SparseRows, panel_rows: int) -> float:
    multiply_adds = x.nnz * _MULTIPLY_ADD_COST[x.values.dtype]
    return panel_rows * (multiply_adds + max(x.shape) * _PANEL_CELL_COST)


def _dense_tiles(x: Tensor, y: Tensor) -> Tiles:
    size = block_size(x.device)
    for columns in spans(len(y), max(math.isqrt(size), size // len(x))):
        panel = y[columns].T
        for rows in spans(len(x), size // panel.shape[1]):
            yield rows, columns, matmul(x[rows], panel)


def _spread_tiles(x: SparseRows, y: Matrix) -> Tiles:
    used: Tensor | slice = slice(None)
    if isinstance(y, Tensor) and x.width > x.nnz:
        used, x = x.compacted()
    for columns in spans(len(y), panel_height(x.width, x.device)):
        part = y[columns]
        if isinstance(part, Tensor):
            panel = part.T[used].contiguous()
        else:
            panel = part.values.new_zeros(part.width, len(part))
            panel[part.columns, part.rows] = part.values
        for rows in spans(len(x), block_size(x.device) // len(part)):
            yield rows, columns, matmul(x[rows], panel)


def _joined_tiles(x: SparseRows, y: SparseRows, native: bool) -> Tiles:
    y_columns = y.transposed()
    y_native = _to_native(y_columns) if native else None
    # The native kernel reads all of y's offsets at each call, so a tile has to outweigh them.
    height = max(max(block_size(x.device), y.width) // len(y), 1)
    buffer = x.values.new_empty(min(height, len(x)), len(y))
    for rows in spans(len(x), height):
        part = x[rows]
        tile = buffer[: len(part)].zero_()
        if y_native is None:
            for entry, y_rows, y_values in _join(part, y_columns):
                cells = part.rows[entry] * len(y) + y_rows
                tile.view(-1).index_add_(0, cells, part.values[entry] * y_values)
        elif part.nnz and y.nnz:
            torch.addmm(tile, _to_native(part), y_native, beta=0, out=tile)
        yield rows, slice(0, len(y)), tile


def _join(x: SparseRows, y_columns: SparseRows) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yield the pairs of entries that share a column, as (position in x, y's row, y's value)."""
    for span in weighted_spans(y_columns.counts[x.columns]):
        owner, positions = y_columns.entries_of(x.columns[span])
        yield owner + span.start, y_columns.columns[positions], y_columns.values[positions]


def _to_native(x: SparseRows) -> Tensor:
    index = torch.int32 if max(x.nnz, x.width) < 2**31 else torch.int64
    return torch.sparse_csr_tensor(
        x.offsets.to(index), x.columns.to(index), x.values, x.shape, check_invariants=False
    )


@functools.cache
def _has_native_join() -> bool:
    """Whether torch has MKL to multiply two CSR matrices into a dense one."""
    one = torch.ones(1, 1, dtype=torch.float32, device="cpu")
    spend_sparse_warnings()
    try:
        torch.addmm(one, one.to_sparse_csr(), one.to_sparse_csr(), beta=0, out=one)
    except RuntimeError:
        return False
    return torch.backends.mkl.is_available()
