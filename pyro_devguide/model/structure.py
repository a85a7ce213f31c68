"""Which dimensions of a model's sites and arguments are one axis, and what each site depends on.

Two dimensions are one axis if they meet position by position, however that is written: in one
plate, in two plates of one length, as an event or as a loop. An index or a product parts them.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from pyro_devguide.model.kinds import LATENT, Kind

_NUMBER = re.compile(r"\d{1,18}")
ARGUMENT = "argument "


class Numbered(NamedTuple):
    """A name such as ``x_3``: the family ``x_#``, and the turn of each loop around it."""

    family: str
    turns: tuple[int, ...]

    @classmethod
    def of(cls, name: str, start: int = 0) -> Numbered:
        turns = tuple(map(int, _NUMBER.findall(name, start)))
        return cls(name[:start] + _NUMBER.sub("#", name[start:]), turns)

    @property
    def stem(self) -> str:
        return re.sub(r"(_#)+$", "", self.family)


class SiteRows(NamedTuple):
    """Which rows a site has terms for: its turn in each loop, and its plates or other axes."""

    turns: frozenset[tuple[int, int]]
    dims: tuple[Hashable, ...]


@dataclass(frozen=True)
class SiteNode:
    """A site or an array among the arguments, with the axis of each loop and dimension.

    Of the last dimensions, ``events`` are a site's event, and ``ties`` are not independent.
    """

    family: str
    turns: tuple[int, ...]
    loops: tuple[Any, ...]
    shape: tuple[int, ...]
    dims: tuple[Any, ...]
    kind: Kind | None = None
    events: int = 0
    ties: int = 0
    plates: tuple[tuple[str, int | None], ...] = ()
    """The name and dimension of each; a sequential plate has no dimension."""
    parents: frozenset[str] = frozenset()
    """The families that its density follows."""
    given: frozenset[str] = frozenset()
    """Those that its observed value follows."""
    follows_data: bool = False

    @property
    def axes(self) -> tuple[int, ...]:
        return *self.loops, *self.dims


@dataclass(frozen=True)
class Structure:
    """What one run over all the rows showed. Axes are numbers."""

    sites: dict[str, SiteNode]
    arguments: dict[str, SiteNode]
    plates: dict[str, int]

    def names(self, *kinds: Kind) -> list[str]:
        return [name for name, site in self.sites.items() if site.kind in kinds]

    @cached_property
    def likelihood(self) -> list[str]:
        """The observed sites, and the factors that have a term for each of some rows.

        A factor along a latent site, with no data in it or beside it, is part of the prior.
        """
        observed = {axis for name in self.names("observed") for axis in self.sites[name].axes}
        prior_axes = self.latent_on.keys() - observed

        def holds_rows(name: str) -> bool:
            site = self.sites[name]
            is_prior = not site.follows_data and not prior_axes.isdisjoint(site.axes)
            return any(self.rows_of(name)) and not is_prior

        candidates = self.names("observed", "factor")
        return [n for n in candidates if self.sites[n].kind == "observed" or holds_rows(n)]

    @cached_property
    def observed_on(self) -> dict[int, list[str]]:
        """The sites of the `likelihood` that run along each axis."""
        return _by_axis((name, self.sites[name]) for name in self.likelihood)

    @cached_property
    def latent_on(self) -> dict[int, list[str]]:
        return _by_axis((name, self.sites[name]) for name in self.names(*LATENT))

    @cached_property
    def arguments_on(self) -> dict[int, list[str]]:
        return _by_axis(self.arguments.items())

    @cached_property
    def turns(self) -> dict[str, list[list[int]]]:
        """For each family of sites, the turns of each of its loops."""
        return turns_by_family(self.sites)

    def responses(self, sites: Iterable[str]) -> set[str]:
        """The arguments that give some observed sites their values."""
        families = frozenset[str]().union(*(self.sites[name].given for name in sites))
        return {name for name, node in self.arguments.items() if node.family in families}

    @cached_property
    def all_responses(self) -> set[str]:
        return self.responses(self.names("observed"))

    @cached_property
    def row_axes(self) -> list[int]:
        """The axes along which the observations lie."""
        sites = [self.sites[name] for name in self.likelihood]
        loops = {axis for site in sites for axis in site.loops if self.is_loop(axis)}
        return sorted(loops.union(*(site.dims[: self.row_dims(site)] for site in sites)))

    def extents(self, node: SiteNode) -> list[tuple[int, int]]:
        """The axis and size of each of a site's loops and dimensions."""
        sizes = (*map(len, self.turns[node.family]), *node.shape)
        return list(zip(node.axes, sizes, strict=True))

    def is_loop(self, axis: int) -> bool:
        """Whether numbered names go along a plate or the data, as ``y1`` and ``y2`` need not."""
        return axis in self.arguments_on or axis in self._plate_axes

    def row_dims(self, site: SiteNode) -> int:
        """How many of a site's first dimensions run over observations.

        They are its batch. With no plate or loop, the rows are the first dimension of its event.
        """
        batch = len(site.shape) - site.events
        is_alone = not (batch or site.plates or any(map(self.is_loop, site.loops)))
        return batch + (is_alone and site.events > site.ties)

    def rows_of(self, name: str) -> SiteRows:
        site = self.sites[name]
        turns = zip(site.loops, site.turns, strict=True)
        plates, batch = {dim: plate for plate, dim in site.plates}, len(site.shape) - site.events
        dims: list[Hashable] = []
        for d, (axis, size) in enumerate(zip(site.dims, site.shape, strict=True)):
            if d < batch and d - batch in plates:
                dims.append(plates[d - batch])
            elif d < self.row_dims(site) and size > 1:
                # Two parts of one argument are not the same rows, even if they are as long.
                dims.append((axis, size) if size >= self.lengths.get(axis, 0) else (name, d))
        return SiteRows(frozenset(each for each in turns if self.is_loop(each[0])), tuple(dims))

    @cached_property
    def lengths(self) -> dict[int, int]:
        """The longest dimension of an argument along each axis."""
        found: dict[int, int] = {}
        for node in self.arguments.values():
            for axis, size in zip(node.dims, node.shape, strict=True):
                found[axis] = max(size, found.get(axis, 0))
        return found

    @cached_property
    def _plate_axes(self) -> set[int]:
        return set(self.plates.values())


def turns_by_family(names: Iterable[str]) -> dict[str, list[list[int]]]:
    members = defaultdict(list)
    for family, turns in map(Numbered.of, names):
        members[family].append(turns)
    return {
        family: [sorted(set(loop)) for loop in zip(*turns, strict=False)]
        for family, turns in members.items()
    }


def _by_axis(nodes: Iterable[tuple[str, SiteNode]]) -> dict[int, list[str]]:
    found: dict[int, list[str]] = {}
    for name, node in nodes:
        for axis in set(node.axes):
            found.setdefault(axis, []).append(name)
    return found
