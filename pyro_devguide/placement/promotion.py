"""Runs a program in float64, wherever its float32 tensors are kept.

Pickled guides name this module.
"""

from __future__ import annotations

from contextlib import ExitStack
from functools import cache
from typing import Any

import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pyro_devguide._pyro import peel
from pyro_devguide.calls import Program
from pyro_devguide.placement.ambient import default_dtype
from pyro_devguide.placement.evidence import rewrap
from pyro_devguide.placement.place import map_tensors

_LOSSLESS = {  # Besides views. They round nothing, and some need the very tensor.
    *("__get__", "__set__", "__getitem__", "__iter__", "__len__", "size", "dim", "numel"),
    *("stride", "is_floating_point", "register_hook", "data_ptr", "untyped_storage"),
}
_KEEP_STATISTICS = {"batch_norm", "instance_norm"}  # They write to arguments without saying so.


class InFloat64(Messenger):
    """Within this handler, all that would be computed in float32 is computed in float64.

    Sites get float64 distributions and values, so they can be scored outside it too.

    Args:
        dtype: That of the data, in which results are to be handed back.
    """

    def __init__(self, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.dtype = dtype
        self._exits: list[ExitStack] = []

    def __enter__(self) -> Any:
        with ExitStack() as exits:
            exits.enter_context(default_dtype(torch.float64))
            exits.enter_context(_Arithmetic())
            super().__enter__()
            self._exits.append(exits.pop_all())
        return self

    def __exit__(self, *error: Any) -> None:
        with self._exits.pop():
            super().__exit__(*error)

    def _pyro_sample(self, msg: Any) -> None:
        if not site_is_subsample(msg):
            for key in ("fn", "value", "scale"):
                msg[key] = map_tensors(_promoted, msg[key])


def promotion_of(program: Program) -> InFloat64 | None:
    """The handler under which a program runs in float64, if it has one."""
    return next((each for each in peel(program)[0] if isinstance(each, InFloat64)), None)


def unpromoted(program: Program) -> Program:
    handlers, inner = peel(program)
    kept = [each for each in handlers if not isinstance(each, InFloat64)]
    return program if len(kept) == len(handlers) else rewrap(kept, inner)


def has_float64(device: torch.device) -> bool:
    """Apple's GPUs have not."""
    try:
        torch.empty(0, dtype=torch.float64, device=device)
    except TypeError:
        return False
    return True


class _Arithmetic(TorchFunctionMode):
    """Promotes the operands of each function, and passes float32 off as float64.

    So code that takes a dtype or its ``eps`` from the data, as torch's clamps do, gets float64's.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if _is_lossless(name):
            return _replaced(func(*args, **kwargs))
        if name in _KEEP_STATISTICS:
            return _promoted(_in_float32(func, args, kwargs))
        if _is_narrow(kwargs.get("out") if "out" in kwargs or not _writes(name) else args[0]):
            return _in_float32(func, args, kwargs)
        args, kwargs = map_tensors(_promoted, (args, kwargs))
        func = Tensor.double if func is Tensor.float else func
        return func(*map(_replaced, args), **{key: _replaced(v) for key, v in kwargs.items()})


@cache
def _is_lossless(name: str) -> bool:
    if name in _LOSSLESS or name.startswith("_") or name == "to":
        return name in _LOSSLESS
    packet: Any = getattr(torch.ops.aten, name, None) if name else None
    overloads = packet.overloads() if hasattr(packet, "overloads") else ()
    return any(getattr(packet, overload).is_view for overload in overloads)


def _writes(name: str) -> bool:
    return name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))


def _is_narrow(item: Any) -> bool:
    # Its `dtype` may be passed off by another such mode, further out.
    return isinstance(item, Tensor) and item.is_floating_point() and item.itemsize == 4


def _in_float32(func: Any, args: Any, kwargs: Any) -> Any:
    """Call a function that writes to a float32 tensor, as a promoted copy would lose the write."""
    with torch._C.DisableTorchFunction():
        args, kwargs = map_tensors(
            lambda t: t.float() if t.dtype is torch.float64 else t, (args, kwargs)
        )
        return func(*args, **kwargs)


def _promoted(tensor: Tensor) -> Tensor:
    return tensor.double() if _is_narrow(tensor) else tensor


def _replaced(item: Any) -> Any:
    return torch.float64 if item is torch.float32 else item
