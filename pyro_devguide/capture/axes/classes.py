"""Axes, the tensors' dimensions that lie along them, and the classes of axes that are one."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Mapping
from typing import NamedTuple

Axis = Hashable

Dim = tuple[tuple[int, Axis], ...]
"""The size and axis of each part of a dimension, the slowest first. A flattened one has several,
and one that is broadcast or of size one has none."""

Picks = Mapping[Axis, tuple[int, int]]
"""The lowest and highest of the positions on each axis that were singled out, as by ``x[i]``."""


class Reading(NamedTuple):
    """What is known of one tensor."""

    shape: tuple[int, ...]
    dims: list[Dim]
    picks: Picks
    sources: frozenset[str]
    """The names of all that it was computed from."""
    is_range: bool
    """Whether it counts upwards by construction, so that as an index it keeps the order."""


class AxisClasses:
    """Disjoint sets of axes. Vectorised code joins two at once, and a loop does so by degrees."""

    def __init__(self) -> None:
        self._parents: dict[Axis, Axis] = {}
        self._meetings: dict[tuple[Axis, Axis, int], tuple[set[int], set[int]]] = {}
        self._looked_up = Counter[tuple[int, Axis]]()

    def find(self, axis: Axis) -> Axis:
        """The axis that stands for this one's class."""
        while (parent := self._parents.get(axis, axis)) != axis:
            self._parents[axis] = grandparent = self._parents.get(parent, parent)
            axis = grandparent
        return axis

    def join(self, first: Axis, second: Axis) -> None:
        self._parents[self.find(second)] = self.find(first)

    def joined(self, *dims: Dim) -> Dim:
        """Join dimensions that meet position by position, and return the most detailed."""
        best = max(dims, key=len, default=())
        for dim in filter(None, dims):
            is_alike = [size for size, _ in dim[1:]] == [size for size, _ in best[1:]]
            for (_, first), (_, second) in zip(best, dim if is_alike else dim[:1], strict=False):
                self.join(first, second)
        return best

    def meet(self, axis: Axis, position: int, picks: Picks) -> None:
        """Note that one position on ``axis`` was computed from ``picks``."""
        for other, ends in picks.items():
            for end, picked in enumerate(ends):
                positions, lags = self._meetings.setdefault((axis, other, end), (set(), set()))
                positions.add(position)
                lags.add(position - picked)

    def look_up(self, dim: Dim) -> None:
        """Note that a position on ``dim`` was picked by a value, as in ``level[group[i]]``."""
        self._looked_up.update(dim[:1])

    def settle(self) -> None:
        """Join the axes that a loop went along in step."""
        indexed = {axis for (size, axis), count in self._looked_up.items() if 2 * count > size}
        for (axis, other, _), (positions, lags) in self._meetings.items():
            if len(positions) > 1 and len(lags) == 1 and indexed.isdisjoint((axis, other)):
                self.join(axis, other)


def resized(dim: Dim, size: int) -> Dim:
    """A dimension of this size that runs along the same axis."""
    if size == 1 or not dim:
        return ()
    return dim if math.prod(each for each, _ in dim) == size else ((size, dim[0][1]),)
