"""Guides that run interleaved with their model, and so see each prior as it is."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import pyro.distributions as dist
import torch
from pyro.infer import autoguide
from pyro.nn import PyroParam
from torch.distributions import Transform, constraints

from pyro_devguide.calls import Program
from pyro_devguide.guides.interleaved import AutoMessenger
from pyro_devguide.guides.machinery.lifecycle import Device, DType, as_float
from pyro_devguide.model.initial import widened
from pyro_devguide.placement.choice import Request

_TO_MEAN = autoguide.init_to_mean(fallback=autoguide.init_to_feasible)


class AutoNormalMessenger(autoguide.AutoNormalMessenger, AutoMessenger):
    """A mean-field normal guide, which subclasses can override site by site.

    The other arguments are those of `AutoMessenger`.

    Args:
        init_loc_fn: Gives each site its starting value, as `init_to_median` does.
        init_scale: The first scale of each unconstrained value.

    Examples:
        >>> dg.AutoNormalMessenger(model).median(y)["mean"].shape
        torch.Size([])
    """

    def __init__(
        self,
        model: Program,
        *,
        init_loc_fn: Callable[..., Any] = _TO_MEAN,
        init_scale: float = 0.1,
        amortized_plates: tuple[str, ...] = (),
        device: Device = None,
        dtype: DType = None,
    ) -> None:
        super().__init__(
            model,
            init_loc_fn=init_loc_fn,
            init_scale=as_float(init_scale),
            amortized_plates=amortized_plates,
        )
        self._request = Request.parse(device, dtype)

    def get_posterior(self, name: str, prior: Any) -> Any:
        """The distribution to draw site ``name`` from, given its prior."""
        transform = self._bijection(name, prior)
        loc, scale = self._loc_and_scale(name, prior, transform)
        if self._computing_median:
            return self._onto_support(name, prior, transform, loc)
        normal = dist.Normal(loc, scale).to_event(transform.domain.event_dim)
        return self._transformed(normal, [], name, prior, transform)

    def _loc_and_scale(self, name: str, prior: Any, transform: Transform) -> Any:
        return self._get_params(name, prior)

    def _get_params(self, name: str, prior: Any) -> Any:
        if not self._has_parameters(name):
            self._create(name, *self._initial_loc(name, prior))
        return self._read(name, "locs", "scales")

    def median(self, *args: Any, **kwargs: Any) -> dict[str, torch.Tensor]:
        """Run the model with each site at its conditional median, over whole plates."""
        self._ready(args, kwargs)
        with self._summarising(args, kwargs, self._normal_sites()) as run:
            self._computing_median = True
            try:
                medians = run()
            finally:
                self._computing_median = False
            for name in medians.keys() & self._normal_sites():
                loc, _, constrain = self._marginal(name)
                medians[name] = constrain(loc)
            return {name: value.detach().clone() for name, value in medians.items()}

    def _normal_sites(self) -> set[str]:
        if type(self).get_posterior is not AutoNormalMessenger.get_posterior:
            return set()
        return set(filter(self._is_mean_field, self._sites.fixed))

    def _is_mean_field(self, name: str) -> bool:
        return True


class AutoHierarchicalNormalMessenger(
    AutoNormalMessenger, autoguide.AutoHierarchicalNormalMessenger
):
    """A normal guide whose mean at each site follows the prior's, given the sites upstream.

    The other arguments are those of `AutoNormalMessenger`.

    Args:
        init_weight: The first weight of the prior's mean.
        hierarchical_sites: The sites whose means follow their priors. By default, all.

    Examples:
        >>> "mean" in dg.AutoHierarchicalNormalMessenger(model)(y)
        True
    """

    def __init__(
        self,
        model: Program,
        *,
        init_loc_fn: Callable[..., Any] = _TO_MEAN,
        init_scale: float = 0.1,
        amortized_plates: tuple[str, ...] = (),
        init_weight: float = 1.0,
        hierarchical_sites: list[str] | None = None,
        device: Device = None,
        dtype: DType = None,
    ) -> None:
        super().__init__(
            model,
            init_loc_fn=init_loc_fn,
            init_scale=init_scale,
            amortized_plates=amortized_plates,
            device=device,
            dtype=dtype,
        )
        self._init_weight, self._hierarchical_sites = float(init_weight), hierarchical_sites

    def _is_mean_field(self, name: str) -> bool:
        return self._hierarchical_sites is not None and name not in self._hierarchical_sites

    def _loc_and_scale(self, name: str, prior: Any, transform: Transform) -> Any:
        loc, scale, *weight = self._get_params(name, prior)
        return (loc + weight[0] * _free_mean(prior, transform, loc) if weight else loc), scale

    def _get_params(self, name: str, prior: Any) -> Any:
        if self._is_mean_field(name):
            return super()._get_params(name, prior)
        if not self._has_parameters(name):
            loc, event_dim = self._initial_loc(name, prior)
            with torch.no_grad():
                mean = _free_mean(prior, self._bijection(name, prior), loc)
                offset = self._init_weight * self._adjust_plates(mean, event_dim)
            self._create(name, loc - offset, event_dim)
            if self.weight_type == "scalar":
                weight = PyroParam(loc.new_full((), self._init_weight), constraints.positive)
            else:
                weights = torch.full_like(loc, self._init_weight)
                weight = PyroParam(weights, constraints.positive, event_dim)
            self._assign("weights", name, weight)
        return self._read(name, "locs", "scales", "weights")


class AutoRegressiveMessenger(autoguide.AutoRegressiveMessenger, AutoMessenger):
    """Each site's prior, given the sites upstream, shifted and scaled in unconstrained space.

    The arguments are those of `AutoNormalMessenger`.

    Examples:
        >>> "mean" in dg.AutoRegressiveMessenger(model)(y)
        True
    """

    def __init__(
        self,
        model: Program,
        *,
        init_loc_fn: Callable[..., Any] = _TO_MEAN,
        init_scale: float = 0.1,
        amortized_plates: tuple[str, ...] = (),
        device: Device = None,
        dtype: DType = None,
    ) -> None:
        super().__init__(
            model,
            init_loc_fn=init_loc_fn,
            init_scale=as_float(init_scale),
            amortized_plates=amortized_plates,
        )
        self._request = Request.parse(device, dtype)

    def get_posterior(self, name: str, prior: Any) -> Any:
        """The distribution to draw site ``name`` from, given its prior."""
        transform = self._bijection(name, prior)
        loc, scale = self._get_params(name, prior)
        affine = dist.transforms.AffineTransform(loc, scale, transform.domain.event_dim, 1)
        steps = [transform.inv.with_cache(), affine]
        return self._transformed(widened(prior), steps, name, prior, transform)

    def _get_params(self, name: str, prior: Any) -> Any:
        if not self._has_parameters(name):
            loc, event_dim = self._initial_loc(name, prior)
            self._create(name, loc * (1 - self._init_scale), event_dim)
        return self._read(name, "locs", "scales")


def _free_mean(prior: Any, transform: Transform, like: torch.Tensor) -> torch.Tensor:
    """A prior's mean in unconstrained space, or zero where it has none."""
    try:
        return transform.inv(widened(prior).mean).nan_to_num(0.0, 0.0, 0.0)
    except NotImplementedError:
        return like.new_zeros(())
