"""Moves a Pyro optimiser's state into a graph, and writes it back when other code reads it.

Pyro keeps one torch optimiser for each parameter, with counts and rates as Python numbers.
Updating thousands of those would cost more than the step itself.
"""

from __future__ import annotations

import sys
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from operator import is_
from typing import Any

import torch
from pyro.optim import PyroOptim
from torch import Tensor

from pyro_devguide import _pyro
from pyro_devguide.capture.batch.inputs import Bundle
from pyro_devguide.capture.guards.watch import Gauge, MemoryGuard, Slot
from pyro_devguide.svi.optim.groups import Account, OptimiserSettings, ParameterGroup
from pyro_devguide.svi.optim.rules import RULES

_OUR_REFERENCES = 3  # To an optimiser: Pyro's, a FlatOptim's, and that of `getrefcount`.


class _Loan:
    """Says which graph, if any, has the current state of one ``PyroOptim``."""

    borrower: FlatOptim | None = None

    def recall(self) -> None:
        borrower, self.borrower = self.borrower, None
        if borrower is not None:
            borrower.hand_back()


class _Lent(dict):
    """Stands in for ``PyroOptim.optim_objs`` or an optimiser's dict. Any use ends the loan."""

    pickled_as: tuple = dict, ()

    def __init__(self, items: Mapping, loan: _Loan) -> None:
        super().__init__(items)
        self.loan = loan

    def __reduce_ex__(self, protocol: Any) -> tuple:
        return *self.pickled_as, None, None, iter(self.items())


class _LentState(_Lent):
    """One parameter's state, which ``state_dict()`` hands out as it is."""

    pickled_as = OrderedDict, ()  # Unlike `dict`, a name that `torch.load` accepts by default.


class _LentStates(_Lent):
    """An optimiser's ``state``, which makes a parameter's entry when it is asked for."""

    pickled_as = defaultdict, (dict,)

    def __missing__(self, parameter: Tensor) -> dict:
        return self.setdefault(parameter, {})


def _recalling(name: str) -> Callable:
    plain = getattr(dict, name)

    def method(self: _Lent, *args: Any, **kwargs: Any) -> Any:
        self.loan.recall()
        return plain(self, *args, **kwargs)

    return method


for _name in (
    *("__getitem__", "__setitem__", "__delitem__", "__iter__", "__ior__", "__repr__"),
    *("__len__", "__contains__", "keys"),
    *("get", "items", "values", "clear", "copy", "pop", "popitem", "setdefault", "update"),
):
    setattr(_Lent, _name, _recalling(_name))


def _loan_of(optim: PyroOptim) -> _Loan:
    """That of an earlier graph, if there was one."""
    entries = dict.values(optim.optim_objs)
    states = (_pyro.unscheduled(entry).state for entry in entries)
    lent = (each for each in chain([optim.optim_objs], states) if isinstance(each, _Lent))
    return next((each.loan for each in lent), None) or _Loan()


def _watch(holder: Any, key: Any, kind: type[_Lent], loan: _Loan) -> bool:
    """Make the dict at ``holder[key]`` report its use. Not if someone holds the plain one."""
    unshared: list[dict] = [{}]
    is_plain = type(holder[key]) in (dict, OrderedDict, defaultdict)
    if is_plain and sys.getrefcount(holder[key]) == sys.getrefcount(unshared[0]):
        holder[key] = kind(holder[key], loan)
    return isinstance(holder[key], _Lent) and holder[key].loan is loan


def _watch_all(optimizer: Any, parameter: Tensor, loan: _Loan, is_scheduled: bool) -> bool:
    optimizer.state.setdefault(parameter, {})
    group = is_scheduled or _watch(optimizer.param_groups, 0, _Lent, loan)
    states = _watch(vars(optimizer), "state", _LentStates, loan)
    return _watch(optimizer.state, parameter, _LentState, loan) and group and states


