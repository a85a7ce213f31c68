"""Splits a call's arguments into what a graph takes as input and what it must assume."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from operator import is_
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyro_devguide.capture.guards.watch import describe, layout_check

_BY_VALUE = (type(None), str, bytes, numbers.Number, range, torch.dtype, torch.device)
_FLOATS = (float, np.floating)


class Arguments:
    """``tensors`` and ``floats`` may differ between calls of one ``form``.

    ``objects`` are part of the form by identity, and need guards on their contents.
    """

    _same_layouts: Callable[..., bool] | None = None

    def __init__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.args, self.kwargs = tuple(args), dict(kwargs)
        self.tensors: list[Tensor] = []
        self.floats: list[Any] = []
        self.objects: list[Any] = []
        self.form: list[Any] = [len(args), *kwargs]
        self._places: dict[int, int] = {}
        self._containers: dict[int, int] = {}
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
        return all(map(is_, args, self.args)) and self._same_layouts(*self.tensors)

    def expect_repeats(self) -> None:
        """Call while the arguments are as they were split."""
        if not self._containers:
            self._same_layouts = layout_check(self.tensors)

    def floats_unlike(self, others: Sequence[float]) -> set[int]:
        pairs = enumerate(zip(self.floats, others, strict=True))
        return {i for i, (new, old) in pairs if new is not old and new != old}

    def _add(self, item: Any) -> None:
        if isinstance(item, Tensor) and not (item.requires_grad and item.is_leaf):
            place = self._places.setdefault(id(item), len(self.tensors))
            if place == len(self.tensors):
                self.tensors.append(item)
            self.form.append((place, describe(item)))
        elif isinstance(item, _FLOATS):
            self.floats.append(item)
            self.form.append(float)
        elif isinstance(item, _BY_VALUE):
            self.form.append((type(item), item))
        elif (contents := _contents(item)) is None:
            self.objects.append(item)
            self.form.append(id(item))
        elif id(item) in self._containers and not isinstance(item, tuple):
            self.form.append(self._containers[id(item)])
        else:
            self._containers[id(item)] = len(self.form)
            self.objects.append(type(item))
            keyed = isinstance(contents, dict)
            self.form.append((type(item), list(contents) if keyed else len(contents)))
            for each in contents.values() if keyed else contents:
                self._add(each)

    @contextmanager
    def standing_in(
        self, tensors: Sequence[Tensor], floats: Mapping[int, Tensor]
    ) -> Iterator[tuple[list, dict]]:
        """The arguments, with ``tensors`` for their own and ``floats`` for some numbers.

        Mutable containers are edited and put back rather than copied, so that whatever the
        model does to them reaches the caller.
        """
        float_places, seen = iter(range(len(self.floats))), set()

        def swapped(item: Any) -> Any:
            if id(item) in self._places:
                return tensors[self._places[id(item)]]
            if isinstance(item, _FLOATS):
                return floats.get(next(float_places), item)
            if id(item) not in self._containers or id(item) in seen:
                return item
            if isinstance(item, tuple):
                return getattr(item, "_make", type(item))([swapped(each) for each in item])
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
    is_record = isinstance(item, SimpleNamespace) or dataclasses.is_dataclass(type(item))
    return getattr(item, "__dict__", None) if is_record else None


def _put_back(contents: Any, key: Any, new: Any, old: Any) -> None:
    present = key in contents if isinstance(contents, dict) else key < len(contents)
    if present and contents[key] is new:
        contents[key] = old
