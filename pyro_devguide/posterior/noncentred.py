"""Gaussian guides whose vector is in non-centred coordinates. Pickled guides name this module."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from pyro.distributions.util import sum_rightmost

from pyro_devguide import guides
from pyro_devguide.calls import Call
from pyro_devguide.errors import INVALID
from pyro_devguide.guides.machinery.transforming import Marginals
from pyro_devguide.model.handlers import Values
from pyro_devguide.model.survey import Survey
from pyro_devguide.posterior.coordinates import Coordinates, PriorEntries


class Noncentred(guides.AutoContinuous):
    """Runs the model to turn its vector into the model's own sites, if it has `coordinates`."""

    _finds_coordinates = True

    def noncentre(self, call: Call, survey: Survey) -> None:
        """Take up coordinates if any site needs them. They start wholly non-centred."""
        if not hasattr(self, "coordinates"):
            with suppress(*INVALID), torch.no_grad():
                if found := Coordinates.of(self._call_of(*call), self._layout, survey):
                    self.coordinates = found
        if hasattr(self, "coordinates"):  # So that summaries need no arguments.
            self._layout = dataclasses.replace(self._layout, arguments=call)

    def _setup_prototype(self, *args: Any, **kwargs: Any) -> None:
        super()._setup_prototype(*args, **kwargs)
        if self._finds_coordinates:
            self.noncentre((args, kwargs), Survey.of(self._bare_model(), args, kwargs))

    def follow(self, free: Values, args: Any, kwargs: Any) -> dict[str, PriorEntries]:
        """The entries of the sites that the coordinates change."""
        if not hasattr(self, "coordinates"):
            return {}
        return self.coordinates.follow(self._call_of(args, kwargs), self._layout, free)

    def _emit_rows(
        self, unconstrained: Values, plates: Mapping[str, Any], args: Any, kwargs: Any, **more: Any
    ) -> Values:
        if changed := self.follow(unconstrained, args, kwargs):
            more["densities"] = densities = {}
            for name, free in unconstrained.items():
                event_dim = self._layout.sites[name].unconstrained_event_dim
                if name in changed:
                    log_units = changed[name].unit.log().expand(changed[name].value.shape)
                    densities[name] = -sum_rightmost(log_units, event_dim)
                else:
                    densities[name] = free.new_zeros(free.shape[: free.dim() - event_dim])
            unconstrained = unconstrained | {name: each.value for name, each in changed.items()}
        return super()._emit_rows(unconstrained, plates, args, kwargs, **more)

    def _marginals(self, args: Any, kwargs: Any) -> Marginals:
        marginals = super()._marginals(args, kwargs)
        changed = self.follow({name: loc for name, (loc, _) in marginals.items()}, args, kwargs)
        return {**marginals, **{name: (each.value, None) for name, each in changed.items()}}

    def _free_dim(self, args: Any, kwargs: Any) -> int | None:
        return None  # The model need not broadcast.


class NoncentredMultivariateNormal(guides.AutoMultivariateNormal, Noncentred):
    """`AutoMultivariateNormal` in non-centred coordinates."""


class NoncentredLowRankMultivariateNormal(guides.AutoLowRankMultivariateNormal, Noncentred):
    """`AutoLowRankMultivariateNormal` in non-centred coordinates."""


class NoncentredDiagonalNormal(guides.AutoDiagonalNormal, Noncentred):
    """`AutoDiagonalNormal` in non-centred coordinates."""
