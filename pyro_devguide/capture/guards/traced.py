"""Finds the Python state that one run of a function really reads, and what it writes.

An object or module is entered only by the attributes that the run asks it for, and a function's
globals and closure only once it is called. So a model may sit beside a trainer, a logger or a whole
library, and none of that is walked or guarded.
"""

from __future__ import annotations

import math
import operator
import sys
import threading
import types
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from pyro_devguide.capture.guards import spy
from pyro_devguide.capture.guards.outside import Outside
from pyro_devguide.capture.guards.reachable import ReachableState, library_names, names_in
from pyro_devguide.capture.guards.watch import (
    MISSING,
    Gauge,
    Guards,
    Slot,
    class_attribute,
    same,
)
from pyro_devguide.capture.record.frames import is_library
from pyro_devguide.placement import evidence

_WHOLE = {"__dict__", "__reduce_ex__", "__reduce__", "__getstate__"}  # Ways to all the attributes.
_WAKES = {  # These hand work to another thread.
    id(each.__code__)
    for each in (threading.Thread.start, threading.Semaphore.acquire, threading.Condition.notify)
}
_LOOKUPS = {"__getattr__", "__setattr__", "__delattr__"}


class _Entered(NamedTuple):
    """An object's ``attributes``, a copy of them from before the run, and those that it touched."""

    name: str
    attributes: dict
    before: dict
    read: set[str]
    written: dict[str, bool]  # Whether by the user's code.


