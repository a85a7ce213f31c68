"""A call's arguments under the names that its model gives them, and the arrays among them."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyro_devguide._pyro import peel
from pyro_devguide.calls import Call, Program, map_arguments
from pyro_devguide.placement.place import is_half

Array = Any
"""A tensor, a NumPy or pandas array, or a list of numbers or texts."""


def named_arguments(model: Program, call: Call) -> dict[str, Any]:
    """If the model has no signature, or is about to refuse the call, positions serve as names."""
    inner = peel(model)[1]
    with suppress(TypeError, ValueError):
        signature = inspect.signature(getattr(inner, "forward", inner))
        return dict(signature.bind_partial(*call[0], **call[1]).arguments)
    return {**{str(place): item for place, item in enumerate(call[0])}, **call[1]}


def arrays_in(model: Program, call: Call) -> dict[str, Array]:
    """The arrays in a call, by names such as ``batch['x']``."""
    return {name: item for name, item in _leaves(model, call).items() if _is_array(item)}


def with_arrays(model: Program, call: Call, change: Callable[[str, Array], Array]) -> Call:
    """A copy of a call, with ``change(name, array)`` in the place of each array."""
    # One array may be two arguments, each with a change of its own.
    call = map_arguments(lambda _, item: item[...] if _has_views(item) else item, call)
    leaves = _leaves(model, call).items()
    # To `deepcopy`, these are the copies that it has made already.
    made = {id(item): change(name, item) if _is_array(item) else item for name, item in leaves}
    return copy.deepcopy(call, made)


def shape_of(array: Array) -> tuple[int, ...]:
    return (len(array),) if isinstance(array, list | tuple) else tuple(array.shape)


def is_sparse(array: Array) -> bool:
    return isinstance(array, Tensor) and array.layout is not torch.strided


def numbers_of(array: Array) -> np.ndarray:
    """A dense array's contents on the host."""
    if not isinstance(array, Tensor):
        return np.asarray(array)
    host = array.detach().cpu()
    return (host.float() if is_half(host.dtype) else host).numpy()


def taken(array: Array, indices: np.ndarray, dim: int) -> Array:
    """Some positions along one dimension, as an array of the same kind."""
    if isinstance(array, Tensor):
        return array.index_select(dim, torch.from_numpy(indices).to(array.device))
    if isinstance(array, list | tuple):
        return type(array)(array[index] for index in indices)
    return array.take(indices, axis=dim)


def _has_views(item: Any) -> bool:
    return isinstance(item, Tensor | np.ndarray) and not is_sparse(item)


def _is_array(item: Any) -> bool:
    if type(item) in (list, tuple):
        return bool(item) and all(isinstance(each, Number | str) for each in item)
    return isinstance(item, Tensor | np.ndarray) or hasattr(type(item), "to_numpy")


def _leaves(model: Program, call: Call) -> dict[str, Any]:
    found: dict[str, Any] = {}
    pending, visited = list(named_arguments(model, call).items())[::-1], set()
    while pending:
        name, item = pending.pop()
        if _is_array(item) or (contents := _contents(item)) is None:
            found[name] = item
        elif id(item) not in visited:  # A node may hold its parent.
            visited.add(id(item))
            pending += [(f"{name}[{key!r}]", each) for key, each in contents.items()][::-1]
    return found


def _contents(item: Any) -> Mapping[Any, Any] | None:
    """What a container or a record of data holds."""
    if isinstance(item, list | tuple):
        return dict(enumerate(item))
    if isinstance(item, Mapping):
        return item
    names = [*getattr(item, "__dict__", ()), *getattr(item, "__dataclass_fields__", ())]
    fields = {} if callable(item) else {name: getattr(item, name, None) for name in names}
    holds_data = any(_is_array(each) or type(each) in (list, dict) for each in fields.values())
    return fields if holds_data and not inspect.ismodule(item) else None
