"""Lowers products, triangular solves and Cholesky factors. The large ones call torch's BLAS."""

from __future__ import annotations

import math

import numpy as np
import torch

from pyro_devguide.capture.ir.tape import Window
from pyro_devguide.capture.loops.expressions import REALS, Expression, where
from pyro_devguide.capture.loops.indexing import triangle
from pyro_devguide.capture.loops.reductions import first_where
from pyro_devguide.capture.loops.rules import aten, lowers
from pyro_devguide.capture.loops.statements import fresh
from pyro_devguide.capture.loops.writer import KEPT_ELEMENTS, Writer
from pyro_devguide.capture.runtime.symbols import torch_function

# In multiplications.
_SMALL = 1 << 18  # With no BLAS, larger work is left to ATen.
_TINY = 2048  # For one matrix. However many there are, calling BLAS for each would cost more.
_NARROW = 32  # For each row of a long matrix, whose product then fuses with what uses it.
_LARGEST_SIDE = 2**31 - 1


def _times(a: Expression, b: Expression) -> Expression:
    return a * b


def _blas(name: str, dtype: torch.dtype, *sides: int) -> int | None:
    """The address of a routine, if torch exports it."""
    if dtype not in REALS or max(sides) > _LARGEST_SIDE:
        return None
    return torch_function(f"{'s' if dtype is torch.float32 else 'd'}{name}_")


def _routine(name: str, dtype: torch.dtype) -> str:
    return f"{name}_f{8 * dtype.itemsize}"


def _corner(matrix: Window) -> Window:
    return matrix.narrow(-2, 0, 1).narrow(-1, 0, 1)


def _for_blas(out: Writer, x: Window) -> tuple[Window, int, int]:
    """A matrix, whether it lies by columns, and how far apart its rows or columns are."""
    for flipped, each in enumerate([x, _transposed(x)]):
        (rows, columns), (down, across) = each.shape[-2:], each.strides[-2:]
        if (across == 1 or columns == 1) and (columns <= down <= _LARGEST_SIDE or rows == 1):
            return _corner(x), flipped, max(down, columns)
    return _for_blas(out, out.store(fresh(x.shape, x.value.dtype), x))


@lowers(aten.mm.default, aten.bmm.default)
def _product(out: Writer, dtype: torch.dtype, /, a: Window, b: Window) -> Window | None:
    sides = rows, inner, columns = a.shape[-2], *b.shape[-2:]
    work = rows * inner * columns
    is_narrow = work <= _NARROW * max(sides) and (min(sides) == 1 or work <= KEPT_ELEMENTS)
    if inner > 1 and work > _TINY and not is_narrow:
        if routine := _blas("gemm" if min(rows, columns) > 1 else "gemv", dtype, *sides):
            return _large_product(out, dtype, routine, a, b)
        if a.size * columns > _SMALL:
            return None
    dim = len(a.shape) - 1
    return out.reduce("+", [dim], _times, dtype, a=a.unsqueeze(-1), b=b.unsqueeze(-3)).without(
        [dim]
    )


def _large_product(out: Writer, dtype: torch.dtype, routine: int, a: Window, b: Window) -> Window:
    rows, (inner, columns) = a.shape[-2], b.shape[-2:]
    if rows == 1 and columns > 1:
        return _transposed(_large_product(out, dtype, routine, _transposed(b), _transposed(a)))
    result = fresh((*a.shape[:-1], columns), dtype)
    (first, *a_layout), (second, *b_layout) = _for_blas(out, a), _for_blas(out, b)
    matrices = _corner(result), first, second, routine, rows, inner
    if columns > 1:
        out.call(_routine("product", dtype), *matrices, columns, *a_layout, *b_layout)
    else:
        step = 1 if b_layout[0] else b_layout[1]
        out.call(_routine("product_with_vector", dtype), *matrices, *a_layout, step)
    return result


@lowers(aten.mv.default)
def _matrix_vector(out: Writer, dtype: torch.dtype, /, a: Window, b: Window) -> Window | None:
    column = _product(out, dtype, a, b.unsqueeze(-1))
    return column and column.without([1])


@lowers(aten.dot.default)
def _dot(out: Writer, dtype: torch.dtype, /, a: Window, b: Window) -> Window:
    return out.reduce("+", [0], _times, dtype, a=a, b=b).without([0])


@lowers(aten.addmm.default, aten.baddbmm.default, aten.addmv.default)
def _biased_product(
    out: Writer,
    dtype: torch.dtype,
    /,
    bias: Window,
    a: Window,
    b: Window,
    beta: float = 1,
    alpha: float = 1,
) -> Window | None:
    multiply = _matrix_vector if len(b.shape) == 1 else _product
    product = multiply(out, dtype, a, b) if beta == alpha == 1 else None
    return product and out.map(
        lambda product, bias: product + bias, dtype, product=product, bias=bias
    )


def _is_small(dtype: torch.dtype, size: int, elements: int) -> bool:
    return dtype in REALS and (size**3 <= _TINY or size * elements <= _SMALL)


def _transposed(x: Window) -> Window:
    rank = len(x.shape)
    return x.permute((*range(rank - 2), rank - 1, rank - 2))


@lowers(aten.linalg_solve_triangular.default)
def _solve(
    out: Writer,
    dtype: torch.dtype,
    /,
    a: Window,
    b: Window,
    upper: bool,
    left: bool = True,
    unitriangular: bool = False,
) -> Window | None:
    if not left:
        a, b, upper = _transposed(a), _transposed(b), not upper
    shape, size = (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), *b.shape[-2:]), a.shape[-1]
    routine = _blas("trsm", dtype, *shape[-2:]) if size**2 * shape[-1] > _TINY else None
    if not (routine or _is_small(dtype, size, math.prod(shape))) or a.value.dtype is not dtype:
        return None
    x = out.store(fresh(shape, dtype), b)
    if routine:
        matrix, *layout = _for_blas(out, a)
        options = size, shape[-1], int(upper), *layout, int(unitriangular)
        out.call(_routine("large_solve", dtype), _corner(x), matrix, routine, *options)
    else:  # Back substitution is forward substitution from the last row and column.
        first, sign = (size - 1, -1) if upper else (0, 1)
        strides = (sign * stride for stride in (x.strides[-2], *a.strides[-2:]))
        ends = x.narrow(-2, first, 1), a.narrow(-2, first, 1).narrow(-1, first, 1)
        out.call(_routine("solve", dtype), *ends, size, *strides, int(unitriangular))
    return x if left else _transposed(x)


@lowers(aten.linalg_cholesky_ex.default)
def _cholesky(
    out: Writer, dtype: torch.dtype, /, a: Window, upper: bool = False, check_errors: bool = False
) -> list[Window] | None:
    size = a.shape[-1]
    routine = _blas("potrf", dtype, size) if size**3 > 6 * _TINY else None
    if check_errors or not (routine or _is_small(dtype, size, a.size)):
        return None
    factor = out.store(
        fresh(a.shape, dtype), triangle(False, out, dtype, _transposed(a) if upper else a)
    )
    if routine:
        out.call(_routine("large_cholesky", dtype), _corner(factor), routine, size)
    else:
        out.call(_routine("cholesky", dtype), _corner(factor), size)
    last = len(a.shape) - 2
    failed = out.map(
        lambda pivot: ~(pivot > 0), dtype, torch.bool, pivot=factor.diagonal(0, -2, -1)
    )
    first = first_where(out, failed, last).without([last])
    info = out.map(
        lambda first, size: where(first < size, first + 1, 0), torch.int32, first=first, size=size
    )
    return [_transposed(factor) if upper else factor, info]