class TracedState(ReachableState):
    """What the code within `tracing` reads of the state that ``roots`` reach.

    The rest is as for `ReachableState`, and is complete once the block has ended. Past
    ``most_visits`` objects and entries, it gives up.
    """

    def __init__(self, opaque: tuple[type, ...] = (), most_visits: float = math.inf) -> None:
        self._visits_left, self.outside = most_visits, Outside()
        super().__init__({}, opaque)
        self._entered: dict[int, _Entered] = {}
        self._uncalled: dict[int, list[types.FunctionType]] = {}  # By the id of their code.
        self._unhooked: set[str] = set()
        self._called: set[int] = set()
        self._read_by: set[tuple[int, int]] = set()  # Objects and code that took their `__dict__`.
        # Where calls cannot be seen, as under a debugger, any function is taken to be called.
        self._sees_calls = not (sys.gettrace() or spy.is_listened_to())
        self._awaits_calls = False
        self._dicts: dict[int, dict] = {}
        self.copies: dict[int, dict] = {}  # Of those, by id, from before the run.

    @contextmanager
    def tracing(self, roots: Mapping[str, Any]) -> Iterator[None]:
        functions = (getattr(root, "__func__", root) for root in roots.values())
        self._called |= {id(f.__code__) for f in functions if type(f) is types.FunctionType}
        with spy.listening(self._touched):
            try:
                with spy.unheard():
                    self.follow(roots)
                yield
            finally:
                self._uncalled.clear()
                self._listen_for_calls()
                self.outside.close()
        self.watched += self.outside.gauges
        for entered in self._entered.values():  # Setting an equal value leaves no other trace.
            for key in entered.written.keys() - entered.read:
                if not (slot := self._place(entered, key, entered.written[key])).changed():
                    self.watched.append(slot)

    def hidden_state(self) -> str | None:
        return super().hidden_state() or self.outside.obstacle

    def read_all_of(self, item: Any) -> None:
        """Within `tracing`, count all the attributes of ``item`` as read."""
        vars(item)

    def overwritten(self) -> list[Slot]:
        """The attributes that were changed without being read first. They are not ``watched``."""
        found = []
        for entered in self._entered.values():
            now, before = entered.attributes, entered.before
            if len(now) == len(before) and all(map(operator.is_, now.values(), before.values())):
                continue
            for key in sorted((now.keys() | before.keys()) - entered.read, key=str):
                if not same(now.get(key, MISSING), before.get(key, MISSING)):
                    found.append(self._place(entered, key, entered.written.get(key, False)))
        return found

    def restore(self, holders: set[int]) -> None:
        """Give the dicts and closures' cells with these ids what they held before the run."""
        for place in holders & self.copies.keys():
            holder, before = self._dicts[place], self.copies[place]
            for key in holder.keys() - before.keys():
                del holder[key]
            holder.update(before)
        for each in self.watched:
            if isinstance(each, Slot) and id(each.holder) in holders and each.changed():
                each.put(each.value)

    def _touched(self, item: Any, key: str, is_write: bool, frame: types.FrameType) -> bool:
        if (entered := self._entered.get(id(item))) is not None and key not in entered.read:
            if is_write:
                entered.written[key] = entered.written.get(key) or _is_users(item, key, frame)
            elif key in _WHOLE:
                self._read_whole(item, entered, key, frame)
            elif entered.attributes.get(key) is entered.before.get(key):
                self._read(item, entered, key, frame)
        if key not in self._mentioned:  # It may be a method.
            self._mention({key})
        if self._queue:
            self._drain()
        return entered is not None and key in entered.read

    def _read_whole(self, item: Any, entered: _Entered, way: str, frame: types.FrameType) -> None:
        if (reading := (id(item), id(frame.f_code))) in self._read_by:
            return
        self._read_by.add(reading)
        if (reader := frame.f_globals.get("__name__", "")) == evidence.__name__:
            return  # It asks only which devices and dtypes there are.
        keys: Any = entered.before
        if reader.partition(".")[0] not in ("torch", "pyro", "pyro_devguide"):
            entered.read.add(way)
            name = f"the attributes of {entered.name}"
            self.watched.append(Gauge(len, entered.attributes, len(entered.before), name, False))
        elif named := [key for key in frame.f_code.co_consts if type(key) is str and key in keys]:
            keys = keys if frame.f_code.co_name in _WHOLE else named  # As a module finds a buffer.
        for key in keys:
            if key in entered.before and key not in entered.read:
                self._read(item, entered, key, frame)

    def _read(self, item: Any, entered: _Entered, key: str, frame: types.FrameType) -> None:
        entered.read.add(key)
        users = _is_users(item, key, frame)
        is_method = key[:1] != "_" and type(getattr(type(item), key, None)) is types.FunctionType
        if (
            key in entered.before or is_method or (users and key[:2] != "__")
        ):  # It may be set later.
            slot = self._place(entered, key, users)
            self.watched.append(slot)
            self._queue.append((slot.value, slot.name, users))
            if users and key not in entered.before and class_attribute(type(item), key) is MISSING:
                self._slot(class_attribute, type(item), key, slot.name, users)

    def _place(self, entered: _Entered, key: str, users: bool) -> Slot:
        name = f"{entered.name}.{key}"
        return Slot(dict.get, entered.attributes, key, entered.before.get(key), name, users)

    def _enter(self, item: Any, attributes: dict, name: str) -> None:
        self._entered[id(item)] = _Entered(name, attributes, self._copy(attributes), set(), {})

    def _copy(self, holder: dict) -> dict:
        self._dicts[id(holder)] = holder
        return self.copies.setdefault(id(holder), dict.copy(holder))

    def _contents(self, item: Any, name: str, users: bool) -> None:
        self._visits_left -= len(item) if isinstance(item, dict | list | tuple | set | deque) else 1
        if self._visits_left < 0:
            self.unseen = self.unseen or (
                f"guarding all that it reads, with {name}, would cost more than the steps so far "
                "(keep data in tensors)"
            )
            return
        if isinstance(item, dict):
            self._copy(item)
        super()._contents(item, name, users)

    def _visit(self, item: Any, name: str, users: bool) -> None:
        if users:
            self.outside.reached(item)
        super()._visit(item, name, users)

    def _body(self, function: types.FunctionType, users: bool) -> None:
        code = id(function.__code__)
        if users and code not in self._called and self._sees_calls:
            self._uncalled.setdefault(code, []).append(function)
            self._listen_for_calls()
        else:
            self._follow_body(function, users)

    def _follow_body(self, function: types.FunctionType, users: bool) -> None:
        names = names_in(code := function.__code__) if users else set()
        self.outside.mentioned(names)
        if "__getattribute__" in names:
            self._unhooked |= (keys := {each for each in code.co_consts if type(each) is str})
            for entered in self._entered.values():
                for key in keys & entered.before.keys():
                    self._slot(dict.get, entered.attributes, key, f"{entered.name}.{key}", True)
        super()._body(function, users)

    def _listen_for_calls(self) -> None:
        """Only while there is one to wait for, since it slows all Python code."""
        if self._awaits_calls != bool(self._uncalled):
            self._awaits_calls = not self._awaits_calls
            sys.settrace(self._on_call if self._awaits_calls else None)

    def _on_call(self, frame: types.FrameType, *_: Any) -> None:
        if (code := id(frame.f_code)) not in self._uncalled and code not in _WAKES:
            return
        self._sees_calls &= code not in _WAKES
        with spy.unheard():
            for called in [code] if self._sees_calls else list(self._uncalled):
                self._called.add(called)
                for function in self._uncalled.pop(called):
                    self._follow_body(function, True)
            self._drain()
        self._listen_for_calls()

    def _module(self, module: types.ModuleType) -> None:
        spy.watch_module(module)
        spy.watch(type(module))
        self._enter(module, vars(module), module.__name__)

    def _instance(self, item: Any, attributes: dict, name: str) -> None:
        if not is_library(type(item).__module__):
            self._gauge(type, item, f"the class of {name}", False)
        # ``object.__getattribute__`` passes the hooks by, so what its callers name counts as read.
        for key in self._unhooked & attributes.keys():
            self._slot(dict.get, attributes, key, f"{name}.{key}", True)
        if spy.watch(type(item)):
            self._enter(item, attributes, name)
        else:
            self._copy(attributes)
            super()._instance(item, attributes, name)

    def _constructor(self, kind: type) -> None:
        bases = [base for base in kind.__mro__ if not is_library(base.__module__)]
        self._queue.extend((vars(base).get("__init__"), base.__name__, True) for base in bases)
        if bases and not issubclass(kind, (type, torch.Tensor)):
            spy.watch(kind)  # For the methods of instances that the run makes.

    def _opens_by_name(self, holder: Any, value: Any) -> bool:
        return not (isinstance(holder, type) and hasattr(type(value), "__get__"))


def _is_users(item: Any, key: str, frame: types.FrameType) -> bool:
    if not is_library(frame.f_globals.get("__name__")) and frame.f_code.co_name not in _LOOKUPS:
        return True
    kind: Any = type(item)
    return not is_library(kind.__module__) and (key == "_buffers" or key not in library_names(kind))


def guards_for(
    roots: Mapping[str, Any], run: Callable[[], object], gauge: Callable[[], Any]
) -> tuple[Guards, str | None]:
    """Guards on ``gauge()`` and on what ``run`` reads from ``roots``, and any side effect there.

    If it returns False it has stopped early, and all that ``roots`` reach is guarded.
    """
    state = TracedState()
    with state.tracing(roots):
        is_whole = run() is not False
    changed = [*(each for each in state.watched if each.changed()), *state.overwritten()]
    marks = (f"it changes {each.name}" for each in changed if each.users)
    watched = state.watched if is_whole else ReachableState(roots).watched
    steady = [each for each in watched if not each.changed()]
    guards = Guards([*steady, Gauge(operator.call, gauge, gauge(), "a gauge", False)], [])
    return guards, state.hidden_state() or next(marks, None)
