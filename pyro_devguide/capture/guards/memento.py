"""Remembers all that a function can reach, and puts back for a while what has changed since."""

from __future__ import annotations

import copy
import types
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyro_devguide.capture.guards import contents
from pyro_devguide.capture.guards.reachable import ReachableState
from pyro_devguide.capture.guards.watch import MISSING, Gauge, Slot, attribute, class_attribute

_MOST_COPIED = 2**28  # Bytes. Past that, a change in an array is noticed but cannot be undone.
_PLAIN = (Number, str, bytes, types.NoneType)

Label = tuple[str, int]
"""A name, and how often it had come up before. It stands for a place in another process too."""


class Change(NamedTuple):
    """Something that is not as it was. ``undo`` leaves on an ``ExitStack`` how to do it again."""

    name: str
    holder: Any
    key: Any
    old: Any
    new: Any
    undo: Callable[[ExitStack], None] | None
    is_users: bool = True
    """Whether the user's code can see it, so that it is not a library's working memory."""

    @property
    def is_plain(self) -> bool:
        """Whether it is from one number or text to another."""
        return isinstance(self.old, _PLAIN) and isinstance(self.new, _PLAIN)

    @property
    def is_data(self) -> bool:
        return isinstance(self.old, Tensor | np.ndarray) or contents.is_table(self.old)


class Memento:
    """The state in reach of ``roots``, with a copy of each tensor and array.

    Args:
        run: Is called once. What it changes is working memory or a log, and is not remembered.
        earlier: What `portable` gave for the same roots, in this process or another.
    """

    def __init__(
        self,
        roots: Mapping[str, Any],
        run: Callable[[], object] = bool,
        earlier: Mapping[Label, Any] | None = None,
    ) -> None:
        state, earlier, seen = ReachableState(roots), earlier or {}, Counter[str]()
        run()
        self._room = _MOST_COPIED
        self._slots: dict[Label, Slot] = {}
        self._gauges: dict[Label, tuple[Gauge, Any]] = {}
        self._tensors: dict[Label, tuple[Tensor, int, Tensor | None]] = {}

        def label(name: str) -> Label:
            seen[name] += 1
            return name, seen[name]

        for each in state.watched:
            key = label(each.name)
            if each.changed():
                continue
            if isinstance(each, Slot):
                self._slots[key] = each._replace(value=earlier.get(key, each.value))
            else:
                self._gauges[key] = each, self._copy(each.holder)
        for name, tensor in state.tensors.values():
            key = label(name)
            old = earlier[key].to(tensor.device) if key in earlier else self._copy(tensor)
            self._tensors[key] = tensor, -1 if key in earlier else _version(tensor), old

    def changes(self) -> list[Change]:
        found = [_of_slot(slot) for slot in self._slots.values() if slot.changed()]
        found += [_of_gauge(*pair) for pair in self._gauges.values() if pair[0].changed()]
        tensors = ((name, *rest) for (name, _), rest in self._tensors.items())
        return found + [_of_tensor(*each) for each in tensors if _differs(*each[1:])]

    def portable(self) -> dict[Label, Any]:
        """What a pickle must carry: the numbers and texts, and the tensors that have changed."""
        slots = {
            key: slot.value
            for key, slot in self._slots.items()
            if (slot.users and isinstance(slot.value, _PLAIN))
            or (isinstance(slot.value, Tensor) and slot.changed())
        }
        tensors = self._tensors.items()
        return slots | {
            k: each[2] for k, each in tensors if each[2] is not None and _differs(*each)
        }

    def _copy(self, item: Any) -> Any:
        if isinstance(item, Tensor):
            size = item.nbytes if item.layout is torch.strided else _MOST_COPIED + 1
        elif isinstance(item, np.ndarray) or contents.is_table(item):
            size = contents.size_of(item)
        else:
            return copy.copy(item) if type(item) in (list, set) else None
        if size > self._room:
            return None
        self._room -= size
        return item.detach().clone() if isinstance(item, Tensor) else item.copy()


@contextmanager
def undone(changes: Iterable[Change]) -> Iterator[None]:
    """Within this block those of the changes that can be undone have not happened."""
    with ExitStack() as redo:
        for change in changes:
            if change.undo is not None:
                change.undo(redo)
        yield


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _differs(tensor: Tensor, version: int, old: Tensor | None) -> bool:
    """A write through NumPy leaves no version, and comparing makes the host wait for a GPU."""
    if old is None or (not tensor.is_cpu and version == _version(tensor)):
        return version != _version(tensor)
    if (tensor.shape, tensor.dtype, tensor.device) != (old.shape, old.dtype, old.device):
        return True
    return not (tensor.equal(old) or ((tensor == old) | (tensor.isnan() & old.isnan())).all())


def _of_tensor(name: str, tensor: Tensor, version: int, old: Tensor | None) -> Change:
    def undo(redo: ExitStack) -> None:  # Its own memory may be shared, and is left alone.
        redo.callback(setattr, tensor, "data", tensor.data)
        tensor.data = old  # type: ignore[assignment]

    return Change(name, tensor, None, tensor, tensor, None if old is None else undo)


def _of_slot(slot: Slot) -> Change:
    read, holder, key, old, name, users = slot

    def put(value: Any) -> None:
        if read is not dict.get:
            delattr(holder, key) if value is MISSING else setattr(holder, key, value)
        elif value is MISSING:
            del holder[key]
        else:
            holder[key] = value

    def undo(redo: ExitStack) -> None:
        redo.callback(put, holder.get(key, MISSING) if read is dict.get else read(holder, key))
        put(old)

    is_writable = read in (dict.get, attribute, getattr, class_attribute)
    return Change(name, holder, key, old, read(holder, key), undo if is_writable else None, users)


def _of_gauge(gauge: Gauge, old: Any) -> Change:
    holder = gauge.holder

    def put(value: Any) -> None:
        if isinstance(holder, np.ndarray):
            np.copyto(holder, value)
        elif isinstance(holder, list):
            holder[:] = value
        elif isinstance(holder, set):
            holder.clear()
            holder.update(value)
        else:
            holder._update_inplace(value.copy())  # As pandas' own ``inplace=True`` does.

    def undo(redo: ExitStack) -> None:
        redo.callback(put, holder.copy())
        put(old)

    can_undo = old is not None and not (
        isinstance(old, np.ndarray) and (holder.shape != old.shape or not holder.flags.writeable)
    )
    return Change(gauge.name, holder, None, holder, holder, undo if can_undo else None, gauge.users)
