"""A device and a dtype, and the tensors inside a distribution."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import pyro.distributions
import torch
from torch.distributions import Transform
from torch.distributions.constraints import Constraint
from torch.distributions.transforms import _InverseTransform

T = TypeVar("T")
DISTRIBUTIONS = (torch.distributions.Distribution, pyro.distributions.Distribution)
_HOLDERS = (*DISTRIBUTIONS, Constraint, Transform)


class PlacementError(RuntimeError):
    """Tensors that must meet are in different places."""


class Place(NamedTuple):
    """Where a tensor lives."""

    device: torch.device
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Place:
        return cls(tensor.device, tensor.dtype)

    @classmethod
    def default(cls) -> Place:
        return cls(torch.get_default_device(), torch.get_default_dtype())

    @property
    def working(self) -> Place:
        """Where parameters and linear algebra for this place go: never in half precision."""
        return Place(self.device, torch.float32) if is_half(self.dtype) else self

    def move(self, tensor: torch.Tensor) -> torch.Tensor:
        """Bring a tensor here. Masks and indices keep their dtype."""
        dtype = self.dtype if tensor.is_floating_point() else tensor.dtype
        if tensor.dtype == dtype and tensor.device == self.device:
            return tensor
        if dtype.itemsize < tensor.dtype.itemsize:  # The target device may lack the wider dtype.
            return tensor.to(dtype).to(self.device)
        return tensor.to(self.device).to(dtype)

    def __str__(self) -> str:
        return f"{self.device} {str(self.dtype).removeprefix('torch.')}"


def is_half(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize < 4


def _fields(holder: Any) -> dict[str, Any]:
    if isinstance(holder, Transform) and not isinstance(holder, _InverseTransform):
        return vars(holder) | {"_inv": None}  # Its cached inverse leads back to it.
    return vars(holder)


def tensors_in(holder: Any) -> Iterator[torch.Tensor]:
    """The tensors of a distribution, constraint or transform."""
    if isinstance(holder, torch.Tensor):
        yield holder
    elif isinstance(holder, (list, tuple)):
        for item in holder:
            yield from tensors_in(item)
    elif isinstance(holder, torch.nn.Module):
        yield from holder.parameters()
    elif isinstance(holder, _HOLDERS):
        for item in _fields(holder).values():
            yield from tensors_in(item)


def map_tensors(change: Callable[[torch.Tensor], torch.Tensor], holder: T) -> T:
    """Copy a distribution, constraint, transform or plain container with its tensors changed.

    Whatever holds no changed tensor is returned as it is, so that ``constraints.real`` and its
    like keep their identity. Modules are their owner's to move.
    """
    result: Any = holder
    if isinstance(holder, torch.Tensor):
        result = change(holder)
    elif isinstance(holder, (list, tuple)) and type(holder) in (list, tuple):
        items = [map_tensors(change, item) for item in holder]
        if any(new is not old for new, old in zip(items, holder, strict=True)):
            result = type(holder)(items)
    elif isinstance(holder, dict) and type(holder) in (dict, OrderedDict):
        entries = {key: map_tensors(change, item) for key, item in holder.items()}
        if any(entries[key] is not item for key, item in holder.items()):
            result = type(holder)(entries)
    elif isinstance(holder, _HOLDERS) and not isinstance(holder, torch.nn.Module):
        before = _fields(holder)
        fields = {key: map_tensors(change, item) for key, item in before.items()}
        if any(fields[key] is not item for key, item in before.items()):
            result = object.__new__(type(holder))
            vars(result).update(fields)
    return result
