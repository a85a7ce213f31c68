"""Python numbers that a tape can follow.

A float is a constant on a tape. `FollowedNumber` takes its place in a recording, and mirrors its
arithmetic on a tensor. Code that needs the plain number, such as a hash or ``math.exp``, reads that
tensor, so the recorder knows that the tape holds for this value alone.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyro_devguide.capture.record import frames
from pyro_devguide.placement.promotion import has_float64

_SHORTCUTS = {"is_identically_one"}  # They ask only to spare a multiplication.


def is_number(item: Any) -> bool:
    """Whether ``item`` is of a type that can be followed."""
    return type(item) in (float, int) or issubclass(type(item), np.floating | np.integer)


def dtype_for(number: Any, device: torch.device) -> torch.dtype:
    if isinstance(number, int | np.integer):
        return torch.int64
    return torch.float64 if has_float64(device) else torch.float32


class FollowedNumber:
    """A stand-in for a Python number, which mirrors its arithmetic on a tensor.

    It is no subclass of ``float``, whose value C code would read unseen.
    """

    __slots__ = ("number", "tensor")
    __array_ufunc__ = None  # So that NumPy's scalars defer to the operators below.

    def __init__(self, number: Any, tensor: Tensor) -> None:
        self.number, self.tensor = number, tensor

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # type: ignore[override]
        return type(self.number)  # For `isinstance`.

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return call_with_tensors(func, args, kwargs or {})

    def read(self) -> Any:
        float(self.tensor)
        return self.number

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        getattr(self.number, name)  # An attribute that numbers lack is no reason to read one.
        return getattr(self.read(), name)

    def __bool__(self) -> bool:
        return bool(self.tensor != 0)


def followed(tensor: Tensor) -> FollowedNumber:
    """What ``tensor.item()`` gives."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        number = tensor.item()
    single = tensor.detach().reshape(())
    return FollowedNumber(number, single.to(dtype_for(number, tensor.device), copy=True))


def is_followable(tensor: Any) -> bool:
    is_single = type(tensor) is Tensor and tensor.numel() == 1
    return is_single and tensor.dtype is not torch.bool and not tensor.is_complex()


class _Conversion(type):
    """The class of a stand-in for ``int`` or ``float``, whose own results cannot be followed."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        plain: Any = cls.__base__
        if kwargs or len(args) != 1:
            return plain(*args, **kwargs)
        given = followed(args[0]) if is_followable(args[0]) else args[0]
        if type(given) is not FollowedNumber:
            return plain(given)
        number, tensor = plain(given.number), given.tensor
        return FollowedNumber(number, tensor.to(dtype_for(number, tensor.device)))

    def __instancecheck__(cls, item: Any) -> bool:
        return isinstance(item, cls.__base__)  # type: ignore[arg-type]

    def __subclasscheck__(cls, kind: type) -> bool:
        return issubclass(kind, cls.__base__)  # type: ignore[arg-type]

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.__base__

    def __hash__(cls) -> int:
        return hash(cls.__base__)


CONVERSIONS = {kind.__name__: _Conversion(kind.__name__, (kind,), {}) for kind in (int, float)}


def call_with_tensors(func: Any, args: tuple, kwargs: dict) -> Any:
    def replaced(item: Any) -> Any:
        if type(item) in (list, tuple):
            return type(item)(map(replaced, item))
        if type(item) is _Conversion:
            return item.__base__
        if type(item) is not FollowedNumber:
            return item
        if not item.tensor.is_floating_point():
            return item.tensor.clone()
        # A Python float takes the precision of the tensors that it meets.
        met = (t.dtype for t in args if isinstance(t, Tensor) and t.is_floating_point())
        dtype = kwargs.get("dtype") or next(met, torch.get_default_dtype())
        return item.tensor.to(dtype, copy=True)

    return func(*map(replaced, args), **{key: replaced(item) for key, item in kwargs.items()})


def _mirrored(op: Callable, reflected: bool = False) -> Callable:
    def method(*operands: Any) -> Any:
        operands = operands[::-1] if reflected else operands
        if any(isinstance(each, Tensor) for each in operands):
            return call_with_tensors(op, operands, {})
        if not all(type(each) in (FollowedNumber, bool) or is_number(each) for each in operands):
            return op(*(x.read() if type(x) is FollowedNumber else x for x in operands))
        if op is operator.eq and frames.in_validation(_SHORTCUTS):
            return False
        number = op(*(x.number if type(x) is FollowedNumber else x for x in operands))
        if op is operator.pow and not isinstance(number, float | np.floating):
            return op(*(x.read() if type(x) is FollowedNumber else x for x in operands))
        device = next(x.tensor.device for x in operands if type(x) is FollowedNumber)
        is_flag = isinstance(number, bool | np.bool_)
        dtype = dtype_for(0.0 if is_flag else number, device)
        tensors = (
            x.tensor.to(dtype)
            if type(x) is FollowedNumber
            else torch.tensor(x, dtype=dtype, device=device)
            for x in operands
        )
        return bool(op(*tensors)) if is_flag else FollowedNumber(number, op(*tensors))

    return method


def _reading(function: Callable) -> Callable:
    return lambda self, *args, **kwargs: function(self.read(), *args, **kwargs)


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    setattr(FollowedNumber, f"__{_name}__", _mirrored(getattr(operator, _name)))
    setattr(FollowedNumber, f"__r{_name}__", _mirrored(getattr(operator, _name), reflected=True))
for _name in ("neg", "pos", "abs", "eq", "ne", "lt", "le", "gt", "ge"):
    setattr(FollowedNumber, f"__{_name}__", _mirrored(getattr(operator, _name)))
for _function in (float, int, hash, repr, str, format, round, operator.index, np.array):
    setattr(FollowedNumber, f"__{_function.__name__}__", _reading(_function))
