"""Takes Python objects apart into a form and the tensors and numbers in it, and builds others."""

from __future__ import annotations

import enum
import types
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from numbers import Number
from typing import Any

import torch
from torch import Tensor

from pyro_devguide.capture.guards.watch import MISSING
from pyro_devguide.capture.record.numbers import FollowedNumber, is_number

_MOST_PARTS = 10_000
_BY_VALUE = (Number, str, bytes, types.NoneType, torch.Size, torch.dtype, torch.device, range)
_LASTING = (type, types.ModuleType, enum.Enum)
_TENSOR, _NUMBER, _ALIAS, _ATOM, _TUPLE, _LIST, _DICT, _OBJECT = range(8)


class Parts:
    """Some values, with ``leaves`` for their tensors and numbers and a ``form`` for the rest.

    Parameters stay whole, as do the objects for which ``is_shared`` holds. They are among the
    ``atoms``, with whatever else cannot be taken apart. ``opened`` has the objects that were.
    ``copies`` are read in place of the dicts with those ids.
    """

    def __init__(
        self,
        values: Sequence[Any],
        is_shared: Callable[[int], bool],
        copies: Mapping[int, dict] = types.MappingProxyType({}),
    ) -> None:
        self.form: list[tuple] = []
        self.leaves: list[Any] = []
        self.atoms: dict[int, Any] = {}  # By place in the form.
        self.opened: list[Any] = []
        self._count = len(values)
        items, places = list(values), dict[int, int]()
        for place, item in enumerate(items):  # It grows, breadth first.
            kind = type(item)
            children: Sequence[Any] = ()
            if kind is FollowedNumber or is_number(item):
                self.form.append((_NUMBER, item.__class__))
                self.leaves.append(item)
            elif id(item) in places:
                self.form.append((_ALIAS, places[id(item)]))
            elif kind is Tensor and not (item.requires_grad and item.is_leaf) and item.numel():
                children, places[id(item)] = _entries(vars(item)), place
                layout = item.shape, item.dtype, item.device, item.requires_grad
                self.form.append((_TENSOR, layout, len(items), len(children)))
                self.leaves.append(item)
            elif len(items) < _MOST_PARTS and (opened := _open(item, is_shared, copies)):
                how, children = opened
                self.form.append((how, kind, len(items), len(children)))
                self.opened.append(item)
                if how != _TUPLE:
                    places[id(item)] = place
            else:
                self.form.append((_ATOM, kind, item if isinstance(item, _BY_VALUE) else id(item)))
                self.atoms[place] = item
            items += children

    def rebuilt(self, leaves: Sequence[Any]) -> list[Any]:
        """New values of the same form, with other leaves."""
        given, items = iter(leaves), list[Any]()
        for place, (how, kind, *_) in enumerate(self.form):
            if how in (_TENSOR, _NUMBER):
                items.append(next(given))
            elif how in (_LIST, _DICT) or (how, kind) == (_OBJECT, types.SimpleNamespace):
                items.append(kind())
            elif how == _OBJECT:
                items.append(object.__new__(kind))
            else:
                items.append(items[kind] if how == _ALIAS else self.atoms.get(place))
        # Children come after their parents, so each tuple is whole before it is put anywhere.
        for place, (how, kind, *span) in reversed(list(enumerate(self.form))):
            if how in (_NUMBER, _ALIAS, _ATOM):
                continue
            item, children = items[place], items[span[0] : span[0] + span[1]]
            if how == _TUPLE:
                items[place] = tuple.__new__(kind, children)
            elif how == _LIST:
                item += children
            else:
                holder = item if how == _DICT else vars(item)
                holder.update(zip(children[::2], children[1::2], strict=True))
        return items[: self._count]


def is_lasting(atom: Any) -> bool:
    """Whether no run can have put anything of its own into it."""
    is_bare = _is_plain_class(type(atom)) and not (isinstance(atom, Tensor) or vars(atom))
    is_empty = type(atom) is Tensor and not atom.numel()
    return atom is MISSING or is_bare or is_empty or isinstance(atom, _BY_VALUE + _LASTING)


def _open(
    item: Any, is_shared: Callable[[int], bool], copies: Mapping[int, dict]
) -> tuple[int, Sequence[Any]] | None:
    kind = type(item)
    if kind is tuple or (isinstance(item, tuple) and hasattr(kind, "_fields")):
        return _TUPLE, item
    if is_shared(id(item)):
        return None
    if kind is list:
        return _LIST, item
    if kind in (dict, OrderedDict):
        return _DICT, _entries(copies.get(id(item), item))
    if isinstance(item, (Tensor, *_LASTING)) or not _is_plain_class(kind) or not vars(item):
        return None
    return _OBJECT, _entries(copies.get(id(vars(item)), vars(item)))


def _entries(mapping: dict) -> list[Any]:
    return [each for pair in mapping.items() for each in pair]


def _is_plain_class(kind: type) -> bool:
    """Whether its instances hold nothing but their ``__dict__``."""
    is_bare = kind.__basicsize__ == _Bare.__basicsize__ and not kind.__itemsize__
    return kind is types.SimpleNamespace or (is_bare and bool(kind.__dictoffset__))


class _Bare:
    """An object with nothing but a ``__dict__``, to compare sizes with."""
