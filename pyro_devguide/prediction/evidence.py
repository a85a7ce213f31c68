"""Which given values each predicted site is conditioned on. A replicate never sees its own."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cache, cached_property

import torch
from torch import Tensor

from pyro_devguide.calls import Program
from pyro_devguide.data.sources import Data
from pyro_devguide.model.kinds import LATENT
from pyro_devguide.model.structure import SiteNode
from pyro_devguide.placement import placed_pair
from pyro_devguide.posterior.leaving_out import Without
from pyro_devguide.posterior.observations import Observations
from pyro_devguide.prediction.conditioning import Conditioning
from pyro_devguide.prediction.unknowns import Unknowns

ConditionedPass = tuple[Conditioning | None, dict[str, Tensor | None]]
"""Sites that are drawn together, each with the entries that replace an earlier pass's, or None."""


class GivenValues:
    """The given values of a new call. See `Query` for the arguments.

    Args:
        guide: Says where the model runs.
        kept: For each latent site that has a posterior, the entries that it covers.
    """

    def __init__(
        self,
        data: Data,
        guide: Program,
        kept: Mapping[str, Tensor],
        keep: Collection[str],
        redraw: Collection[str],
        unknown: Mapping[str, Tensor],
        elements: int,
    ) -> None:
        self.data, self.guide, self.kept, self.elements = data, guide, kept, elements
        self.keep, self.redraw, self.unknown = set(keep), set(redraw), unknown
        latent = data.survey.names(*LATENT)
        self.new = [name for name in latent if name not in kept or not kept[name].all()]
        self._conditioning = cache(self._conditioning)  # type: ignore[method-assign]
        self._without_family = cache(self._without_family)  # type: ignore[method-assign]

    def passes(self, names: Sequence[str]) -> Iterator[ConditionedPass]:
        survey = self.data.survey
        if not (self.new and survey.names("observed", "factor") and self._given):
            yield None, dict.fromkeys(names)
            return
        structure, wholes, rests = (
            self.data.structure,
            dict[frozenset, dict](),
            dict[frozenset, dict](),
        )
        for name in names:
            if survey.sites[name].kind != "observed" or name in self.keep:
                wholes.setdefault(self._given, {})[name] = None
                continue
            unseen, beside = self._without_family(structure.sites[name].family)
            wholes.setdefault(unseen, {})[name] = None
            if name in self._given and (gaps := self._gaps(name)) is not None:
                rests.setdefault(beside, {})[name] = gaps
        merged: dict[Conditioning | None, dict] = {}
        for given, entries in wholes.items():
            merged.setdefault(self._conditioning(given), {}).update(entries)
        yield from merged.items()
        yield from ((self._conditioning(given), entries) for given, entries in rests.items())

    @cached_property
    def placeholders(self) -> dict[str, Tensor]:
        """By observed site, the entries that the query calls unknown."""
        found = {}
        for argument, rows in self.unknown.items():
            structure = self.data.structure
            source = structure.arguments[argument]
            for name in structure.names("observed"):
                if source.family in structure.sites[name].given:
                    found[name] = _spread(rows, source.dims[0], structure.sites[name])
        return found

    @cached_property
    def _observations(self) -> Observations:
        return Observations(self.data)

    @cached_property
    def _hidden(self) -> dict[str, Tensor]:
        """Over the entries of some observed sites, the placeholders and NaNs that no mask hides."""
        found = {}
        for name, site in self._observations.sites.items():
            hidden = torch.zeros_like(site.counted)
            if site.shown is not None:
                hidden = site.shown.isnan().reshape(*hidden.shape, -1).any(-1)
            if name in self.placeholders:
                hidden = hidden | self.placeholders[name].to(hidden.device)
            if (hidden := hidden & site.counted).any():
                found[name] = hidden
        return found

    def _gaps(self, name: str) -> Tensor | None:
        """The entries of a site that have no value, and so may follow its other entries."""
        node = self.data.structure.sites[name]
        gaps = ~self._observations.sites[name].counted
        gaps = gaps | self._hidden.get(name, gaps)
        return gaps.reshape(gaps.shape + (1,) * node.ties) if gaps.any() else None

    @cached_property
    def _given(self) -> frozenset[str]:
        """The likelihood, less what has no value, is redrawn, or follows from such values."""
        structure, sites = self.data.structure, self._observations.sites
        empty = {n for n, hidden in self._hidden.items() if not (sites[n].counted & ~hidden).any()}
        absent = [name for name in sites if name in self.redraw or name in empty]
        sources = frozenset[str]().union(*(structure.sites[name].given for name in absent))
        lost = {*absent, *self._factors_beside(absent)}
        nodes = ((name, structure.sites[name]) for name in sites if name not in lost)
        return frozenset(n for n, node in nodes if sources.isdisjoint(node.parents - node.given))

    def _without_family(self, family: str) -> tuple[frozenset[str], frozenset[str]]:
        """The given sites without a family and the factors in its rows, and without those alone."""
        members = self._families[family]
        beside = self._given - self._factors_beside(members)
        return beside.difference(members), beside

    @cached_property
    def _families(self) -> dict[str, list[str]]:
        found = defaultdict(list)
        for name in self._observations.sites:
            found[self.data.structure.sites[name].family].append(name)
        return found

    def _factors_beside(self, names: Iterable[str]) -> set[str]:
        observed, chosen = self._observations, set(names)
        groups = (group for group in observed.groups.values() if not chosen.isdisjoint(group))
        return {name for group in groups for name in group if observed.is_factor(name)}

    def _conditioning(self, given: frozenset[str]) -> Conditioning | None:
        """For the new sites that some given ones descend from, if there are any."""
        sites, families = self.data.structure.sites, dict[str, list[str]]()
        for name in self.new:
            families.setdefault(sites[name].family, []).append(name)
        evidence = [n for n in sites if n in given and not sites[n].parents.isdisjoint(families)]
        pending, reached = list(evidence), set()
        while pending:
            for family in sites[pending.pop()].parents & families.keys():
                reached.update(families[family])
                pending += families.pop(family)
        if not reached:
            return None
        model = Without(self._hidden, fills=True)(placed_pair(self.data.model, self.guide)[0])
        names = [name for name in self.new if name in reached]
        return Conditioning(Unknowns(self.data, model, names, evidence, self.kept), self.elements)


def _spread(rows: Tensor, axis: int, node: SiteNode) -> Tensor:
    """A flag for each row on an axis, over a site's entries. If they differ, any flag counts."""
    shape = node.shape[: len(node.shape) - node.ties]
    if axis in node.loops and (turn := node.turns[node.loops.index(axis)]) < len(rows):
        return rows[turn].expand(shape)
    if (axis, len(rows)) in (extents := list(zip(node.dims, shape, strict=False))):
        return rows.view(-1, *[1] * (len(shape) - extents.index((axis, len(rows))) - 1)).expand(
            shape
        )
    return rows.any().expand(shape)
