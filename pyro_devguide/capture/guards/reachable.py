"""Finds the Python state that a function can reach: closures, globals, attributes, containers.

Of a user's object or module, only the attributes that some reachable code mentions by name are
followed. A training loop may then keep its counters beside the model without forcing a recapture.
"""

from __future__ import annotations

import contextvars
import dataclasses
import functools
import logging
import operator
import pickle
import random
import sys
import threading
import types
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from pyro_devguide.capture.guards import contents
from pyro_devguide.capture.guards.parts import Peephole
from pyro_devguide.capture.guards.watch import (
    MISSING,
    Gauge,
    Guards,
    Slot,
    attribute,
    class_attribute,
    same,
)
from pyro_devguide.capture.record.frames import is_library

_LEAVES = (
    type(None),
    bool,
    int,
    float,
    complex,
    str,
    bytes,
    torch.Tensor,
    logging.Logger,
    Peephole,
)
# Their objects hold code and working memory. Under a recording they run their graph openly.
_COMPILED = ("pyro_devguide.capture.transforms", "pyro_devguide.capture.direct")
_DYNAMIC_LOOKUPS = {"getattr", "hasattr", "vars", "__dict__", "globals", "asdict", "attrgetter"}
_LINKS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__self__", "__func__"),
    types.BuiltinMethodType: ("__self__",),
    types.MethodWrapperType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}
_GENERATORS: dict[Any, Callable[[Any], Any]] = {
    random.SystemRandom: lambda generator: object(),  # It never repeats.
    random.Random: random.Random.getstate,
    np.random.RandomState: lambda generator: pickle.dumps(generator.get_state(legacy=False)),
    np.random.Generator: lambda generator: pickle.dumps(generator.bit_generator.state),
}


