"""Moves a guide's non-parameter state in ``guide.to()``."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import torch

from pyro_devguide.guides.machinery import store
from pyro_devguide.placement.ambient import REQUESTED, Ambient
from pyro_devguide.placement.choice import Request
from pyro_devguide.placement.place import map_tensors

Conversion = Callable[[torch.Tensor], torch.Tensor]
_MODULE_STATE = ("_parameters", "_buffers", "_modules", "_model", "_pending")


def move_attributes(root: torch.nn.Module, change: Conversion) -> None:
    """Move the bounds, masks and indices that ``Module.to`` misses because they are no buffers."""
    for module in store.own_modules(root):
        for name, value in list(vars(module).items()):
            if name not in _MODULE_STATE and not isinstance(value, torch.nn.Parameter):
                vars(module)[name] = map_tensors(change, value)


def request_behind(fn: Conversion) -> Request:
    """Work out the device and dtype behind ``to()``, ``cuda()``, ``double()`` and their like."""
    half, single = (fn(torch.empty(0, dtype=d, device="cpu")) for d in (torch.half, torch.float))
    device = None if single.is_cpu else single.device
    try:
        fn(torch.empty(0, dtype=torch.float, device="meta"))
    except NotImplementedError:  # It tried to copy data out, so it leads to a real device.
        device = single.device
    except RuntimeError:
        pass
    return Request(device, single.dtype if half.dtype == single.dtype else None)


def overridden(ambient: Ambient, asked: Request) -> Ambient:
    """An ambient place with whatever was asked for put in."""
    if asked.device is not None:
        place = ambient.place._replace(device=asked.device)
        ambient = dataclasses.replace(ambient, place=place, device_source=REQUESTED)
    if asked.dtype is not None:
        place = ambient.place._replace(dtype=asked.dtype)
        ambient = dataclasses.replace(ambient, place=place, dtype_source=REQUESTED)
    return ambient
