"""Finds the Python state that a function can reach: closures, globals, attributes, containers.

Of a user's object or module, only the attributes that some reachable code mentions by name are
followed. That covers every way that the function might go; `traced` follows the way of one run.
"""

from __future__ import annotations

import contextvars
import dataclasses
import functools
import itertools
import logging
import operator
import pickle
import random
import re
import sys
import threading
import types
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from pyro_devguide.capture.guards import contents, spy
from pyro_devguide.capture.guards.parts import Peephole
from pyro_devguide.capture.guards.watch import (
    MISSING,
    Gauge,
    Slot,
    attribute,
    class_attribute,
    same,
)
from pyro_devguide.capture.record.frames import is_library
from pyro_devguide.capture.record.numbers import CONVERSIONS

_LEAVES = (
    type(None),
    bool,
    int,
    float,
    complex,
    str,
    bytes,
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
_COUNTED: Any = (itertools.count, type(iter([])), type(iter(())), type(iter(range(0))))
_RANDOM = tuple(_GENERATORS)
_FIELD = re.compile(r"\.(\w+)(?=[^{}]*})")  # An attribute in a template of `str.format`.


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
        self.seen: dict[int, Any] = {}
        self._classes: dict[type, set[str]] = {}
        self._mentioned: set[str] = set()
        self._unmentioned: dict[str, list[tuple]] = defaultdict(list)
        self._queue: deque[tuple[Any, str, bool]] = deque()
        self._queue.append((random._inst, "Python's random generator", True))  # type: ignore[attr-defined]
        self._queue.append((np.random.mtrand._rand, "NumPy's random generator", True))
        self.follow(roots)

    def follow(self, roots: Mapping[str, Any]) -> None:
        self._queue.extend((root, name, True) for name, root in roots.items())
        self._drain()

    def hidden_state(self) -> str | None:
        """State that moves at every run, and that no guard can follow."""
        if moved := next((g for g in self.generators if g.changed()), None):
            if isinstance(moved.holder, _COUNTED):
                return f"it advances the iterator {moved.name}"
            return f"it draws random numbers from {moved.name}"
        return self.unseen

    def _drain(self) -> None:
        while self._queue:
            item, name, users = self._queue.popleft()
            if type(item) is str and users and "{" in item:
                self._mention(set(_FIELD.findall(item)))
            if isinstance(item, self._opaque):
                continue
            self.routes[id(item)] += 1
            if id(item) not in self.seen:
                self.seen[id(item)] = item
                self._visit(item, name[-80:], users)

    def _slot(self, read: Callable, holder: Any, key: Any, name: str, users: bool) -> None:
        value = read(holder, key)
        self.watched.append(Slot(read, holder, key, value, name, users))
        self._queue.append((value, name, users))

    def _gauge(self, read: Callable, holder: Any, name: str, users: bool) -> None:
        self.watched.append(Gauge(read, holder, read(holder), name, users))

    def _visit(self, item: Any, name: str, users: bool) -> None:
        if isinstance(item, torch.Tensor):
            self.tensors[id(item)] = name, item
            self._notes_on(item, name)
        elif isinstance(item, _RANDOM):
            state = next(read for kind, read in _GENERATORS.items() if isinstance(item, kind))
            self.generators.append(Gauge(state, item, state(item), name, True))
        elif isinstance(item, types.FunctionType):
            self._function(item)
        elif isinstance(item, types.ModuleType):
            if not is_library(item.__name__):
                self._module(item)
        elif isinstance(item, type):
            self._class(item)
            self._constructor(item)
        elif isinstance(item, weakref.ref):
            self._queue.append((item(), name, users))
        elif isinstance(item, (np.ndarray, *contents.BUFFERS)) or contents.is_table(item):
            self._gauge(contents.contents, item, name, users)
            self._notes_on(item, name)
        elif isinstance(item, contents.WRAPPERS):
            if users and not is_library(getattr(item, "__dict__", {}).get("__module__")):
                self._gauge(contents.Referents, item, name, users)
                self._queue.extend((each, name, users) for each in contents.Referents(item).objects)
        elif isinstance(item, contextvars.ContextVar):
            self._slot(contextvars.ContextVar.get, item, MISSING, name, users)
        elif not (_is_our_record(item) or type(item).__module__ in _COMPILED):
            self._contents(item, name, users)
            self._attributes(item, name)

    def _notes_on(self, data: Any, name: str) -> None:
        """The attributes that a user has put on a tensor, an array or a table."""
        if not hasattr(data, "__dict__"):
            return
        private = "_" if contents.is_table(data) else ("_pyro_", "unconstrained")
        keys = [key for key in vars(data) if not key.startswith(private)]
        if keys or not getattr(data, "requires_grad", False):
            self._namespace(vars(data), keys, name, frozenset())
        if contents.is_table(data) and "_attrs" in vars(data):
            self._when_mentioned("attrs", (dict.get, vars(data), "_attrs", f"{name}.attrs", True))

    def _module(self, module: types.ModuleType) -> None:
        self._namespace(vars(module), vars(module), module.__name__, frozenset())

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
        elif isinstance(item, _COUNTED):
            position = repr if isinstance(item, itertools.count) else operator.length_hint
            self.generators.append(Gauge(position, item, position(item), name, True))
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
        self._class(kind)
        state = getattr(item, "__dict__", None) if kind.__dictoffset__ else None
        if isinstance(state, dict) and state is not item:
            self._instance(item, state, name)
        elif isinstance(item, threading.local):
            self._queue.append((vars(item), name, True))
        for base in (each for each in kind.__mro__ if "__slots__" in vars(each)):
            for key, member in vars(base).items():
                if isinstance(member, types.MemberDescriptorType):
                    users = not is_library(base.__module__)
                    self._when_mentioned(key, (attribute, item, key, f"{name}.{key}", users))

    def _instance(self, item: Any, attributes: dict, name: str) -> None:
        kind: Any = type(item)
        ours = [base for base in kind.__mro__ if not is_library(base.__module__)]
        if ours or isinstance(item, types.SimpleNamespace) or kind.__name__ == "Namespace":
            # An attribute set later may hide one of the class.
            keys = {*attributes, *(k for base in ours for k in vars(base) if k[:2] != "__")}
            self._namespace(attributes, keys, name, library_names(kind))
        else:
            for key in attributes:
                self._slot(dict.get, attributes, key, f"{name}.{key}", False)

    def _namespace(
        self, state: Any, keys: Iterable[str], name: str, inherited: Container[str]
    ) -> None:
        read = class_attribute if isinstance(state, type) else dict.get
        if not isinstance(state, type):
            self._when_mentioned("*", (_size, state, None, f"the attributes of {name}", False))
        for key in list(keys):
            if key in inherited:
                self._slot(read, state, key, f"{name}.{key}", False)
            else:
                self._when_mentioned(key, (read, state, key, f"{name}.{key}", True))

    def _when_mentioned(self, key: str, slot: tuple) -> None:
        if key in self._mentioned or ("*" in self._mentioned and self._is_opened(slot)):
            self._slot(*slot)
        else:
            self._unmentioned[key].append(slot)

    def _mention(self, names: set[str]) -> None:
        is_first_lookup = "*" in names and "*" not in self._mentioned
        self._mentioned |= names
        for key in sorted(self._unmentioned.keys() if is_first_lookup else names, key=str):
            for slot in self._unmentioned.pop(key, ()):
                self._when_mentioned(key, slot)

    def _is_opened(self, slot: tuple) -> bool:
        read, holder, key, *_ = slot
        return self._opens_by_name(holder, read(holder, key))

    def _opens_by_name(self, holder: Any, value: Any) -> bool:
        """Whether code that computes the name of an attribute is taken to read this one."""
        return True

    def _class(self, kind: type) -> None:
        for base in () if kind in self._classes else kind.__mro__:
            if not is_library(base.__module__):
                members = vars(base)
                # Operators call special methods without naming them.
                special = {k for k, v in members.items() if k[:2] == "__" and callable(v)}
                keys = {k for k in members if k[:2] != "__"} | special - _NEVER_IN_A_STEP
                inherited = keys & library_names(kind) | special
                known = self._classes.get(base)  # Those that a subclass has had followed.
                self._classes[base] = inherited | (known or set())
                keys = keys if known is None else keys & inherited - known
                self._namespace(base, sorted(keys), base.__name__, inherited)
                self._queue.extend((members.get(key), key, True) for key in spy.HOOKS)

    def _constructor(self, kind: type) -> None:
        """It is not followed, since it mentions all that an instance has."""

    def _function(self, function: types.FunctionType) -> None:
        users = not is_library(function.__globals__.get("__name__"))
        for key in ("__code__", "__defaults__", "__kwdefaults__")[not users :]:
            self._slot(getattr, function, key, f"{function.__name__}.{key}", users)
        if users or vars(function):
            self._namespace(vars(function), vars(function), function.__name__, frozenset())
        self._body(function, users)

    def _body(self, function: types.FunctionType, users: bool) -> None:
        code = function.__code__
        for key, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if key != "__class__":  # That of `super()` never changes.
                self._slot(attribute, cell, "cell_contents", key, users)
        if not users:
            return
        names = names_in(code)
        for key in sorted(names & function.__globals__.keys()):
            if function.__globals__[key] is not CONVERSIONS.get(key, MISSING):
                self._slot(dict.get, function.__globals__, key, key, True)
        for key in sorted(names & sys.modules.keys()):  # It may be imported inside the function.
            self._queue.append((sys.modules[key], key, True))
        self._mention(names | {"*"} if names & _DYNAMIC_LOOKUPS else names)


def is_scratch(changed: Slot | Gauge) -> bool:
    """Whether a change that a run made is a library's working memory, rebuilt at every call."""
    if changed.users or not isinstance(changed, Slot):
        return False
    old = changed.value
    if isinstance(old, torch.Tensor):
        return not old.is_leaf
    return not (old is MISSING or isinstance(old, _LEAVES) or _is_our_record(old))


_NEVER_IN_A_STEP = {"__init__", "__repr__", "__getstate__", "__setstate__", "__del__", *spy.HOOKS}


class _Same(list):
    """A copy of a container's items, equal to another only if it has the very same ones."""

    def __ne__(self, other: Any) -> bool:
        return not self == other

    def __eq__(self, other: Any) -> bool:
        return len(self) == len(other) and (
            all(map(operator.is_, self, other)) or all(map(same, self, other))
        )


def _size(holder: dict, _: None) -> int:
    return len(holder)


def _label(key: Any) -> str:
    return repr(key) if isinstance(key, str | int) else "..."


def _is_our_record(item: Any) -> bool:
    """Our frozen dataclasses are replaced, never changed, so their thousands of sites can wait."""
    ours = type(item).__module__.startswith("pyro_devguide.")
    return ours and dataclasses.is_dataclass(item) and item.__dataclass_params__.frozen  # type: ignore[union-attr]


def names_in(code: types.CodeType) -> set[str]:
    """The global and attribute names that ``code`` and the functions inside it mention."""
    names: set[str] = set()
    pending = [code]
    while pending:
        code = pending.pop()
        names.update(code.co_names)
        texts = (each for each in code.co_consts if type(each) is str and "{" in each)
        names.update(*map(_FIELD.findall, texts))
        pending += [each for each in code.co_consts if isinstance(each, types.CodeType)]
    return names


@functools.lru_cache(maxsize=256)
def library_names(kind: type) -> frozenset[str]:
    """The attributes that methods inherited from a library may use."""
    names: set[str] = set()
    for base in kind.__mro__:
        if is_library(base.__module__) and base is not object:
            for key, member in vars(base).items():
                function = getattr(member, "fget", None) or getattr(member, "__func__", member)
                names.add(key)
                if isinstance(function, types.FunctionType) and key not in spy.HOOKS:
                    names |= names_in(function.__code__)
    if issubclass(kind, torch.nn.Module):
        names |= vars(torch.nn.Module()).keys()
    return frozenset(names)