class FlatOptim:
    """The `Update` that a captured step applies."""

    is_scheduled = False

    def __init__(self, optim: PyroOptim, parameters: Sequence[Tensor]) -> None:
        self.optim, self.parameters = optim, parameters
        self._loan = _loan_of(optim)
        if not (self.is_scheduled or isinstance(optim.optim_objs, _Lent)):
            optim.optim_objs = _Lent(optim.optim_objs, self._loan)
        self._lent = optim.optim_objs
        self._loan.recall()
        self._optimizers = {p: _pyro.optimizer_of(p, optim) for p in parameters}
        self._limits = {p: _pyro.clip_args_of(p, optim) for p in parameters}
        alike: dict[OptimiserSettings, list[Tensor]] = defaultdict(list)
        for p in parameters:
            alike[self._settings(p)].append(p)
        rule = RULES[optim.pt_optim_constructor]
        self._groups = [
            ParameterGroup(rule, settings, members, self.is_scheduled)
            for settings, members in alike.items()
        ]
        self.bundles: list[Bundle] = [b for group in self._groups for b in group.bundles]
        self.state = [tensor for group in self._groups for tensor in group.state]
        self._trainable = [p.requires_grad for p in parameters]
        self._all_watched = False
        self._attributes: list[Slot] = []
        self._accounts: dict[Tensor, Account] = {}
        self._borrow()
        self._memory = MemoryGuard(parameters)

    def ready(self) -> bool:
        """Make sure that the graph has the state. False if it can no longer serve."""
        if self.optim.optim_objs is not self._lent:
            return False
        if any(slot.changed() for slot in self._attributes):
            self._loan.recall()
        return (self._loan.borrower is self and self._memory.unchanged()) or self._borrow()

    @property
    def watched(self) -> list[Slot | Gauge]:
        """While these and the parameters stay as they were after `ready`, it need not be called."""
        places = (self.optim, "optim_objs"), (self._loan, "borrower"), (self, "_attributes")
        own = [Slot(getattr, holder, key, None, key, False) for holder, key in places]
        return [*own, *self._attributes]

    def stepped(self) -> None:
        if not self._all_watched:
            self._loan.recall()

    def hand_back(self) -> None:
        for group in self._groups:
            group.store(self._accounts)
        self._attributes, self._accounts = [], {}

    def changes(self, gradients: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
        remaining = iter(gradients)
        return [change for group in self._groups for change in group.changes(remaining)]

    def _settings(self, parameter: Tensor) -> OptimiserSettings:
        optimizer, limits = self._optimizers[parameter], self._limits[parameter]
        return OptimiserSettings.of(parameter, optimizer, limits, self.is_scheduled)

    def _borrow(self) -> bool:
        self._loan.recall()
        found = (_pyro.unscheduled(self._lent.get(p)) for p in self._optimizers)
        if not all(map(is_, found, self._optimizers.values())):
            return False
        if [p.requires_grad for p in self.parameters] != self._trainable:
            return False
        for group in self._groups:
            now, *others = set(map(self._settings, group.parameters))
            if others or now.fixed != group.settings.fixed:
                return False
            if not group.load(now, self._optimizers):
                return False
        for p in self.parameters:
            if p.grad is None:  # As after one of Pyro's steps; momentum then outlives freezing.
                p.grad = torch.zeros_like(p)
        watched = [
            _watch_all(each, p, self._loan, self.is_scheduled)
            for p, each in self._optimizers.items()
        ]
        self._accounts = {
            p: Account(each.param_groups[0], each.state[p]) for p, each in self._optimizers.items()
        }
        # Assigning to an optimiser goes unreported, but only one who holds it can do so.
        self._attributes = [
            Slot(getattr, self._optimizers[p], key, getattr(self._optimizers[p], key), key, False)
            for p in self.parameters
            if not self.is_scheduled and sys.getrefcount(self._optimizers[p]) > _OUR_REFERENCES
            for key in ("state", "param_groups")
        ]
        self._all_watched, self._loan.borrower = all(watched), self
        return True
