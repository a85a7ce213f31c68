"""Finds each operand of a batched operator: in an earlier batch, a pooled input or a tensor."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch

from pyro_devguide.capture.ir import windows
from pyro_devguide.capture.ir.tape import Value, Window

Results = dict[Any, Any]  # Tensors by value, and windows that were cut already.
Reader = Callable[[Results], Any]
SMALLEST_BATCH = 4
_LARGEST_UNBOUND = 4096  # Elements.


class Operands:
    """Builds readers. ``places`` gives the home of a value that has one, and its offset there."""

    def __init__(self, places: dict[Value, tuple[Value, int]], lone: Iterable[Window]) -> None:
        self.places = places
        self._unbound: dict[Window, Reader] = {}
        self._siblings: dict[Window, dict[int, int]] = defaultdict(dict)
        for window in map(self.at_home, lone):
            rows = self._siblings[window._replace(offset=0)]
            rows.setdefault(window.offset, len(rows))

    def at_home(self, window: Window) -> Window:
        if window.value not in self.places:
            return window
        home, start = self.places[window.value]
        detached = home.differentiable and not window.carries_gradient
        return Window(home, window.shape, window.strides, start + window.offset, detached)

    def one(self, window: Window) -> Reader:
        window = self.at_home(window)
        value, family = window.value, window._replace(offset=0)
        if value.constant is not None:
            tensor = _cut(window)(value.constant)
            return lambda results: tensor
        if window == value.whole():
            return lambda results: results[value]
        rows = self._siblings.get(family, {})
        if (
            window.offset in rows
            and len(rows) >= SMALLEST_BATCH
            and window.size <= _LARGEST_UNBOUND
        ):
            # Cut one at a time, each would send back a gradient the size of the whole value.
            if family not in self._unbound:
                stack = _rows(family, list(rows))
                self._unbound[family] = _once((family,), lambda results: stack(results).unbind(0))
            row, unbound = rows[window.offset], self._unbound[family]
            return lambda results: unbound(results)[row]
        cut = _cut(window)
        return _once(window, lambda results: cut(results[value]))

    def stacked(self, members: Sequence[Window], in_order: bool = True) -> Reader:
        """Windows of one shape, along a new first dimension."""
        families: dict[Window | None, list[int]] = defaultdict(list)
        homed = list(map(self.at_home, members))
        for i, window in enumerate(homed):
            fixed = window.value.constant is not None
            families[None if fixed else Window(*window[:3], 0, window.detached)].append(i)

        pieces: list[Reader] = []
        for lone, group in groupby(families.items(), lambda item: len(item[1]) == 1):
            if lone:
                pieces.append(_stack([self.one(members[i]) for _, (i,) in group]))
                continue
            for family, taken in group:
                if family is None:
                    pieces.append(_constants([homed[i] for i in taken]))
                    continue
                if not in_order:
                    taken.sort(key=lambda i: homed[i].offset)
                pieces.append(_rows(family, [homed[i].offset for i in taken]))
        arrival = [i for taken in families.values() for i in taken]
        return _joined(pieces, np.asarray(arrival) if in_order else None, members[0].value.device)

    def concatenated(self, members: Sequence[Window], in_order: bool = True) -> Reader:
        """The elements of windows of any shapes, end to end."""
        if len({window.shape for window in members}) == 1:
            return _flat(self.stacked(members, in_order))
        homed = list(map(self.at_home, members))
        by_home: dict[tuple[Value, bool] | None, list[int]] = defaultdict(list)
        for i, window in enumerate(homed):
            fixed = window.value.constant is not None
            by_home[None if fixed else (window.value, window.detached)].append(i)
        pieces = [
            _flat(self.one(members[taken[0]]))
            if len(taken) == 1
            else _elements([homed[i] for i in taken], in_order)
            for taken in by_home.values()
        ]
        starts = np.cumsum([0, *(window.size for window in members)])
        arrival = [np.arange(starts[i], starts[i + 1]) for taken in by_home.values() for i in taken]
        device = members[0].value.device
        return _joined(pieces, np.concatenate(arrival) if in_order else None, device)


def _elements(members: Sequence[Window], in_order: bool) -> Reader:
    """Windows of one home, or of constants, end to end."""
    if members[0].value.constant is not None:
        tensor = torch.cat([_cut(w)(w.value.constant).reshape(-1) for w in members])
        return lambda results: tensor
    where = np.concatenate([windows.positions(*w[1:4]).ravel() for w in members])
    where = where if in_order else np.sort(where)
    return _rows(members[0]._replace(shape=(), strides=()), where.tolist())


def _cut(window: Window) -> windows.View:
    value = window.value
    view = windows.view(value.shape, value.device, *window[1:4])
    return (lambda tensor: view(tensor.detach())) if window.detached else view


def _rows(family: Window, offsets: Sequence[int]) -> Reader:
    value = family.value
    view = windows.rows(value.shape, value.device, family.shape, family.strides, offsets)
    return lambda results: view(results[value].detach() if family.detached else results[value])


def _constants(members: Sequence[Window]) -> Reader:
    cuts = {window: _cut(window)(window.value.constant) for window in set(members)}
    tensor = torch.stack([cuts[window] for window in members])
    return lambda results: tensor


def _stack(readers: Sequence[Reader]) -> Reader:
    return lambda results: torch.stack([read(results) for read in readers])


def _flat(read: Reader) -> Reader:
    return lambda results: read(results).reshape(-1)


def _joined(pieces: Sequence[Reader], arrival: np.ndarray | None, device: torch.device) -> Reader:
    """Concatenate ``pieces``, whose rows belong at the places ``arrival``."""
    if len(pieces) == 1:
        return pieces[0]
    if arrival is None or (np.diff(arrival) > 0).all():
        return lambda results: torch.cat([read(results) for read in pieces])
    index = torch.from_numpy(np.argsort(arrival)).to(device)
    return lambda results: torch.cat([read(results) for read in pieces]).index_select(0, index)


def _once(key: Any, read: Reader) -> Reader:
    def cached(results: Results) -> Any:
        if key not in results:
            results[key] = read(results)
        return results[key]

    return cached
