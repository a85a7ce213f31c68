"""A model's density from one plain run, for chains that must run the model for each gradient.

It spares the guide and the ELBO, and so knows nothing of enumeration or non-centring.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from pyro import poutine
from pyro.distributions.util import scale_and_mask
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from pyro_devguide.errors import INVALID
from pyro_devguide.model.handlers import Values
from pyro_devguide.model.supports import bijection
from pyro_devguide.placement import placed
from pyro_devguide.posterior.joint import Joint


def quickest_gradient(density: Joint, points: Tensor) -> Callable:
    """A ``value_and_grad`` for single points: the plain run, if it is right at ``points``."""
    is_plain = not hasattr(density.unpacker, "coordinates")
    if density.recordable or not is_plain or density.data.survey.names("enumerated"):
        return density.value_and_grad
    plain = partial(_value_and_grad, density, placed(density.data.model))
    pairs = (zip(plain(x), density.value_and_grad(x), strict=True) for x in points[:2])
    agrees = all(a.to(b).allclose(b, rtol=1e-3, atol=1e-4) for each in pairs for a, b in each)
    return plain if agrees else density.value_and_grad


@torch.enable_grad()
def _value_and_grad(density: Joint, model: Callable, point: Tensor) -> tuple[Tensor, Tensor]:
    point, (args, kwargs) = point.detach().requires_grad_(), density.data.call
    try:
        with poutine.block(), _JointScorer(density.unpacker._layout.split(point)) as scorer:
            model(*args, **kwargs)
    except INVALID:
        return point.new_tensor(-math.inf), torch.zeros_like(point)
    (gradient,) = torch.autograd.grad(scorer.terms, point, materialize_grads=True)
    return sum(term.detach() for term in scorer.terms) + scorer.constant, gradient


class _JointScorer(Messenger):
    """Gives latent sites the images of ``free`` values, and collects the log density's terms."""

    def __init__(self, free: Values) -> None:
        super().__init__()
        self.free, self.terms = free, [0 * next(iter(free.values())).sum()]
        self.constant: Any = 0.0

    def _pyro_sample(self, msg: Any) -> None:
        if (free := self.free.get(msg["name"])) is not None:
            transform = bijection(msg["fn"].support)
            msg["value"] = transform(free)
            self._add(transform.log_abs_det_jacobian(free, msg["value"]))

    def _pyro_post_sample(self, msg: Any) -> None:
        if not site_is_subsample(msg):
            self._add(scale_and_mask(msg["fn"].log_prob(msg["value"]), msg["scale"], msg["mask"]))

    def _add(self, term: Tensor) -> None:
        if term.requires_grad:
            self.terms.append(term.sum())
        else:
            self.constant = self.constant + term.sum()
