"""Remembers the Python state that a graph was recorded in, and notices when it changes."""

from __future__ import annotations

import numbers
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from operator import attrgetter, call, is_
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyro_devguide.capture.record.autograd import hooks_of, is_hooked

MISSING = object()
_TENSOR = "the memory, shape or requires_grad of a tensor"
_FEW, _LARGE = 4, 64  # Entries. A larger dict is checked by its version tag, at a constant cost.
MANY_LEAVES = 64  # Of those after them, neither the hooks nor the gradients are watched.
_PLAIN = (numbers.Number, str, bytes, torch.dtype, torch.device, torch.Size)

_requires_grad = attrgetter("requires_grad")

try:
    from torch._C import _is_any_autocast_enabled as is_autocasting
    from torch._C._dynamo.guards import TensorGuards, dict_version
except ImportError:
    TensorGuards = None  # type: ignore[assignment, misc]

    def is_autocasting() -> bool:  # type: ignore[misc]
        return torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")

    def dict_version(_: Any) -> Any:  # type: ignore[misc]
        return object()


class Slot(NamedTuple):
    """A place that holds an object: ``read(holder, key)`` gave ``value``."""

    read: Callable[[Any, Any], Any]
    holder: Any
    key: Any
    value: Any
    name: str
    users: bool  # Whether the user's code, rather than a library's, can see it.

    def changed(self) -> bool:
        return not same(self.now(), self.value)

    def now(self) -> Any:
        return self.read(self.holder, self.key)

    def put(self, value: Any) -> None:
        """Only for a slot that is read in one of the ways of `WRITERS`."""
        if value is not MISSING:
            WRITERS[self.read](self.holder, self.key, value)
        elif self.read is dict.get:
            self.holder.pop(self.key, None)
        elif self.now() is not MISSING:
            delattr(self.holder, self.key)


class Gauge(NamedTuple):
    """A property that is compared by value: ``read(holder)`` gave ``value``."""

    read: Callable[[Any], Any]
    holder: Any
    value: Any
    name: str
    users: bool

    def changed(self) -> bool:
        return self.read(self.holder) != self.value


def attribute(holder: Any, key: str) -> Any:
    try:
        return getattr(holder, key)
    except (AttributeError, ValueError):  # The latter from an empty closure cell.
        return MISSING


def class_attribute(kind: type, key: str) -> Any:
    return vars(kind).get(key, MISSING)


WRITERS: dict[Callable, Callable] = {dict.get: dict.__setitem__, attribute: setattr}
"""How to put another object in a slot, by the way that it is read."""


def identity(watched: Slot | Gauge) -> tuple:
    """Equal for two that watch the same place."""
    return id(watched.holder), watched.key if isinstance(watched, Slot) else None


