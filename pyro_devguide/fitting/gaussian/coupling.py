"""Finds a site whose entries must be non-centred together, and what the data tell of them.

Under a shrinkage prior, collinear coefficients can be large together though none can alone. Under
a smooth Gaussian process, what the data tell of one entry changes with the length scale. Entry by
entry, chains would mix slowly in the second case, and miss a part of the posterior in the first.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import pyro
import torch
from pyro import poutine
from torch import Tensor
from torch.distributions import MultivariateNormal

from pyro_devguide.fitting.gaussian.density import TrainingDensity
from pyro_devguide.model.handlers import Hold, Values
from pyro_devguide.model.kinds import bare
from pyro_devguide.model.supports import bijection
from pyro_devguide.placement import placed

_LARGEST, _MOST_TRIED = 128, 4  # entries of a site; sites
_MOST_SITES = 100  # The model is run in Python, twice for each entry.
FARTHEST = 4.0  # An anchor's distance, in sds of the observation that it stands for.
_SMOOTH = 0.3  # An entry's prior sd given those before it, as a share of its own.


@torch.no_grad()
def couple(density: TrainingDensity, point: Tensor, sds: Tensor) -> Tensor:
    """Couple the first site that needs it, if any, and mark its entries."""
    unpacker, call = density.unpacker, density.data.call
    for name in in_need(density, point, sds):
        mask, values = unpacker.mask([name]), unpacker.values_at(point, call)
        value, *_, unit = (each[mask] for each in unpacker.entries(point, call))
        if found := _observation(density, values, name, value, 0.3 * unit):
            unpacker.coordinates.anchor[mask] = found[1]
            density.couple(name, found[0])
            return mask
    return unpacker.mask([])


@torch.no_grad()
def in_need(density: TrainingDensity, point: Tensor, sds: Tensor) -> Iterator[str]:
    """The sites that would gain by it."""
    unpacker, (survey, call) = density.unpacker, (density.data.survey, density.data.call)
    names = [n for n in survey.sites if n in unpacker.coordinates.scaled]
    names = [n for n in names if 1 < survey.sites[n].shape.numel() <= _LARGEST][:_MOST_TRIED]
    plain = len(survey.sites) <= _MOST_SITES and not survey.names("enumerated")
    if not (names and plain) or unpacker.coordinates.power.any():
        return
    entries = unpacker.entries(point, call)
    priors = _trace(density, unpacker.values_at(point, call)).nodes
    for name in names:
        mask, prior = unpacker.mask([name]), bare(priors[name]["fn"])
        value, _, scale, unit = (each[mask] for each in entries)
        if not isinstance(prior, MultivariateNormal):
            if _is_confounded(density, point, sds, mask, scale / unit):
                yield name
        elif prior.event_shape == value.shape and (scale / prior.stddev).min() < _SMOOTH:
            yield name


def _is_confounded(
    density: TrainingDensity, point: Tensor, sds: Tensor, mask: Tensor, prior_sds: Tensor
) -> bool:
    """Whether the data pin down some direction far less than they do its entries."""
    steps = (torch.arange(len(mask), device=mask.device) == mask.nonzero()) * sds
    ahead, behind = density.value_and_grad(torch.cat([point + steps, point - steps]))[1].chunk(2)
    curvature = (behind - ahead)[:, mask] / (2 * sds[mask, None])
    from_data = ((curvature + curvature.T) / 2 - (prior_sds**-2).diag()).cpu().double()
    norm = (from_data.diagonal().abs() + 0.05 * prior_sds.cpu() ** -2).sqrt()
    strengths = torch.linalg.eigvalsh((from_data / norm / norm[:, None]).nan_to_num(0.0, 0.0, 0.0))
    return bool(strengths[0] < 0.1 and strengths[-1] > 1.8)  # Two equal columns have 0 and 2.


def _observation(
    density: TrainingDensity, values: Values, name: str, value: Tensor, steps: Tensor
) -> tuple[Tensor, Tensor] | None:
    """The precision and anchor that match all the other sites' terms, around ``value``."""
    transform = bijection(density.unpacker._layout.sites[name].support)

    @torch.enable_grad()
    def slope(at: Tensor) -> Tensor:
        held = transform(at.requires_grad_().view_as(values[name]).to(values[name]))
        total = _trace(density, values | {name: held}).log_prob_sum(lambda n, _: n != name)
        return torch.autograd.grad(total + 0 * at.sum(), at)[0]

    rows = torch.stack([slope(value - step) - slope(value + step) for step in steps.diag()])
    precision = (rows / (2 * steps[:, None])).cpu().double()
    if not precision.isfinite().all():
        return None
    norm = precision.diagonal().abs().sqrt().clamp(min=1e-8)
    strengths, axes = torch.linalg.eigh((precision + precision.T) / 2 / norm / norm[:, None])
    strengths = strengths.clamp(min=1000 * torch.finfo(value.dtype).eps)
    pull = axes.T @ (slope(value.clone()).cpu().double() / norm)
    offset = axes @ ((pull / strengths.sqrt()).clamp(-FARTHEST, FARTHEST) / strengths.sqrt())
    precision = (axes * strengths) @ axes.T * norm * norm[:, None]
    return precision.to(value), value + (offset / norm).to(value)


def _trace(density: TrainingDensity, values: Values) -> Any:
    args, kwargs = density.data.call
    with poutine.block(), pyro.validation_enabled(False):
        return poutine.trace(placed(Hold(values)(density.data.model))).get_trace(*args, **kwargs)
