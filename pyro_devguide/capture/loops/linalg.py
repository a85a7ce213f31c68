"""Lowers small products, triangular solves and Cholesky factors. BLAS does the large ones."""

from __future__ import annotations

import math

import torch

from pyro_devguide.capture.ir.tape import Window
from pyro_devguide.capture.loops.indexing import triangle
from pyro_devguide.capture.loops.reductions import first_where
from pyro_devguide.capture.loops.rules import aten, lowers
from pyro_devguide.capture.loops.statements import REALS, Writer, fresh

Type = torch.dtype

# In multiplications.
_SMALL = 1 << 18
_TINY = 512  # For one matrix. However many there are, calling BLAS for each would cost more.
_ROWS_THAT_PAY_FOR_A_COPY = 16
_LONGEST_DOT = 4096  # Terms that one running sum can take and keep its digits.


@lowers(aten.mm.default, aten.bmm.default)
def _product(out: Writer, dtype: Type, /, a: Window, b: Window) -> Window | None:
    rows, (inner, columns) = a.shape[-2], b.shape[-2:]
    if inner > 1 and rows * inner * columns > _TINY and a.size * columns > _SMALL:
        return None
    if dtype in REALS and inner > 1 and a.size * columns > _TINY:
        if tiled := _tiled(out, dtype, a, b):
            return tiled
        if tiled := _tiled(out, dtype, _transposed(b), _transposed(a)):
            return _transposed(tiled)
    dim = len(a.shape) - 1
    total = out.reduce("+", [dim], "{a} * {b}", dtype, a=a.unsqueeze(-1), b=b.unsqueeze(-3))
    return total.without([dim])


def _tiled(out: Writer, dtype: Type, a: Window, b: Window) -> Window | None:
    """The product by a routine of ``linalg.h``, if the layouts suit one."""
    (inner, columns), step = b.shape[-2:], a.strides[-1]
    fills_a_vector = columns * dtype.itemsize >= 32
    if fills_a_vector and b.strides[-1] != 1 and a.shape[-2] >= _ROWS_THAT_PAY_FOR_A_COPY:
        b = out.store(fresh(b.shape, dtype), b)
    down, across = b.strides[-2:]
    if fills_a_vector and across == 1:
        call = f"dg_combine_rows$({{out}}, {{a}}, {{b}}, {inner}, {columns}, {step}, {down})"
    elif down == step == 1 and columns >= 4 and inner <= _LONGEST_DOT:
        call = f"dg_dot_columns$({{out}}, {{a}}, {{b}}, {inner}, {columns}, {across})"
    else:
        return None
    result = fresh((*a.shape[:-1], columns), dtype)
    starts = {"a": a.narrow(-1, 0, 1), "b": b.narrow(-2, 0, 1).narrow(-1, 0, 1)}
    out.effect(call, result.narrow(-1, 0, 1), starts)
    return result


@lowers(aten.mv.default)
def _matrix_vector(out: Writer, dtype: Type, /, a: Window, b: Window) -> Window | None:
    column = _product(out, dtype, a, b.unsqueeze(-1))
    return column and column.without([1])


@lowers(aten.dot.default)
def _dot(out: Writer, dtype: Type, /, a: Window, b: Window) -> Window:
    return out.reduce("+", [0], "{a} * {b}", dtype, a=a, b=b).without([0])


@lowers(aten.addmm.default, aten.baddbmm.default, aten.addmv.default)
def _biased_product(
    out: Writer,
    dtype: Type,
    /,
    bias: Window,
    a: Window,
    b: Window,
    beta: float = 1,
    alpha: float = 1,
) -> Window | None:
    multiply = _matrix_vector if len(b.shape) == 1 else _product
    product = multiply(out, dtype, a, b) if beta == alpha == 1 else None
    return product and out.map("{product} + {bias}", dtype, product=product, bias=bias)


def _is_small(dtype: Type, size: int, elements: int) -> bool:
    return dtype in REALS and (size**3 <= _TINY or size * elements <= _SMALL)


def _transposed(x: Window) -> Window:
    rank = len(x.shape)
    return x.permute((*range(rank - 2), rank - 1, rank - 2))


@lowers(aten.linalg_solve_triangular.default)
def _solve(
    out: Writer,
    dtype: Type,
    /,
    a: Window,
    b: Window,
    upper: bool,
    left: bool = True,
    unitriangular: bool = False,
) -> Window | None:
    if not left:
        a, b, upper = _transposed(a), _transposed(b), not upper
    shape, size = (*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), *b.shape[-2:]), a.shape[-1]
    if not _is_small(dtype, size, math.prod(shape)) or a.value.dtype is not dtype:
        return None
    x = out.store(fresh(shape, dtype), b)
    # Back substitution is forward substitution from the last row and column.
    first, sign = (size - 1, -1) if upper else (0, 1)
    strides = ", ".join(str(sign * s) for s in (x.strides[-2], *a.strides[-2:]))
    call = f"dg_solve$({{out}}, {{a}}, {size}, {strides}, {int(unitriangular)})"
    corner = a.narrow(-2, first, 1).narrow(-1, first, 1)
    out.effect(call, x.narrow(-2, first, 1), {"a": corner})
    return x if left else _transposed(x)


@lowers(aten.linalg_cholesky_ex.default)
def _cholesky(
    out: Writer, dtype: Type, /, a: Window, upper: bool = False, check_errors: bool = False
) -> list[Window] | None:
    size = a.shape[-1]
    if check_errors or not _is_small(dtype, size, a.size):
        return None
    lower = triangle("<=", out, dtype, _transposed(a) if upper else a)
    factor = out.store(fresh(a.shape, dtype), lower)
    out.effect(f"dg_cholesky$({{out}}, {size})", factor.narrow(-2, 0, 1).narrow(-1, 0, 1))
    last = len(a.shape) - 2
    failed = out.map("!({pivot} > 0)", dtype, torch.bool, pivot=factor.diagonal(0, -2, -1))
    first = first_where(out, failed, last).without([last])
    info = out.map(f"{{first}} < {size} ? {{first}} + 1 : 0", torch.int32, first=first)
    return [_transposed(factor) if upper else factor, info]