def same(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if type(first) is not type(second):
        return False
    if type(first) is tuple:
        return len(first) == len(second) and all(map(same, first, second))
    return issubclass(type(first), _PLAIN) and bool(first == second)


def describe(tensor: Tensor) -> tuple:
    """All that a graph assumes about a tensor, other than where its memory is."""
    if tensor.layout is torch.strided:
        return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.requires_grad
    if tensor.layout is torch.sparse_coo:
        parts = tensor._indices(), tensor._values()
        return tensor.shape, tensor.is_coalesced(), tensor.requires_grad, *map(describe, parts)
    return tensor.shape, tensor.layout, describe(tensor.values())


def layout_check(tensors: Sequence[Tensor]) -> Callable[..., bool] | None:
    """A quick test of whether `describe` would say of other tensors what it says of these."""
    plain = all(type(t) is Tensor and t.layout is torch.strided for t in tensors)
    if TensorGuards is None or not plain:
        return None
    return TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def is_transformed() -> bool:
    """Whether torch treats an operator in some way that a graph would not follow."""
    return bool(
        is_autocasting()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


def torch_settings() -> tuple:
    """The global switches that change what a function computes."""
    modes = torch._C._len_torch_function_stack()
    return (
        torch.get_default_dtype(),
        torch.get_default_device() if modes else None,
        torch._C._get_deterministic_algorithms(),  # A CUDA graph keeps its choice of kernels.
    )


def _place(tensor: Tensor) -> tuple:
    return describe(tensor), tensor.data_ptr() if tensor.layout is torch.strided else None


def hook_gauges(leaves: Sequence[Tensor]) -> list[Gauge]:
    """For the first leaves only: with thousands, asking would cost more than the step."""
    name = "the hooks on a parameter"
    reads = (
        (hooks_of if hooks_of(t) == (None, None) else is_hooked, t) for t in leaves[:MANY_LEAVES]
    )
    return [Gauge(read, t, read(t), name, False) for read, t in reads]


class MemoryGuard:
    """Checks that thousands of tensors keep their memory and ``requires_grad``."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.tensors = tensors
        self._expected = self._now()

    def unchanged(self) -> bool:
        return self._now() == self._expected

    def _now(self) -> tuple[list[int], list[bool]]:
        return list(map(Tensor.data_ptr, self.tensors)), list(map(_requires_grad, self.tensors))


class Guards:
    """Checks all slots and gauges in a few C-level loops, since it runs before every step."""

    def __init__(self, watched: Sequence[Slot | Gauge], tensors: Sequence[Tensor]) -> None:
        # Among many, a tensor that kept its address is trusted to have kept its shape.
        brief = len(tensors) > _LARGE
        self.memory = MemoryGuard([t for t in tensors if brief and t.layout is torch.strided])
        closely = (t for t in tensors if not brief or t.layout is not torch.strided)
        watched = [*watched, *(Gauge(_place, t, _place(t), _TENSOR, False) for t in closely)]
        by_holder: dict[int, list[Slot | Gauge]] = {}
        for each in watched:
            # Reordering an OrderedDict leaves its version as it was.
            is_order = isinstance(each, Gauge) and isinstance(each.holder, OrderedDict)
            by_holder.setdefault(id(each if is_order else each.holder), []).append(each)
        single: list[Slot | Gauge] = []
        self._dicts: list[list[Slot | Gauge]] = []
        for group in by_holder.values():
            # A module's globals change at every turn of a script's loop; a library's object rests.
            most = _LARGE if any(each.users for each in group) else _FEW
            if len(group) > most and isinstance(group[0].holder, dict):
                self._dicts.append(group)
            else:
                single += group
        self._slots = [each for each in single if isinstance(each, Slot)]
        self._gauges = [each for each in single if isinstance(each, Gauge)]
        self._versioned = [slots[0].holder for slots in self._dicts]
        self._versions = list(map(dict_version, self._versioned))
        self._slot_columns: list[list] = [[slot[i] for slot in self._slots] for i in range(4)]
        self._gauge_columns: list[list] = [[gauge[i] for gauge in self._gauges] for i in range(3)]

    @property
    def watched(self) -> list[Slot | Gauge]:
        """With ``memory``, all that `broken` looks at."""
        versions = [Gauge(dict_version, each, None, "", False) for each in self._versioned]
        return [*self._slots, *self._gauges, *versions]

    def changed_slots(self) -> list[Slot]:
        slots = chain(self._slots, *self._dicts)
        return [slot for slot in slots if isinstance(slot, Slot) and slot.changed()]

    def broken(self) -> str | None:
        """The name of something that has changed, if anything has."""
        reads, holders, keys, values = self._slot_columns
        if not all(map(is_, map(call, reads, holders, keys), values)):
            if name := _first_change(self._slots):
                return name
            values[:] = map(call, reads, holders, keys)  # Equal, so watch the new objects.
        reads, holders, values = self._gauge_columns
        if list(map(call, reads, holders)) != values:
            return _first_change(self._gauges)
        if (versions := list(map(dict_version, self._versioned))) != self._versions:
            for slots, old, new in zip(self._dicts, self._versions, versions, strict=True):
                if old != new and (name := _first_change(slots)):
                    return name
            self._versions = versions
        return None if self.memory.unchanged() else _TENSOR


def _first_change(watched: Iterable[Slot | Gauge]) -> str | None:
    return next((each.name for each in watched if each.changed()), None)
