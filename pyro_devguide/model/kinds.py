"""The part that a site plays in a model."""

from __future__ import annotations

import math
from contextlib import suppress
from typing import Any, Literal

from pyro.distributions import Delta, MaskedDistribution, Unit
from pyro.distributions.torch_distribution import ExpandedDistribution
from pyro.poutine.indep_messenger import CondIndepStackFrame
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


def with_own_plates(site: Any) -> Any:
    """A scored site as if it had a plate for each batch dimension of its value that lacks one.

    Pyro's NUTS sums over those. A value that is broadcast, as a column against a row is, would
    count many times, and still fails Pyro's check of shapes.
    """
    shape, frames = getattr(site["value"], "shape", ()), tuple(site["cond_indep_stack"])
    batch = shape[: max(0, len(shape) - len(getattr(site["fn"], "event_shape", ())))]
    if math.prod(batch) != math.prod(site["log_prob"].shape):
        return site
    own = tuple(
        CondIndepStackFrame(f"dimension {dim}", dim, size, 0)
        for dim, size in enumerate(batch, -len(batch))
        if all(frame.dim != dim for frame in frames)
    )
    return {**site, "cond_indep_stack": frames + own}
