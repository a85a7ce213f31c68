"""Gives our classes to code that imports Pyro's."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from types import ModuleType
from typing import Any

import pyro.infer
import pyro.infer.autoguide

from pyro_devguide import infer

_PAIRS = [
    (getattr(theirs, name), getattr(ours, name))
    for theirs, ours in ((pyro.infer, infer), (pyro.infer.autoguide, infer.autoguide))
    for name in theirs.__all__
    if getattr(theirs, name) is not getattr(ours, name)
]


@contextmanager
def patched() -> Iterator[None]:
    """Within this block, Pyro's ``SVI``, ELBOs, guides, ``Predictive`` and samplers are ours.

    That holds for ``pyro.infer``, and for every module that took them from there, such as
    ``pyro.contrib.forecast``. It is undone on exit, also in modules imported meanwhile. It holds
    for all threads. Objects made in the block, and subclasses defined in it, stay ours.
    ``isinstance`` and ``issubclass`` answer as they would without it.

    Examples:
        >>> with dg.patched():
        ...     pyro.infer.SVI is dg.SVI
        True
        >>> pyro.infer.SVI is dg.SVI
        False
    """
    if pyro.infer.SVI is infer.SVI:  # An outer block will undo it.
        yield
        return
    forth, back = ({id(pair[i]): pair[1 - i] for pair in _PAIRS} for i in (0, 1))
    known = _modules()
    changed = _swap(known, forth)
    metaclasses = {ours: ours.__class__ for _, ours in _PAIRS}
    for ours, metaclass in metaclasses.items():
        ours.__class__ = _answering_as_pyros(metaclass)
    try:
        yield
    finally:
        for ours, metaclass in metaclasses.items():
            ours.__class__ = metaclass
        for namespace, name in changed:
            if id(namespace.get(name)) in back:
                namespace[name] = back[id(namespace[name])]
        _swap([each for each in _modules() - known if not _names_us(each)], back)


@cache
def _answering_as_pyros(metaclass: Any) -> type:
    """A library may still make Pyro's own class, as from a default argument, and ask what it is."""
    twins = {ours: theirs for theirs, ours in _PAIRS}

    def asked_about(kind: type) -> type | None:
        asker = sys._getframe(2).f_globals.get("__name__", "")
        return None if asker.partition(".")[0] in ("pyro_devguide", "abc") else twins.get(kind)

    class Answering(metaclass):
        """A metaclass whose classes answer for the ones that they replace."""

        def __instancecheck__(cls, item: Any) -> bool:
            twin = asked_about(cls)
            return isinstance(item, twin) if twin else super().__instancecheck__(item)

        def __subclasscheck__(cls, kind: type) -> bool:
            twin = asked_about(cls)
            return issubclass(kind, twin) if twin else super().__subclasscheck__(kind)

    return Answering


def _swap(modules: Iterable[ModuleType], swaps: dict[int, Any]) -> list[tuple[dict, str]]:
    found = [
        (vars(m), name) for m in modules for name, v in list(vars(m).items()) if id(v) in swaps
    ]
    for namespace, name in found:
        namespace[name] = swaps[id(namespace[name])]
    return found


def _modules() -> set[ModuleType]:
    loaded = list(sys.modules.items())
    return {m for name, m in loaded if issubclass(type(m), ModuleType) and not _implements(name)}


def _names_us(module: ModuleType) -> bool:
    """Whether it may have taken our classes from us, and so must keep them."""
    if {id(ours) for _, ours in _PAIRS}.isdisjoint(map(id, vars(module).values())):
        return False
    try:
        return "pyro_devguide" in inspect.getsource(module)
    except (OSError, TypeError):  # It has no source.
        return False


def _implements(module: str) -> bool:
    is_offered = module == "pyro.infer.autoguide" or module.startswith("pyro.infer.mcmc")
    inside_pyros = module.startswith("pyro.infer.") and not is_offered
    return inside_pyros or module.partition(".")[0] == "pyro_devguide"
