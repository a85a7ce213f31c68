"""The posterior's mode, and a normal from the curvature there."""

from __future__ import annotations

from typing import Any

import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.infer import TraceEnum_ELBO, autoguide
from pyro.ops.hessian import hessian
from pyro.poutine.util import site_is_subsample

from pyro_devguide.guides.continuous import AutoContinuous
from pyro_devguide.guides.machinery import store
from pyro_devguide.guides.normals import AutoMultivariateNormal
from pyro_devguide.model.handlers import full_plates
from pyro_devguide.model.rows import with_all_rows
from pyro_devguide.placement.place import Place
from pyro_devguide.placement.wrappers import placed_pair


class AutoLaplaceApproximation(autoguide.AutoLaplaceApproximation, AutoContinuous):
    """Finds the mode in unconstrained space; `laplace_approximation` then adds its width.

    The arguments are those of `AutoContinuous`.

    Examples:
        >>> guide = dg.AutoLaplaceApproximation(model).initialize(y)
        >>> guide.laplace_approximation(y).get_posterior().stddev.detach()
        tensor([0.5000])
    """

    def get_posterior(self, *args: Any, **kwargs: Any) -> dist.Distribution:
        """A point mass at a copy of the mode, so that later steps leave a draw alone."""
        return dist.Delta(self.loc.clone(), event_dim=1)

    def _loc_scale(self, *args: Any, **kwargs: Any) -> tuple[torch.Tensor, torch.Tensor]:
        return self.loc, torch.zeros_like(self.loc)

    def _needs_model(self) -> bool:
        return True

    def laplace_approximation(self, *args: Any, **kwargs: Any) -> AutoMultivariateNormal:
        """The normal whose covariance is the inverse Hessian of ``-log p(x, z)`` on all data."""
        self._ready(args, kwargs)
        call = with_all_rows(self._call_of(args, kwargs), self._layout, None)
        mode = self.loc.detach().clone().requires_grad_()
        with torch.enable_grad(), poutine.block(), full_plates(), self._taking_all_rows():
            curvature = hessian(self._potential(mode, call.args, call.kwargs), mode)
        scale, scale_tril = self._invert(curvature)

        guide = AutoMultivariateNormal(self._bare_model(), create_plates=self.create_plates)
        for name in ("_ambient", "_request", "_layout", "prototype_trace", "latent_dim"):
            setattr(guide, name, getattr(self, name))
        guide.register_buffer("loc", mode.detach())
        guide.register_buffer("scale", scale)
        guide.register_buffer("scale_tril", scale_tril)
        guide._owner = store.Owner()
        return guide

    def _potential(self, mode: torch.Tensor, args: Any, kwargs: Any) -> torch.Tensor:
        """The negative log density of the unconstrained vector."""

        def guide(*args: Any, **kwargs: Any) -> None:
            if self.master is not None:
                self.master()._create_plates()
            self._emit_rows(self._layout.split(mode), self._create_plates(), args, kwargs)

        model = placed_pair(self._bare_model(), self)[0]
        if self._layout.enumerated:
            return TraceEnum_ELBO().differentiable_loss(model, guide, *args, **kwargs)
        guide_trace = poutine.trace(guide).get_trace(*args, **kwargs)
        model_trace = poutine.trace(poutine.replay(model, guide_trace)).get_trace(*args, **kwargs)
        terms = [mode.square().sum() * 0]  # A flat direction then shows as zero curvature.
        for sign, trace in ((1, guide_trace), (-1, model_trace)):
            trace.compute_log_prob()
            for site in trace.nodes.values():
                if site["type"] == "sample" and not site_is_subsample(site):
                    terms.append(sign * Place.of(mode).move(site["log_prob"]).sum())
        return torch.stack(terms).sum()

    def _invert(self, curvature: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The standard deviations, and the Cholesky factor of the correlations."""
        # In units of each coordinate's own width, so that unlike scales cost no precision.
        width = curvature.diagonal().abs().rsqrt().nan_to_num(1.0, 1.0)
        scaled = curvature * width * width[:, None]
        factor, failed = torch.linalg.cholesky_ex(scaled)
        if not failed:
            covariance = torch.cholesky_inverse(factor)
            spread = covariance.diagonal().sqrt()
            factor, failed = torch.linalg.cholesky_ex(covariance / spread / spread[:, None])
            if not failed and factor.isfinite().all():
                return width * spread, factor
        weights = (~scaled.diagonal().isfinite()).to(scaled.dtype)
        if not weights.any():
            weights = torch.linalg.eigh(scaled.nan_to_num()).eigenvectors[:, 0].abs()
        flags = self._layout.split(weights / weights.max())
        names = [repr(name) for name, weight in flags.items() if (weight > 0.3).any()]
        raise ValueError(
            f"The posterior is flat or curves upward along site {', '.join(names[:10])}, so it has "
            "no Laplace approximation here. Train to the mode, or give the site a proper prior."
        )
