"""Learn from a dry run the bounds that a model's supports will have for a draw."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from pyro.poutine.util import site_is_subsample
from torch.distributions import Transform

from pyro_devguide.model.dry_run import Done, StandIn
from pyro_devguide.model.layout import DATA, LATENTS, Layout, Site
from pyro_devguide.placement.place import map_tensors


class SupportReader(StandIn):
    """Feeds a draw to the model site by site, and notes the support that each wanted site has.

    ``others`` holds the plates' indices and the values drawn by other parts of the guide.
    """

    def __init__(
        self,
        layout: Layout,
        unconstrained: Mapping[str, torch.Tensor],
        wanted: Collection[str],
        others: Mapping[str, torch.Tensor],
        transform_for: Callable[[Any], Transform],
    ) -> None:
        super().__init__(layout)
        self.unconstrained, self.wanted, self.others = unconstrained, wanted, others
        self.transform_for = transform_for
        self.sites: dict[str, Site] = {}
        # Starting values have no particle dimensions, so they suit a model that cannot broadcast.
        self.needs_draw = any(layout.sites[name].is_random for name in wanted)

    def _pyro_sample(self, msg: Any) -> None:
        name = msg["name"]
        if msg["is_observed"]:
            return
        if name not in self.unconstrained:
            if self.needs_draw or site_is_subsample(msg):
                msg["value"] = self.others.get(name, msg["value"])
            return
        site = self._read(msg) if name in self.wanted else self.layout.sites[name]
        if self.needs_draw:
            msg["value"] = site.constrain(self.unconstrained[name])
        else:
            super()._pyro_sample(msg)

    def _read(self, msg: Any) -> Site:
        site = self.layout.sites[msg["name"]]
        if missing := site.depends_on - {DATA, LATENTS} - self.others.keys():
            raise ValueError(
                f"The support of site {site.name!r} depends on {', '.join(map(repr, missing))}, "
                "which this guide has not drawn. Put them in one guide, or list their guide "
                "earlier in an AutoGuideList."
            )
        support = map_tensors(site.place.working.move, msg["fn"].support)
        site = dataclasses.replace(site, support=support, transform=self.transform_for(support))
        self.sites[site.name] = site
        if len(self.sites) == len(self.wanted):
            raise Done
        return site
