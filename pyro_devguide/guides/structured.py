"""A guide with a chosen conditional for each site and chosen dependencies between sites."""

from __future__ import annotations

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import pyro.distributions as dist
import torch
from pyro.infer import autoguide

from pyro_devguide.calls import Program
from pyro_devguide.guides.machinery.dependent import DependentGuide
from pyro_devguide.guides.machinery.lifecycle import Device, DType, as_float
from pyro_devguide.guides.machinery.point import Delta
from pyro_devguide.guides.machinery.transforming import Marginals
from pyro_devguide.model.handlers import Values
from pyro_devguide.placement.choice import Request
from pyro_devguide.placement.place import Place


class AutoStructured(autoguide.AutoStructured, DependentGuide):
    """Pyro's ``AutoStructured``, with each site's parameters in that site's place.

    The other arguments are those of `AutoGuide`.

    Args:
        conditionals: ``"delta"``, ``"normal"`` or ``"mvn"``; or by site, one of these or a
            callable.
        dependencies: ``"linear"``, or by site a dict from upstream sites to that or a callable.
        init_loc_fn: Gives each site its starting value, as `init_to_median` does.
        init_scale: The first scale of each unconstrained value.

    Examples:
        >>> list(dg.AutoStructured(model, conditionals="normal")(y))
        ['mean']
    """

    conditionals: Any
    dependencies: Any
    median = DependentGuide.median

    def __init__(
        self,
        model: Program,
        *,
        conditionals: Any = "mvn",
        dependencies: Any = "linear",
        init_loc_fn: Callable[..., Any] = autoguide.init_to_feasible,
        init_scale: float = 0.1,
        create_plates: Callable[..., Any] | None = None,
        device: Device = None,
        dtype: DType = None,
    ) -> None:
        super().__init__(
            model,
            conditionals=conditionals,
            dependencies=dependencies,
            init_loc_fn=init_loc_fn,
            init_scale=as_float(init_scale),
            create_plates=create_plates,
        )
        self._request = Request.parse(device, dtype)

    def _auto_config(self, sample_sites: Any, args: Any, kwargs: Any) -> None:
        keys, sites = self._site_keys, self._layout.sites
        if isinstance(self.conditionals, dict):
            if missing := [name for name in sites if name not in self.conditionals]:
                raise ValueError(f"conditionals has no entry for site {missing[0]!r}")
            self.conditionals = {keys[name]: kind for name, kind in self.conditionals.items()}
        if isinstance(self.dependencies, dict):
            self.dependencies = {
                keys[name]: {keys[upstream]: kind for upstream, kind in kinds.items()}
                for name, kinds in self.dependencies.items()
            }
        super()._auto_config(sample_sites, args, kwargs)

    def _setup_prototype(self, *args: Any, **kwargs: Any) -> None:
        with self._simplified():
            super()._setup_prototype(*args, **kwargs)
        places = {site.key: site.place.working for site in self._layout.sites.values()}
        for key, place in places.items():
            if isinstance(self.conditionals[key], torch.nn.Module):
                self.conditionals[key].to(*place)
            for upstream in self.dependencies.get(key, {}):
                link = attrgetter(f"{key}.{upstream}")(self.deps)
                if isinstance(link, torch.nn.Module):
                    link.to(*place)
                    if places[upstream] != place:
                        link.register_forward_pre_hook(_bring_input)

    def _unconstrained(self, keys: Any = None) -> tuple[Values, Values]:
        """One draw over whole plates, and the part of its log density that no site has scored."""
        deltas = super().get_deltas(keys)
        sites = [site for site in self._layout.sites.values() if site.key in deltas]
        values = {site.name: deltas[site.key].v for site in sites}
        return values, {site.name: deltas[site.key].log_density for site in sites}

    def _points(self) -> set[str]:
        return {n for n, s in self._layout.sites.items() if self.conditionals[s.key] == "delta"}

    def get_deltas(self, save_params: Any = None) -> dict[str, dist.Delta]:
        """One draw as point masses on the first call's supports, for ``StructuredReparam``."""
        sites, points, deltas = self._layout.sites, self._points(), {}
        keys = None if save_params is None else {sites[n].key for n in save_params if n in sites}
        values, densities = self._unconstrained(keys)
        for name, unconstrained in values.items():
            value, jacobian = sites[name].constrain_with_density(unconstrained)
            if jacobian is not None and name not in points:
                densities[name] = densities[name] + jacobian
            deltas[name] = Delta(value, densities[name], sites[name].event_dim)
        return deltas

    def forward(self, *args: Any, **kwargs: Any) -> Values:
        """Draw every latent site, given the model's arguments."""
        if self.prototype_trace is None:
            self._setup_prototype(*args, **kwargs)
        values, densities = self._unconstrained()
        plates = self._create_plates(*args, **kwargs)
        return self._emit_rows(
            values, plates, args, kwargs, points=self._points(), densities=densities
        )

    def _marginals(self, args: Any, kwargs: Any) -> Marginals:
        return {
            name: (attrgetter(site.key)(self.locs).reshape(site.initial.shape), None)
            for name, site in self._layout.sites.items()
        }


def _bring_input(link: torch.nn.Module, inputs: Any) -> Any:
    """Lets a dependency read a site that lives in another place."""
    weight = next(link.parameters(), None)
    return inputs if weight is None else Place.of(weight).move(inputs[0])
