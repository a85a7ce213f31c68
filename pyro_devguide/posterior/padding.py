"""Gives a density to the latent entries that a mask switches off.

``obs_mask`` and padded arrays leave entries with no prior and no effect. An autoguide still draws
them, and gains entropy without end by spreading them out. A standard normal on their unconstrained
values integrates to one, so it changes nothing else, and a Gaussian guide fits it exactly.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.distributions.util import sum_rightmost
from pyro.poutine.messenger import Messenger
from torch import Tensor

from pyro_devguide.data.sources import Data
from pyro_devguide.errors import INVALID
from pyro_devguide.model.kinds import kind_of
from pyro_devguide.model.masks import Mask
from pyro_devguide.model.probes import Broadcasting, init_to_origin
from pyro_devguide.model.supports import bijection
from pyro_devguide.placement import placed

_PREFIX = "dg.fit.padding."
_TRIALS = 3


def pad(data: Data) -> None:
    """Give ``data.model`` a density on the masked entries that nothing depends on.

    Where the likelihood does depend on them, the mask stands for a flat prior, and is left alone.
    """
    names = {name for name in data.survey.names("continuous") if data.survey.sites[name].masked}
    for _ in range(_TRIALS):
        names = names and _without_effect(data, names)
    if names:
        data.model = _Padding(frozenset(names))(data.model)


def _without_effect(data: Data, names: Collection[str]) -> set[str]:
    """Those of the sites whose masked entries get no gradient at a random point."""

    def near_origin(site: Any) -> Tensor | None:
        if kind_of(site) != "continuous":
            return None
        transform = bijection(site["fn"].support)
        origin = transform.inv(init_to_origin(site)).detach()
        return transform(origin + 0.1 * torch.randn_like(origin)).detach().requires_grad_()

    try:
        with poutine.block(), pyro.validation_enabled(False):
            model = poutine.trace(placed(Broadcasting(near_origin)(data.model)))
            trace = model.get_trace(*data.call[0], **data.call[1])
            sites: Any = [trace.nodes[name] for name in names]
            total = torch.as_tensor(trace.log_prob_sum()) + sum(0 * s["value"].sum() for s in sites)
    except INVALID:
        return set()
    unused = set()
    gradients = torch.autograd.grad(total, [site["value"] for site in sites])
    for site, gradient in zip(sites, gradients, strict=True):
        if (mask := Mask.of(site)) is not None:
            effect = sum_rightmost(gradient.abs(), len(mask.base.event_shape))
            if not torch.where(mask.kept, 0, effect).any():
                unused.add(site["name"])
    return unused


class _Padding(Messenger):
    """A handler that scores the masked entries of the named sites."""

    def __init__(self, names: frozenset[str]) -> None:
        super().__init__()
        self.names = names

    def _pyro_sample(self, msg: Any) -> None:
        if msg["name"] in self.names:
            msg["padding"] = Mask.of(msg)  # Now, before outer handlers add masks of their own.
        elif msg["name"].startswith(_PREFIX):
            msg["mask"] = None

    def _pyro_post_sample(self, msg: Any) -> None:
        if (mask := msg.get("padding")) is None:
            return
        transform = bijection(mask.base.support)
        free = transform.inv(msg["value"])
        normal = sum_rightmost(-(free**2 + math.log(2 * math.pi)) / 2, transform.domain.event_dim)
        density = normal - transform.log_abs_det_jacobian(free, msg["value"])
        total = sum_rightmost(torch.where(mask.kept, 0, density), mask.event_dim)
        pyro.factor(_PREFIX + msg["name"], total)
