"""Score many small sites of one family in a single call.

A loop over thousands of scalar sites spends its time on launching operators, forward and backward.
Stacking their parameters takes a few operators for them all.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.overrides import is_tensor_like

from pyro_devguide.elbo.run import Message

FEWEST_SITES = 8
_MOST_ELEMENTS = 256  # Beyond this, copying costs more than it saves.
# Exact types whose density is elementwise in these constructor arguments.
_PARAMETERS: dict[type, tuple[str, ...]] = {
    dist.Normal: ("loc", "scale"),
    dist.LogNormal: ("loc", "scale"),
    dist.Cauchy: ("loc", "scale"),
    dist.Laplace: ("loc", "scale"),
    dist.StudentT: ("df", "loc", "scale"),
    dist.HalfNormal: ("scale",),
    dist.HalfCauchy: ("scale",),
    dist.Gamma: ("concentration", "rate"),
    dist.Exponential: ("rate",),
    dist.Poisson: ("rate",),
    dist.Bernoulli: ("logits",),
}


def _base(site: Message) -> Any:
    fn = site["fn"]
    return fn.base_dist if type(fn) is dist.Independent else fn


def _parameter_names(base: Any) -> tuple[str, ...]:
    if type(base) is dist.Bernoulli and base._param is vars(base).get("probs"):
        return ("probs",)
    return _PARAMETERS[type(base)]


def signature(site: Message) -> Hashable | None:
    """A key that is equal for sites which can be stacked, or None if this one cannot be."""
    base, value, scale = _base(site), site["value"], site["scale"]
    if type(base) not in _PARAMETERS or site["mask"] is not None or is_tensor_like(scale):
        return None
    if type(value) is not Tensor or value.shape != base.batch_shape or site["args"]:
        return None
    if value.numel() > _MOST_ELEMENTS or value.is_sparse:
        return None
    names, device = _parameter_names(base), value.device
    key = [type(base), names, base._validate_args, scale, value.shape, value.dtype, device]
    for name in names:
        parameter = getattr(base, name)
        if parameter.device != device:
            return None
        key.append(parameter.dtype)
    return tuple(key)


def stacked_log_prob(sites: Sequence[Message]) -> Tensor:
    """The elementwise log densities of sites with one signature, a row for each."""
    bases = [_base(site) for site in sites]
    parameters = {
        name: torch.stack([getattr(base, name) for base in bases])
        for name in _parameter_names(bases[0])
    }
    fn = type(bases[0])(**parameters, validate_args=False)
    fn._validate_args = bases[0]._validate_args  # The parameters have been checked; the values not.
    return fn.log_prob(torch.stack([site["value"] for site in sites]))
