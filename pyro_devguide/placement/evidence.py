"""Find the tensors that a model can reach, without running it."""

from __future__ import annotations

import dataclasses
import functools
import types
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import torch
from pyro.poutine.messenger import Messenger

from pyro_devguide._pyro import BoundPartial
from pyro_devguide.placement.place import DISTRIBUTIONS, Place

# The search runs at every step of a hand-written guide, so its cost is bounded.
_ITEMS_PER_CONTAINER = 64
_OBJECTS = 1000
_LEAVES = (
    torch.Tensor,
    *DISTRIBUTIONS,
    str,
    bytes,
    int,
    float,
    type,
    types.ModuleType,
    types.NoneType,
    range,
)


class SelfPlaced:
    """A guide that places itself. Once it has run, the model follows its ``_ambient``."""

    _ambient: Any = None


@dataclass
class Evidence:
    """The places of the tensors found, the priors built ahead of the call, and our guides."""

    parameters: set[Place] = field(default_factory=set)
    data: set[Place] = field(default_factory=set)
    priors: list[Any] = field(default_factory=list)
    guides: list[SelfPlaced] = field(default_factory=list)

    def add(self, tensor: torch.Tensor) -> None:
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        (self.parameters if is_parameter else self.data).add(Place.of(tensor))


def rewrap(handlers: Sequence[Messenger], inner: Any) -> Any:
    """The inverse of `peel`."""
    for handler in reversed(handlers):
        inner = Messenger.__call__(handler, inner)
    return inner


def signature(args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
    """The shapes and plain values among a call's arguments: all that Python code sees of them."""
    return tuple(
        tuple(map(int, item.shape)) if isinstance(item, torch.Tensor) else item
        for item in _walk([*args, *(kwargs[name] for name in sorted(kwargs))])
        if isinstance(item, (torch.Tensor, int, float, str, types.NoneType))
    )


def search(*roots: Any) -> Evidence:
    """Look through containers, objects, modules, partials, closures and the globals in use."""
    evidence = Evidence()
    for item in _walk(roots):
        if isinstance(item, torch.Tensor):
            evidence.add(item)
        elif isinstance(item, DISTRIBUTIONS):
            evidence.priors.append(item)
        elif isinstance(item, SelfPlaced):
            evidence.guides.append(item)
    return evidence


def _walk(roots: Iterable[Any]) -> Iterator[Any]:
    seen: dict[int, Any] = {}  # Holding each object keeps its identity from being reused.
    queue = deque(roots)
    while queue and len(seen) < _OBJECTS:
        item = queue.popleft()
        if isinstance(item, _LEAVES):
            yield item
        elif id(item) not in seen:
            seen[id(item)] = item
            yield item
            queue.extend(_contents(item))


def _contents(item: Any) -> Iterable[Any]:
    if isinstance(item, (dict, types.MappingProxyType)):
        return islice(item.values(), _ITEMS_PER_CONTAINER)
    if isinstance(item, (list, tuple)):
        return item[:_ITEMS_PER_CONTAINER]
    if isinstance(item, BoundPartial):
        return [item.func]
    if isinstance(item, functools.partial):
        return [item.func, item.args, item.keywords]
    if isinstance(item, types.MethodType):
        return [item.__self__, item.__func__]
    if isinstance(item, types.FunctionType):
        return _reached_by(item)
    if isinstance(item, Messenger) and not isinstance(item, torch.nn.Module):
        return [getattr(item, "data", None)]  # What ``poutine.condition`` observes.
    if dataclasses.is_dataclass(item) and not hasattr(item, "__dict__"):
        return [getattr(item, entry.name, None) for entry in dataclasses.fields(item)]
    fields: Mapping[str, Any] = getattr(item, "__dict__", {})
    if isinstance(item, torch.nn.Module):
        names = ("_parameters", "_buffers", "_modules", "_pyro_samples", "_model")
        public = [value for name, value in fields.items() if not name.startswith("_")]
        return [*filter(None, map(fields.get, names)), *public]
    return islice(fields.values(), _ITEMS_PER_CONTAINER)


def _reached_by(fn: types.FunctionType) -> list[Any]:
    reached = [fn.__defaults__, fn.__kwdefaults__]
    for cell in fn.__closure__ or ():
        try:
            reached.append(cell.cell_contents)
        except ValueError:  # The variable has no value yet.
            continue
    for value in map(fn.__globals__.get, fn.__code__.co_names):
        # Helpers from the model's own file count; a library's functions do not.
        if not isinstance(value, types.FunctionType) or value.__globals__ is fn.__globals__:
            reached.append(value)
    return reached
