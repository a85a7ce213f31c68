"""Posterior predictive draws, on the data's device and dtype."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import pyro.infer
import torch
from pyro import poutine
from pyro.poutine.util import site_is_subsample

from pyro_devguide.model.handlers import full_plates
from pyro_devguide.placement.evidence import search
from pyro_devguide.placement.wrappers import placed, placed_pair
from pyro_devguide.rng import private_rng


class Predictive(pyro.infer.Predictive):
    """Pyro's ``Predictive``, with the model run in the place of its guide or its data.

    A plate that subsamples latent sites is taken whole: otherwise the guide and the model would
    each draw rows of their own.

    The arguments are Pyro's: ``model``, then ``posterior_samples`` or a ``guide`` for the latent
    sites, ``num_samples``, ``return_sites`` and ``parallel``.

    Examples:
        >>> dg.Predictive(model, guide=dg.AutoNormal(model), num_samples=5)(y)["y"].shape
        torch.Size([5, 3])
    """

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Return a dict of draws, each of shape ``(num_samples, ...)``."""
        return self._placed(pyro.infer.Predictive.forward, args, kwargs)

    def get_vectorized_trace(self, *args: Any, **kwargs: Any) -> Any:
        """Return one trace that holds all draws. The model must broadcast over them."""
        return self._placed(pyro.infer.Predictive.get_vectorized_trace, args, kwargs)

    def _placed(self, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        subsampled: set[str] = set()
        if self.guide is None:
            # Wrapped this way, the draws count among the tensors that the model holds.
            model, guide = placed(partial(_run, (self.model, self.posterior_samples))), None
        else:
            model, guide = placed_pair(self.model, self.guide)
            subsampled = _subsampled_plates(guide, args, kwargs)
            layout = getattr(self.guide, "_layout", None)
            if subsampled and layout is not None and layout.draws_own_rows:
                raise ValueError(
                    f"The model picks its own rows for plate {min(subsampled)!r}, so they would "
                    "not match the guide's draws. Pass the indices to it as an argument."
                )
        stock = pyro.infer.Predictive(
            model, self.posterior_samples, guide, self.num_samples, self.return_sites, self.parallel
        )
        with full_plates(subsampled) if subsampled else nullcontext():
            return method(stock, *args, **kwargs)


def _run(held: tuple[Callable[..., Any], Any], /, *args: Any, **kwargs: Any) -> Any:
    return held[0](*args, **kwargs)


def _subsampled_plates(guide: Callable[..., Any], args: Any, kwargs: Any) -> set[str]:
    devices = (place.device for place in search(args, kwargs).data)
    with torch.no_grad(), poutine.block(), private_rng(*devices):
        trace = poutine.trace(guide).get_trace(*args, **kwargs)
    return {
        frame.name
        for _, site in trace.iter_stochastic_nodes()
        if not site_is_subsample(site)
        for frame in site["cond_indep_stack"]
        if frame.size != frame.full_size
    }
