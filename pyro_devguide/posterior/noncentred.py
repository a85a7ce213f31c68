"""Gaussian guides whose vector is in non-centred coordinates. Pickled guides name this module."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from pyro.distributions.util import sum_rightmost

from pyro_devguide import guides
from pyro_devguide.calls import Call
from pyro_devguide.guides.machinery.transforming import Marginals
from pyro_devguide.model.handlers import Values
from pyro_devguide.posterior.coordinates import Coordinates, Entries


class Noncentred(guides.AutoContinuous):
    """Runs the model to turn its vector into the model's own sites, once it has coordinates."""

    def adopt(self, coordinates: Coordinates, call: Call) -> None:
        """``call`` is kept, so that summaries need no arguments."""
        self.coordinates = coordinates
        self._layout = dataclasses.replace(self._layout, arguments=call)

    def follow(self, free: Values, args: Any, kwargs: Any) -> dict[str, Entries]:
        """The entries of the sites that the coordinates change."""
        if not hasattr(self, "coordinates"):
            return {}
        return self.coordinates.follow(self._call_of(args, kwargs), self._layout, free)

    def _emit_rows(
        self, unconstrained: Values, plates: Mapping[str, Any], args: Any, kwargs: Any, **more: Any
    ) -> Values:
        if changed := self.follow(unconstrained, args, kwargs):
            zero = next(iter(unconstrained.values())).new_zeros(())
            more["densities"] = densities = dict.fromkeys(unconstrained, zero)
            for name, (value, _, _, unit) in changed.items():
                event_dim = self._layout.sites[name].event_dim
                densities[name] = -sum_rightmost(unit.log().expand(value.shape), event_dim)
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
