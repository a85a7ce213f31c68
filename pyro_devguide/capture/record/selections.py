"""What a boolean mask selects, for a tape, whose shapes cannot depend on values.

`Selection` takes the place of ``x[mask]`` in a recording. It keeps all rows, and the mask says
which count. Elementwise functions pass it on, and a reduction or ``out[mask] = ...`` ends it with a
fixed shape. Any other use selects for real, so the recorder knows that the tape holds for this
mask alone.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

_BINARY = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
_OPERATORS = {
    *(f"__{prefix}{name}__" for name in _BINARY for prefix in ("", "r")),
    *(
        f"__{name}__"
        for name in ("neg", "pos", "abs", "invert", "eq", "ne", "lt", "le", "gt", "ge")
    ),
}
_ELEMENTWISE = {  # Besides those that torch tags as such.
    *_OPERATORS,
    *("__rdiv__", "where", "softplus", "log_sigmoid", "detach", "contiguous"),
    *("float", "double", "long", "int", "bool"),
}
_NEUTRAL = {"sum": 0, "mean": 0, "prod": 1, "any": False, "all": True, "logsumexp": -math.inf}
_NEUTRAL |= {"max": -math.inf, "amax": -math.inf, "min": math.inf, "amin": math.inf}
_NEUTRAL |= {"median": math.nan, "var": 0, "std": 0}
_NEED_A_ROW = {"max", "amax", "min", "amin", "median"}


class RowMask(NamedTuple):
    """A flat copy of the ``given`` tensor, as that was at one ``version``."""

    flags: Tensor
    given: Tensor
    version: int


class Selection:
    """The entries of ``rows`` along ``axis``, which counts from the right, where ``mask`` holds."""

    def __init__(self, rows: Tensor, mask: RowMask, axis: int) -> None:
        self.rows, self.mask, self.axis = rows, mask, axis
        self._selected: Tensor | None = None

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # type: ignore[override]
        return Tensor  # For `isinstance`.

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return call(func, args, kwargs or {})

    def selected(self) -> Tensor:
        """The tensor itself. From here on it alone counts, since it may be written to."""
        if self._selected is None:
            self._selected = self.rows.index_select(self.axis, self.mask.flags.nonzero()[:, 0])
        return self._selected

    def spread_mask(self) -> Tensor:
        return self.mask.flags.reshape(-1, *[1] * (-1 - self.axis))

    def gated(self, tensor: Tensor) -> Tensor:
        """The other rows may give NaN, which must not reach the gradient of ``tensor``."""
        if not tensor.requires_grad:
            return tensor
        return torch.where(self.spread_mask(), tensor, tensor.detach())

    def shares_mask(self, other: Selection) -> bool:
        ours, theirs = self.mask, other.mask
        if self.axis != other.axis or not _is_open(other):
            return False
        is_same = ours.given is theirs.given and ours.version == theirs.version
        return is_same or ours.flags.equal(theirs.flags)

    def __getattr__(self, name: str) -> Any:
        if name in ("dtype", "device", "ndim", "dim", "requires_grad", "is_floating_point"):
            return getattr(self.rows, name)
        if callable(method := getattr(Tensor, name)):
            return partial(_method(method), self)
        return getattr(self.selected(), name)


def call(func: Any, args: tuple, kwargs: dict) -> Any:
    """``func(*args, **kwargs)``, where a mask gives a `Selection` and an argument may be one."""
    name, result = getattr(func, "__name__", ""), None
    operands = [each for each in (*args, *kwargs.values()) if type(each) is Selection]
    if name == "__getitem__":
        result = _select(*args)
    elif name == "masked_select" and not (operands or kwargs):
        result = _select(*torch.broadcast_tensors(*args))
    elif name == "__setitem__" and _assign(*args):
        return None
    elif operands and all(map(_is_open, operands)):
        if name in _NEUTRAL and args[0] is operands[0] and len(operands) == 1:
            result = _reduce(name, args[0], args[1:], kwargs)
        elif _is_elementwise(name) and "out" not in kwargs and not kwargs.get("inplace"):
            result = _map(func, operands, args, kwargs)
    if result is not None:
        return result
    return func(*_selected(args), **{key: _selected(each) for key, each in kwargs.items()})


def _selected(item: Any) -> Any:
    if type(item) in (list, tuple):
        return type(item)(map(_selected, item))
    return item.selected() if type(item) is Selection else item


def _is_open(item: Selection) -> bool:
    return item._selected is None


def _select(tensor: Any, index: Any) -> Selection | None:
    """For one mask among whole slices."""
    items = list(index) if type(index) is tuple else [index]
    masks = [i for i, item in enumerate(items) if item is not ... and not _is_whole(item)]
    if type(tensor) is Selection or len(masks) != 1:
        return None
    place, mask = masks[0], items[masks[0]]
    if (
        type(mask) is not Tensor
        or mask.dtype is not torch.bool
        or not (mask.dim() and mask.numel())
    ):
        return None
    from_right = any(item is ... for item in items[:place])
    start = tensor.dim() - mask.dim() - len(items[place + 1 :]) if from_right else place
    if tensor.shape[start : start + mask.dim()] != mask.shape or mask.device != tensor.device:
        return None
    rows = tensor.flatten(start, start + mask.dim() - 1).clone()
    copy = RowMask(mask.flatten().clone(), mask, mask._version)
    selection = Selection(rows, copy, start - rows.dim())
    selection.rows = selection.gated(rows)
    return selection


def _is_whole(item: Any) -> bool:
    return type(item) is slice and item == slice(None)


def _is_same_for_all(item: Any, selection: Selection) -> bool:
    """Whether it broadcasts along the selected rows."""
    if type(item) is Selection or isinstance(item, list | tuple):
        return False
    is_tensor = isinstance(item, Tensor)
    return not is_tensor or item.dim() < -selection.axis or item.size(selection.axis) == 1


def _map(func: Callable, operands: list[Selection], args: tuple, kwargs: dict) -> Selection | None:
    first = operands[0]
    others = (each for each in (*args, *kwargs.values()) if type(each) is not Selection)
    if not all(map(first.shares_mask, operands)) or not all(
        _is_same_for_all(each, first) for each in others
    ):
        return None

    def rows(item: Any) -> Any:
        if type(item) is Selection:
            return item.rows
        if isinstance(item, Tensor) and item.requires_grad:
            # With dimensions it would decide the dtype, which a 0-dim tensor does not.
            is_weak = not item.dim() and first.rows.is_floating_point()
            return first.gated(item.to(first.rows.dtype) if is_weak else item)
        return item

    result = func(*map(rows, args), **{key: rows(each) for key, each in kwargs.items()})
    return Selection(result, first.mask, first.axis) if isinstance(result, Tensor) else None


def _assign(target: Any, index: Any, value: Any) -> bool:
    if not isinstance(value, Tensor) or (place := _select(target, index)) is None:
        return False
    if type(value) is Selection and place.shares_mask(value):
        value = value.rows
    elif not _is_same_for_all(value, place):
        return False
    if value.dtype != target.dtype or value.dim() > place.rows.dim():
        return False
    old = target.reshape(place.rows.shape).clone()
    target.copy_(torch.where(place.spread_mask(), value, old).reshape(target.shape))
    return True


def _reduce(name: str, selection: Selection, args: tuple, kwargs: dict) -> Any:
    """Over all dimensions or over one."""
    rows, mask, neutral = selection.rows, selection.spread_mask(), _NEUTRAL[name]
    dims = [*args, *kwargs.values()]
    if kwargs.keys() - {"dim"} or len(dims) > 1 or any(type(dim) is not int for dim in dims):
        return None
    if dims and name in ("max", "min", "median"):  # They give positions too.
        return None
    if dims and (dim := dims[0] % rows.dim() - rows.dim()) != selection.axis:
        axis = selection.axis + (dim > selection.axis)
        return Selection(getattr(rows, name)(dim), selection.mask, axis)
    if name not in ("sum", "prod", "any", "all") and not rows.is_floating_point():
        return None
    if name in _NEED_A_ROW:
        torch._assert_async(mask.any())
    filled = rows.masked_fill(~mask, neutral)
    if name == "median":
        return torch.where((rows.isnan() & mask).any(), math.nan, filled.nanmedian())
    if name not in ("mean", "var", "std"):
        return getattr(filled, name)(*dims)
    count = mask.sum() * (1 if dims else rows.numel() // mask.numel())
    if name == "mean":
        return filled.sum(*dims) / count
    mean = filled.sum(dims or None, keepdim=True) / count
    variance = (filled - mean).masked_fill(~mask, 0).square().sum(*dims) / (count - 1).clamp(min=0)
    return variance if name == "var" else variance.sqrt()


@cache
def _is_elementwise(name: str) -> bool:
    if name in _ELEMENTWISE or name.endswith("_") or not name:
        return name in _ELEMENTWISE
    packet = getattr(torch.ops.aten, name, None)
    overloads = (getattr(packet, each) for each in packet.overloads()) if packet else ()
    return any(torch.Tag.pointwise in overload.tags for overload in overloads)


def _in_place(name: str) -> Callable:
    """``out[mask] += 1`` needs this, and whoever else holds the selection must see it."""

    def method(selection: Selection, other: Any) -> Selection:
        result = call(getattr(Tensor, f"__{name}__"), (selection, other), {})
        if type(result) is Selection:
            selection.rows = result.rows.to(selection.rows.dtype)
        else:
            selection.selected().copy_(result)
        return selection

    return method


def _method(function: Callable) -> Callable:
    return lambda *args, **kwargs: call(function, args, kwargs)


for _name in (
    *_OPERATORS,
    *("__getitem__", "__setitem__", "__len__", "__iter__", "__matmul__", "__rmatmul__"),
    *("__bool__", "__int__", "__float__", "__index__", "__array__", "__format__", "__contains__"),
):
    setattr(Selection, _name, _method(getattr(Tensor, _name)))
for _name in _BINARY:
    setattr(Selection, f"__i{_name}__", _in_place(_name))
