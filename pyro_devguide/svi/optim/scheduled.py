"""A Pyro scheduler's optimisers inside a graph, which takes up their rates before each step.

The schedulers themselves run as they are, whenever the user steps them.
"""

from __future__ import annotations

from collections.abc import Sequence
from operator import attrgetter, is_
from typing import Any

from pyro.optim import PyroLRScheduler, PyroOptim
from torch import Tensor

from pyro_devguide import _pyro
from pyro_devguide.capture.guards.watch import Gauge, Slot
from pyro_devguide.svi.optim.flat import FlatOptim
from pyro_devguide.svi.optim.rules import RULES

_state = attrgetter("state")


def flattened(optim: PyroOptim, parameters: Sequence[Tensor]) -> FlatOptim | None:
    """``optim`` as a formula for a graph; None if it has to run as it is."""
    kind = {PyroOptim: FlatOptim, PyroLRScheduler: ScheduledOptim}.get(type(optim))
    if kind is None or optim.pt_optim_constructor not in RULES or not parameters:
        return None
    for parameter in parameters:
        optimizer = _pyro.optimizer_of(parameter, optim)
        (options,) = optimizer.param_groups
        numbers = (options["lr"], *options.get("betas", ()))
        if parameter.is_complex() or any(isinstance(number, Tensor) for number in numbers):
            return None
        if any(getattr(optimizer, f"_optimizer_step_{when}_hooks", ()) for when in ("pre", "post")):
            return None
        if not RULES[optim.pt_optim_constructor].serves(parameter, options):
            return None
    return kind(optim, parameters)


class ScheduledOptim(FlatOptim):
    """Schedulers write to the settings at every turn, so those are polled instead of lent."""

    is_scheduled = True

    def __init__(self, optim: PyroOptim, parameters: Sequence[Tensor]) -> None:
        self._schedulers = list(optim.optim_objs.values())
        super().__init__(optim, parameters)
        self._members = [[self._optimizers[p] for p in g.parameters] for g in self._groups]
        for optimizer in self._optimizers.values():
            optimizer._opt_called = True  # Or torch warns that the scheduler came first.

    def ready(self) -> bool:
        optimizers = self._optimizers.values()
        is_whole = all(map(is_, map(_state, optimizers), self._states))
        if not is_whole or list(self.optim.optim_objs.values()) != self._schedulers:
            self._loan.recall()
            self._schedulers = list(self.optim.optim_objs.values())
        if not super().ready():
            return False
        for group, (first, *others) in zip(self._groups, self._members, strict=True):
            options = _options(first)
            if any(_options(other) != options for other in others) or not group.take_up(options):
                return False
        return True

    @property
    def watched(self) -> list[Slot | Gauge]:
        return [Gauge(ScheduledOptim.ready, self, True, "a scheduler", False)]

    def stepped(self) -> None:
        for group, members in zip(self._groups, self._members, strict=True):
            for optimizer in members if group.decay != 1 else ():
                optimizer.param_groups[0]["lr"] *= group.decay
        super().stepped()

    def _borrow(self) -> bool:
        is_borrowed = super()._borrow()
        self._states = list(map(_state, self._optimizers.values()))
        return is_borrowed


def _options(optimizer: Any) -> dict:
    return {**optimizer.param_groups[0], "params": None}
