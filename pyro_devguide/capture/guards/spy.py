"""Reports, for a while, each attribute that is read or set on the instances of chosen classes.

A class gets a ``__getattribute__`` and a ``__setattr__`` that report and then do what its own did.
That sees ``getattr``, ``str.format`` and C code as well as a plain dot.
"""

from __future__ import annotations

import sys
import threading
import types
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from pyro_devguide.threads import exclusively

HOOKS = ("__getattribute__", "__setattr__")

Listener = Callable[[Any, str, bool, types.FrameType], bool]
"""Is given the object, the attribute, whether it is being set, and the frame that asks.

It returns True if it keeps the object alive, and need not hear of that attribute again.
"""

_listeners: list[Listener] = []
_hooked: set[type] = set()
_settled: set[tuple[int, str]] = set()
_undo = ExitStack()
_turn = threading.RLock()  # A model may read in threads of its own.
_busy = False  # A listener's own reads are not reported.


class _Module(types.ModuleType):
    """A class for modules that, unlike their own, can be given hooks."""


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Classes are as they were once the outermost such block has ended."""
    with exclusively():
        _listeners.append(listener)
        _settled.clear()
        try:
            yield
        finally:
            _listeners.pop()
            _settled.clear()
            if not _listeners:
                _hooked.clear()
                _undo.close()


def is_listened_to() -> bool:
    return bool(_listeners)


@contextmanager
def unheard() -> Iterator[None]:
    global _busy
    with _turn:
        was, _busy = _busy, True
        try:
            yield
        finally:
            _busy = was


def watch_module(module: types.ModuleType) -> None:
    if type(module) is types.ModuleType:
        module.__class__ = _Module
        _undo.callback(setattr, module, "__class__", types.ModuleType)


def watch(kind: type) -> bool:
    """Have the instances of a class report. False if it is written in C, and so cannot."""
    if kind not in _hooked:
        for name in HOOKS:
            own = vars(kind).get(name)
            try:
                type.__setattr__(kind, name, _hook(kind, name, own))
            except TypeError:
                return False
            if own is None:
                _undo.callback(type.__delattr__, kind, name)
            else:
                _undo.callback(type.__setattr__, kind, name, own)
        _hooked.add(kind)
    return True


def _hook(kind: Any, name: str, own: Callable | None) -> Callable:
    is_write = name == "__setattr__"
    # Naming the method is quicker than `super`, and the same unless a subclass inherits the hook.
    plain = own or getattr(kind, name)

    def hook(item: Any, key: str, *value: Any) -> Any:
        if (id(item), key) not in _settled:
            _report(item, key, is_write, sys._getframe(1))
        if own or type(item) is kind:
            return plain(item, key, *value)
        return getattr(super(kind, item), name)(key, *value)

    return hook


def _report(item: Any, key: str, is_write: bool, frame: types.FrameType) -> None:
    global _busy
    with _turn:
        if _busy or frame.f_globals is globals():  # A subclass's hook has reported it.
            return
        _busy, is_settled = True, True
        try:
            for listener in _listeners:
                is_settled &= listener(item, key, is_write, frame)
        finally:
            _busy = False
        if is_settled:
            _settled.add((id(item), key))
