"""Splits a call's arguments into what a graph takes as input and what it must assume."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from numbers import Number
from operator import is_
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any

import torch
from pyro import poutine
from torch import Tensor

from pyro_devguide import _pyro
from pyro_devguide.capture.guards.watch import describe, layout_check
from pyro_devguide.capture.record.numbers import is_number

_BY_VALUE = (type(None), str, bytes, Number, range, torch.dtype, torch.device)
_HANDLERS = {  # They are made of their options alone, and no run changes them.
    poutine.block_messenger.BlockMessenger,
    poutine.condition_messenger.ConditionMessenger,
    poutine.infer_config_messenger.InferConfigMessenger,
    poutine.mask_messenger.MaskMessenger,
    poutine.scale_messenger.ScaleMessenger,
    poutine.uncondition_messenger.UnconditionMessenger,
}


class Arguments:
    """The arguments of one call, taken apart.

    ``tensors`` and ``numbers`` may differ between calls of one ``form``.

    ``objects`` are part of the form by identity, and need guards on their contents.
    """

    _same_layouts: Callable[..., bool] | None = None

    def __init__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.args, self.kwargs = tuple(args), dict(kwargs)
        self.tensors: list[Tensor] = []
        self.numbers: list[Any] = []
        self.objects: list[Any] = []
        self.form: list[Any] = [len(args), *kwargs]
        self._places: dict[int, int] = {}
        self._containers: dict[int, int] = {}
        self._insides: list[Any] = []
        for item in (*args, *kwargs.values()):
            self._add(item)

    def is_repeated(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        """Whether this call can stand for a later one. It is quicker than splitting that."""
        if self._same_layouts is None or len(args) != len(self.args):
            return False
        if (kwargs or self.kwargs) and not (
            list(kwargs) == list(self.kwargs)
            and all(map(is_, kwargs.values(), self.kwargs.values()))
        ):
            return False
        is_same = all(map(is_, args, self.args)) and not any(map(vars, self.tensors))
        return is_same and self._same_layouts(*self.tensors)

    def expect_repeats(self) -> None:
        """Call while the arguments are as they were split."""
        if not self._insides:
            self._same_layouts = layout_check(self.tensors)

    def numbers_unlike(self, others: Sequence[Any]) -> set[int]:
        pairs = enumerate(zip(self.numbers, others, strict=True))
        return {i for i, (new, old) in pairs if new is not old and new != old}

    def _add(self, item: Any) -> None:
        if isinstance(item, Tensor) and not (item.requires_grad and item.is_leaf):
            place = self._places.setdefault(id(item), len(self.tensors))
            if place == len(self.tensors):
                self.tensors.append(item)
                self._add_notes(item)
            self.form.append((place, describe(item)))
        elif is_number(item):
            self.numbers.append(item)
            self.form.append(type(item))
        elif isinstance(item, _BY_VALUE):
            self.form.append((type(item), item))
        elif (contents := _contents(item)) is None:
            self.objects.append(item)
            self.form.append(_identity(item))
        elif id(item) in self._containers and not isinstance(item, tuple | partial):
            self.form.append(self._containers[id(item)])
        else:
            self._containers[id(item)] = len(self.form)
            self._insides.append(contents)
            keyed = isinstance(contents, dict)
            self.form.append((type(item), list(contents) if keyed else len(contents)))
            for each in contents.values() if keyed else contents:
                self._add(each)

    def _add_notes(self, tensor: Tensor) -> None:
        if notes := vars(tensor):
            self._insides.append(notes)
            self.form.append(list(notes))
            for each in notes.values():
                self._add(each)

    def holders(self) -> set[int]:
        """The ids of the containers, whose contents are in the form and so need no guards."""
        return {*self._containers, *map(id, self._insides)}

    @contextmanager
    def standing_in(
        self, tensors: Sequence[Tensor], numbers: Mapping[int, Any], objects: Mapping[int, Any]
    ) -> Iterator[tuple[list, dict]]:
        """The arguments with other tensors, some ``numbers`` by place, and some ``objects`` by id.

        Mutable containers are edited and put back rather than copied, so that whatever the
        model does to them reaches the caller.
        """
        places, seen = iter(range(len(self.numbers))), set()

        def swapped(item: Any) -> Any:
            if id(item) in self._places:
                tensor = tensors[self._places[id(item)]]
                if id(item) not in seen and tensor is not item:
                    seen.add(id(item))
                    vars(tensor).update({key: swapped(each) for key, each in vars(item).items()})
                return tensor
            if is_number(item):
                return numbers.get(next(places), item)
            if id(item) not in self._containers or id(item) in seen:
                return objects.get(id(item), item)
            if isinstance(item, tuple):
                return getattr(item, "_make", type(item))([swapped(each) for each in item])
            if isinstance(item, partial):
                function, args, keywords = map(swapped, _contents(item))
                copy = type(item)(function, *args, **dict(keywords))
                vars(copy).update(vars(item))
                return copy
            seen.add(id(item))
            contents = _contents(item)
            for key in list(contents) if isinstance(contents, dict) else range(len(contents)):
                old, new = contents[key], swapped(contents[key])
                if new is not old:
                    contents[key] = new
                    undo.callback(_put_back, contents, key, new, old)
            return item

        with ExitStack() as undo:
            yield list(map(swapped, self.args)), {k: swapped(v) for k, v in self.kwargs.items()}


def _contents(item: Any) -> Any:
    if isinstance(item, list | tuple | dict):
        return item
    if type(item) is _pyro.BoundPartial:
        return item.func, (), ()
    if type(item) is partial and not vars(item):
        return item.func, item.args, item.keywords
    is_record = type(item) in _HANDLERS or isinstance(item, SimpleNamespace)
    is_record = is_record or dataclasses.is_dataclass(type(item))
    return getattr(item, "__dict__", None) if is_record else None


def _identity(item: Any) -> Any:
    """Equal for functions that are made anew at each step from the very same parts."""
    if type(item) is MethodType:
        return id(item.__func__), id(item.__self__)
    if type(item) is FunctionType and not (vars(item) or item.__defaults__ or item.__kwdefaults__):
        return id(item.__code__), id(item.__globals__), *map(id, item.__closure__ or ())
    return id(item)


def _put_back(contents: Any, key: Any, new: Any, old: Any) -> None:
    present = key in contents if isinstance(contents, dict) else key < len(contents)
    if present and contents[key] is new:
        contents[key] = old
