"""Lends a Pyro optimiser's state to a graph, and hands it back when anyone else looks.

Pyro keeps one torch optimiser for each parameter, with counts and rates as Python numbers.
Updating thousands of those would cost more than the step itself.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import pyro
import torch
from pyro.optim import PyroOptim
from torch import Tensor

from ..capture.guards import dict_version
from ..capture.inputs import Bundle
from .cohort import Cohort, Settings
from .rules import RULES

_requires_grad = attrgetter("requires_grad")


class _Lent(dict):
    """Stands in for ``PyroOptim.optim_objs``. Any use of it recalls the state from the graph."""

    borrower: FlatOptim | None = None

    def recall(self, *_: Any) -> None:
        borrower, self.borrower = self.borrower, None
        if borrower is not None:
            borrower.hand_back()

    def __reduce_ex__(self, protocol: Any) -> tuple:
        return dict, (), None, None, iter(self.items())


def _recalling(name: str) -> Callable:
    def method(self: _Lent, *args: Any, **kwargs: Any) -> Any:
        self.recall()
        return getattr(dict, name)(self, *args, **kwargs)

    return method


for _name in (
    *("__getitem__", "__setitem__", "__delitem__", "__iter__", "get", "items", "values"),
    *("clear", "copy", "pop", "popitem", "setdefault", "update"),
):
    setattr(_Lent, _name, _recalling(_name))


def flattened(optim: PyroOptim, parameters: Sequence[Tensor]) -> FlatOptim | None:
    """``optim`` as a formula for a graph; None if it has to run as it is."""
    if type(optim) is not PyroOptim or optim.pt_optim_constructor not in RULES or not parameters:
        return None
    if not isinstance(optim.optim_objs, _Lent):
        optim.optim_objs = _Lent(optim.optim_objs)
    for parameter in parameters:
        optimizer = _optimizer_of(parameter, optim)
        (group,) = optimizer.param_groups
        numbers = (group["lr"], *group.get("betas", ()))
        if parameter.is_complex() or any(isinstance(number, Tensor) for number in numbers):
            return None
        if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
            return None
    return FlatOptim(optim, parameters)


def _optimizer_of(parameter: Tensor, optim: PyroOptim) -> Any:
    """Set up a new parameter as ``optim`` would in its first step."""
    if parameter not in optim.optim_objs:
        optimizer = optim.optim_objs[parameter] = optim._get_optim(parameter)
        optim.grad_clip[parameter] = optim._get_grad_clip(parameter)  # type: ignore[arg-type]
        name = pyro.get_param_store().param_name(parameter)
        if (saved := optim._state_waiting_to_be_consumed.pop(name, None)) is not None:
            optimizer.load_state_dict(saved)
    return optim.optim_objs[parameter]


class FlatOptim:
    """The `Update` that a captured step applies."""

    def __init__(self, optim: PyroOptim, parameters: Sequence[Tensor]) -> None:
        self.optim, self.parameters = optim, parameters
        self._lent: _Lent = optim.optim_objs  # type: ignore[assignment]
        self._optimizers = {p: self._lent[p] for p in parameters}
        self._limits = {p: optim._get_grad_clip_args(p) or {} for p in parameters}  # type: ignore[arg-type]
        alike: dict[Settings, list[Tensor]] = defaultdict(list)
        for p, optimizer in self._optimizers.items():
            alike[Settings.of(p, optimizer, self._limits[p])].append(p)
            if self._lent.recall not in optimizer._optimizer_state_dict_pre_hooks.values():
                optimizer.register_state_dict_pre_hook(self._lent.recall)
                optimizer.register_load_state_dict_pre_hook(self._lent.recall)
        rule = RULES[optim.pt_optim_constructor]
        self._cohorts = [Cohort(rule, settings, members) for settings, members in alike.items()]
        self.bundles: list[Bundle] = [b for cohort in self._cohorts for b in cohort.bundles]
        self.state = [tensor for cohort in self._cohorts for tensor in cohort.state]
        self._trainable = list(map(_requires_grad, parameters))
        self._addresses: list[int] = []
        self._decaying = [cohort for cohort in self._cohorts if cohort.decay != 1]
        self._groups_of: dict[Cohort, list[dict]] = {}
        self._groups: list[dict] = []
        self._versions: list[Any] = []
        self.ready()

    def ready(self) -> bool:
        """Make sure that the graph has the state. False if it can no longer serve."""
        if self.optim.optim_objs is not self._lent:
            return False
        if list(map(_requires_grad, self.parameters)) != self._trainable:
            return False
        return (
            self._lent.borrower is self
            and list(map(Tensor.data_ptr, self.parameters)) == self._addresses
            and list(map(dict_version, self._groups)) == self._versions
        ) or self._borrow()

    def show_decay(self) -> None:
        """After a step, update the rates that decay: a caller may hold a group and scale one."""
        for cohort in self._decaying:
            rate = cohort.shown_rate = cohort.shown_rate * cohort.decay
            for group in self._groups_of[cohort]:
                group["lr"] = rate
        if self._decaying:
            self._versions = list(map(dict_version, self._groups))

    def hand_back(self) -> None:
        for cohort in self._cohorts:
            cohort.store(self._optimizers)

    def changes(self, gradients: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
        remaining = iter(gradients)
        return [change for cohort in self._cohorts for change in cohort.changes(remaining)]

    def _borrow(self) -> bool:
        self._lent.recall()
        if any(dict.get(self._lent, p) is not known for p, known in self._optimizers.items()):
            return False
        for cohort in self._cohorts:
            now, *others = {
                Settings.of(p, self._optimizers[p], self._limits[p]) for p in cohort.parameters
            }
            if (
                others
                or now.fixed != cohort.settings.fixed
                or not cohort.load(now, self._optimizers)
            ):
                return False
        for p in self.parameters:
            if p.grad is None:  # As after one of Pyro's steps; momentum then outlives freezing.
                p.grad = torch.zeros_like(p)
        self._addresses = list(map(Tensor.data_ptr, self.parameters))
        self._groups_of = {
            cohort: [self._optimizers[p].param_groups[0] for p in cohort.parameters]
            for cohort in self._cohorts
        }
        self._groups = [group for groups in self._groups_of.values() for group in groups]
        self._versions = list(map(dict_version, self._groups))
        self._lent.borrower = self
        return True
