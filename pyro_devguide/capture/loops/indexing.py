"""Lowers the operators that move elements: copies, joins, padding, gathers and scatters."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pyro_devguide.capture.ir.tape import Shape, Window, row_major
from pyro_devguide.capture.loops.expressions import Expression, equal, where
from pyro_devguide.capture.loops.rules import aten, lowers
from pyro_devguide.capture.loops.statements import fresh, positions
from pyro_devguide.capture.loops.writer import Operand, Writer


@lowers(aten.clone.default, aten._to_copy.default)
def _copy(out: Writer, dtype: torch.dtype, /, x: Window, **_: Any) -> Window:
    return x


@lowers(aten.flip.default)
def _flip(out: Writer, dtype: torch.dtype, /, x: Window, dims: Sequence[int]) -> Window:
    strides, offset = list(x.strides), x.offset
    for d in dims if x.shape else ():
        offset, strides[d] = offset + (x.shape[d] - 1) * strides[d], -strides[d]
    # A copy, since ATen could not read negative strides.
    return out.store(fresh(x.shape, dtype), x._replace(strides=tuple(strides), offset=offset))


@lowers(aten.cat.default)
def _cat(out: Writer, dtype: torch.dtype, /, pieces: Sequence[Window], dim: int = 0) -> Window:
    pieces = [piece for piece in pieces if piece.size]
    shape = list(pieces[0].shape)
    shape[dim] = sum(piece.shape[dim] for piece in pieces)
    result, start = out.room(tuple(shape), dtype), 0
    for piece in pieces:
        out.store(result.narrow(dim, start, piece.shape[dim]), piece)
        start += piece.shape[dim]
    return result


@lowers(aten.stack.default)
def _stack(out: Writer, dtype: torch.dtype, /, pieces: Sequence[Window], dim: int = 0) -> Window:
    return _cat(out, dtype, [piece.unsqueeze(dim) for piece in pieces], dim)


def concat(pieces: Sequence[Tensor], shape: Shape) -> Tensor:
    """What a tape's `CONCAT` does."""
    return torch.cat([piece.reshape(-1) for piece in pieces]).view(shape)


@lowers(concat)
def _concat(out: Writer, dtype: torch.dtype, /, pieces: Sequence[Window], shape: Shape) -> Window:
    result, start = fresh(tuple(shape), dtype), 0
    for piece in pieces:
        out.store(Window(result.value, piece.shape, row_major(piece.shape), start, False), piece)
        start += piece.size
    return result


def _filled(out: Writer, shape: Sequence[int], dtype: torch.dtype, source: Operand) -> Window:
    return out.store(out.room(tuple(shape), dtype), source)


def _overwrite(out: Writer, part: Window, source: Window) -> None:
    out.store(part, source, overwrites=True)


@lowers(aten.select_backward.default)
def _select_gradient(
    out: Writer, dtype: torch.dtype, /, g: Window, shape: Shape, dim: int, index: int
) -> Window:
    position, index = positions(tuple(shape), dim % len(shape)), index % shape[dim]
    here = out.map(
        lambda position, i: equal(position, i), torch.int64, torch.bool, position=position, i=index
    )
    return out.map(_masked, dtype, mask=here, x=g.unsqueeze(dim))


@lowers(aten.slice_backward.default)
def _slice_gradient(
    out: Writer, dtype: torch.dtype, /, g: Window, shape: Shape, dim: int, *bounds: int
) -> Window:
    result, taken = _filled(out, shape, dtype, 0), range(shape[dim])[slice(*bounds)]
    _overwrite(out, result.narrow(dim, taken.start, len(taken), taken.step), g)
    return result


@lowers(aten.diagonal_backward.default)
def _diagonal_gradient(
    out: Writer, dtype: torch.dtype, /, g: Window, shape: Shape, offset: int, *dims: int
) -> Window:
    result = _filled(out, shape, dtype, 0)
    _overwrite(out, result.diagonal(offset, *dims), g)
    return result


@lowers(aten.diag_embed.default)
def _diag_embed(
    out: Writer,
    dtype: torch.dtype,
    /,
    x: Window,
    offset: int = 0,
    first: int = -2,
    second: int = -1,
) -> Window:
    shape, rank = list(x.shape[:-1]), len(x.shape) + 1
    for dim in sorted((first % rank, second % rank)):
        shape.insert(dim, x.shape[-1] + abs(offset))
    return _diagonal_gradient(out, dtype, x, tuple(shape), offset, first, second)


@lowers(aten.constant_pad_nd.default)
def _pad(
    out: Writer, dtype: torch.dtype, /, x: Window, pads: Sequence[int], value: float = 0
) -> Window | None:
    shape, starts = list(x.shape), {}
    for k, (before, after) in enumerate(zip(pads[::2], pads[1::2], strict=True), start=1):
        kept = shape[-k] + min(before, 0) + min(after, 0)
        if kept <= 0:
            return None
        x, starts[-k] = x.narrow(-k, max(-before, 0), kept), max(before, 0)
        shape[-k] += before + after
    result = part = _filled(out, shape, dtype, value)
    for dim, start in starts.items():
        part = part.narrow(dim, start, x.shape[dim])
    _overwrite(out, part, x)
    return result


def _masked(mask: Expression, x: Expression) -> Expression:
    return where(mask, x, 0)


def triangle(
    upper: bool, out: Writer, dtype: torch.dtype, /, x: Window, diagonal: int = 0
) -> Window:
    def is_inside(row: Expression, column: Expression, diagonal: Expression) -> Expression:
        return column - row >= diagonal if upper else column - row <= diagonal

    rows, columns = (positions(x.shape[-2:], dim) for dim in (0, 1))
    inside = out.map(
        is_inside, torch.int64, torch.bool, row=rows, column=columns, diagonal=diagonal
    )
    return out.map(_masked, dtype, x=x, mask=inside)


