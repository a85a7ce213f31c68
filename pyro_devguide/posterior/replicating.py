"""The handler under which a model predicts: it draws observed sites, and new latent entries."""

from __future__ import annotations

from collections.abc import Container, Mapping
from typing import Any, NamedTuple

import torch
from pyro.distributions import Dirichlet, DirichletMultinomial
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch.distributions import LowRankMultivariateNormal, Multinomial, MultivariateNormal

from pyro_devguide.errors import first_line
from pyro_devguide.model.handlers import Values
from pyro_devguide.model.kinds import bare, kind_of
from pyro_devguide.model.terms import Entries

GAUSSIAN = (MultivariateNormal, LowRankMultivariateNormal)
"""The distributions of which part of an event can be drawn, given the rest."""


class CannotSample(ValueError):
    """An observed site's distribution can score values, but not draw them."""

    def __init__(self, name: str, reason: str) -> None:
        self.cause = f"Site {name!r} cannot be sampled: {reason}."
        super().__init__(f"{self.cause} Name it in keep=, or give it what it needs to sample.")


class Replication(NamedTuple):
    """How `Replicating` treats some sites."""

    redrawn: Container[str]
    """Observed sites that pass their replicate on, in place of the given value."""
    fixed: Container[str]
    """Observed sites that get no replicate."""
    partly_kept: Mapping[str, Tensor] = {}
    """For latent sites whose value is held, the entries that are to stay so."""
    placeholders: Mapping[str, Tensor] = {}
    """For observed sites, the entries whose given values mean nothing."""


class Replicating(Messenger):
    """Gathers in ``values`` the sites that are ``wanted``, with a replicate for an observed one."""

    def __init__(self, wanted: Container[str], how: Replication) -> None:
        super().__init__()
        self.wanted, self.how = wanted, how
        self.values: Values = {}

    def _pyro_post_sample(self, msg: Any) -> None:
        name, value, how = msg["name"], msg["value"], self.how
        if name in how.partly_kept:
            value = msg["value"] = completed(msg["fn"], value, how.partly_kept[name])
        elif kind_of(msg) == "observed" and name not in how.fixed:
            if name in how.redrawn:
                value = msg["value"] = _replicate(msg, how.placeholders.get(name))
            elif name in self.wanted:
                value = _replicate(msg, how.placeholders.get(name))
        if name in self.wanted:
            self.values.setdefault(name, value)


def _replicate(site: Any, placeholders: Tensor | None) -> Tensor:
    name, fn, observed = site["name"], site["fn"], torch.as_tensor(site["value"])
    batch = observed.shape[: max(0, observed.dim() - len(fn.event_shape))]
    try:
        batch = torch.broadcast_shapes(fn.batch_shape, batch)
    except RuntimeError:
        raise ValueError(
            f"Site {name!r} is given values of shape {tuple(observed.shape)}, but the other "
            f"arguments give it the shape {tuple(fn.shape())}. Pass None, or make them agree."
        ) from None
    if isinstance(Entries.unwrapped(fn), Multinomial | DirichletMultinomial):
        return _with_same_totals(Entries.of(site), placeholders)
    try:
        value = fn.expand(batch).sample()
    except (NotImplementedError, AssertionError) as error:
        cause = f"{type(bare(fn)).__name__} raised {type(error).__name__} {first_line(error)}"
        raise CannotSample(name, cause.strip()) from error
    if value.numel() < observed.numel():
        raise CannotSample(name, "it draws fewer values than it observes")
    return value


def _with_same_totals(entries: Entries, placeholders: Tensor | None) -> Tensor:
    """A multinomial's density takes each row's total from the row, but its sampler has only one."""
    law, totals = entries.base.expand(entries.shape), entries.value.sum(-1)
    shares = law.probs if isinstance(law, Multinomial) else Dirichlet(law.concentration).sample()
    is_known = totals.isfinite() & entries.mask
    if placeholders is not None:
        is_known = is_known & ~placeholders.to(totals.device)
    counts = totals.where(is_known, law.total_count).to(shares).expand(entries.shape)[..., None]
    # Halve the classes until each stands alone, and divide each part's count by a binomial.
    levels = (shares.shape[-1] - 1).bit_length()
    padded = torch.nn.functional.pad(shares, (0, 2**levels - shares.shape[-1]))
    for level in range(levels):
        left, right = padded.unflatten(-1, (2**level, 2, -1)).sum(-1).unbind(-1)
        first = torch.binomial(counts, (left / (left + right)).nan_to_num(0.0))
        counts = torch.stack([first, counts - first], -1).flatten(-2)
    return counts[..., : shares.shape[-1]]


def completed(prior: Any, held: Tensor, kept: Tensor) -> Tensor:
    """``held`` where it is ``kept``, and elsewhere a draw from the prior given those entries."""
    fresh, base = prior.sample(), bare(prior)
    held, kept = held.to(fresh), kept.to(fresh.device)
    if isinstance(base, GAUSSIAN):
        return _conditioned(fresh, base.covariance_matrix, held, kept.to(held))
    return torch.where(kept, held, fresh)


def _conditioned(fresh: Tensor, covariance: Tensor, held: Tensor, kept: Tensor) -> Tensor:
    """Matheron's rule, with the entries that are not kept masked out of the solve."""
    among_kept = covariance * kept[..., None] * kept[..., None, :] + (1 - kept).diag_embed()
    weights = torch.linalg.solve(among_kept, (kept * (held - fresh))[..., None])
    return torch.where(kept > 0, held, fresh + (covariance @ weights)[..., 0])
