"""Serve a model that nobody is placing, as under Pyro's own ELBOs.

The guide has followed the data, but the model's float priors have not. Most accept the guide's
draws all the same. A model that does not, yet runs on Pyro, is handed its draws where Pyro would
have put them; the parameters stay with the data.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pyro.distributions as dist
import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample

from pyro_devguide.guides.machinery.plates import is_traced
from pyro_devguide.guides.machinery.point import Delta
from pyro_devguide.model.dry_run import PlacedCall, StandIn
from pyro_devguide.model.initial import place_of_prior
from pyro_devguide.model.layout import Layout
from pyro_devguide.placement.choice import FAULTS
from pyro_devguide.placement.place import Place
from pyro_devguide.placement.wrappers import model_is_placed
from pyro_devguide.rng import private_rng


@dataclass(frozen=True)
class Handover:
    """Where the model needs each site and plate. Empty if it takes them as they are."""

    places: Mapping[str, Place]


def awaits_unplaced_model() -> bool:
    """Whether this draw is being traced, for replay, by something that will not place the model."""
    return is_traced() and not model_is_placed.get()


class _Scorer(StandIn):
    """Scores a run on the guide's starting values: as they are, or moved to their priors."""

    def __init__(self, layout: Layout, to_priors: bool) -> None:
        super().__init__(layout)
        self.to_priors = to_priors
        self.places: dict[str, Place] = {}

    def _pyro_sample(self, msg: Any) -> None:
        super()._pyro_sample(msg)
        name, fn = msg["name"], msg["fn"]
        if site_is_subsample(msg) and name in self.layout.plates:
            device: Any = fn.device if self.to_priors else self.layout.plates[name].device
            self.places[name] = Place(torch.device(device), torch.long)
            if msg["value"] is None:
                msg["value"] = self.places[name].move(fn.sample())
        elif self.to_priors and name in self.layout.sites and not msg["is_observed"]:
            self.places[name] = place_of_prior(fn)
            msg["value"] = self.places[name].move(msg["value"])

    def _pyro_post_sample(self, msg: Any) -> None:
        if not site_is_subsample(msg):
            msg["fn"].log_prob(msg["value"])


def find_handover(call: PlacedCall, layout: Layout) -> Handover:
    """Try the unplaced model on the guide's places, and failing that on Pyro's."""
    for to_priors in (False, True):
        scorer = _Scorer(layout, to_priors)
        try:
            with private_rng(*{site.place.device for site in layout.sites.values()}):
                call.dry_run(scorer)
        except FAULTS:
            continue
        return Handover(scorer.places if to_priors else {})
    return Handover({})


class MoveDraws(Messenger):
    """Moves a guide's draws and indices to the places of a `Handover`."""

    def __init__(self, handover: Handover) -> None:
        super().__init__()
        self.places = handover.places

    def _pyro_sample(self, msg: Any) -> None:
        place, fn = self.places.get(msg["name"]), msg["fn"]
        if place is None:
            return
        if site_is_subsample(msg):
            fn.device = place.device
        elif isinstance(fn, dist.Delta):
            msg["fn"] = Delta(place.move(fn.v), fn.log_density, fn.event_dim)