lowers(aten.tril.default)(partial(triangle, False))
lowers(aten.triu.default)(partial(triangle, True))


def _is_within(i: Expression, least: Expression, size: Expression) -> Expression:
    return (least <= i) & (i < size)


def _offsets(out: Writer, index: Window, table: Window, dim: int, wraps: bool = False) -> Window:
    """Where ``index`` points along ``dim``. One out of range ends the run, and touches nothing."""
    size, stride = table.shape[dim], table.strides[dim]
    least, constant = -size * wraps, index.value.constant
    low, high = out.bounds.get(index.value, (-math.inf, math.inf))
    if constant is not None:
        low, high = int(constant.min()), int(constant.max())
    if not least <= low <= high < size:
        limits: dict[str, Any] = {"least": least, "size": size}
        out.require(_is_within, torch.int64, i=index, **limits)
        index = out.map(
            lambda i, **ends: _masked(_is_within(i, **ends), i), torch.int64, i=index, **limits
        )
    if wraps and low < 0:
        index = out.map(lambda i, size: where(i < 0, i + size, i), torch.int64, i=index, size=size)
    return out.map(lambda i, stride: i * stride, torch.int64, i=index, stride=stride)


Places = tuple[Window, Window]  # For each element: where its row starts, and its offset from there.


def _along(out: Writer, table: Window, dim: int, index: Window) -> Places:
    """As `gather` and `scatter` index. Along other dimensions, ``index`` may be the shorter."""
    starts = table.narrow(dim, 0, 1)
    for d, size in enumerate(index.shape):
        starts = starts if d == dim % len(index.shape) else starts.narrow(d, 0, size)
    return starts, _offsets(out, index, table, dim)


def _rows(out: Writer, table: Window, dim: int, index: Window) -> Places:
    """As `index_select` and `index_add` index."""
    index = index if index.shape else index.unsqueeze(0)
    return _listed(out, table, [*[None] * (dim % len(table.shape)), index], wraps=False)


def _listed(out: Writer, table: Window, indices: Sequence[Window | None], wraps: bool) -> Places:
    """As ``table[indices]`` indexes."""
    given = {d: index for d, index in enumerate(indices) if index is not None}
    offsets, *others = (_offsets(out, index, table, d, wraps) for d, index in given.items())
    for other in others:
        offsets = out.map(lambda a, b: a + b, torch.int64, a=offsets, b=other)
    place = min(given) if max(given) - min(given) < len(given) else 0
    starts, rank = table.without(given), len(offsets.shape)
    for _ in range(len(starts.shape) - place):
        offsets = offsets.unsqueeze(-1)
    for _ in range(rank):
        starts = starts.unsqueeze(place)
    return starts, offsets


def _scatter(out: Writer, places: Places, source: Operand, adds: bool) -> None:
    starts, offsets = places
    combine: Any = "|" if starts.value.dtype is torch.bool else "+"
    out.update(starts, combine if adds else None, source, offsets)


def _are_positions(indices: Sequence[Window | None]) -> bool:
    dtypes = [index.value.dtype for index in indices if index is not None]
    return bool(dtypes) and all(dtype in (torch.int64, torch.int32) for dtype in dtypes)


@lowers(aten.gather.default)
def _gather(
    out: Writer, dtype: torch.dtype, /, x: Window, dim: int, index: Window, **_: Any
) -> Window | None:
    return out.gather(*_along(out, x, dim, index)) if x.shape and index.shape else None


@lowers(aten.index_select.default)
def _index_select(
    out: Writer, dtype: torch.dtype, /, x: Window, dim: int, index: Window
) -> Window | None:
    return out.gather(*_rows(out, x, dim, index)) if x.shape else None


@lowers(aten.index.Tensor)
def _index(
    out: Writer, dtype: torch.dtype, /, x: Window, indices: Sequence[Window | None]
) -> Window | None:
    return out.gather(*_listed(out, x, indices, True)) if _are_positions(indices) else None


@lowers(aten.embedding.default)
def _embedding(out: Writer, dtype: torch.dtype, /, table: Window, index: Window, *_: Any) -> Window:
    return out.gather(*_listed(out, table, [index], False))


def _scatter_along(
    adds: bool,
    out: Writer,
    dtype: torch.dtype,
    /,
    x: Window,
    dim: int,
    index: Window,
    source: Operand,
) -> Window | None:
    if not x.shape or not index.shape:
        return None
    if isinstance(source, Window):
        for d, size in enumerate(index.shape):
            source = source.narrow(d, 0, size)
    result = _filled(out, x.shape, dtype, x)
    _scatter(out, _along(out, result, dim, index), source, adds)
    return result


lowers(aten.scatter.src, aten.scatter.value)(partial(_scatter_along, False))
lowers(aten.scatter_add.default)(partial(_scatter_along, True))


@lowers(aten.index_add.default)
def _index_add(
    out: Writer,
    dtype: torch.dtype,
    /,
    x: Window,
    dim: int,
    index: Window,
    source: Window,
    alpha: float = 1,
) -> Window | None:
    if not x.shape or not source.shape or alpha != 1:
        return None
    result = _filled(out, x.shape, dtype, x)
    _scatter(out, _rows(out, result, dim, index), source, adds=True)
    return result


@lowers(aten.index_put.default)
def _index_put(
    out: Writer,
    dtype: torch.dtype,
    /,
    x: Window,
    indices: Sequence[Window | None],
    source: Window,
    adds: bool = False,
) -> Window | None:
    if not _are_positions(indices):
        return None
    result = _filled(out, x.shape, dtype, x)
    _scatter(out, _listed(out, result, indices, True), source, adds)
    return result