class ReachableState:
    """A snapshot of all that ``roots`` can reach. Objects of an ``opaque`` type are not entered.

    ``watched`` must stay the same between steps. ``generators`` may move between steps, but not
    during one. ``unseen`` says why something in reach cannot be watched at all. ``routes`` counts,
    by id, the references that lead to each object. ``tensors`` has each tensor's name, by its id.
    """

    def __init__(self, roots: Mapping[str, Any], opaque: tuple[type, ...] = ()) -> None:
        self.watched: list[Slot | Gauge] = []
        self.generators: list[Gauge] = []
        self.unseen: str | None = None
        self.routes: Counter[int] = Counter()
        self.tensors: dict[int, tuple[str, torch.Tensor]] = {}
        self._opaque = (*_LEAVES, *opaque)
        self._seen: dict[int, Any] = {}
        self._mentioned: set[str] = set()
        self._unmentioned: dict[str, list[tuple]] = defaultdict(list)
        self._queue = deque((root, name, True) for name, root in roots.items())
        self._queue.append((random._inst, "Python's random generator", True))  # type: ignore[attr-defined]
        self._queue.append((np.random.mtrand._rand, "NumPy's random generator", True))
        while self._queue:
            item, name, users = self._queue.popleft()
            if isinstance(item, self._opaque):
                if isinstance(item, torch.Tensor):
                    self.tensors.setdefault(id(item), (name, item))
                continue
            self.routes[id(item)] += 1
            if id(item) not in self._seen:
                self._seen[id(item)] = item
                self._visit(item, name[-80:], users)

    def hidden_state(self) -> str | None:
        """State that moves at every run, and that no guard can follow."""
        if moved := next((g.name for g in self.generators if g.changed()), None):
            return f"it draws random numbers from {moved}"
        return self.unseen

    def _slot(self, read: Callable, holder: Any, key: Any, name: str, users: bool) -> None:
        value = read(holder, key)
        self.watched.append(Slot(read, holder, key, value, name, users))
        self._queue.append((value, name, users))

    def _gauge(self, read: Callable, holder: Any, name: str, users: bool) -> None:
        self.watched.append(Gauge(read, holder, read(holder), name, users))

    def _visit(self, item: Any, name: str, users: bool) -> None:
        for kind, state in _GENERATORS.items():
            if isinstance(item, kind):
                self.generators.append(Gauge(state, item, state(item), name, True))
                return
        if isinstance(item, types.FunctionType):
            self._function(item)
        elif isinstance(item, types.ModuleType):
            if not is_library(item.__name__):
                self._namespace(vars(item), vars(item), item.__name__, frozenset())
        elif isinstance(item, type):
            self._class(item)
        elif isinstance(item, weakref.ref):
            self._queue.append((item(), name, users))
        elif isinstance(item, (np.ndarray, *contents.BUFFERS)) or contents.is_table(item):
            self._gauge(contents.contents, item, name, users)
        elif isinstance(item, contents.WRAPPERS):
            if users and not is_library(getattr(item, "__dict__", {}).get("__module__")):
                self._gauge(contents.Referents, item, name, users)
                self._queue.extend((each, name, users) for each in contents.Referents(item).objects)
        elif isinstance(item, contextvars.ContextVar):
            self._slot(contextvars.ContextVar.get, item, MISSING, name, users)
        elif not (_is_our_record(item) or type(item).__module__ in _COMPILED):
            self._contents(item, name, users)
            self._attributes(item, name)

    def _contents(self, item: Any, name: str, users: bool) -> None:
        if isinstance(item, dict):
            self._gauge(_Same if users and len(item) > 1 else len, item, name, users)
            self._queue.extend((key, name, users) for key in item)
            for key in item:
                self._slot(dict.get, item, key, f"{name}[{_label(key)}]", users)
        elif isinstance(item, set):
            self._gauge(frozenset if item else len, item, name, users)
        elif isinstance(item, list | deque):
            self._gauge(_Same if item else len, item, name, users)
        elif isinstance(item, Iterator) and users and not hasattr(item, "write"):
            self.unseen = f"it may advance the iterator {name}"
        elif users and contents.hides_state(type(item)):  # type: ignore[arg-type]
            self.unseen = f"guards cannot see into {name}, a {type(item).__name__}"
        if isinstance(item, list | deque | set | tuple | frozenset):
            self._queue.extend((each, f"{name}[{i}]", users) for i, each in enumerate(item))
        for kind, links in _LINKS.items():
            if isinstance(item, kind):
                self._queue.extend((getattr(item, link), name, True) for link in links)

    def _attributes(self, item: Any, name: str) -> None:
        kind: Any = type(item)
        self._queue.append((kind, kind.__name__, True))
        state = getattr(item, "__dict__", None) if kind.__dictoffset__ else None
        ours = [base for base in kind.__mro__ if not is_library(base.__module__)]
        if isinstance(state, dict) and state is not item:
            if ours or isinstance(item, types.SimpleNamespace) or kind.__name__ == "Namespace":
                # An attribute set later may hide one of the class.
                keys = {*state, *(k for base in ours for k in vars(base) if k[:2] != "__")}
                self._namespace(state, keys, name, _library_names(kind))
            else:
                for key in state:
                    self._slot(dict.get, state, key, f"{name}.{key}", False)
        elif isinstance(item, threading.local):
            self._queue.append((vars(item), name, True))
        for base in (each for each in kind.__mro__ if "__slots__" in vars(each)):
            for key, member in vars(base).items():
                if isinstance(member, types.MemberDescriptorType):
                    self._when_mentioned(key, (attribute, item, key, f"{name}.{key}", base in ours))

    def _namespace(self, state: Any, keys: Iterable[str], name: str, inherited: frozenset) -> None:
        read = class_attribute if isinstance(state, type) else dict.get
        self._when_mentioned("*", (_size, state, None, f"the attributes of {name}", False))
        for key in list(keys):
            if key in inherited:
                self._slot(read, state, key, f"{name}.{key}", False)
            else:
                self._when_mentioned(key, (read, state, key, f"{name}.{key}", True))

    def _when_mentioned(self, key: str, slot: tuple) -> None:
        if key in self._mentioned or "*" in self._mentioned:
            self._slot(*slot)
        else:
            self._unmentioned[key].append(slot)

    def _class(self, kind: type) -> None:
        for base in kind.__mro__:
            if not is_library(base.__module__):
                # Operators call special methods without naming them.
                special = {k for k, v in vars(base).items() if k[:2] == "__" and callable(v)}
                keys = {k for k in vars(base) if k[:2] != "__"} | special - _NEVER_IN_A_STEP
                inherited = _library_names(kind) | special
                self._namespace(base, keys, base.__name__, inherited)

    def _function(self, function: types.FunctionType) -> None:
        users = not is_library(function.__globals__.get("__name__"))
        code = function.__code__
        for key, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._slot(attribute, cell, "cell_contents", key, users)
        for key in ("__code__", "__defaults__", "__kwdefaults__")[not users :]:
            self._slot(getattr, function, key, f"{function.__name__}.{key}", users)
        self._namespace(vars(function), vars(function), function.__name__, frozenset())
        if not users:
            return
        names = _names(code)
        for key in sorted(names & function.__globals__.keys()):
            self._slot(dict.get, function.__globals__, key, key, True)
        for key in sorted(names & sys.modules.keys()):  # It may be imported inside the function.
            self._queue.append((sys.modules[key], key, True))
        if names & _DYNAMIC_LOOKUPS:
            names |= {"*", *self._unmentioned}
        self._mentioned |= names
        for key in names & self._unmentioned.keys():
            for slot in self._unmentioned.pop(key):
                self._slot(*slot)


