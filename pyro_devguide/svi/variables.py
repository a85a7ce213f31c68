"""Python numbers and tensors that are replaced between steps, and so become inputs of the graph."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pyro_devguide.capture.guards.watch import WRITERS, Gauge, Slot, describe, identity
from pyro_devguide.capture.record.numbers import FollowedNumber, dtype_for, is_number
from pyro_devguide.svi.arguments import Arguments

VaryingPlace = int | Slot
"""A place among a call's numbers, or a slot that the model can reach."""


def can_vary(slot: Slot) -> bool:
    """Whether it held a number or plain data, and now holds another of the same kind."""
    kind = _kind(slot.value)
    return slot.read in WRITERS and kind is not None and kind == _kind_in(slot)


class Variables:
    """The numbers and tensors that are replaced between steps, as inputs of a graph.

    ``numbers`` has the tensor that stands for each variable that is a number, by position.
    """

    def __init__(self, variables: Iterable[VaryingPlace], call: Arguments, device: torch.device):
        self.variables = list(variables)
        self.places = {each for each in self.variables if isinstance(each, int)}
        self._slots = {identity(each) for each in self.variables if isinstance(each, Slot)}
        self.numbers = {
            i: torch.empty((), dtype=dtype_for(value, device), device=device)
            for i, value in enumerate(self._values(call))
            if is_number(value)
        }

    def load(self, call: Arguments) -> list[Tensor]:
        """A tensor for each variable, as it is now."""
        values = enumerate(self._values(call))
        return [self.numbers[i].fill_(x) if i in self.numbers else x for i, x in values]

    def loosened(self, watched: list[Slot | Gauge]) -> list[Slot | Gauge]:
        """``watched``, with only the kind of each variable left to guard."""
        return [
            Gauge(_kind_in, w, _kind_in(w), w.name, w.users)
            if isinstance(w, Slot) and identity(w) in self._slots
            else w
            for w in watched
        ]

    @contextmanager
    def standing_in(self, call: Arguments) -> Iterator[tuple[list[Tensor], dict[int, Any]]]:
        """Put stand-ins in the slots for a while. Yields their tensors, and those for arguments."""
        # A tensor that the model also reaches by another way must not be taken for the variable.
        tensors, arguments = [each.detach() for each in self.load(call)], {}
        with ExitStack() as undo:
            for variable, old, tensor in zip(
                self.variables, self._values(call), tensors, strict=True
            ):
                new = FollowedNumber(old, tensor) if is_number(old) else tensor
                if isinstance(variable, int):
                    arguments[variable] = new
                else:
                    write = partial(WRITERS[variable.read], variable.holder, variable.key)
                    write(new)
                    undo.callback(write, old)
            yield tensors, arguments

    def _values(self, call: Arguments) -> list[Any]:
        return [
            call.numbers[each] if isinstance(each, int) else each.read(each.holder, each.key)
            for each in self.variables
        ]


def _kind(value: Any) -> Any:
    if type(value) is Tensor and value.layout is torch.strided and not value.requires_grad:
        return describe(value)
    return type(value) if is_number(value) else None


def _kind_in(slot: Slot) -> Any:
    return _kind(slot.read(slot.holder, slot.key))
