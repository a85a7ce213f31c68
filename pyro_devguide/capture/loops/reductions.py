"""Lowers reductions, cumulative sums, and the operators that are built from them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from pyro_devguide.capture.ir.tape import Window
from pyro_devguide.capture.loops.expressions import (
    REALS,
    equal,
    exp,
    is_infinite,
    is_nan,
    log,
    log_sigmoid,
    sqrt,
    where,
)
from pyro_devguide.capture.loops.rules import RULES, aten, lowers
from pyro_devguide.capture.loops.statements import Combine, fresh, positions
from pyro_devguide.capture.loops.writer import Writer, identity

ReducedDims = int | Sequence[int] | None


def _dims(x: Window, dim: ReducedDims) -> list[int]:
    """No dimensions at all mean every one."""
    given = [dim] if isinstance(dim, int) else dim
    return [d % len(x.shape) for d in given] if given and x.shape else [*range(len(x.shape))]


def _shaped(result: Window, dims: Sequence[int], keepdim: bool) -> Window:
    return result if keepdim else result.without(dims)


def _fold(
    combine: Combine,
    out: Writer,
    dtype: torch.dtype,
    /,
    x: Window,
    dim: ReducedDims = None,
    keepdim: bool = False,
    **_: Any,
) -> Window | None:
    if combine in "&|":
        if dim == []:  # Unlike a sum, these then reduce nothing.
            return None
        dtype = torch.bool
    if dtype is torch.bool:
        combine = "|" if combine in "+|" else "&"
    dims = _dims(x, dim)
    return _shaped(out.reduce(combine, dims, identity, dtype, x=x), dims, keepdim)


lowers(aten.sum.default, aten.sum.dim_IntList)(partial(_fold, "+"))
lowers(aten.prod.default, aten.prod.dim_int)(partial(_fold, "*"))
lowers(aten.all.default, aten.all.dim, aten.all.dims)(partial(_fold, "&"))
lowers(aten.any.default, aten.any.dim, aten.any.dims)(partial(_fold, "|"))


@lowers(aten.mean.default, aten.mean.dim)
def _mean(
    out: Writer,
    dtype: torch.dtype,
    /,
    x: Window,
    dim: ReducedDims = None,
    keepdim: bool = False,
    **_: Any,
) -> Window:
    dims = _dims(x, dim)
    total = out.reduce("+", dims, identity, dtype, x=x)
    count = math.prod(x.shape[d] for d in dims)
    return _shaped(
        out.map(lambda total, count: total / count, dtype, total=total, count=count), dims, keepdim
    )


@lowers(aten.var.correction)
def _variance(
    out: Writer,
    dtype: torch.dtype,
    /,
    x: Window,
    dim: ReducedDims = None,
    correction: float | None = None,
    keepdim: bool = False,
) -> Window:
    dims, mean = _dims(x, dim), _mean(out, dtype, x, dim, True)
    total = out.reduce("+", dims, lambda x, mean: (x - mean) * (x - mean), dtype, x=x, mean=mean)
    count = max(0, math.prod(x.shape[d] for d in dims) - (1 if correction is None else correction))
    return _shaped(
        out.map(lambda total, count: total / count, dtype, total=total, count=count), dims, keepdim
    )


@lowers(aten.std.correction)
def _deviation(out: Writer, dtype: torch.dtype, /, *args: Any, **kwargs: Any) -> Window:
    return out.map(lambda x: sqrt(x), dtype, x=_variance(out, dtype, *args, **kwargs))


@lowers(aten.linalg_vector_norm.default)
def _norm(
    out: Writer,
    dtype: torch.dtype,
    /,
    x: Window,
    order: float = 2,
    dim: ReducedDims = None,
    keepdim: bool = False,
    **_: Any,
) -> Window | None:
    if order not in (1, 2):
        return None
    dims = _dims(x, dim)
    total = out.reduce("+", dims, lambda x: x * x if order == 2 else abs(x), dtype, x=x)
    return _shaped(
        out.map(lambda x: sqrt(x), dtype, x=total) if order == 2 else total, dims, keepdim
    )


def _extreme(
    which: Combine,
    out: Writer,
    _: torch.dtype,
    /,
    x: Window,
    dim: ReducedDims = None,
    keepdim: bool = False,
) -> Window:
    dims, dtype = _dims(x, dim), x.value.dtype
    if dtype is torch.bool:
        which = "|" if which == "max" else "&"
    best = out.reduce(which, dims, identity, dtype, x=x)
    if dtype in REALS:  # C's comparisons pass over a NaN.
        spoilt = out.reduce(
            "|", dims, identity, torch.bool, x=out.map(is_nan, dtype, torch.bool, x=x)
        )
        best = out.map(
            lambda mask, best: where(mask, math.nan, best), dtype, mask=spoilt, best=best
        )
    return _shaped(best, dims, keepdim)


def _extreme_and_index(
    which: Combine, out: Writer, dtype: torch.dtype, /, x: Window, dim: int, keepdim: bool = False
) -> list[Window] | None:
    if not x.shape:
        return None
    dims, best = _dims(x, dim), _extreme(which, out, dtype, x, dim, True)
    found = out.map(
        lambda x, best: equal(x, best) | is_nan(x), x.value.dtype, torch.bool, x=x, best=best
    )
    first = first_where(out, found, dims[0])
    return [_shaped(best, dims, keepdim), _shaped(first, dims, keepdim)]


def first_where(out: Writer, flags: Window, dim: int) -> Window:
    """The index of the first true flag along ``dim``, or else the size of that dimension."""
    operands: dict[str, Any] = {"position": positions(flags.shape, dim), "size": flags.shape[dim]}
    return out.reduce(
        "min",
        [dim],
        lambda mask, position, size: where(mask, position, size),
        torch.int64,
        mask=flags,
        **operands,
    )


def _index_of(
    which: Combine,
    out: Writer,
    dtype: torch.dtype,
    /,
    x: Window,
    dim: int | None = None,
    keepdim: bool = False,
) -> Window | None:
    if dim is None and len(x.shape) != 1:
        return None
    both = _extreme_and_index(which, out, dtype, x, dim or 0, keepdim)
    return both and both[1]  # type: ignore[return-value]


lowers(aten.amax.default, aten.max.default)(partial(_extreme, "max"))
lowers(aten.amin.default, aten.min.default)(partial(_extreme, "min"))
lowers(aten.max.dim)(partial(_extreme_and_index, "max"))
lowers(aten.min.dim)(partial(_extreme_and_index, "min"))
lowers(aten.argmax.default)(partial(_index_of, "max"))
lowers(aten.argmin.default)(partial(_index_of, "min"))


def _exponentials(
    out: Writer, dtype: torch.dtype, x: Window, dims: Sequence[int], top: Window
) -> tuple[Window, Window, Window]:
    """``x - top``, its exponentials, and their sums."""
    shifted = out.map(lambda x, top: x - top, dtype, x=x, top=top)
    terms = out.map(lambda x: exp(x), dtype, x=shifted)
    return shifted, terms, out.reduce("+", dims, identity, dtype, x=terms)


@lowers(aten.logsumexp.default)
def _logsumexp(
    out: Writer, dtype: torch.dtype, /, x: Window, dim: ReducedDims, keepdim: bool = False
) -> Window:
    dims = _dims(x, dim)
    top = out.reduce("max", dims, identity, dtype, x=x)
    top = out.map(lambda top: where(is_infinite(top), 0, top), dtype, top=top)
    _, terms, total = _exponentials(out, dtype, x, dims, top)
    result = out.map(lambda total, top: log(total) + top, dtype, total=total, top=top)
    _note_shares(out, x, result, terms, total)
    return _shaped(result, dims, keepdim)


def _note_shares(out: Writer, x: Window, log_total: Window, terms: Window, total: Window) -> None:
    """A backward pass will ask for ``exp(x - log_total)``."""
    share = out.map(lambda total: 1 / total, total.value.dtype, total=total)
    out.factors[x._replace(detached=False), log_total.expand(x.shape)] = terms, share


@lowers(aten._softmax.default)
def _softmax(out: Writer, dtype: torch.dtype, /, x: Window, dim: int, widens: bool) -> Window:
    dims = _dims(x, dim)
    _, terms, total = _exponentials(
        out, dtype, x, dims, out.reduce("max", dims, identity, dtype, x=x)
    )
    return out.map(lambda terms, total: terms / total, dtype, terms=terms, total=total)


@lowers(aten._log_softmax.default)
def _log_softmax(out: Writer, dtype: torch.dtype, /, x: Window, dim: int, widens: bool) -> Window:
    dims = _dims(x, dim)
    top = out.reduce("max", dims, identity, dtype, x=x)
    x, terms, total = _exponentials(out, dtype, x, dims, top)
    log_total = out.map(lambda x: log(x), dtype, x=total)
    _note_shares(out, x, log_total, terms, total)
    return out.map(lambda x, y: x - y, dtype, x=x, y=log_total)


@lowers(aten._softmax_backward_data.default)
def _softmax_gradient(
    out: Writer, dtype: torch.dtype, /, g: Window, y: Window, dim: int, _: torch.dtype
) -> Window:
    total = out.reduce("+", _dims(y, dim), lambda g, y: g * y, dtype, g=g, y=y)
    return out.map(lambda y, g, total: y * (g - total), dtype, y=y, g=g, total=total)


@lowers(aten._log_softmax_backward_data.default)
def _log_softmax_gradient(
    out: Writer, dtype: torch.dtype, /, g: Window, y: Window, dim: int, _: torch.dtype
) -> Window:
    total = out.reduce("+", _dims(y, dim), identity, dtype, x=g)
    shares = out.map(lambda y: exp(y), dtype, y=y)
    return out.map(lambda y, g, total: g - y * total, dtype, y=shares, g=g, total=total)


@lowers(aten.log_sigmoid_forward.default)
def _log_sigmoid(out: Writer, dtype: torch.dtype, /, x: Window) -> list[Window]:
    return [out.map(log_sigmoid, dtype, x=x), out.map(lambda x: exp(-abs(x)), dtype, x=x)]


@lowers(aten.binary_cross_entropy_with_logits.default)
def _cross_entropy(
    out: Writer,
    dtype: torch.dtype,
    /,
    x: Window,
    y: Window,
    weight: Any = None,
    pos_weight: Any = None,
    reduction: int = 1,
) -> Window | None:
    if weight is not None or pos_weight is not None:
        return None
    losses = out.map(lambda x, y: (1 - y) * x - log_sigmoid(x), dtype, x=x, y=y)
    reduce = {1: _mean, 2: RULES[aten.sum.default]}.get(reduction)
    return reduce(out, dtype, losses) if reduce else losses


def _cumulative(
    combine: Combine, out: Writer, dtype: torch.dtype, /, x: Window, dim: int, **_: Any
) -> Window:
    if not x.shape or (size := x.shape[dim]) == 1:
        return x
    running = fresh(x.shape, torch.float64 if dtype in REALS else torch.int64)  # As in ATen.
    out.store(running, out.converted(x, dtype))
    out.update(running.narrow(dim, 1, size - 1), combine, running.narrow(dim, 0, size - 1))
    return running


lowers(aten.cumsum.default)(partial(_cumulative, "+"))
lowers(aten.cumprod.default)(partial(_cumulative, "*"))
