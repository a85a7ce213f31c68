"""The handler under which a model predicts: it draws observed sites, and new latent entries."""

from __future__ import annotations

import warnings
from collections.abc import Container, Mapping
from typing import Any

import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch.distributions import LowRankMultivariateNormal, MultivariateNormal

from pyro_devguide.errors import FitWarning, first_line
from pyro_devguide.model.handlers import Values
from pyro_devguide.model.kinds import bare, kind_of


class CannotSample(ValueError):
    """An observed site's distribution can score values, but not draw them."""

    def __init__(self, name: str, reason: str) -> None:
        self.cause = f"Site {name!r} cannot be sampled: {reason}."
        super().__init__(f"{self.cause} Name it in keep=, or give it what it needs to sample.")


class Replicating(Messenger):
    """Gathers in ``values`` the sites that are ``wanted``, with a replicate for an observed one.

    Args:
        redrawn: Observed sites that pass their replicate on, in place of the given value.
        fixed: Observed sites that get no replicate.
        partly_kept: For latent sites whose value is held, the entries that are to stay so.
    """

    def __init__(
        self,
        wanted: Container[str],
        redrawn: Container[str],
        fixed: Container[str],
        partly_kept: Mapping[str, Tensor],
    ) -> None:
        super().__init__()
        self.wanted, self.redrawn, self.fixed = wanted, redrawn, fixed
        self.partly_kept = partly_kept
        self.values: Values = {}

    def _pyro_post_sample(self, msg: Any) -> None:
        name, value = msg["name"], msg["value"]
        if name in self.partly_kept:
            value = msg["value"] = _completed(name, msg["fn"], value, self.partly_kept[name])
        elif kind_of(msg) == "observed" and name not in self.fixed:
            if name in self.redrawn:
                value = msg["value"] = _replicate(name, msg["fn"], torch.as_tensor(value))
            elif name in self.wanted:
                value = _replicate(name, msg["fn"], torch.as_tensor(value))
        if name in self.wanted:
            self.values.setdefault(name, value)


def _replicate(name: str, fn: Any, observed: Tensor) -> Tensor:
    batch = observed.shape[: max(0, observed.dim() - len(fn.event_shape))]
    try:
        batch = torch.broadcast_shapes(fn.batch_shape, batch)
    except RuntimeError:
        raise ValueError(
            f"Site {name!r} is given values of shape {tuple(observed.shape)}, but the other "
            f"arguments give it the shape {tuple(fn.shape())}. Pass None, or make them agree."
        ) from None
    try:
        value = fn.expand(batch).sample()
    except (NotImplementedError, AssertionError) as error:
        cause = f"{type(bare(fn)).__name__} raised {type(error).__name__} {first_line(error)}"
        raise CannotSample(name, cause.strip()) from error
    if value.numel() < observed.numel():
        raise CannotSample(name, "it draws fewer values than it observes")
    return value


def _completed(name: str, prior: Any, held: Tensor, kept: Tensor) -> Tensor:
    """``held`` where it is ``kept``, and elsewhere a draw from the prior given those entries."""
    fresh, base = prior.sample().to(held), bare(prior)
    events = tuple(range(-len(base.event_shape), 0))
    whole = kept.all(events, keepdim=True) if events else kept
    if (kept & ~whole).any():
        if isinstance(base, MultivariateNormal | LowRankMultivariateNormal):
            return _conditioned(fresh, base.covariance_matrix, held, kept.to(held))
        warnings.warn(
            f"Only some entries of site {name!r} mean what they did in the fit, and a "
            f"{type(base).__name__} cannot be drawn given those, so all come from the prior. "
            f"Pass redraw=[{name!r}] if that is what you want.",
            FitWarning,
            stacklevel=2,
        )
    return torch.where(whole.to(held.device), held, fresh)


def _conditioned(fresh: Tensor, covariance: Tensor, held: Tensor, kept: Tensor) -> Tensor:
    """Matheron's rule, with the entries that are not kept masked out of the solve."""
    among_kept = covariance * kept[..., None] * kept[..., None, :] + (1 - kept).diag_embed()
    weights = torch.linalg.solve(among_kept, (kept * (held - fresh))[..., None])
    return torch.where(kept > 0, held, fresh + (covariance @ weights)[..., 0])
