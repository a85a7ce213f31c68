"""Which entries of a latent site mean the same for new arguments as they did in the fit."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyro_devguide.calls import Call, Program
from pyro_devguide.model.arguments import named_arguments
from pyro_devguide.model.kinds import LATENT
from pyro_devguide.model.survey import Survey
from pyro_devguide.posterior.tables import group_sites

Extent = tuple[int, int]
"""The size of a dimension in the fit, and now. Dimensions that run together have the same."""

_SINGLE = (1, 1)


class Alignment:
    """Compares a fit's call of ``model`` with a new one, given a survey of each over all rows.

    ``by_position`` gathers the sites for which no argument could tell old entries from new.
    """

    def __init__(self, model: Program, calls: tuple[Call, Call], old: Survey, new: Survey) -> None:
        self.old, self.new = old, new
        before, now = (arrays_in(model, call) for call in calls)
        self.arguments = {name: (before[name], now[name]) for name in before if name in now}
        self.by_position: list[str] = []
        self._loops = _loops(old, new)
        observed = [name for name in old.names("observed") if name in new.sites]
        self._rows = {extent for name in observed for extent in self._extents(name) or ()}
        self._rows |= {size for name in observed for size, _ in self._loops.get(name, ())}
        self._known: dict[tuple, Tensor | None] = {}

    def existed(self, name: str) -> Tensor:
        """Over the site's new shape, the positions that the fit had."""
        existed = torch.zeros(self.new.sites[name].shape, dtype=torch.bool, device="cpu")
        if (extents := self._extents(name)) is not None:
            existed[overlap(extents)] = True
        return existed

    def unchanged(self, name: str) -> Tensor:
        """Those of them at which the arguments that run along the site are as they were."""
        kept, extents, site = self.existed(name), self._extents(name), self.new.sites[name]
        if extents is None:
            return kept
        plates = {site.axis(plate) for plate in site.plates}
        # A vector of weights is not compared with an argument that happens to be as long.
        own = [
            extent if axis in plates or self._counts_rows(extent) else _SINGLE
            for axis, extent in enumerate(extents, -len(extents))
        ]
        loops = self._loops.get(name, [])
        axes = (*(size if self._counts_rows(size) else _SINGLE for size, _ in loops), *own)
        if axes not in self._known:
            self._known[axes] = self._agreement(axes)
        if (same := self._known[axes]) is not None:
            turns = (turn * (size > 1) for (_, turn), size in zip(loops, same.shape, strict=False))
            kept[overlap(extents)] &= same[tuple(turns)]
        elif set(axes) - {_SINGLE}:
            self.by_position.append(name)
        return kept

    def _counts_rows(self, extent: Extent) -> bool:
        return extent in self._rows or extent[0] != extent[1]

    def _extents(self, name: str) -> list[Extent] | None:
        old, new = (survey.sites[name].shape for survey in (self.old, self.new))
        return list(zip(old, new, strict=True)) if len(old) == len(new) else None

    def _agreement(self, axes: Sequence[Extent]) -> Tensor | None:
        """Over the part of ``axes`` that both calls have. None if no argument runs along them."""
        found = None
        for old, new in self.arguments.values():
            if old.dim() == new.dim() and (places := self._places(old.shape, new.shape, axes)):
                same = _equal(old, new, len(places))
                same = same.permute(sorted(range(len(places)), key=places.__getitem__))
                same = same.reshape([min(e) if i in places else 1 for i, e in enumerate(axes)])
                found = same if found is None else found & same
        return found

    def _places(self, old: Sequence[int], new: Sequence[int], axes: Sequence[Extent]) -> list[int]:
        """The axes that an argument's first dimensions run along."""
        extents = [extent for extent in zip(old, new, strict=True) if extent != _SINGLE]
        places: list[int] = []
        for extent in extents:
            free = [i for i, axis in enumerate(axes) if axis == extent and i not in places]
            if not free:
                break
            places.append(free[0])
        # Covariates laid out as (features, rows) describe the rows, and not the features.
        is_of_rows = places and axes[places[0]] in self._rows
        return places if is_of_rows or self._rows.isdisjoint(extents[len(places) :]) else []


def overlap(extents: Sequence[Extent]) -> tuple[slice, ...]:
    return tuple(slice(min(extent)) for extent in extents)


def arrays_in(model: Program, call: Call) -> dict[str, Tensor]:
    """The tensors and numeric arrays among a call's arguments, by name."""
    found: dict[str, Tensor] = {}
    pending: list[tuple[str, Any]] = list(named_arguments(model, call).items())
    visited: set[int] = set()
    while pending:
        name, item = pending.pop()
        if not isinstance(item, Tensor | np.ndarray):
            if id(item) in visited:  # Such as a node's parent.
                continue
            visited.add(id(item))
        if dataclasses.is_dataclass(type(item)):
            item = {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
        if isinstance(item, Tensor):
            found[name] = item
        elif isinstance(item, np.ndarray) and item.dtype.kind in "biuf":
            found[name] = torch.from_numpy(item.astype(item.dtype.newbyteorder("="), order="C"))
        elif isinstance(item, Mapping | list | tuple):
            entries = item.items() if isinstance(item, Mapping) else enumerate(item)
            pending += [(f"{name}[{key!r}]", each) for key, each in entries]
    return found


def _equal(old: Tensor, new: Tensor, dims: int) -> Tensor:
    """Whether each entry of the first ``dims`` dimensions that are not `_SINGLE` is as it was."""
    extents = list(zip(old.shape, new.shape, strict=True))
    sizes = [min(extent) for extent in extents if extent != _SINGLE]
    if old.layout is not torch.strided or new.layout is not torch.strided:
        return torch.full(sizes[:dims], old is new, device="cpu")
    old, new = old[overlap(extents)], new[overlap(extents)].to(old.device)
    if old.is_floating_point():
        new = new.to(old.dtype)
    same = (old == new) | (old.isnan() & new.isnan())
    return same.reshape(*sizes, 1).flatten(dims).all(-1).cpu()


def _loops(old: Survey, new: Survey) -> dict[str, list[tuple[Extent, int]]]:
    """For sites named ``x_0``, ``x_1``, ..., the extent of each loop and the site's turn in it."""
    before, now = (
        group_sites({name: len(s.sites[name].shape) for name in s.names(*LATENT, "observed")})
        for s in (old, new)
    )
    found = {}
    for stem in before.keys() & now.keys():
        sizes = [list(map(len, family.indices)) for family in (before[stem], now[stem])]
        if sizes[0] and len(sizes[0]) == len(sizes[1]):
            extents = list(zip(*sizes, strict=True))
            for name, turns in zip(before[stem].members, np.ndindex(*sizes[0]), strict=True):
                if all(turn < min(extent) for turn, extent in zip(turns, extents, strict=True)):
                    found[name] = list(zip(extents, turns, strict=True))
    return found
