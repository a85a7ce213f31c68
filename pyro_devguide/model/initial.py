"""Gives a guide's sites starting values of the right shape, device and dtype."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import pyro
import torch
from pyro.distributions import ImproperUniform
from pyro.infer.autoguide.utils import helpful_support_errors
from pyro.poutine.util import site_is_subsample

from pyro_devguide import _pyro
from pyro_devguide.model.kinds import bare
from pyro_devguide.model.probes import Broadcasting, init_to_origin
from pyro_devguide.model.supports import bijection, round_into, unmixed
from pyro_devguide.placement.place import Place, is_half, map_tensors, tensors_in


def place_of_prior(prior: Any) -> Place:
    """The dtype of a prior's first parameter, on the accelerator if any parameter is on one."""
    floats = [tensor for tensor in tensors_in(prior) if tensor.is_floating_point()]
    if not floats:
        return Place.default()
    device = next((tensor.device for tensor in floats if not tensor.is_cpu), floats[0].device)
    return Place(device, floats[0].dtype)


def widened(holder: Any) -> Any:
    """A distribution or support in at least single precision."""
    return map_tensors(lambda tensor: Place.of(tensor).working.move(tensor), holder)


def is_enumerated(msg: Any) -> bool:
    return bool(msg["infer"].get("enumerate")) and msg["fn"].has_enumerate_support


def initial_value(init_fn: Callable[[Any], Any], msg: Any) -> tuple[torch.Tensor, Place]:
    """Ask ``init_fn`` for a site's starting value. Return a copy, and the site's place."""
    prior, place = msg["fn"], place_of_prior(msg["fn"])
    with torch.no_grad(), helpful_support_errors(msg), _quiet_sampler(prior):
        # Most samplers have no half-precision kernel.
        site = {**msg, "fn": widened(prior)} if is_half(place.dtype) else msg
        try:
            given = init_fn(site)
        except NotImplementedError:
            is_mixture = unmixed(support := prior.support) is not support
            if not (is_mixture or isinstance(bare(prior), ImproperUniform)):
                raise
            # A flat prior has no draws, and Pyro has no map onto a mixture's support.
            # So start as Stan does: within 2 of unconstrained zero.
            transform = bijection(site["fn"].support)
            given = transform(4 * torch.rand_like(transform.inv(init_to_origin(site))) - 2)
    if not isinstance(given, (torch.Tensor, float, int)):
        raise ValueError(
            f"init_loc_fn must return a tensor, but gave {given!r} for site {msg['name']!r}"
        )
    value = given.detach() if isinstance(given, torch.Tensor) else torch.tensor(given)
    is_custom = _pyro.is_custom_init(given)
    # Pyro takes a half-Cauchy's mean for a start.
    if not (is_custom or value.is_meta) and value.isinf().any():
        value = value.where(~value.isinf(), init_to_origin(site))
    if not is_custom and not is_half(place.dtype):
        place = Place.of(value)
    elif not value.is_floating_point() and not prior.support.is_discrete:
        value = value.to(place.working.dtype)
    value = place.working.move(value).clone()
    _pyro.mark_init(value, is_custom)
    return value, place


def _quiet_sampler(prior: Any) -> Any:
    # Torch's Wishart warns of a "singular sample" at each draw that is not singular.
    is_wishart = isinstance(prior, torch.distributions.Wishart)
    return warnings.catch_warnings(action="ignore") if is_wishart else nullcontext()


def fill(value: torch.Tensor, shape: torch.Size, name: str) -> torch.Tensor:
    """Broadcast a starting value, so that each element of the site gets its own parameter."""
    if value.shape == shape:
        return value
    extra = max(value.dim() - len(shape), 0)
    if value.shape[:extra].numel() == 1:  # As a draw from `Predictive` or a filter has them.
        value = value.reshape(value.shape[extra:])
    try:
        return value.expand(shape).contiguous()
    except RuntimeError:
        raise ValueError(
            f"The initial value of site {name!r} has shape {tuple(value.shape)}, which does not "
            f"broadcast to the site's shape {tuple(shape)}."
        ) from None


class Initializer(Broadcasting):
    """Pyro's ``InitMessenger``, with values that pass through `initial_value`."""

    def _pyro_sample(self, msg: Any) -> None:
        if msg["value"] is not None or site_is_subsample(msg) or is_enumerated(msg):
            return
        prior = msg["fn"]
        whole, place = initial_value(self.init_fn, msg)
        value = whole
        if whole.shape != prior.shape():
            if _covers_plates(whole, msg):
                value = pyro.subsample(whole, event_dim=prior.event_dim, infer={"initial": True})
                msg["initial_rows"] = whole
            value = fill(value, prior.shape(), msg["name"])
        if is_half(place.dtype):
            msg["initial_value"] = value
            value = round_into(value, widened(prior.support), place)
        _pyro.mark_init(value, _pyro.is_custom_init(whole))
        msg["value"] = value


def _covers_plates(value: torch.Tensor, msg: Any) -> bool:
    """Whether a value has the full size of a subsampled plate, rather than a batch's."""
    for frame in msg["cond_indep_stack"]:
        if frame.vectorized and frame.full_size != frame.size:
            dim = frame.dim - msg["fn"].event_dim
            if value.dim() >= -dim and value.size(dim) == frame.full_size:
                return True
    return False