def guards_for(
    roots: Mapping[str, Any], run: Callable[[], object], gauge: Callable[[], Any]
) -> tuple[Guards, str | None]:
    """Guards on ``gauge()`` and on what ``roots`` reach, and any side effect of ``run`` there."""
    before = ReachableState(roots)
    run()
    marks = (f"it changes {each.name}" for each in before.watched if each.users and each.changed())
    steady = [each for each in before.watched if not each.changed()]
    guards = Guards([*steady, Gauge(operator.call, gauge, gauge(), "a gauge", False)], [])
    return guards, before.hidden_state() or next(marks, None)


def is_scratch(changed: Slot | Gauge) -> bool:
    """Whether a change that a run made is a library's working memory, rebuilt at every call."""
    if changed.users or not isinstance(changed, Slot):
        return False
    old = changed.value
    if isinstance(old, torch.Tensor):
        return not old.is_leaf
    return not (old is MISSING or isinstance(old, _LEAVES) or _is_our_record(old))


_NEVER_IN_A_STEP = {"__init__", "__repr__", "__getstate__", "__setstate__", "__del__"}


class _Same(list):
    """A copy of a container's items, equal to another only if it has the very same ones."""

    def __ne__(self, other: Any) -> bool:
        return not self == other

    def __eq__(self, other: Any) -> bool:
        return len(self) == len(other) and (
            all(map(operator.is_, self, other)) or all(map(same, self, other))
        )


def _size(holder: Any, _: None) -> int:
    return len(vars(holder) if isinstance(holder, type) else holder)


def _label(key: Any) -> str:
    return repr(key) if isinstance(key, str | int) else "..."


def _is_our_record(item: Any) -> bool:
    """Our frozen dataclasses are replaced, never changed, so their thousands of sites can wait."""
    ours = type(item).__module__.startswith("pyro_devguide.")
    return ours and dataclasses.is_dataclass(item) and item.__dataclass_params__.frozen  # type: ignore[union-attr]


def _names(code: types.CodeType) -> set[str]:
    """The global and attribute names that ``code`` and the functions inside it mention."""
    names: set[str] = set()
    pending = [code]
    while pending:
        code = pending.pop()
        names.update(code.co_names)
        pending += [each for each in code.co_consts if isinstance(each, types.CodeType)]
    return names


@functools.lru_cache(maxsize=256)
def _library_names(kind: type) -> frozenset[str]:
    """The attributes that methods inherited from a library may use."""
    names: set[str] = set()
    for base in kind.__mro__:
        if is_library(base.__module__) and base is not object:
            for key, member in vars(base).items():
                function = getattr(member, "fget", None) or getattr(member, "__func__", member)
                names.add(key)
                if isinstance(function, types.FunctionType):
                    names |= _names(function.__code__)
    if issubclass(kind, torch.nn.Module):
        names |= vars(torch.nn.Module()).keys()
    return frozenset(names)
