"""Guides with parameters of their own for each site."""

from __future__ import annotations

from collections.abc import Callable, Collection
from operator import attrgetter
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro.infer import autoguide
from pyro.nn import PyroParam
from torch.distributions import constraints, transform_to

from pyro_devguide import _pyro
from pyro_devguide.calls import Program
from pyro_devguide.guides.machinery.lifecycle import Device, DType, as_float
from pyro_devguide.guides.machinery.names import Keys, Parameters, assign
from pyro_devguide.guides.machinery.summaries import Levels, parse_levels
from pyro_devguide.guides.machinery.transforming import Marginals, TransformingGuide
from pyro_devguide.model.handlers import Values
from pyro_devguide.model.layout import Site
from pyro_devguide.model.supports import unmixed
from pyro_devguide.placement.choice import Request
from pyro_devguide.placement.place import tensors_in


class AutoNormal(autoguide.AutoNormal, TransformingGuide):
    """An independent normal for each unconstrained element of each site.

    The other arguments are those of `AutoGuide`.

    Args:
        init_loc_fn: Gives each site its starting value, as `init_to_median` does.
        init_scale: The first scale of each unconstrained value.

    Examples:
        >>> dg.AutoNormal(model).median(y)
        {'mean': tensor(0.)}
    """

    median = TransformingGuide.median
    quantiles = TransformingGuide.quantiles

    def __init__(
        self,
        model: Program,
        *,
        init_loc_fn: Callable[..., Any] = autoguide.init_to_feasible,
        init_scale: float = 0.1,
        create_plates: Callable[..., Any] | None = None,
        device: Device = None,
        dtype: DType = None,
    ) -> None:
        super().__init__(
            model,
            init_loc_fn=init_loc_fn,
            init_scale=as_float(init_scale),
            create_plates=create_plates,
        )
        self._request = Request.parse(device, dtype)

    def _setup_prototype(self, *args: Any, **kwargs: Any) -> None:
        TransformingGuide._setup_prototype(self, *args, **kwargs)
        self.locs, self.scales = Parameters(), Parameters()
        for site in self._layout.sites.values():
            loc, event_dim = site.initial.clone(), site.declared(site.unconstrained_event_dim)
            scale = torch.full_like(loc, self._init_scale)
            assign(self.locs, site.key, PyroParam(loc, constraints.real, event_dim))
            assign(self.scales, site.key, PyroParam(scale, self.scale_constraint, event_dim))

    @property
    def _event_dims(self) -> dict[str, int]:
        # Subclasses written for Pyro's guide read this.
        return {name: site.unconstrained_event_dim for name, site in self._layout.sites.items()}

    def _get_loc_and_scale(self, name: str) -> tuple[torch.Tensor, torch.Tensor]:
        return super()._get_loc_and_scale(self._layout.sites[name].key)

    def forward(self, *args: Any, **kwargs: Any) -> Values:
        """Draw every latent site, given the model's arguments."""
        if self.prototype_trace is None:
            self._setup_prototype(*args, **kwargs)
        plates = self._create_plates(*args, **kwargs)

        def draw(site: Site) -> torch.Tensor:
            event_dim = site.unconstrained_event_dim
            loc, scale = self._get_loc_and_scale(site.name)
            if site.plates:
                loc, scale = (site.take_rows(p, plates, event_dim, True) for p in (loc, scale))
            # The model's own validation catches a bad draw, and can name its site.
            posterior = dist.Normal(loc, scale, validate_args=False).to_event(event_dim)
            return pyro.sample(site.auxiliary, posterior, infer={"is_auxiliary": True})

        return self._emit(draw, plates, args, kwargs)

    def _marginals(self, args: Any, kwargs: Any) -> Marginals:
        return {name: self._get_loc_and_scale(name) for name in self._layout.sites}


class AutoDelta(autoguide.AutoDelta, TransformingGuide):
    """A point estimate of each site: the mode of the posterior in constrained space.

    The other arguments are those of `AutoGuide`.

    Args:
        init_loc_fn: Gives each site its starting value, as `init_to_median` does.

    Examples:
        >>> dg.AutoDelta(model, dg.init_to_value(values={"mean": 2.0})).median(y)
        {'mean': tensor(2.)}
    """

    _transform_for = staticmethod(lambda support: transform_to(unmixed(support)))
    median = TransformingGuide.median

    def __init__(
        self,
        model: Program,
        init_loc_fn: Callable[..., Any] = autoguide.init_to_median,
        *,
        create_plates: Callable[..., Any] | None = None,
        device: Device = None,
        dtype: DType = None,
    ) -> None:
        super().__init__(model, init_loc_fn, create_plates=create_plates)
        self._request = Request.parse(device, dtype)

    def _keys(self, names: Collection[str]) -> Keys:
        return Keys(
            reserved={*dir(self), "plates"} - {*_pyro.declared_params(self), *self._modules}
        )

    def _setup_prototype(self, *args: Any, **kwargs: Any) -> None:
        TransformingGuide._setup_prototype(self, *args, **kwargs)
        for site in self._layout.sites.values():
            value = site.initial.clone()
            constraint: constraints.Constraint = constraints.real
            # Bounds that were seen for one batch alone cannot constrain all rows.
            per_row = any(bound.numel() > 1 for bound in tensors_in(site.support))
            if not per_row or site.first_value.shape == value.shape:
                value, constraint = site.transform(value), unmixed(site.support)
            assign(self, site.key, PyroParam(value, constraint, site.declared(site.event_dim)))

    def _unconstrained(self, site: Site) -> torch.Tensor:
        return attrgetter(site.key + "_unconstrained")(self)

    def forward(self, *args: Any, **kwargs: Any) -> Values:
        """Return the estimate of every latent site, given the model's arguments."""
        if self.prototype_trace is None:
            self._setup_prototype(*args, **kwargs)
        plates = self._create_plates(*args, **kwargs)

        def draw(site: Site) -> torch.Tensor:
            # Reading the constrained value is the param statement. It is computed afresh from
            # the unconstrained one, because its bounds may have moved since they were declared.
            attrgetter(site.key)(self)
            return site.take_rows(self._unconstrained(site), plates, site.event_dim).clone()

        return self._emit(draw, plates, args, kwargs, points=self._layout.sites)

    def _marginals(self, args: Any, kwargs: Any) -> Marginals:
        return {name: (self._unconstrained(s), None) for name, s in self._layout.sites.items()}

    def quantiles(self, quantiles: Levels, *args: Any, **kwargs: Any) -> Values:
        """Every quantile of a point is that point."""
        count = len(parse_levels(quantiles))
        return {name: torch.stack([v] * count) for name, v in self.median(*args, **kwargs).items()}
