"""The part that a site plays in a model."""

from __future__ import annotations

from contextlib import suppress
from typing import Any, Literal

from pyro.distributions import Delta, MaskedDistribution, Unit
from pyro.distributions.torch_distribution import ExpandedDistribution
from torch.distributions import Independent

Kind = Literal[
    "continuous", "enumerated", "discrete", "observed", "deterministic", "factor", "parameter"
]

LATENT: tuple[Kind, ...] = ("continuous", "enumerated", "discrete")


def bare(prior: Any) -> Any:
    """A distribution without the wrappers that only change its shape."""
    while isinstance(prior, Independent | ExpandedDistribution):
        prior = prior.base_dist
    return prior


def _is_computed(site: Any) -> bool:
    fn = bare(site["fn"])
    fn = bare(fn.base_dist) if isinstance(fn, MaskedDistribution) else fn
    return isinstance(fn, Delta) and (fn.v is site["value"] or fn is not bare(site["fn"]))


def kind_of(site: Any) -> Kind:
    if site["infer"].get("_deterministic"):
        return "deterministic"
    if site["is_observed"]:
        if _is_computed(site):
            return "deterministic"  # As a reparameteriser leaves the site that it replaces.
        is_factor = isinstance(site["fn"], Unit) or site["infer"].get("is_auxiliary")
        return "factor" if is_factor else "observed"
    if site["infer"].get("enumerate") == "parallel" and site["fn"].has_enumerate_support:
        return "enumerated"
    with suppress(NotImplementedError, AttributeError):  # Whoever needs a support will say so.
        if site["fn"].support.is_discrete:
            return "discrete"
    return "continuous"
