"""Python numbers that change between steps, and so become inputs of the graph."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from pyro_devguide.capture.guards.watch import WRITERS, Slot, identity
from pyro_devguide.capture.record.numbers import FollowedNumber, dtype_for, is_number
from pyro_devguide.svi.arguments import Arguments

Variable = int | Slot
"""A place among a call's numbers, or a slot that the model can reach."""


def can_vary(watched: object) -> bool:
    """Whether this slot held a number, and now holds another of the same type."""
    if not (isinstance(watched, Slot) and watched.read in WRITERS and is_number(watched.value)):
        return False
    return type(watched.read(watched.holder, watched.key)) is type(watched.value)


class Variables:
    """``tensors`` has one for each of ``variables``, in their order."""

    def __init__(self, variables: Iterable[Variable], call: Arguments, device: torch.device):
        self.variables = list(variables)
        self.places = {each for each in self.variables if isinstance(each, int)}
        self._slots = {identity(each) for each in self.variables if isinstance(each, Slot)}
        dtypes = (dtype_for(_number(each, call), device) for each in self.variables)
        self.tensors = [torch.empty((), dtype=dtype, device=device) for dtype in dtypes]

    def load(self, call: Arguments) -> list[Tensor]:
        pairs = zip(self.variables, self.tensors, strict=True)
        return [tensor.fill_(_number(variable, call)) for variable, tensor in pairs]

    def loosened(self, watched: list) -> list:
        """``watched``, with only the type of each variable left to guard."""
        return [
            w._replace(read=_type_reader(w.read), value=type(w.value))
            if identity(w) in self._slots
            else w
            for w in watched
        ]

    @contextmanager
    def standing_in(self, call: Arguments) -> Iterator[dict[int, FollowedNumber]]:
        """Put followed numbers in the slots for a while, and yield those for the arguments."""
        arguments = {}
        with ExitStack() as undo:
            for variable, tensor in zip(self.variables, self.load(call), strict=True):
                followed = FollowedNumber(_number(variable, call), tensor)
                if isinstance(variable, int):
                    arguments[variable] = followed
                else:
                    write, holder, key = WRITERS[variable.read], variable.holder, variable.key
                    write(holder, key, followed)
                    undo.callback(write, holder, key, followed.number)
            yield arguments


def _number(variable: Variable, call: Arguments) -> Any:
    if isinstance(variable, int):
        return call.numbers[variable]
    return variable.read(variable.holder, variable.key)


def _type_reader(read: Callable) -> Callable:
    return lambda holder, key: type(read(holder, key))
